"""The four panels of a change test."""

from numbers import Integral
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_kfam._util.arguments import choose
from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.plots.style import BLUE, GREY, ORANGE, RED, axes, curve, legend, plain

if TYPE_CHECKING:
    from bayes_kfam.change.two_windows.outcome import ChangeTest

_MOST_POINTS = 1500
_RATIO = "log density ratio, after / before"


def plot_test(test: "ChangeTest", column: str | int | None) -> Figure:
    shown = _shown_columns(test, column)
    figure, panels = plt.subplots(2, 2, figsize=(10, 7.2), layout="constrained")
    samples, ratio, null, posterior = map(axes, panels.flat)
    if len(shown) == 1:
        _histograms(test, shown[0], samples)
        _ratio_curve(test, shown[0], ratio)
    else:
        _scatters(test, shown, samples, ratio)
    samples.set_title("The two samples")
    ratio.set_title("Where the density rose and fell")
    _null(test, null)
    _posterior(test, posterior)
    return figure


def _sample(test: "ChangeTest") -> Array:
    """Row numbers, as many from each window as there is room for."""
    windows = np.flatnonzero(~test._later), np.flatnonzero(test._later)
    return np.concatenate([w[spread_indices(len(w), _MOST_POINTS // 2)] for w in windows])


def _shown_columns(test: "ChangeTest", column: str | int | None) -> list[int]:
    names = test._signals.names
    if isinstance(column, Integral) and 0 <= column < len(names):
        return [int(column)]
    if column is not None:
        return [names.index(choose(column, names, "column"))]
    if len(names) <= 2:
        return list(range(len(names)))
    rows = test._values[_sample(test)]
    fitted, effects = test._log_ratio(rows, point=True), []
    for j in range(len(names)):
        shuffled = rows.copy()
        shuffled[:, j] = np.random.default_rng(0).permutation(rows[:, j])
        effects.append(float((test._log_ratio(shuffled, point=True) - fitted).var()))
    return np.argsort(effects)[:-3:-1].tolist()


def _limits(test: "ChangeTest", j: int) -> tuple[float, float]:
    """The range of both windows, less any far outliers."""
    ends = []
    for values in test._values[~test._later, j], test._values[test._later, j]:
        low, high = np.quantile(values, [0.1, 0.9], method="nearest")
        ends += np.clip(
            [values.min(), values.max()], 3 * low - 2 * high, 3 * high - 2 * low
        ).tolist()
    if min(ends) == max(ends):
        ends = test._values[:, j].tolist()
    margin = 0.03 * (max(ends) - min(ends)) or max(0.5, 1e-6 * abs(ends[0]))
    return min(ends) - margin, max(ends) + margin


def _histograms(test: "ChangeTest", j: int, ax: Axes) -> None:
    edges = np.linspace(*_limits(test, j), int(np.clip(1.6 * np.sqrt(len(test._values)), 10, 60)))
    for name, rows, shade in ("before", ~test._later, BLUE), ("after", test._later, ORANGE):
        counts, _ = np.histogram(test._values[rows, j], edges)
        hidden = rows.sum() - counts.sum()
        label = f"{name} ({rows.sum():,} rows{f', {hidden} off the scale' if hidden else ''})"
        ax.stairs(counts / rows.sum(), edges, fill=True, alpha=0.5, color=shade, label=label)
    ax.set(xlabel=plain(test._signals.names[j]), ylabel="share of rows", xlim=edges[[0, -1]])
    legend(ax)


def _ratio_curve(test: "ChangeTest", j: int, ax: Axes) -> None:
    grid = np.linspace(*_limits(test, j), 120)
    rows = np.tile(np.median(test._values, axis=0), (len(grid), 1))
    rows[:, j] = grid
    ax.axhline(0, color=GREY, linewidth=0.8)
    curve(ax, grid, test._log_ratio(rows), "above 0: more common after", RED)
    others = " (other columns at their medians)" if rows.shape[1] > 1 else ""
    ax.set(xlabel=plain(test._signals.names[j]) + others, ylabel=_RATIO, xlim=grid[[0, -1]])
    legend(ax)


def _scatters(test: "ChangeTest", shown: list[int], samples: Axes, ratio: Axes) -> None:
    kept = _sample(test)
    rows, later = test._values[kept], test._later[kept]
    size = 22 if len(rows) < 400 else 8
    for name, window, shade, marker in ("before", ~later, BLUE, "o"), ("after", later, ORANGE, "^"):
        x, y = rows[window][:, shown].T
        samples.scatter(x, y, s=size, color=shade, marker=marker, alpha=0.7, lw=0, label=name)
    legend(samples)
    fitted = test._log_ratio(rows, point=True).to_numpy()
    reach = max(np.abs(fitted).max(), 1.0)  # so that a faint pattern looks faint
    x, y = rows[:, shown].T
    dots = ratio.scatter(
        x, y, c=fitted, s=size, cmap="RdBu_r", vmin=-reach, vmax=reach, edgecolors=GREY, lw=0.2
    )
    plt.colorbar(dots, ax=ratio, label=f"{_RATIO} (MAP)")
    for ax in samples, ratio:
        ax.set(xlabel=plain(test._signals.names[shown[0]]), xlim=_limits(test, shown[0]))
        ax.set(ylabel=plain(test._signals.names[shown[1]]), ylim=_limits(test, shown[1]))


def _counts(values: Array, label: str, shade: str, ax: Axes) -> None:
    # Rounded, since a range of a few rounding errors cannot be cut into bins.
    counts, edges = np.histogram(np.round(values, 8), 40)
    ax.stairs(counts, edges, fill=True, alpha=0.55, color=shade, label=label)


def _null(test: "ChangeTest", ax: Axes) -> None:
    _counts(test.null_distribution, "with no change", GREY, ax)
    ax.axvline(test.threshold, color="black", ls="--", label=f"threshold, {test.threshold:.3g}")
    ax.axvline(test.statistic, color=RED, label=f"observed, {test.statistic:.3g}")
    ax.set(xlabel=f"{test.statistic_name} statistic", ylabel="permutations")
    ax.set_title(f"Is there a change? p = {test.p_value:.3g}")
    legend(ax)


def _posterior(test: "ChangeTest", ax: Axes) -> None:
    name, label = "log_glr", "log likelihood ratio of the later window"
    if test.statistic_name == "novelty":
        name, label = "novelty", "novelty statistic"
    size = test.summary().loc[name]
    if test.method == "map":
        ax.set_yticks([])
        ax.set_title("How large is it? A MAP fit has no posterior")
    else:
        _counts(test.idata["posterior"][name].to_numpy(), "posterior", BLUE, ax)
        ax.plot(size[["low", "high"]], [0, 0], color="black", lw=6, label="90% interval")
        ax.set(ylabel="draws", title="How large is it?")
    ax.axvline(size["map"], color=RED, label=f"MAP, {size['map']:.3g}")
    ax.set_xlabel(label)
    legend(ax)
