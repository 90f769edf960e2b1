"""The data beside the fit, for families with independent rows."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from bayes_kfam.plots.grids import PLOTTED_DRAWS, Grid
from bayes_kfam.plots.style import (
    BAND,
    BLUE,
    GREY,
    MARKERS,
    ORANGE,
    RED,
    SHADES,
    axes,
    colour,
    curve,
    legend,
    plain,
)

type Column = str | int | None


def scatter_response(fit: Any, grid: Grid, ax: Axes) -> None:
    family, data = fit._problem.family, fit._problem.data
    response, name = family.observed(data)[1], family._response
    if data.exposure is not None:
        response, name = response / data.exposure, f"{name} per unit of exposure"
    ax.scatter(
        grid.points[0], response[grid.rows], s=10, color=GREY, alpha=0.6, label="data", zorder=2
    )
    grid.label(ax, name)


def plot_expectation(fit: Any, column: Column, ax: Axes | None) -> Axes:
    ax, grid = axes(ax), Grid.through(fit, column)
    scatter_response(fit, grid, ax)
    curve(ax, grid.mesh[0], fit._thinned(PLOTTED_DRAWS).predict(grid.frame), "mean")
    legend(ax)
    return ax


def plot_regression(fit: Any, column: Column, ax: Axes | None) -> Axes:
    ax, grid = plot_expectation(fit, column, ax), Grid.through(fit, column)
    low, high = fit._thinned(PLOTTED_DRAWS).interval(grid.frame, prob=BAND).to_numpy().T
    label = f"{BAND:.0%} of new observations"
    ax.fill_between(grid.mesh[0], low, high, color=ORANGE, alpha=0.2, lw=0, zorder=0, label=label)
    legend(ax)
    return ax


def plot_classes(fit: Any, column: Column, ax: Axes | None) -> Axes:
    ax, grid = axes(ax), Grid.through(fit, column, plane=True, margin=0.04)
    classes, labels = fit.classes_.tolist(), fit._problem.data.y[grid.rows]
    if grid.is_plane:
        probability = fit._thinned(PLOTTED_DRAWS // 4).predict(grid.frame, average=True).to_numpy()
        blend = probability @ [to_rgb(colour(k)) for k in range(len(classes))]
        ax.pcolormesh(
            *grid.mesh, (0.6 + 0.4 * blend).clip(0, 1).reshape(*grid.shape, 3), rasterized=True
        )
        for k, name in enumerate(classes):
            lead = probability[:, k] - np.delete(probability, k, axis=1).max(axis=1)
            if lead.min() < 0 < lead.max():
                ax.contour(*grid.mesh, lead.reshape(grid.shape), [0], colors=GREY, linewidths=1)
            marker = MARKERS[k % len(MARKERS)]
            style: dict[str, Any] = {"color": colour(k), "marker": marker, "edgecolor": "white"}
            across, up = (part[labels == k] for part in grid.points)
            ax.scatter(across, up, s=24, lw=0.4, label=plain(name), **style)
    else:
        probability = fit._thinned(PLOTTED_DRAWS).predict(grid.frame)
        for k, name in enumerate(classes):
            curve(ax, grid.mesh[0], probability[..., k], plain(name), colour(k))
            members = grid.points[0][labels == k]
            ax.plot(members, np.full(len(members), -0.04 * (k + 1)), "|", color=colour(k), ms=6)
    grid.label(ax, f"probability ({fit._problem.family._response})")
    legend(ax)
    return ax


def plot_support(fit: Any, column: Column, ax: Axes | None) -> Axes:
    ax, grid = axes(ax), Grid.through(fit, column, plane=True, margin=0.15)
    theta = fit._thinned(PLOTTED_DRAWS // (4 if grid.is_plane else 1)).theta(grid.frame)
    supports = np.isin(grid.rows, fit.support_vectors)
    points = grid.points
    if grid.is_plane:
        mean = theta.to_numpy().reshape(-1, *grid.shape).mean(axis=0)
        ax.figure.colorbar(ax.contourf(*grid.mesh, mean, 12, cmap=SHADES), ax=ax, label="θ")
        ax.contour(*grid.mesh, mean, [fit.rho], colors=RED)
        ax.plot([], [], color=RED, label="margin ρ")
    else:
        curve(ax, grid.mesh[0], theta, "θ", BLUE)
        ax.axhline(fit.rho, color=RED, label="margin ρ")
        points = [points[0], np.zeros(len(supports))]
    ax.scatter(points[0][~supports], points[1][~supports], s=8, color=GREY, label="data")
    ax.scatter(
        points[0][supports],
        points[1][supports],
        s=18,
        color=ORANGE,
        marker="D",
        label="support vectors",
    )
    grid.label(ax, "θ")
    legend(ax)
    return ax
