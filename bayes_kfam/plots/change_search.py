"""A series with its changes."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayes_kfam._util.arrays import Array
from bayes_kfam.data.series import label_text
from bayes_kfam.plots.style import BLUE, GREY, RED, axes, legend, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_changes(
    frame: pd.DataFrame,
    despiked: list[Array],
    score: Array,
    rows: list[int],
    intervals: list[Array],
) -> Figure:
    """Changes at `rows`. Where spikes dwarf a column, its `despiked` values set the scale."""
    import matplotlib.pyplot as plt

    names = frame.columns
    figure, panels = plt.subplots(
        len(names) + 1,
        sharex=True,
        figsize=(9, 3.2 + 1.6 * len(names)),
        height_ratios=[2] * len(names) + [1],
        layout="constrained",
    )
    *series, evidence = map(axes, panels)
    time = _time_axis(frame.index, evidence)
    bounds = [0, *rows, len(time)]
    for ax, name, column, usual in zip(series, names, frame.to_numpy().T, despiked, strict=True):
        ax.plot(time, column, color=BLUE, linewidth=0.9)
        for start, stop in pairwise(bounds):
            level, label = np.median(column[start:stop]), "" if start else "segment median"
            ax.plot(time[[start, stop - 1]], [level, level], color="black", lw=1.3, label=label)
        ax.set_ylabel(plain(name))
        if np.ptp(column) > 10 * np.ptp(usual) > 0:
            margin = 0.3 * np.ptp(usual)
            ax.set_ylim(usual.min() - margin, usual.max() + margin)
    evidence.axhline(0, color=GREY, linewidth=0.5)
    evidence.plot(time, score, color=GREY)
    evidence.set_ylabel("log Bayes factor")
    for ax in panels:
        for number, (row, interval) in enumerate(zip(rows, intervals, strict=True)):
            line, band = ("", "") if number else ("change", "90% interval")
            ax.axvline(time[row], color=RED, linewidth=1.2, label=line)
            ax.axvspan(*time[interval], color=RED, alpha=0.2, linewidth=0, label=band)
    legend(series[0], loc="lower right", bbox_to_anchor=(1, 1), ncols=3)
    return figure


def _time_axis(index: pd.Index, ax: Axes) -> Array:
    """Dates and sorted numbers place the rows. Any other labels only name the ticks."""
    from matplotlib.ticker import FuncFormatter, MaxNLocator

    ax.set_xlabel("row" if index.name is None else plain(index.name))
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex):
        ax.set_xlabel("" if index.name is None else plain(index.name))
        return index.tz_localize(None).to_numpy()
    if index.dtype.kind in "iuf" and index.is_monotonic_increasing:
        return index.to_numpy()
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.xaxis.set_major_formatter(
        FuncFormatter(lambda x, _: plain(label_text(index[int(x)])) if 0 <= x < len(index) else "")
    )
    return np.arange(len(index))
