"""A fit in words and tables."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam.arrays import spread_indices
from bayes_kfam.priors import describe
from bayes_kfam.report.page import Page

if TYPE_CHECKING:
    from bayes_kfam.results.fit import Fit

METHOD_NAMES = {"map": "MAP", "laplace": "the Laplace approximation", "mcmc": "MCMC"}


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


def summarise(fit: "Fit", var_names: list[str] | None, **options: Any) -> pd.DataFrame:
    point = fit.idata["point_estimate"].to_dataset()
    posterior = xr.Dataset() if fit.method == "map" else fit.idata["posterior"].to_dataset()
    names = [var_names] if isinstance(var_names, str) else var_names or headline_names(fit)
    if not names:
        names = ["theta"]
        rows = spread_indices(point.sizes["obs"], 5)
        point, posterior = point.isel(obs=rows), posterior.isel(obs=rows, missing_dims="ignore")
    tables = []
    for name in names:
        if name not in point:
            raise ValueError(f"The fit has no variable {name!r}. It has {list(point.data_vars)}.")
        estimate = point[name]
        labels = pd.MultiIndex.from_product(
            [estimate[dim].to_numpy() for dim in estimate.dims] or [[""]]
        )
        index = [f"{name}[{', '.join(map(str, at))}]" if estimate.dims else name for at in labels]
        table = pd.DataFrame({"map": np.ravel(estimate)}, index=index)
        if name in posterior:
            from arviz_stats import summary

            defaults = {"round_to": "none", "kind": "all" if fit.method == "mcmc" else "stats"}
            draws = xr.DataTree.from_dict({"posterior": posterior[[name]]})
            table = table.join(pd.DataFrame(summary(draws, **defaults | options)).set_axis(index))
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
    rows["standardised"] = "yes" if fit.model.standardize else "no"
    return pd.DataFrame({"setting or prior": rows})


def fit_page(fit: "Fit") -> Page:
    figures = [("The data and the fit", lambda: fit.plot().figure)]
    if fit.method == "mcmc":
        from bayes_kfam.plots.diagnostics import diagnostic_figures

        figures += diagnostic_figures(fit.idata, headline_names(fit))
    return Page(
        title=f"Kernel model: {fit._problem.family.name}",
        finding=finding(fit),
        tables=[("The model and its priors", model_table(fit)), ("Estimates", fit.summary())],
        figures=figures,
        checks=fit.checks,
        random_seed=fit.random_seed,
    )
