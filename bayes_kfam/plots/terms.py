"""A panel for each additive term of a fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam.plots.effects import plot_lines
from bayes_kfam.plots.style import BLUE, axes, colour, label_axis, plain, plottable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_terms(
    terms: xr.Dataset,
    rows: pd.DataFrame,
    columns: Mapping[str, list[str]],
    unit: str,
    given: Sequence[Axes] | None,
) -> Array:
    """`columns` has those of each term, and `rows` their values."""
    import matplotlib.pyplot as plt

    if given is None:
        size = 7, 0.5 + 2.6 * len(columns)
        panels = np.ravel(plt.subplots(len(columns), figsize=size, layout="constrained")[1])
    else:
        panels = np.ravel(np.array(given))
    if len(panels) != len(columns):
        raise ValueError(f"The fit has {len(columns)} term(s), but there are {len(panels)} axes.")
    for ax, (name, own) in zip(map(axes, panels), columns.items(), strict=True):
        draws, frame = terms[name] - terms[name].mean("obs"), rows[own]
        ax.set_title(plain(name), fontsize="medium")
        if len(own) == 1:
            _along_one(ax, draws, frame[own[0]], unit)
        elif own:
            _in_several(ax, draws, frame, unit)
    return panels


def _along_one(ax: Axes, draws: xr.DataArray, column: pd.Series, unit: str) -> None:
    """A curve or, for levels, points with their intervals."""
    has_levels = column.dtype == object
    column = (column.fillna("(missing)") if has_levels else column.dropna()).drop_duplicates()
    column = column.sort_values(key=(lambda labels: labels.astype(str)) if has_levels else None)
    draws = draws.isel(obs=column.index).transpose(..., "obs")
    lines = {"": draws}
    if others := [dim for dim in draws.dims if dim not in ("chain", "draw", "obs")]:
        lines = {str(label): draws.sel({others[0]: label}) for label in draws[others[0]].to_numpy()}
    plot_lines(ax, lines, pd.Index(column), unit, has_levels, keep_height=True)


def _in_several(ax: Axes, draws: xr.DataArray, frame: pd.DataFrame, unit: str) -> None:
    """The term's mean: a map, a line for each group, or against the column that it follows most."""
    mean = draws.mean([dim for dim in ("chain", "draw") if dim in draws.dims]).to_numpy()
    mean, numbers = mean.reshape(len(frame), -1)[:, -1], frame.select_dtypes(exclude=object)
    if numbers.shape[1] == frame.shape[1] == 2:
        across, up = (plottable(frame[name]) for name in frame)
        reach = np.abs(mean).max()
        dots = ax.scatter(across, up, c=mean, s=12, cmap="RdBu_r", vmin=-reach, vmax=reach)
        ax.figure.colorbar(dots, ax=ax, label=plain(unit))
        label_axis(ax.xaxis, frame.iloc[:, 0])
        label_axis(ax.yaxis, frame.iloc[:, 1])
        return
    ax.set_ylabel(plain(unit))
    if numbers.empty:
        ax.plot(np.sort(np.unique(mean)), ".", color=BLUE)
        ax.set_xlabel(plain(f"combinations of {', '.join(frame.columns)}, in order"))
        return
    spreads = [
        pd.Series(mean).groupby(numbers[n].rank(pct=True) // 0.125).mean().std() for n in numbers
    ]
    column = numbers.iloc[:, int(np.argmax(np.nan_to_num(spreads)))]
    if numbers.shape[1] == 1:
        groups = frame.drop(columns=column.name).astype(str).agg(tuple, axis=1)
        for k, (_, own) in enumerate(column.sort_values().groupby(groups)):
            ax.plot(plottable(own), mean[own.index], color=colour(k), lw=1, alpha=0.7)
    else:
        ax.plot(plottable(column), mean, ".", color=BLUE, alpha=0.6)
    label_axis(ax.xaxis, column)
