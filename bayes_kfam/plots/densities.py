"""The data beside a fitted density or intensity."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from bayes_kfam._util.arrays import spread_indices
from bayes_kfam.plots.fits import Column, scatter_response
from bayes_kfam.plots.grids import PLOTTED_DRAWS, Grid
from bayes_kfam.plots.style import BLUE, GREY, SHADES, axes, curve, legend, plain


def _rug(ax: Axes, grid: Grid, label: str) -> None:
    heights = np.full(len(grid.rows), 0.02)
    ax.plot(
        grid.points[0], heights, "|", color=GREY, transform=ax.get_xaxis_transform(), label=label
    )


def _mean_over(fit: Any, grid: Grid) -> Any:
    return (
        fit._thinned(PLOTTED_DRAWS // 4)
        .predict(grid.frame, average=True)
        .to_numpy()
        .reshape(grid.shape)
    )


def plot_density(fit: Any, column: Column, ax: Axes | None) -> Axes:
    ax, grid = axes(ax), Grid.through(fit, column, plane=True, margin=0.1)
    grid.label(ax, "density")
    if grid.is_plane:
        filled = ax.contourf(*grid.mesh, _mean_over(fit, grid), 10, cmap=SHADES)
        ax.figure.colorbar(filled, ax=ax, label="density")
        ax.scatter(grid.points[0], grid.points[1], s=6, color="black", alpha=0.5)
        return ax
    if grid.frame.shape[1] == 1:
        curve(ax, grid.mesh[0], fit._thinned(PLOTTED_DRAWS).predict(grid.frame), "density")
        _rug(ax, grid, "data")
    else:  # a slice through several dimensions is not comparable with the data, but a marginal is
        few, family = fit._thinned(40), fit._problem.family
        points = few.sample(8000 // len(few._draws()), random_seed=0).sel(column=grid.names[0])
        observed = family.observed(fit._problem.data)[1][
            :, family._columns.names.index(grid.names[0])
        ]
        ax.hist(observed, "auto", density=True, color=GREY, alpha=0.4, label="data")
        ax.hist(np.ravel(points), 50, density=True, histtype="step", color=BLUE, label="model")
        ax.set(xlabel=plain(grid.names[0]), ylabel="marginal density")
    legend(ax)
    return ax


def plot_intensity(fit: Any, ax: Axes | None) -> Axes:
    family = fit._problem.family
    ax, grid = axes(ax), Grid.through(fit, None, plane=True, span=family._corners)
    if grid.is_plane:
        # The median, since the mean of a few draws of exp θ is blotchy where events are few.
        draws = fit._thinned(PLOTTED_DRAWS // 2).predict(grid.frame).to_numpy()
        median = np.median(draws.reshape(-1, *grid.shape), axis=0)
        colours = LogNorm(max(median.min(), 1e-3 * median.max()), median.max())
        mesh = ax.pcolormesh(*grid.mesh, median, cmap=SHADES, norm=colours, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label="events per unit area")
        size = np.clip(3000 / len(grid.rows), 1, 12)
        ax.scatter(grid.points[0], grid.points[1], s=size, color="black", lw=0)
        width, height = np.ptp(family._columns.decode(family._corners), axis=0)
        if set(family._columns.kinds) == {"number"} and 1 / 4 < width / height < 4:
            ax.set_aspect("equal")
        grid.label(ax)
        return ax
    timed = family._columns.kinds[0] != "number"
    intensity = fit._thinned(PLOTTED_DRAWS).predict(grid.frame) * (86400 if timed else 1)
    curve(ax, grid.mesh[0], intensity, "intensity")
    _rug(ax, grid, "events")
    ax.set_ylim(bottom=0)
    grid.label(ax, "events per day" if timed else f"events per unit of {grid.names[0]}")
    legend(ax)
    return ax


def plot_conditional_density(fit: Any, column: Column, ax: Axes | None) -> Axes:
    ax, grid = axes(ax), Grid.through(fit, column)
    response = fit._problem.family.observed(fit._problem.data)[1]
    pad = 0.1 * np.ptp(response)
    levels = np.linspace(response.min() - pad, response.max() + pad, 80)
    rows = spread_indices(len(grid.frame), 60)
    density = fit._thinned(PLOTTED_DRAWS // 8).density(grid.frame.iloc[rows], levels, average=True)
    filled = ax.contourf(grid.mesh[0][rows], levels, density.T, 10, cmap=SHADES)
    ax.figure.colorbar(filled, ax=ax, label="conditional density")
    scatter_response(fit, grid, ax)
    return ax
