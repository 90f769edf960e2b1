"""One look for every plot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arrays import Array, spread_indices

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.colors import Colormap

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
COLOURS = (BLUE, ORANGE, GREEN, "#CC79A7", "#56B4E9", RED, "#F0E442", "#000000")
GREY = "#555555"
MARKERS = "os^Dv<>P"
BAND = 0.9  # the probability inside every band and interval that is drawn


def shades() -> Colormap:
    """The lighter part of "Blues", against which dark points can be seen."""
    from matplotlib.colors import LinearSegmentedColormap

    return LinearSegmentedColormap.from_list("shades", ["#FFFFFF", "#B5D8EE", "#4A9FD4"])


def plain(text: object) -> str:
    """Users' text, safe from matplotlib's reading of dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def colour(number: int) -> str:
    """The colours in turn, from a palette that suits colour blindness."""
    return COLOURS[number % len(COLOURS)]


def axes(ax: Axes | None = None) -> Axes:
    """The given axes or new ones, in the package's style."""
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=(7, 4.2), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes, **options: Any) -> None:
    """A legend whose labels go in by hand, since matplotlib drops any that starts with "_"."""
    drawn = [*ax.lines, *ax.collections, *ax.patches]
    artists = [
        a for a in drawn if not str(a.get_label() or "_child").startswith(("_child", "_nolegend_"))
    ]
    labels = [str(artist.get_label()) for artist in artists]
    defaults: dict[str, Any] = {"fontsize": "small", "framealpha": 0.8, "edgecolor": "none"}
    ax.legend(artists, labels, **defaults | options)


def curve(ax: Axes, x: Array, draws: xr.DataArray, label: str, shade: str = BLUE) -> None:
    """The mean over any draws, with their central band."""
    if "draw" not in draws.dims:
        ax.plot(x, draws, color=shade, label=label)
        return
    values = draws.to_numpy().reshape(-1, len(x))
    low, high = np.quantile(values, [(1 - BAND) / 2, (1 + BAND) / 2], axis=0)
    ax.fill_between(x, low, high, color=shade, alpha=0.25, linewidth=0)
    ax.plot(
        x, values.mean(axis=0), color=shade, label=f"{label}, {BAND:.0%} band".removeprefix(", ")
    )


def label_levels(ax: Axes, levels: Sequence[object]) -> None:
    """Name the positions 0, 1, 2 and so on, or some of them if there are many."""
    places = spread_indices(len(levels), 25)
    names = [plain("(missing)" if levels[i] is None else levels[i])[:24] for i in places]
    crowded = sum(map(len, names)) > 40
    ax.set_xticks(places, names, rotation=45 * crowded, ha="right" if crowded else "center")
    ax.set_xlim(-0.5, len(levels) - 0.5)


def plottable(column: pd.Series | pd.Index) -> Array:
    """A column's values, with any times in UTC and without their zone."""
    zoned = isinstance(column.dtype, pd.DatetimeTZDtype)
    return (pd.DatetimeIndex(column).tz_convert(None) if zoned else column).to_numpy()


def label_axis(axis: Axis, column: pd.Series | pd.Index, note: str = "") -> None:
    """Name an axis after its column, and give times short ticks."""
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    zone = " (UTC)" if isinstance(column.dtype, pd.DatetimeTZDtype) else ""
    axis.set_label_text(plain(column.name) + zone + note)
    if column.dtype.kind == "M":
        axis.set_major_locator(locator := AutoDateLocator())
        axis.set_major_formatter(ConciseDateFormatter(locator))
