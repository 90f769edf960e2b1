"""Prior sensitivity by power scaling, with no refit.

What gets scaled is what a user could have chosen otherwise: the priors on the hyperparameters and
the intercepts. The whitened weights' N(0, I) is left alone. It is part of the definition of a
Gaussian process, a power of it would only restate σ, and it would grow with the basis's rank.
"""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arrays import spread_indices
from bayes_kfam.results.arviz_notices import quiet_arviz
from bayes_kfam.results.fit import Fit
from bayes_kfam.results.summary import headline_names, scalars
from bayes_kfam.workflow.predictions import has_classes, training_draws

_DRAWS = 2000
_ROWS = 5


def log_priors(fit: Fit) -> xr.Dataset:
    """Hyperparameters' densities are those of their logs, so a power widens and does not shift."""
    problem, posterior = fit._problem, fit.idata["posterior"].to_dataset()
    terms = {}
    for free, _ in problem.hyperparameters:
        draws = posterior[free.name]
        terms[free.name] = draws.copy(data=free.prior.logpdf(draws.to_numpy())) + np.log(draws)
    for term in problem.terms:
        if term.intercept and not term.flat_intercept:
            draws, latent = posterior[term.intercept_name], term.latent
            z = (draws - latent.intercept_mean) / latent.intercept_sd
            terms[term.intercept_name] = -0.5 * z**2
    return xr.Dataset(terms)


def prior_sensitivity(fit: Fit, **options: Any) -> pd.DataFrame:
    from arviz_stats import psense_summary

    if fit.method != "mcmc":
        raise ValueError(
            "Prior sensitivity needs draws of the hyperparameters. Fit with method='mcmc'."
        )
    fit = fit._thinned(_DRAWS)
    priors, posterior = log_priors(fit), fit.idata["posterior"].to_dataset()
    has_conjugate_prior = bool(getattr(fit._problem.family, "prior_rows", None))
    if not (priors or has_conjugate_prior):
        raise ValueError(
            "This model has no prior to scale: it has no intercept with one, and its "
            "hyperparameters are fixed. Refit with other values to see what they change."
        )
    lead, shape = ("chain", "draw"), (posterior.sizes["chain"], posterior.sizes["draw"])
    log_likelihood, predictions = _likelihood_and_predictions(fit)
    if has_conjugate_prior:  # its imaginary rows are part of the family's objective
        real_rows = fit.log_likelihood().sum("obs").to_numpy().ravel()
        priors["conjugate"] = lead, (log_likelihood - real_rows).reshape(shape)
        log_likelihood = real_rows
    free = [each.name for each, _ in fit._problem.hyperparameters]
    targets = {f"log {name}": np.log(draws) for name, draws in scalars(posterior, free).items()}
    targets |= scalars(posterior, [name for name in headline_names(fit) if name not in free])
    targets |= predictions
    # One variable along positions, since a DataTree does not allow every label as a name.
    values = np.stack([np.reshape(draws, shape) for draws in targets.values()], axis=-1)
    coords = {dim: posterior[dim] for dim in lead}
    tree = xr.DataTree.from_dict(
        {
            "posterior": xr.Dataset(
                {"target": ((*lead, "entry"), values)}, coords | {"entry": range(len(targets))}
            ),
            "log_prior": priors,
            "log_likelihood": xr.Dataset({"all": (lead, log_likelihood.reshape(shape))}, coords),
        }
    )
    with quiet_arviz():
        return psense_summary(tree, **options).set_axis(list(targets))


def _likelihood_and_predictions(fit: Fit) -> tuple[Any, dict[str, Any]]:
    """The whole likelihood, which a point process's pointwise terms are not, and a few rows."""
    family, data = fit._family, fit._problem.data
    totals, kept = [], []
    for total, theta in training_draws(fit._draws()):
        expectation = family.expectation([part[None] for part in theta], data)[0]
        rows = spread_indices(len(expectation), _ROWS)
        totals.append(total)
        kept.append(expectation[rows].reshape(len(rows), -1))
    draws, predictions = np.array(kept), {}
    for i, row in enumerate(rows):
        column = draws[:, i].mean(axis=0).argmax() if has_classes(family) else 0
        predictions[f"prediction at row {row}"] = draws[:, i, column]
    return np.array(totals), predictions
