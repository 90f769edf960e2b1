"""A fit in words and tables."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.kernels.priors import describe
from bayes_kfam.results.draws import Draws
from bayes_kfam.results.page import Page, cell

if TYPE_CHECKING:
    from bayes_kfam.results.fit import Fit

METHOD_NAMES = {"map": "MAP", "laplace": "the Laplace approximation", "mcmc": "MCMC"}
_DESCRIBED_ROWS = 5000


def finding(fit: "Fit") -> str:
    family = fit._problem.family
    text = (
        f"The {family.name} model was fitted to {len(fit._problem.data):,} observations by "
        f"{METHOD_NAMES[fit.method]} in {fit.seconds:.2g} s."
    )
    if fit.method == "map":
        text += " It is a point estimate, with no measure of its uncertainty."
    elif not family.normalised:
        text += " The loss is not a likelihood, so this is a generalised (Gibbs) posterior."
    failed = [check.name for check in fit.checks if not check.passed]
    if not fit.converged:
        return f"{text} It has NOT converged, so do not rely on it: see {', '.join(failed)}."
    return f"{text} It converged" + (
        f", with a warning on: {', '.join(failed)}." if failed else "."
    )


def headline_names(fit: "Fit") -> list[str]:
    """The variables that a reader can interpret: all but the weights."""
    weights = [term.weights_name for term in fit._problem.terms]
    return [name for name in fit._problem.dims if name not in weights]


def scalars(dataset: xr.Dataset, names: list[str]) -> dict[str, Array]:
    """Each entry of each variable under a label such as "intercept[Gentoo]", with its draws."""
    entries = {}
    for name in names:
        variable = dataset[name]
        lead = [dim for dim in ("chain", "draw") if dim in variable.dims]
        dims = [dim for dim in variable.dims if dim not in lead]
        values = variable.transpose(*dims, *lead).to_numpy()
        for at in np.ndindex(values.shape[: len(dims)]):
            labels = [str(variable[dim].to_numpy()[i]) for dim, i in zip(dims, at, strict=True)]
            entries[f"{name}[{', '.join(labels)}]" if dims else name] = values[at]
    return entries


def summarise(fit: "Fit", var_names: list[str] | None, **options: Any) -> pd.DataFrame:
    point = fit.idata["point_estimate"].to_dataset()
    posterior = xr.Dataset() if fit.method == "map" else fit.idata["posterior"].to_dataset()
    names = [var_names] if isinstance(var_names, str) else var_names or headline_names(fit)
    if not names:
        names = ["theta"]
        dim = fit._problem.family.theta_dim
        rows = {dim: spread_indices(point.sizes[dim], 5)}
        point, posterior = point.isel(rows), posterior.isel(rows, missing_dims="ignore")
    tables = []
    for name in names:
        if name not in point:
            raise ValueError(f"The fit has no variable {name!r}. It has {list(point.data_vars)}.")
        table = pd.DataFrame({"map": scalars(point, [name])}, dtype=float)
        if name in posterior:
            from arviz_stats import summary

            defaults = {"round_to": "none", "kind": "all" if fit.method == "mcmc" else "stats"}
            draws = xr.DataTree.from_dict({"posterior": posterior[[name]]})
            statistics = pd.DataFrame(summary(draws, **defaults | options))
            table = table.join(statistics.set_axis(table.index))
        tables.append(table)
    return pd.concat(tables)


def model_table(fit: "Fit") -> pd.DataFrame:
    problem = fit._problem
    rows = {"family": repr(problem.family), "columns": ", ".join(problem.family._columns.names)}
    for term in problem.terms:
        latent = term.latent
        if term.kernel is not None:
            rows[f"kernel{term.suffix}"] = repr(term.kernel)
        rows |= {name: describe(value) for name, value in term.scales.items()}
        if term.intercept:
            centre = f"{latent.intercept_mean:.3g}" if np.ndim(latent.intercept_mean) == 0 else "…"
            normal = f"Normal({centre}, {latent.intercept_sd:.3g})"
            rows[term.intercept_name] = "flat" if term.flat_intercept else normal
    rows["standardised"] = "no"
    if fit.model.standardize:
        rows["standardised"] = "yes, so length scales are in standard deviations of the columns"
    return pd.DataFrame({"setting or prior": rows})


def main_result(fit: "Fit") -> str:
    """What the point estimate says about the training rows."""
    problem = fit._problem
    family, names = problem.family, problem.family._columns.names
    data = problem.data.take(spread_indices(len(problem.data), _DESCRIBED_ROWS))
    inputs = ", ".join(names) if len(names) <= 8 else f"{len(names)} columns"
    point = Draws.read(problem, fit.idata["point_estimate"].to_dataset(), None)
    fitted = point.over_rows(family.expectation, data, family)[0]
    if "class" in family.expectation_coords():
        right = np.mean(fitted.argmax(axis=-1) == data.y)
        commonest = np.bincount(data.y).max() / len(data.y)
        return (
            f"From {inputs}, the point estimate gets {family._response} right for {right:.0%} of "
            f"the training rows; always guessing the commonest class gets {commonest:.0%}. "
            "Expect less on new rows."
        )
    if family.conditional:
        observed = family.observed(data)[1]
        low, high = (f"{value:.4g}" for value in (fitted.min(), fitted.max()))
        text = f"Across the training values of {inputs}, the fitted mean of {family._response} "
        if np.ptp(observed) == 0 or low == high:
            return f"{text}is {low}."
        explained = 1 - np.mean((observed - fitted) ** 2) / np.var(observed)
        return f"{text}runs from {low} to {high}, and explains {explained:.0%} of its variance."
    if not family.normalised:
        return (
            f"The point estimate marks {np.mean(fitted < 0.5):.0%} of the training rows as novel."
        )
    peak = family._columns.to_frame(data.x[[fitted.argmax()]]).iloc[0].iloc[:8]
    place = ", ".join(f"{name} = {cell(value)}" for name, value in peak.items())
    return f"Among the training rows, the fit is highest at {place}."


def fit_page(fit: "Fit") -> Page:
    """What is quick to say. `with_diagnostics` adds what a whole report has time for."""
    paragraphs = [main_result(fit), finding(fit)] if fit.converged else [finding(fit)]
    return Page(
        title=f"Kernel model: {fit._problem.family.name}",
        finding="\n\n".join(paragraphs),
        tables=[("The model and its priors", model_table(fit)), ("Estimates", fit.summary())],
        figures=[("The data and the fit.", lambda: fit.plot().figure)],
        checks=fit.checks,
        random_seed=fit.random_seed,
        expand=partial(with_diagnostics, fit),
    )


def with_diagnostics(fit: "Fit", page: Page) -> Page:
    from bayes_kfam.plots.diagnostics import diagnostic_figures
    from bayes_kfam.workflow.predictive import FEWEST_DRAWS

    figures, checks = list(page.figures), list(page.checks)
    if "posterior_predictive" in fit.idata.children and len(fit._draws()) >= FEWEST_DRAWS:
        predictive = fit.check_predictions()._repr_page_()
        figures += predictive.figures
        checks += [replace(check, name=f"predictive {check.name}") for check in predictive.checks]
        if not all(check.passed for check in predictive.checks):
            page = replace(page, finding=f"{page.finding}\n\n{predictive.finding}")
    if fit.method == "mcmc":
        figures += diagnostic_figures(fit.idata, headline_names(fit))
    return replace(page, figures=figures, checks=checks)
