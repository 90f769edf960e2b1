"""Predictive checks: could the model have produced this data?"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, product
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import pearsonr

from bayes_kfam._util.arrays import Array, labelled
from bayes_kfam._util.arviz_notices import quiet_arviz
from bayes_kfam.checks import Check
from bayes_kfam.core.copies import independent_rows, left_out_weights
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import AmountsWithZeros, Counts, LabelSets, Numbers
from bayes_kfam.families.base import Family
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.point_process import PointProcess
from bayes_kfam.families.protocols import Likelihood, Predictive
from bayes_kfam.plots.predictive import UNIFORMITY_TEST, predictive_plot
from bayes_kfam.results.draws import affordable_rows
from bayes_kfam.results.page import Page, Reportable, cell
from bayes_kfam.results.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: The size of each simulated data set. More rows would show smaller faults, and take longer.
MOST_ROWS, MOST_SITES = 1000, 10_000
#: The tail probability at which a check warns. It is low, since there are several statistics.
SURPRISE = 0.01
#: Simulated data sets: enough to see that probability, and enough to measure it.
FEWEST_DRAWS, _DRAWS = 100, 2000
_MOST_COLUMNS = 8  # that get statistics of their own; each makes the limit stricter
_MEASURES: dict[str, Callable[..., Array]] = {
    "mean": np.mean,
    "sd": np.std,
    "minimum": np.min,
    "maximum": np.max,
}


def as_likelihood(family: Family) -> Likelihood:
    """The family, if it can simulate data. Otherwise it raises a ValueError that says why not."""
    if not isinstance(family, Likelihood):
        raise ValueError(
            f"The {family.name} loss is not a likelihood, so it simulates no data. Score it on "
            "held-out data with `compare`."
        )
    return family


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck(Reportable):
    """The data beside data sets simulated from the prior or the posterior, at up to 1,000 rows.

    Attributes
    ----------
    idata : xarray.DataTree
        For ArviZ's `plot_ppc_*` functions.
    table : pandas.DataFrame
        Statistics of the data, their quantiles in the simulations, and the probability
        of a value as far out.
    checks : tuple of Check
        Each warns at a probability under 1%, or less where there are many statistics.
    """

    idata: xr.DataTree
    table: pd.DataFrame
    checks: tuple[Check, ...]
    _family: Family
    _random_seed: int

    @classmethod
    def of(cls, idata: xr.DataTree, family: Family, seed: int) -> Self:
        """The check of the observed and simulated data in `idata`."""
        group = "prior_predictive" if "prior" in idata.children else "posterior_predictive"
        (observed,), (simulated,) = (idata[g].data_vars.values() for g in ("observed_data", group))
        data_sets = np.concatenate([[observed], simulated.to_numpy().reshape(-1, *observed.shape)])
        spreads = {}
        if "constant_data" in idata.children:
            x = idata["constant_data"].to_dataset()["x"].to_numpy()
            spreads = _spread_statistics(family, data_sets, x)
        rows = {}
        for name, values in (_statistics(family, data_sets) | spreads).items():
            value, draws = values[0], values[1:]
            below, above = (np.sum([draws <= value, draws >= value], axis=1) + 0.5) / (
                len(draws) + 1
            )
            # Errors of unusually even size are no fault.
            probability = above if name in spreads else min(1, 2 * below, 2 * above)
            rows[name] = [value, *np.quantile(draws, [0.05, 0.5, 0.95]), probability]
        columns = ["observed", "5%", "median", "95%", "tail probability"]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=columns)
        # Lower still for many statistics, but never below what this many draws can show.
        limit = max(min(SURPRISE, 5 * SURPRISE / len(table)), 1 / len(draws))
        odd = table.index[table["tail probability"] < limit]
        detail = f"the simulations rarely match the data's {', '.join(odd)}"
        if odd.empty:
            detail = f"none of {len(table)} has a tail probability under {limit:.2g}"
        checks = [Check("statistics", odd.empty, detail, convergence=False)]
        if "log_likelihood" in idata.children and observed.ndim == 1:
            idata = idata.copy()
            idata["loo_pit"], uniform = _loo_pit(idata, seed)
            checks.append(uniform)
        return cls(idata, table, tuple(checks), family, seed)

    @property
    def passed(self) -> bool:
        """Whether nothing in the data surprised the model. That does not prove the model right."""
        return all(check.passed for check in self.checks)

    def plot(self, *, ax: "Axes | None" = None) -> Array:
        """Draw the ArviZ plot that suits the family.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            For a plot with one panel.

        Returns
        -------
        numpy.ndarray of matplotlib.axes.Axes
        """
        return np.array(predictive_plot(self.idata, self._family.schema)[1](ax))

    @property
    def _source(self) -> str:
        return "prior" if "prior" in self.idata.children else "posterior"

    def _finding(self) -> str:
        opening = f"Data simulated from the {self._source} of the {self._family.name} model"
        if self.passed:
            verb = "spans" if self._source == "prior" else "looks like"
            return f"{opening} {verb} the real data."
        faults = "; ".join(check.detail for check in self.checks if not check.passed)
        return f"{opening} differs from the real data: {faults}."

    def __repr__(self) -> str:
        return f"{self._finding()}\n\n{self.table.to_string(float_format=cell)}"

    def _repr_page_(self) -> Page:
        caption, draw = predictive_plot(self.idata, self._family.schema)
        return Page(
            title=f"{self._source.capitalize()} predictive check: {self._family.name}",
            finding=self._finding(),
            tables=[("The data and the simulations", self.table)],
            figures=[(caption, lambda: draw(None)[0].figure)],
            checks=self.checks,
            random_seed=self._random_seed,
        )


def _statistics(family: Family, data_sets: Array) -> dict[str, Array]:
    """One value for each data set, by name."""
    if family.schema.has_classes:
        return _label_statistics(family.schema.class_coords["class"], data_sets)
    if isinstance(family.schema.response, LabelSets):
        return _label_set_statistics(family.schema.class_coords["node"], data_sets)
    if not family.schema.conditional:
        return _column_statistics(family, data_sets)
    named = {name: measure(data_sets, axis=1) for name, measure in _MEASURES.items()}
    return named | (
        {"share of zeros": (data_sets == 0).mean(axis=1)}
        if isinstance(family.schema.response, Counts | AmountsWithZeros)
        else {}
    )


def _label_statistics(classes: Array, data_sets: Array) -> dict[str, Array]:
    real = data_sets[0] >= 0  # −1 is padding, or an unlabelled position
    labels = data_sets[:, real]
    named = {f"share of {label}": (labels == k).mean(axis=1) for k, label in enumerate(classes)}
    if data_sets.ndim > 2 and (steps := real[:, 1:] & real[:, :-1]).any():
        switches = np.diff(data_sets, axis=-1)[:, steps] != 0
        named["share of steps that switch label"] = switches.mean(axis=1)
    return named


def _label_set_statistics(labels: list[str], data_sets: Array) -> dict[str, Array]:
    """Pairs show a missing edge, and the sets' sizes a dependence that is not pairwise."""
    named = {f"share of {label}": data_sets[..., i].mean(axis=1) for i, label in enumerate(labels)}
    for i, j in combinations(range(min(len(labels), _MOST_COLUMNS)), 2):
        agree = data_sets[..., i] == data_sets[..., j]
        named[f"agreement of {labels[i]} and {labels[j]}"] = agree.mean(axis=1)
    sizes = data_sets.sum(axis=-1)
    named["sd of the number of labels"] = sizes.std(axis=1)
    return named | {"share of rows with no label": (sizes == 0).mean(axis=1)}


def _column_statistics(family: Family, data_sets: Array) -> dict[str, Array]:
    columns, named = family.schema.columns, {}
    varying = np.flatnonzero(~columns.constant)[:_MOST_COLUMNS]
    # A window may end at the outermost events, which then say nothing about the fit.
    measures = ["mean", "sd"] if isinstance(family, PointProcess) else list(_MEASURES)
    for i, name in product(varying, measures):
        unit = ", in seconds" if "time" in columns.kinds[i] else ""
        named[f"{name} of {columns.names[i]}{unit}"] = _MEASURES[name](data_sets[..., i], axis=1)
    for i, j in combinations(varying, 2):
        correlation = pearsonr(data_sets[..., i], data_sets[..., j], axis=1).statistic
        named[f"correlation of {columns.names[i]} and {columns.names[j]}"] = correlation
    return named


def _spread_statistics(family: Family, data_sets: Array, x: Array) -> dict[str, Array]:
    """Whether the errors are larger than stated in some places and smaller in others.

    The places are a number's quarters, or a category's levels. Pooled checks such as LOO-PIT miss
    this, since the two faults cancel.
    """
    simulated, named = data_sets[1:], {}
    errors = (data_sets - simulated.mean(axis=0)) ** 2 / (simulated.var(axis=0) + 1e-300)
    columns = family.schema.columns
    for name, levels, column in zip(
        columns.names, columns.categories, x.T[:_MOST_COLUMNS], strict=False
    ):
        quarters = np.searchsorted(np.nanquantile(column, [0.25, 0.5, 0.75]), column)
        bins = np.unique(column if levels else quarters, return_inverse=True)[1]
        parts = [bins == k for k in np.flatnonzero(np.bincount(bins) >= max(5, len(bins) / 20))]
        if len(parts) > 1:
            sds = np.sqrt([errors[:, part].mean(axis=1) for part in parts])
            named[f"variation in error size along {name}"] = np.ptp(sds, axis=0)
    return named


def _loo_pit(idata: xr.DataTree, seed: int) -> tuple[xr.Dataset, Check]:
    """Each observation's rank among its leave-one-out predictions, and a test of uniformity.

    With S effective draws the rank is uniform on S + 1 cells, and is spread at random over its own
    cell and any that tie with it. So no value is 0 or 1, which the test would take for impossible.
    """
    from arviz_stats import loo
    from arviz_stats.base import array_stats

    with quiet_arviz(pareto_k=True):
        scores = loo(idata, pointwise=True)
    (observed,), (simulated,) = (
        idata[group].data_vars.values() for group in ("observed_data", "posterior_predictive")
    )
    draws, weights = ("chain", "draw"), np.exp(scores.log_weights)
    size = 1 / (weights**2).sum(draws)
    below, tied = (
        (weights * at).sum(draws) for at in (simulated < observed, simulated == observed)
    )
    # Its own stream: ties broken by the numbers that also simulated a user's X are not uniform.
    within = np.random.default_rng([seed, 4]).random(len(observed))
    pit = (below * size + within * (tied * size + 1)) / (size + 1)
    p_value = float(array_stats.uniformity_test(pit.to_numpy(), method=UNIFORMITY_TEST)[0])
    passed = p_value >= SURPRISE
    detail = (
        f"the ranks of left-out rows in their predictions are {'' if passed else 'not '}uniform "
        f"(p = {p_value:.2g})"
    )
    if rough := int((scores.pareto_k > scores.good_k).sum()):
        detail += f"; {rough} row(s) with a large Pareto k are left out only roughly"
    return pit.to_dataset(name=observed.name), Check("LOO-PIT", passed, detail, convergence=False)


def check_predictions(fit: Solution, seed: int) -> PredictiveCheck:
    """See `Fit.check_predictions`."""
    family, problem = as_likelihood(fit.family), fit.problem
    if len(fit.with_draws().draws()) < FEWEST_DRAWS:
        raise ValueError(f"A predictive check needs at least {FEWEST_DRAWS} draws. Raise `draws`.")
    fit, rng = fit.thinned(_DRAWS), np.random.default_rng([seed, 3])
    # The copies of a counted row each need a simulation of their own.
    stored = "posterior_predictive" in fit.idata.children and problem.data.weights is None
    size = affordable_rows(family, problem.data, MOST_ROWS, MOST_SITES)
    rows = independent_rows(problem, MOST_ROWS if stored else size)
    data = problem.data.take(rows)
    name, observed, extra = family.schema.observed(data)
    arrays = {"observed_data": labelled(observed, ("obs", *extra), extra)}
    if stored:
        for group in "posterior_predictive", "log_likelihood":
            arrays[group] = fit.idata[group].to_dataset()[name].isel(obs=rows)
    else:
        chunks = fit.draws(residual=False).chunks(data, family)
        parts = [(family.replicate(*chunk, rng), family.pointwise(*chunk)) for chunk in chunks]
        simulated, terms = (np.concatenate(each, axis=1) for each in zip(*parts, strict=True))
        arrays["posterior_predictive"] = fit.with_draw_dims(simulated, extra)
        arrays["log_likelihood"] = fit.with_draw_dims(terms * left_out_weights(problem)[rows], {})
    if data.censored is not None:
        arrays["observed_data"] = _completed(arrays, data.censored, rng)
    labels = rows if problem.data.weights is None else np.arange(len(rows))
    groups = {
        key: part.assign_coords(obs=labels).to_dataset(name=name) for key, part in arrays.items()
    }
    if isinstance(family.schema.response, Numbers):
        x = labelled(family.schema.columns.decode(data.x), ("obs", "column"), {"obs": labels})
        groups["constant_data"] = x.assign_coords(
            column=list(family.schema.columns.names)
        ).to_dataset(name="x")
    # ArviZ takes the efficiency of the draws from the posterior, and this is what LOO averages.
    total = groups["log_likelihood"][name].sum("obs")
    groups["posterior"] = total.to_dataset(name="total_log_likelihood")
    return PredictiveCheck.of(xr.DataTree.from_dict(groups), family, seed)


def _completed(
    arrays: dict[str, xr.DataArray], censored: Array, rng: np.random.Generator
) -> xr.DataArray:
    """The observations, with each lower bound replaced by one of its row's simulations above it.

    The simulated data sets are whole, so the real one must be too (Gelman and others 2005).
    """
    observed = arrays["observed_data"].to_numpy().copy()
    simulated = arrays["posterior_predictive"].to_numpy().reshape(-1, len(observed))
    for row in np.flatnonzero(censored):
        above = simulated[simulated[:, row] > observed[row], row]
        observed[row] = np.nextafter(rng.choice(above), np.inf) if len(above) else observed[row]
    return arrays["observed_data"].copy(data=observed)


def simulated_quantiles(
    family: Predictive, seed: int, theta: Latents, data: Data, levels: Array
) -> Array:
    """Quantiles (rows, levels) of y, for a family that can only be drawn from."""
    rng = np.random.default_rng([seed, 7])
    draws = [family.replicate(theta, data, rng) for _ in range(-(-2 * _DRAWS // len(theta[0])))]
    return np.quantile(np.concatenate(draws), levels, axis=0, method="inverted_cdf").T
