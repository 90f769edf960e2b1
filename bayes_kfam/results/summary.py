"""A fit in words and tables."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arrays import Array, scalars, spread_indices
from bayes_kfam._util.text import figure
from bayes_kfam.checks import Check
from bayes_kfam.core.problem import Problem
from bayes_kfam.data.responses import LabelSets
from bayes_kfam.data.weights import are_whole, representative_rows
from bayes_kfam.families.protocols import Likelihood
from bayes_kfam.kernels.names import with_column_names
from bayes_kfam.kernels.priors import describe
from bayes_kfam.plots.diagnostics import diagnostic_figures
from bayes_kfam.results.page import Page, cell
from bayes_kfam.results.predictive import FEWEST_DRAWS, check_predictions
from bayes_kfam.results.solution import Solution
from bayes_kfam.results.units import in_data_units
from bayes_kfam.storage.registry import with_attributes

METHOD_NAMES = {"map": "MAP", "laplace": "the Laplace approximation", "mcmc": "MCMC"}
#: Rows that the headline is worked out from: enough for a whole percent, and quick for a notebook.
_DESCRIBED_ROWS, _DESCRIBED_SETS = 5000, 500


def describe_rows(problem: Problem) -> str:
    """How much data was fitted, as "1,681 observations in 72 rows"."""
    if np.allclose(counts := problem.row_counts, 1):
        return f"{len(counts):,} observations"
    if problem.weight_scale == 1 and are_whole(counts):
        return f"{counts.sum():,.0f} observations in {len(counts):,} rows"
    return f"{len(counts):,} weighted rows"


def finding(problem: Problem, method: str, seconds: float, checks: Sequence[Check]) -> str:
    """What was fitted to what, and whether it converged."""
    family, data = problem.family, describe_rows(problem)
    text = (
        f"The {family.schema.family} model was fitted to {data} by "
        f"{METHOD_NAMES[method]} in {figure(seconds, 2)} s."
    )
    if problem.additions:
        text += f" The fit chose {', and '.join(problem.additions)}."
    if dropped := family.schema.dropped:
        text += f" Another {dropped:,} had missing values, and were dropped."
    if method == "map":
        text += " It is a point estimate, with no measure of its uncertainty."
    elif not isinstance(family, Likelihood):
        text += " The loss is not a likelihood, so this is a generalised (Gibbs) posterior."
    failed = [check.name for check in checks if not check.passed]
    if any(check.convergence and not check.passed for check in checks):
        return f"{text} It has NOT converged, so do not rely on it: see {', '.join(failed)}."
    return f"{text} It converged" + (
        f", with a warning on: {', '.join(failed)}." if failed else "."
    )


def headline_names(fit: Solution) -> list[str]:
    """The variables that a reader can interpret: all but the weights."""
    weights = [term.weights_name for term in fit.problem.terms]
    return [name for name in fit.problem.dims if name not in weights]


def summarise(
    fit: Solution, var_names: list[str] | None, options: Mapping[str, object]
) -> pd.DataFrame:
    """See `Fit.summary`."""
    drawn = xr.Dataset() if fit.method == "map" else fit.posterior
    point: Mapping[Hashable, xr.DataArray] | dict[str, xr.DataArray] = fit.point
    posterior: Mapping[Hashable, xr.DataArray] | dict[str, xr.DataArray] = drawn
    names = [var_names] if isinstance(var_names, str) else var_names
    if not names and (restated := in_data_units(fit.problem, fit.point)):
        point, posterior = restated, in_data_units(fit.problem, drawn)
        names = list(restated)
    elif not names:
        names, dim = ["theta"], fit.problem.data.site_dim
        rows = {dim: spread_indices(fit.point.sizes[dim], 5)}
        point, posterior = fit.point.isel(rows), drawn.isel(rows, missing_dims="ignore")
    if unknown := [name for name in names if name not in point]:
        raise ValueError(f"The fit has no variable {unknown[0]!r}. It has {list(point)}.")
    tables = []
    for name in names:
        table = pd.DataFrame({"map": scalars({name: point[name]}, [name])}, dtype=float)
        draws = posterior.get(name)
        if draws is not None and np.ptp(draws.to_numpy(), axis=(0, 1)).any():  # not held
            from arviz_stats import summary

            defaults = {"round_to": "none", "kind": "all" if fit.method == "mcmc" else "stats"}
            tree = xr.DataTree.from_dict({"posterior": draws.to_dataset(name="value")})
            statistics = pd.DataFrame(summary(tree, **{**defaults, **options}))
            table = table.join(statistics.set_axis(table.index))
        tables.append(table)
    table = pd.concat(tables)
    if fit.method == "laplace":  # its draws are independent, so R-hat and ESS would say nothing
        table = table.assign(mean=table.get("mean", table["map"]).fillna(table["map"]))  # if held
        table = table.drop(columns=["r_hat", "ess_bulk", "ess_tail"], errors="ignore")
    return table


def model_table(fit: Solution, standardize: bool) -> pd.DataFrame:
    """The family, the kernels and the priors, in words."""
    problem = fit.problem
    rows = {
        "family": repr(problem.family),
        "columns": ", ".join(problem.family.schema.columns.names),
    }
    for term in problem.terms:
        latent = term.latent
        if term.kernel is not None:
            rows[f"kernel{term.suffix}"] = repr(with_column_names(term.kernel, term.input_names))
        rows |= {name: describe(value) for name, value in term.scales.items()}
        if term.intercept:
            centre = f"{latent.intercept_mean:.3g}" if np.ndim(latent.intercept_mean) == 0 else "…"
            normal = f"Normal({centre}, {latent.intercept_sd:.3g})"
            rows[term.intercept_name] = "flat" if term.flat_intercept else normal
    rows["standardised"] = "no"
    if standardize:
        rows["standardised"] = "yes, so this table's length scales are in sds of the columns"
    return pd.DataFrame({"setting or prior": rows})


def main_result(fit: Solution) -> str:
    """What the point estimate says about the training rows."""
    problem = fit.problem
    family, names = problem.family, problem.family.schema.columns.names
    sets = isinstance(family.schema.response, LabelSets)
    data, most = problem.data, _DESCRIBED_SETS if sets else _DESCRIBED_ROWS
    if len(data) > most:
        rows = representative_rows(most, data.weights, *data.row_values)
        data = with_attributes(data.take(rows), weights=None)
    weights = np.ones(len(data.x)) if data.weights is None else data.site_weights
    mean = partial(np.average, axis=0, weights=weights)
    response = family.schema.response_name
    inputs = ", ".join(names) if len(names) <= 8 else f"{len(names)} columns"
    fitted = fit.at_point().draws().over_rows(family.expectation, data, family)[0]
    if sets:
        return _of_label_sets(inputs, fitted, data.y, mean)
    if family.schema.has_classes:
        known = mean(data.y >= 0)  # a sequence may have unlabelled positions
        right = mean(fitted.argmax(axis=-1) == data.y) / known
        commonest = max(mean(data.y == code) for code in range(fitted.shape[-1])) / known
        return (
            f"From {inputs}, the point estimate gets {response} right for {right:.0%} of "
            f"the training rows; always guessing the commonest class gets {commonest:.0%}. "
            "Expect less on new rows."
        )
    if family.schema.conditional:
        observed = family.schema.observed(data)[1]
        low, high = (f"{value:.4g}" for value in (fitted.min(), fitted.max()))
        text = f"Across the training values of {inputs}, the fitted mean of {response} "
        if np.ptp(observed) == 0 or low == high:
            return f"{text}is {low}."
        if data.censored is not None:  # its variance is unknown
            return f"{text}runs from {low} to {high}."
        explained = 1 - mean((observed - fitted) ** 2) / mean((observed - mean(observed)) ** 2)
        return f"{text}runs from {low} to {high}, and explains {explained:.0%} of its variance."
    if not isinstance(family, Likelihood):
        return (
            f"The point estimate marks {np.mean(fitted < 0.5):.0%} of the training rows as novel."
        )
    peak = family.schema.columns.to_frame(data.x[[fitted.argmax()]]).iloc[0].iloc[:8]
    place = ", ".join(f"{name} = {cell(value)}" for name, value in peak.items())
    return f"Among the training rows, the fit is highest at {place}."


def _of_label_sets(inputs: str, fitted: Array, y: Array, mean: Callable[[Array], Array]) -> str:
    if not inputs:
        return f"The labels' probabilities run from {fitted.min():.2g} to {fitted.max():.2g}."
    right, commonest = mean((fitted > 0.5) == y).mean(), mean((mean(y) > 0.5) == y).mean()
    return (
        f"From {inputs}, the point estimate gets {right:.0%} of the training labels right; always "
        f"guessing each label's commoner value gets {commonest:.0%}. Expect less on new rows."
    )


def with_diagnostics(fit: Solution, page: Page) -> Page:
    """The page with the predictive check and the sampler's plots, where the fit has them."""
    figures, checks = list(page.figures), list(page.checks)
    if "posterior_predictive" in fit.idata.children and len(fit.draws()) >= FEWEST_DRAWS:
        predictive = check_predictions(fit, fit.seed)._repr_page_()
        figures += predictive.figures
        checks += [replace(check, name=f"predictive {check.name}") for check in predictive.checks]
        if not all(check.passed for check in predictive.checks):
            page = replace(page, finding=f"{page.finding}\n\n{predictive.finding}")
    if fit.method == "mcmc":
        figures += diagnostic_figures(fit.idata, headline_names(fit))
    return replace(page, figures=figures, checks=checks)
