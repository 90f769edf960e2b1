"""What the columns do, and how much they matter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.plots.style import (
    BAND,
    BLUE,
    GREY,
    axes,
    colour,
    curve,
    label_axis,
    label_levels,
    legend,
    plain,
    plottable,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LABELS = 30  # that can be read along one axis
#: More levels than the first are sorted and listed down the page. Past the second, they would need
#: a page too long to read, and are not named.
_FEW_LEVELS, _MOST_NAMED = 8, 400
_MOST_CURVES = 6  # for the values of a second column, beyond which it is drawn as a map


def plot_importance(table: pd.DataFrame, unit: str, ax: Axes | None) -> Axes:
    """A bar for each column, with its interval."""
    ax, shown = axes(ax), table.head(_MOST_LABELS)
    places = np.arange(len(shown))
    ax.barh(places, shown["mean"], color=BLUE, alpha=0.6)
    ax.hlines(places, shown["low"], shown["high"], color=GREY)
    ax.set_yticks(places, map(plain, shown.index))
    ax.invert_yaxis()
    interval = f", with {BAND:.0%} intervals" if shown["low"].notna().any() else ""
    ax.set_xlabel(plain(f"importance, in {unit}{interval}"))
    return ax


def plot_effect(
    draws: xr.DataArray, columns: Mapping[str, str], response: str, ax: Axes | None
) -> Axes:
    """An effect on one or two `columns`, each of which is a "number", "ordered" or "unordered".

    A number gives a curve with its band, and levels give points with intervals. A second column
    gives one of those for each of its values or, if both are numbers with many values, a map.
    """
    own = [dim for dim in draws.dims if dim not in ("chain", "draw", *columns)]
    if own and own[0] == "class" and draws.sizes["class"] == 2:
        response, draws, own = (
            f"{response} = {draws['class'].item(1)}",
            draws.isel({"class": 1}),
            [],
        )
        response = f"probability of {response}"
    elif own:
        response = f"probability ({response})"
    across, *by = sorted(columns, key=lambda dim: (columns[dim] != "number", -draws.sizes[dim]))
    if by and not own and columns[by[0]] == "number" and draws.sizes[by[0]] > _MOST_CURVES:
        return _plot_map(draws.transpose(..., *list(columns)[::-1]), response, axes(ax))
    if by and columns[by[0]] == "number":
        draws = draws.isel({by[0]: spread_indices(draws.sizes[by[0]], 3 if own else _MOST_CURVES)})
    lines = {}
    for places in np.ndindex(*(draws.sizes[dim] for dim in by + own)):
        at = dict(zip(by + own, places, strict=True))
        labels = [_text(draws.indexes[dim][place]) for dim, place in at.items()]
        labels[: len(by)] = [f"{dim} = {label}" for dim, label in zip(by, labels, strict=False)]
        lines[", ".join(labels) or "mean"] = draws.isel(at)
    labels, kind = draws.indexes[across].rename(across), columns[across]
    return plot_lines(
        axes(ax), lines, labels, response, kind != "number", kind == "ordered", ax is not None
    )


def _text(label: object) -> str:
    return f"{label:.4g}" if isinstance(label, float) else str(label)


def plot_lines(
    ax: Axes,
    lines: Mapping[str, xr.DataArray],
    labels: pd.Index,
    response: str,
    has_levels: bool,
    ordered: bool = False,
    keep_height: bool = False,
) -> Axes:
    """Each line's draws, whose last dimension has these `labels`.

    Many levels are sorted by their means unless they are `ordered`, and all are named. The figure
    grows to make room for that, unless it is to `keep_height`. Many curves have no bands, and are
    named at their ends.
    """
    crowded = not has_levels and len(lines) > _MOST_CURVES
    for k, (name, line) in enumerate({} if has_levels else lines.items()):
        x, mean = plottable(labels), line.mean(line.dims[:-1])
        curve(ax, x, mean if crowded else line, plain(name), colour(k))
        if crowded and len(lines) <= _MOST_LABELS:
            ax.text(x[-1], mean[-1].item(), f" {plain(name)}", color=colour(k), size="x-small")
    if has_levels:
        _plot_levels(ax, lines, labels, ordered, keep_height)
    upright = has_levels and len(labels) > _FEW_LEVELS and not keep_height
    label_axis(ax.yaxis if upright else ax.xaxis, labels)
    (ax.xaxis if upright else ax.yaxis).set_label_text(plain(response))
    has_labels = any(name or "draw" in line.dims for name, line in lines.items())
    if has_labels and not crowded and len(lines) <= _MOST_LABELS:
        legend(ax)
    return ax


def _plot_levels(
    ax: Axes, lines: Mapping[str, xr.DataArray], labels: pd.Index, ordered: bool, keep_height: bool
) -> None:
    values = np.array([line.to_numpy().reshape(-1, len(labels)) for line in lines.values()])
    many, order = len(labels) > _FEW_LEVELS, np.arange(len(labels))
    upright = many and not keep_height
    if many and not ordered:
        order = np.argsort(values.mean(axis=(0, 1)), kind="stable")
    for k, (name, draws) in enumerate(zip(lines, values[..., order], strict=True)):
        places = np.arange(len(labels)) + 0.5 * ((k + 0.5) / len(lines) - 0.5)
        low, high = np.quantile(draws, [(1 - BAND) / 2, (1 + BAND) / 2], axis=0)
        (ax.hlines if upright else ax.vlines)(places, low, high, colour(k))
        name = (plain(name) + f", {BAND:.0%} interval" * (len(draws) > 1)).removeprefix(", ")
        points = (draws.mean(axis=0), places) if upright else (places, draws.mean(axis=0))
        ax.plot(*points, "o", color=colour(k), label=name, ms=4 if many else 6)
    names = [plain(label)[:30] for label in labels[order]]
    if upright and len(labels) <= _MOST_NAMED:
        ax.set_yticks(range(len(labels)), names, fontsize="small")
        ax.set_ylim(-1, len(labels))
        cast("Figure", ax.figure).set_figheight(max(4.2, 1 + 0.15 * len(labels)))
    elif upright:
        ax.set_yticks([])
    elif many and len(labels) <= _MOST_NAMED:
        size = min(9, 420 * ax.get_position().width / len(labels))
        ax.set_xticks(range(len(labels)), names, rotation=90, fontsize=size)
    else:
        label_levels(ax, labels[order].tolist())


def _plot_map(draws: xr.DataArray, response: str, ax: Axes) -> Axes:
    """The mean over any draws, which are on (..., up, across)."""
    up, across = (draws.indexes[dim].rename(dim) for dim in draws.dims[-2:])
    mean = draws.to_numpy().reshape(-1, len(up), len(across)).mean(axis=0)
    cells = ax.pcolormesh(plottable(across), plottable(up), mean, rasterized=True)
    ax.figure.colorbar(cells, ax=ax, label=plain(response))
    label_axis(ax.xaxis, across)
    label_axis(ax.yaxis, up)
    return ax


def plot_fitted(fitted: Array, observed: Array, response: str, ax: Axes | None) -> Axes:
    """Each row's response against its fitted mean."""
    ax = axes(ax)
    ax.scatter(fitted, observed, s=10, color=GREY, alpha=0.6)
    ax.axline((fitted.mean(), fitted.mean()), slope=1, color=BLUE)
    ax.set(xlabel=plain(f"fitted mean of {response}"), ylabel=plain(response))
    return ax
