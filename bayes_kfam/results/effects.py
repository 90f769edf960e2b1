"""What a column does to E[y], and how much each column matters.

Both are averages over the training rows, with their weights. An effect is the partial dependence
function (Friedman 2001), mean over i of E[y | xᵢ with the column set to v]. An importance is the
root of the total effect of Sobol (2001), mean over i of the variance of that as v follows the
column's own distribution.

Where all rows would take too long, one is taken from each of many strata. The draws are then split
between several such samples, so that their intervals hold the sampling error too.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from bayes_kfam._util.arguments import check_number, quoted
from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.observations import Data
from bayes_kfam.data.tables import TableLike, as_pandas_or_numpy, read_table, refuse_rows
from bayes_kfam.data.weights import distinct_rows, expanded
from bayes_kfam.families.base import Family
from bayes_kfam.kernels.base import active_columns
from bayes_kfam.kernels.groups import groups_in, memberships
from bayes_kfam.kernels.inputs import ColumnChoice, column_positions
from bayes_kfam.plots.style import BAND
from bayes_kfam.results.draws import Draws, sites_per_row
from bayes_kfam.results.page import cell
from bayes_kfam.results.solution import Solution
from bayes_kfam.results.strata import Strata
from bayes_kfam.storage.registry import with_attributes

#: Values of one column, or of each of two by its name.
type At = TableLike | Mapping[str, TableLike] | None

_SHOWN_EFFECTS = 4  # in a report; more would each cost an effect's time
_GRID, _FEW_VALUES = 20, 12  # a column with more distinct values is shown on a grid of this size
_MAP_GRID = 60  # where two columns are all that there is, and so no rows are averaged over
#: What one call may evaluate: values of the kernel, and of θ. More would lessen the sampling error.
_KERNEL_VALUES, _THETA_VALUES = 1e8, 8e6
#: Whatever that costs, this many rows are evaluated in all, and this many for each value.
_FEWEST_EVALUATED, _FEWEST_STRATA = 3000, 24
_SAMPLES = 4  # more would show the sampling error better, and each needs features of its own
_SAMPLED_DRAWS = 400  # for an importance, and where each draw has hyperparameters of its own
_KRIGED = 200  # kernel values for one row of a sparse part
_VALUE_STRATA = 16  # of a column, for its importance


def has_effects(family: Family) -> bool:
    return (
        family.schema.conditional
        and not family.schema.sequences
        and bool(family.schema.columns.names)
    )


def shows_effects(family: Family, converged: bool) -> bool:
    """Whether the report and the command rank the columns, which takes two and a sound fit."""
    return converged and has_effects(family) and len(family.schema.columns.names) > 1


def leading_columns(ranked: pd.DataFrame) -> pd.Index:
    """The first few columns of an `importance` table that move the prediction at all."""
    return ranked.index[ranked["mean"] > 0][:_SHOWN_EFFECTS]


def effect_columns(fit: Solution, column: ColumnChoice) -> dict[str, int]:
    """The positions of an effect's one or two columns, by the names of their dimensions."""
    columns = _columns(fit)
    positions = column_positions(column, columns.names) or []
    if not 1 <= len(set(positions)) == len(positions) <= 2:
        raise ValueError(f"effect takes one column or two, among {quoted(columns.names)}.")
    for name in (columns.names[j] for j in positions if columns.constant[j]):
        raise ValueError(f"The fit learned nothing of {name!r}, which is constant or was left out.")
    # A column may be named as one of the other dimensions is.
    taken = "chain", "draw", *fit.schema.class_coords
    return {columns.names[j] + " value" * (columns.names[j] in taken): j for j in positions}


def effect(fit: Solution, column: ColumnChoice, at: At, **size: float | None) -> xr.DataArray:
    """See `Fit.effect`. `size` holds any exposure or trials."""
    dims, data = effect_columns(fit, column), _with_size(fit, size)
    positions, rows = list(dims.values()), _inputs(data)
    first, which = distinct_rows(_varied(rows, positions, np.zeros((1, len(dims)))))
    x, grid = rows[first], _MAP_GRID if len(dims) == 2 and len(first) == 1 else _GRID
    each = [
        _default_values(fit, j, grid) if given is None else _given(fit, j, given)
        for j, given in zip(positions, _for_each(fit, positions, at), strict=True)
    ]
    values = np.stack(np.meshgrid(*(own for own, _ in each), indexing="ij"), axis=-1)
    shape, values = values.shape[:-1], values.reshape(-1, len(dims))
    costly = _affordable_rows(fit, len(values)) < len(x) or len(values) > _GRID**2
    if costly and len(list(fit.draws().runs())) > 1:
        fit = fit.thinned(_SAMPLED_DRAWS)
    guess = _guess(fit, _varied(x, positions, values[[len(values) // 2]]))
    weights = np.bincount(which, data.weighted(_sizes(data)))
    strata = Strata.along(guess, weights, _affordable_rows(fit, len(values)))
    shares, rng = (
        _stratum_shares(fit, data, strata.labels[which], positions),
        np.random.default_rng(0),
    )
    means = np.zeros((len(shares), len(values), *map(len, fit.schema.class_coords.values())))
    for own, draws in _split(fit, strata.is_census):
        expected = _expectations(draws, _varied(x[strata.sample(rng)], positions, values))
        expected = expected.reshape(len(own), len(strata), *means.shape[1:])
        means[own] = np.einsum("di,di...->d...", shares[own], expected)
    coords = {dim: labels for dim, (_, labels) in zip(dims, each, strict=True)}
    means = means.reshape(len(means), *shape, *means.shape[2:])
    return fit.with_draw_dims(means, coords | fit.schema.class_coords, rows=()).rename("effect")


def _for_each(fit: Solution, positions: list[int], at: At) -> list[TableLike | None]:
    """The values that the user gave for each column, or None."""
    names = [fit.schema.columns.names[j] for j in positions]
    if isinstance(at, Mapping) and set(at) <= set(names):
        return [at.get(name) for name in names]
    if at is None or (len(names) == 1 and not isinstance(at, Mapping)):
        return [at] * len(names)
    raise ValueError(f"`at` must be a dict of values by column, for {quoted(names)}.")


def _with_size(fit: Solution, size: Mapping[str, float | None]) -> Data:
    """The training data, with one exposure or number of trials for all rows if that is given."""
    data = fit.problem.data
    for name, value in size.items():
        if value is not None:
            if name not in fit.schema.row_arguments:
                raise ValueError(f"The {fit.schema.family} family takes no {name}.")
            data = with_attributes(data, **{name: np.full(len(data), check_number(value, name))})
    return data


def _inputs(data: Data) -> Array:
    """x, and then any offset as a further column, since each row keeps its own."""
    return data.x if data.offset is None else np.column_stack([data.x, data.offset])


def importance(fit: Solution) -> pd.DataFrame:
    """See `Fit.importance`. The point estimate is evaluated at many rows, and draws at fewer."""
    columns, data, rng = _columns(fit), fit.problem.data, np.random.default_rng(0)
    fit, (first, which) = fit.thinned(_SAMPLED_DRAWS), distinct_rows(_inputs(data))
    x, weights = _inputs(data)[first], np.bincount(which, data.weights)
    guess, weights = _guess(fit, x), weights / weights.sum()
    values = {
        j: _value_strata(x[:, j], weights, guess if columns.categories[j] else None)
        for j in np.flatnonzero(~columns.constant).tolist()
    }
    passes = sum(len(strata) for _, strata in values.values()) or 1
    many = Strata.along(guess, weights, _affordable_rows(fit.at_point(), passes))
    x, most = x[many.sample(rng)], _affordable_rows(fit, passes)
    pilot = _variances(fit.at_point().draws(), dict.fromkeys(values, x), values, rng)
    few = {j: Strata.along(variances[0], many.totals, most) for j, variances in pilot.items()}
    sizes = np.zeros((len(fit.draws()), len(columns.names)))
    exact = all(strata.is_census for _, strata in values.values()) and len(x) <= most
    for own, draws in _split(fit, exact):
        rows = {j: x[strata.sample(rng)] for j, strata in few.items()}
        for j, variances in _variances(draws, rows, values, rng).items():
            sizes[own, j] = np.sqrt(variances @ few[j].totals)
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


def _default_values(fit: Solution, position: int, grid: int) -> tuple[Array, pd.Index]:
    """In model units and as labels: the levels, a few distinct numbers, or a grid."""
    columns, x = fit.schema.columns.select(position), fit.problem.data.x[:, position]
    values = np.unique(x[~np.isnan(x)])
    if len(values) > _FEW_VALUES and not columns.levels_of(0):
        low, high = np.nanquantile(expanded(x, fit.problem.data.weights), [0.02, 0.98])
        low, high = (low, high) if low < high else (values[0], values[-1])
        values = np.linspace(low, high, grid)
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


def _affordable_rows(fit: Solution, passes: int) -> int:
    """How many rows can be evaluated at each of `passes` values."""
    problem, draws = fit.problem, fit.draws()
    kernel_values = len(list(draws.runs())) * sum(
        term.rank + _KRIGED * len(term.sparse) for term in problem.terms
    )
    sites = min(_KERNEL_VALUES / kernel_values, _THETA_VALUES / len(draws))
    rows = max(sites / sites_per_row(fit.family, problem.data, 20), _FEWEST_EVALUATED)
    return max(int(rows / passes), _FEWEST_STRATA)


def _split(fit: Solution, exact: bool) -> Iterator[tuple[Array, Draws]]:
    """The positions of the draws for each sample of rows, and those draws."""
    draws = fit.draws(joint=True)
    # The second half of Laplace's draws mirrors the first, and each pair stays together.
    sample = np.arange(len(draws)) % -(-len(draws) // 2) % (1 if exact else _SAMPLES)
    for number in np.unique(sample).tolist():
        own, seed = np.flatnonzero(sample == number), draws.seed
        yield own, replace(draws.take(own), seed=None if seed is None else seed + number)


def _varied(x: Array, positions: list[int], values: Array) -> Array:
    """Each row in turn at each of the `values` (..., count, columns), which may differ by row."""
    rows = np.repeat(x[:, None], values.shape[-2], axis=1)
    rows[..., positions] = values
    return rows.reshape(-1, x.shape[1])


def _expectations(draws: Draws, x: Array) -> Array:
    """E[y] (draws, rows, ...) for a unit of exposure. A row's variants stay side by side."""
    family, offset = draws.problem.family, draws.problem.data.offset
    data = Data(x) if offset is None else Data(x[:, :-1], offset=x[:, -1])
    return np.concatenate([family.expectation(*c) for c in draws.chunks(data, family)], axis=1)


def _guess(fit: Solution, x: Array) -> Array:
    """The point estimate's E[y] or, if that is a vector, the row's place in a k-d tree of those."""
    expected = _expectations(fit.at_point().draws(), x).reshape(len(x), -1)
    expected = expected[:, 1:] if fit.schema.has_classes else expected  # they sum to 1
    if expected.shape[1] == 1:
        return expected[:, 0]
    return np.argsort(KDTree(expected, leafsize=2).indices).astype(float)


def _sizes(data: Data) -> Array:
    """The rows' exposures or trials, to which E[y] is proportional."""
    sizes = data.trials if data.exposure is None else data.exposure
    return np.ones(len(data)) if sizes is None else sizes


def _stratum_shares(fit: Solution, data: Data, strata: Array, positions: list[int]) -> Array:
    """The factors (draws, strata) of the average, given each training row's stratum.

    Groups are a sample from a population, which each draw weights afresh: the Bayesian bootstrap
    (Rubin 1981).
    """
    rng = np.random.default_rng([fit.seed, 5])
    groups = [group for term in fit.problem.terms for group in groups_in(term.kernel)]
    everyone = np.arange(data.x.shape[1])[None]
    by_columns = {tuple(active_columns(group, everyone)[0]): group for group in groups}
    members = [
        memberships(group, data.x)
        for own, group in by_columns.items()
        if not set(positions) & set(own) and fit.method != "map"
    ]
    count, sizes, shares = len(fit.draws()), _sizes(data), []
    for _ in range(count if members else 1):
        weights = data.weighted(np.ones(len(data)))
        for each in members:
            weights = weights * rng.exponential(size=each.max() + 1)[each]
        shares.append(np.bincount(strata, weights * sizes) / weights.sum())
    return np.broadcast_to(shares, (count, len(shares[0])))


def _value_strata(column: Array, weights: Array, guess: Array | None) -> tuple[Array, Strata]:
    """A column's distinct values, in strata by their size or by their rows' mean `guess`."""
    values, which = np.unique(column, return_inverse=True)
    totals = np.bincount(which, weights)
    if guess is None:
        key = np.nan_to_num(values, nan=2 * np.nanmin(values) - np.nanmax(values))
    else:
        key = np.bincount(which, weights * guess) / totals
    return values, Strata.along(key, totals, _VALUE_STRATA)


def _variances(
    draws: Draws,
    rows: dict[int, Array],
    values: dict[int, tuple[Array, Strata]],
    rng: np.random.Generator,
) -> dict[int, Array]:
    """For each column, the variance (draws, its rows) of E[y] as it runs through its values."""
    if not rows:
        return {}
    moved = [
        _varied(x, [j], values[j][0][values[j][1].sample(rng, len(x))][..., None])
        for j, x in rows.items()
    ]
    ends = np.cumsum([len(each) for each in moved])[:-1]
    variances, classes = {}, draws.problem.family.schema.has_classes
    for j, part in zip(
        rows, np.split(_expectations(draws, np.vstack(moved)), ends, 1), strict=True
    ):
        shares = values[j][1].totals
        part = part.reshape(len(draws), len(rows[j]), len(shares), -1).swapaxes(2, 3)
        each = (part - (part @ shares)[..., None]) ** 2 @ shares
        variances[j] = each.sum(axis=-1) / 2 if classes else each.mean(axis=-1)
    return variances
