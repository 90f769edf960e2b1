"""Choose the rows at which a fit is drawn."""

import numpy as np
import pandas as pd

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.copies import independent_rows
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.observations import Data
from bayes_kfam.data.tables import LABELLED
from bayes_kfam.data.weights import expanded
from bayes_kfam.kernels.inputs import column_positions
from bayes_kfam.plots.grids import Grid
from bayes_kfam.results.solution import Solution

#: More draws would smooth a band, and more rows would crowd the plot. Both take longer.
PLOTTED_DRAWS, _PLOTTED_ROWS = 400, 4000
_SEARCHED_COLUMNS = 200  # among which the one to plot along is chosen, at nine predictions each


def grid_through(
    solution: Solution,
    column: str | int | None,
    *,
    plane: bool = False,
    margin: float = 0.0,
    span: Array | None = None,
) -> Grid:
    """A plane if `plane` is allowed, there are two columns and none was chosen."""
    schema, data = solution.schema, solution.problem.data
    columns, x = schema.columns, data.x
    shown = column_positions(column, columns.names) or [_most_influential(solution)]
    if plane and column is None and is_numeric_plane(columns):
        shown = [0, 1]
    low, high = (np.nanmin(x, axis=0), np.nanmax(x, axis=0)) if span is None else span
    pad = margin * (high - low)
    size = 200 if len(shown) == 1 else 70
    mesh = np.meshgrid(*(np.linspace(low[i] - pad[i], high[i] + pad[i], size) for i in shown))
    rows, names = (
        independent_rows(solution.problem, _PLOTTED_ROWS),
        [columns.names[i] for i in shown],
    )
    levels = None
    if columns.kinds[shown[0]] in ("category", "ordered category"):
        own, at = columns.select(shown[0]), x[rows][:, shown]
        codes = np.arange(len(own.levels[0]))
        mesh = (np.repeat((codes - own.centre) / own.scale, 2),)  # a step for each level
        jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(rows))
        levels = (
            own.levels[0],
            np.add.outer(codes, [-0.5, 0.499]).ravel(),
            own.decode(at)[:, 0] + jitter,
        )
    points = np.tile(_typical_row(columns, expanded(x, data.weights)), (mesh[0].size, 1))
    points[:, shown] = np.stack([axis.ravel() for axis in mesh], axis=1)
    response, name = schema.observed(data)[1], schema.response_name
    if data.exposure is not None:
        response, name = response / data.exposure, f"{name} per unit of exposure"
    if data.trials is not None:
        response, name = response / data.trials, f"{name} per trial"
    frame, training = columns.to_frame(points), columns.to_frame(x[rows])
    return Grid(frame, names, mesh[0].shape, training, rows, response[rows], name, levels)


def is_numeric_plane(columns: Columns) -> bool:
    """Whether there are just two columns, and both are numbers that vary."""
    return len(columns.names) == 2 and not (
        columns.constant.any() or set(columns.kinds) & set(LABELLED)
    )


def fitted_rows(solution: Solution) -> tuple[Array, Array]:
    """The point estimate's E[y] at a sample of the uncensored training rows, and their y."""
    data = solution.problem.data.take(independent_rows(solution.problem, _PLOTTED_ROWS))
    data = data if data.censored is None or data.censored.all() else data.take(~data.censored)
    fitted = (
        solution.at_point().draws().over_rows(solution.family.expectation, data, solution.family)
    )
    return fitted[0], solution.schema.observed(data)[1]


def _typical_row(columns: Columns, x: Array) -> Array:
    """The medians, and the commonest levels."""
    row = np.nanmedian(x, axis=0)
    for i in np.flatnonzero(np.isin(columns.kinds, LABELLED)):
        row[i] = pd.Series(x[:, i]).mode()[0]
    return row


def _most_influential(solution: Solution) -> int:
    """The column along which the point estimate's prediction moves most."""
    family, columns, data = solution.family, solution.schema.columns, solution.problem.data
    x = expanded(data.x, data.weights)
    varying = np.flatnonzero(~columns.constant)[:_SEARCHED_COLUMNS]
    if len(varying) < 2 or not family.schema.conditional:
        return int(np.argmin(columns.constant))
    levels = np.nanquantile(x[:, varying], np.linspace(0.05, 0.95, 9), axis=0, method="nearest")
    points = np.tile(_typical_row(columns, x), (len(varying), len(levels), 1))
    points[np.arange(len(varying)), :, varying] = levels.T
    rows = Data(points.reshape(-1, x.shape[1]))
    predictions = solution.at_point().draws().over_rows(family.expectation, rows, family)
    return int(varying[predictions.reshape(*points.shape[:2], -1).var(axis=1).sum(axis=1).argmax()])
