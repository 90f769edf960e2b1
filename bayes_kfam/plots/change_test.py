"""The four panels of a change test."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arguments import choose
from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.plots.style import BLUE, GREY, ORANGE, RED, axes, curve, legend, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_POINTS = 1500
_RATIO = "log density ratio, after / before"


class Samples(NamedTuple):
    """Pooled rows, flagged where `later`. `log_ratio` gives draws, or the MAP with `point`."""

    values: Array
    later: Array
    names: tuple[str, ...]
    log_ratio: Callable[..., xr.DataArray]


def plot_samples(data: Samples, column: str | int | None) -> tuple[Figure, Axes, Axes]:
    """The figure with its top row drawn, and the axes for `plot_null` and `plot_size`."""
    import matplotlib.pyplot as plt

    shown = _shown_columns(data, column)
    figure, panels = plt.subplots(2, 2, figsize=(10, 7.2), layout="constrained")
    samples, ratio, null, posterior = map(axes, panels.flat)
    if len(shown) == 1:
        _histograms(data, shown[0], samples)
        _ratio_curve(data, shown[0], ratio)
    else:
        _scatters(data, shown, samples, ratio)
    samples.set_title("The two samples")
    ratio.set_title("Where the density rose and fell")
    return figure, null, posterior


def _sample(data: Samples) -> Array:
    """Row numbers, as many from each window as there is room for."""
    windows = np.flatnonzero(~data.later), np.flatnonzero(data.later)
    return np.concatenate([w[spread_indices(len(w), _MOST_POINTS // 2)] for w in windows])


def _shown_columns(data: Samples, column: str | int | None) -> list[int]:
    names = data.names
    if isinstance(column, Integral) and 0 <= column < len(names):
        return [int(column)]
    if column is not None:
        return [names.index(choose(column, names, "column"))]
    if len(names) <= 2:
        return list(range(len(names)))
    rows = data.values[_sample(data)]
    fitted, effects = data.log_ratio(rows, point=True), []
    for j in range(len(names)):
        shuffled = rows.copy()
        shuffled[:, j] = np.random.default_rng(0).permutation(rows[:, j])
        effects.append(float((data.log_ratio(shuffled, point=True) - fitted).var()))
    return np.argsort(effects)[:-3:-1].tolist()


def _limits(data: Samples, j: int) -> tuple[float, float]:
    """The range of both windows, less any far outliers."""
    ends = []
    for values in data.values[~data.later, j], data.values[data.later, j]:
        low, high = np.quantile(values, [0.1, 0.9], method="nearest")
        ends += np.clip(
            [values.min(), values.max()], 3 * low - 2 * high, 3 * high - 2 * low
        ).tolist()
    if min(ends) == max(ends):
        ends = data.values[:, j].tolist()
    margin = 0.03 * (max(ends) - min(ends)) or max(0.5, 1e-6 * abs(ends[0]))
    return min(ends) - margin, max(ends) + margin


def _histograms(data: Samples, j: int, ax: Axes) -> None:
    edges = np.linspace(*_limits(data, j), int(np.clip(1.6 * np.sqrt(len(data.values)), 10, 60)))
    for name, rows, shade in ("before", ~data.later, BLUE), ("after", data.later, ORANGE):
        counts, _ = np.histogram(data.values[rows, j], edges)
        hidden = rows.sum() - counts.sum()
        label = f"{name} ({rows.sum():,} rows{f', {hidden} off the scale' if hidden else ''})"
        ax.stairs(counts / rows.sum(), edges, fill=True, alpha=0.5, color=shade, label=label)
    ax.set(xlabel=plain(data.names[j]), ylabel="share of rows", xlim=edges[[0, -1]])
    legend(ax)


def _ratio_curve(data: Samples, j: int, ax: Axes) -> None:
    grid = np.linspace(*_limits(data, j), 120)
    rows = np.tile(np.median(data.values, axis=0), (len(grid), 1))
    rows[:, j] = grid
    ax.axhline(0, color=GREY, linewidth=0.8)
    curve(ax, grid, data.log_ratio(rows), "above 0: more common after", RED)
    others = " (other columns at their medians)" if rows.shape[1] > 1 else ""
    ax.set(xlabel=plain(data.names[j]) + others, ylabel=_RATIO, xlim=grid[[0, -1]])
    legend(ax)


def _scatters(data: Samples, shown: list[int], samples: Axes, ratio: Axes) -> None:
    kept = _sample(data)
    rows, later = data.values[kept], data.later[kept]
    size = 22 if len(rows) < 400 else 8
    for name, window, shade, marker in ("before", ~later, BLUE, "o"), ("after", later, ORANGE, "^"):
        x, y = rows[window][:, shown].T
        samples.scatter(x, y, s=size, color=shade, marker=marker, alpha=0.7, lw=0, label=name)
    legend(samples)
    fitted = data.log_ratio(rows, point=True).to_numpy()
    reach = max(np.abs(fitted).max(), 1.0)  # so that a faint pattern looks faint
    x, y = rows[:, shown].T
    dots = ratio.scatter(
        x, y, c=fitted, s=size, cmap="RdBu_r", vmin=-reach, vmax=reach, edgecolors=GREY, lw=0.2
    )
    ratio.figure.colorbar(dots, ax=ratio, label=f"{_RATIO} (MAP)")
    for ax in samples, ratio:
        ax.set(xlabel=plain(data.names[shown[0]]), xlim=_limits(data, shown[0]))
        ax.set(ylabel=plain(data.names[shown[1]]), ylim=_limits(data, shown[1]))


def _counts(values: Array, label: str, shade: str, ax: Axes) -> None:
    # Rounded, since a range of a few rounding errors cannot be cut into bins.
    counts, edges = np.histogram(np.round(values, 8), 40)
    ax.stairs(counts, edges, fill=True, alpha=0.55, color=shade, label=label)


def plot_null(
    null: Array, observed: float, threshold: float, p: float, name: str, ax: Axes
) -> None:
    _counts(null, "with no change", GREY, ax)
    ax.axvline(threshold, color="black", ls="--", label=f"threshold, {threshold:.3g}")
    ax.axvline(observed, color=RED, label=f"observed, {observed:.3g}")
    ax.set(xlabel=f"{name} statistic", ylabel="permutations")
    ax.set_title(f"Is there a change? p = {p:.3g}")
    legend(ax)


def plot_size(size: pd.Series, draws: Array | None, label: str, ax: Axes) -> None:
    """`size` holds "map" and, where there are draws, "low" and "high"."""
    if draws is None:
        ax.set_yticks([])
        ax.set_title("How large is it? A MAP fit has no posterior")
    else:
        _counts(draws, "posterior", BLUE, ax)
        ax.plot(size[["low", "high"]], [0, 0], color="black", lw=6, label="90% interval")
        ax.set(ylabel="draws", title="How large is it?")
    ax.axvline(size["map"], color=RED, label=f"MAP, {size['map']:.3g}")
    ax.set_xlabel(label)
    legend(ax)
