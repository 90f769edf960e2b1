"""What one column does to E[y], and how much each column matters."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit, logit

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam._util.parallel import blas_threads
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.observations import Data
from bayes_kfam.data.tables import TableLike, as_pandas_or_numpy, read_table, refuse_rows
from bayes_kfam.families.base import Family
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.integrated import IntegratedFamily
from bayes_kfam.kernels.base import active_columns, kernel_matrix
from bayes_kfam.kernels.groups import groups_in, memberships
from bayes_kfam.kernels.inputs import column_positions
from bayes_kfam.plots.style import BAND
from bayes_kfam.results.draws import Draws, sites_per_row
from bayes_kfam.results.page import cell
from bayes_kfam.results.solution import Solution

SHOWN_EFFECTS = 4
_GRID, _FEW_VALUES = 20, 12
_KERNEL_VALUES = 2e8  # that one call may evaluate
_FEWEST_ROWS, _MOST_ROWS, _IMPORTANCE_ROWS = 150, 5000, 500
_SAMPLED_DRAWS = 400  # where each has hyperparameters of its own
_JOINT_SITES = 2000
_HELD_VALUES = 10_000_000


def has_effects(family: Family) -> bool:
    return (
        family.schema.conditional
        and not family.schema.sequences
        and bool(family.schema.columns.names)
    )


def effect(fit: Solution, column: str | int, at: TableLike | None) -> xr.DataArray:
    columns, data, rng = _columns(fit), fit.problem.data, np.random.default_rng([fit.seed, 5])
    position, *others = column_positions(column, columns.names) or [0, 0]
    if others:
        raise ValueError(f"effect takes one column, among {quoted(columns.names)}.")
    name = columns.names[position]
    if columns.constant[position]:
        raise ValueError(f"The fit learned nothing of {name!r}, which is constant or was left out.")
    values, labels = _default_values(fit, position) if at is None else _given(fit, position, at)
    fit, rows = _affordable(fit, len(values), _MOST_ROWS)
    some, draws = data.take(rows), replace(fit.draws(), seed=None)
    moved = [_with_column(some, position, value) for value in values]
    shares = _row_shares(fit, some, position, len(draws), rng)
    means = [
        np.einsum("di,di...->d...", shares, expected)
        for expected in _expectations(fit, draws, moved, rng)
    ]
    stacked = np.stack(means, axis=1)
    if len(some) < len(data):  # this removes most of the subsample's error
        whole, part = _fitted_mean(fit, data), _fitted_mean(fit, some)
        if fit.schema.has_classes:  # as odds, so that they stay probabilities
            stacked *= whole / part
            stacked /= stacked.sum(axis=-1, keepdims=True)
        elif fit.schema.class_coords:  # each label has its own odds
            stacked = expit(logit(stacked) + logit(whole) - logit(part))
        else:
            stacked += whole - part
    # A column may be named as one of the other dimensions is.
    dim = f"{name} value" if name in ("chain", "draw", *fit.schema.class_coords) else name
    coords = {dim: labels} | fit.schema.class_coords
    return fit.with_draw_dims(stacked, coords, rows=()).rename("effect")


def importance(fit: Solution) -> pd.DataFrame:
    columns, rng = _columns(fit), np.random.default_rng([fit.seed, 6])
    used = np.flatnonzero(~columns.constant).tolist()
    fit, rows = _affordable(fit.thinned(_SAMPLED_DRAWS), len(used) + 1, _IMPORTANCE_ROWS)
    x = fit.problem.data.x
    # With no exposure or trials, whose own variation is no column's doing.
    some = Data(x[np.resize(rows, max(len(rows), _FEWEST_ROWS))])
    draws, family = replace(fit.draws(), seed=None), fit.family
    donors = x[np.resize(rng.permutation(len(x)), len(some))]
    stacked = np.vstack([some.x, *(_with_column(some, i, donors[:, i]).x for i in used)])
    expected = draws.over_rows(family.expectation, Data(stacked), family)
    base, *others = np.split(expected, len(used) + 1, axis=1)
    sizes = np.zeros((len(draws), x.shape[1]))
    for i, moved in zip(used, others, strict=True):
        squares = (moved - base) ** 2
        squares = squares.sum(axis=-1) / 2 if fit.schema.has_classes else squares
        sizes[:, i] = np.sqrt(squares.reshape(len(draws), -1).mean(axis=1) / 2)
    ends = np.quantile(sizes, [(1 - BAND) / 2, (1 + BAND) / 2], axis=0)
    low, high = ends if fit.method != "map" else np.full_like(ends, np.nan)
    index = pd.Index(columns.names, name="column")
    table = pd.DataFrame({"mean": sizes.mean(axis=0), "low": low, "high": high}, index)
    return table[np.array(columns.kinds) != "identifier"].sort_values(
        "mean", ascending=False, kind="stable"
    )


def effect_table(draws: xr.DataArray) -> pd.DataFrame:
    """A few of an effect's values, with their means and any intervals."""
    lead = [dim for dim in ("chain", "draw") if dim in draws.dims]
    dim = draws.dims[len(lead)]
    if draws.sizes[dim] > _FEW_VALUES:
        draws = draws.isel({dim: spread_indices(draws.sizes[dim], 6)})
    if draws.sizes.get("class") == 2:
        draws = draws.isel({"class": [1]})
    parts = {"mean": draws.mean(lead)}
    if lead:
        parts["low"], parts["high"] = draws.quantile([(1 - BAND) / 2, (1 + BAND) / 2], lead)
    table = pd.DataFrame({name: part.to_series() for name, part in parts.items()})
    return table.rename(index=lambda label: cell(label) if isinstance(label, float) else label)


def _columns(fit: Solution) -> Columns:
    if not has_effects(fit.family):
        raise ValueError(f"The {fit.family.name} family has no response at single rows to explain.")
    return fit.schema.columns


def _default_values(fit: Solution, position: int) -> tuple[Array, pd.Index]:
    """In model units and as labels: the levels, a few distinct numbers, or a grid."""
    columns, x = fit.schema.columns.select(position), fit.problem.data.x[:, position]
    values = np.unique(x[~np.isnan(x)])
    if len(values) > _FEW_VALUES and not columns.levels_of(0):
        low, high = np.nanquantile(x, [0.02, 0.98])
        low, high = (low, high) if low < high else (values[0], values[-1])
        values = np.linspace(low, high, _GRID)
    labels = columns.to_frame(values[:, None]).iloc[:, 0]
    if columns.kinds[0] == "number":  # less the rounding that scaling leaves
        labels = labels.round(9 - int(np.log10(np.ptp(labels) or 1.0)))
        labels = labels.astype(bool) if columns.levels_of(0) else labels
    elif columns.kinds[0] == "category":
        labels = labels.fillna("(missing)")
    return values, pd.Index(labels.tolist())


def _given(fit: Solution, position: int, at: TableLike) -> tuple[Array, pd.Index]:
    columns = fit.schema.columns.select(position)
    labels = pd.Index([at] if np.ndim(as_pandas_or_numpy(at)) == 0 else as_pandas_or_numpy(at))
    table = read_table(pd.Series(labels, name=columns.names[0]), "at", allow_nan=True, text=True)
    values = columns.encode(table, "at")[:, 0]
    if fit.schema.missing != "keep" or columns.categories[0]:
        refuse_rows(np.isnan(values), "at", "missing value(s)")
    return values, labels.rename(None)


def _affordable(fit: Solution, passes: int, most_rows: int) -> tuple[Solution, Array]:
    """The draws to use, and the training rows."""
    problem, runs = fit.problem, 1
    per_row = passes * sites_per_row(fit.family, problem.data, 20)
    per_row *= sum(term.rank for term in problem.terms)
    if fit.method == "mcmc" and problem.hyperparameters:
        if len(fit.draws()) * per_row * len(problem.data) > _KERNEL_VALUES:
            fit = fit.thinned(_SAMPLED_DRAWS)
        runs = len(fit.draws())
    # Where the draws share their features, the products with the weights are the work.
    work = per_row * (runs + len(fit.draws()) / 200)
    count = int(np.clip(_KERNEL_VALUES / work, _FEWEST_ROWS, most_rows))
    return fit, np.sort(np.random.default_rng(0).permutation(len(problem.data))[:count])


def _with_column(data: Data, position: int, values: Array | float) -> Data:
    x = data.x.copy()
    x[:, position] = values
    return Data(x, exposure=data.exposure, trials=data.trials)


def _fitted_mean(fit: Solution, data: Data) -> Array:
    rows = Data(data.x, exposure=data.exposure, trials=data.trials)
    fitted = fit.at_point().draws().over_rows(fit.family.expectation, rows, fit.family)[0]
    return np.average(fitted, axis=0, weights=data.weights)


def _row_shares(
    fit: Solution, data: Data, position: int, draws: int, rng: np.random.Generator
) -> Array:
    """The weights (draws, rows) of the average.

    Groups are a sample from a population, which each draw weights afresh: the Bayesian bootstrap.
    """
    shares = np.tile(np.ones(len(data)) if data.weights is None else data.weights, (draws, 1))
    groups = [group for term in fit.problem.terms for group in groups_in(term.kernel)]
    everyone = np.arange(data.x.shape[1])[None]
    by_columns = {tuple(active_columns(group, everyone)[0]): group for group in groups}
    for own, group in by_columns.items():
        if position not in own and fit.method != "map":
            members = memberships(group, data.x)
            shares *= rng.exponential(size=(draws, members.max() + 1))[:, members]
    return shares / shares.sum(axis=1, keepdims=True)


def _expectations(
    fit: Solution, draws: Draws, moved: list[Data], rng: np.random.Generator
) -> Iterator[Array]:
    """E[y] (draws, rows, ...) at each set of rows, with the variance that the basis leaves out.

    A fit's own draws restore it as if it were the same at all rows, which would make an average
    too uncertain, and a difference too certain.
    """
    family = fit.family
    bounded = family.outside_domain([np.zeros((1, width)) for width in fit.problem.widths])
    if fit.method == "map" or isinstance(family, IntegratedFamily) or bounded is not None:
        yield from (fit.draws().over_rows(family.expectation, rows, family) for rows in moved)
        return
    residuals = [_residuals(fit, draws, i, moved, rng) for i in range(len(fit.problem.terms))]
    for level, (rows, theta) in enumerate(zip(moved, _thetas(draws, moved), strict=True)):
        for part, (shared, own) in zip(theta, residuals, strict=True):
            scatter = rng.standard_normal(part.shape) if own[level] > 1e-3 else np.zeros(part.shape)
            part += shared[:, level, None] + own[level] * (scatter - scatter.mean(1, keepdims=True))
        yield family.expectation(theta, rows)


def _thetas(draws: Draws, moved: list[Data]) -> Iterator[Latents]:
    """Several sets at a time, since each pass pays for each draw's hyperparameters."""
    step = max(_HELD_VALUES // (len(draws) * len(moved[0]) * sum(draws.problem.widths)), 1)
    for start in range(0, len(moved), step):
        some = moved[start : start + step]
        with blas_threads(1 if len(list(draws.runs())) > 1 else None):
            sites = np.vstack([rows.x for rows in some])
            theta = draws.theta(sites, draws.problem.family, lambda _: None)
        parts = (
            [part] * len(some) if term.latent.shared else np.split(part, len(some), 1)
            for term, part in zip(draws.problem.terms, theta, strict=True)
        )
        yield from map(list, zip(*parts, strict=True))


def _residuals(
    fit: Solution, draws: Draws, number: int, moved: list[Data], rng: np.random.Generator
) -> tuple[Array, Array]:
    """Joint draws (draws, sets, width) of the residual's mean over each set, and its own sd."""
    bound, count = fit.problem.bind(fit.point_values)[number], len(moved)
    shape = len(draws), count, bound.term.latent.width
    if bound.term.kernel is None:
        return np.zeros(shape), np.zeros(count)
    rows = spread_indices(len(moved[0]), max(_JOINT_SITES // count, 4))
    sites = np.vstack([each.x[rows] for each in moved])
    features = bound.basis.features(sites)
    left = bound.sigma**2 * (
        kernel_matrix(bound.basis.kernel, sites, sites) - features @ features.T
    )
    blocks = left.reshape(count, len(rows), count, len(rows))
    same_row, size = np.einsum("aibi->ab", blocks) / len(rows), len(moved[0])
    other_rows = (blocks.mean(axis=(1, 3)) * len(rows) - same_row) / max(len(rows) - 1, 1)
    covariance = other_rows + (same_row - other_rows) / size
    variances, vectors = np.linalg.eigh(covariance)
    half = rng.standard_normal(((len(draws) + 1) // 2, *shape[1:]))
    shared = (vectors * np.sqrt(variances.clip(0))) @ np.concatenate([half, -half])[: len(draws)]
    return shared, np.sqrt(np.diagonal(same_row - covariance).clip(0))
