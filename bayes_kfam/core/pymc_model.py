"""The PyMC model of a problem. It is the definition that every solver is tested against."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from bayes_kfam._util.arrays import Tensor
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.terms import BoundTerm, Term

if TYPE_CHECKING:
    import pymc as pm


def build_model(problem: Problem, transforms: Mapping[str, object] | None = None) -> "pm.Model":
    """`transforms`, by variable name, change the space that a sampler sees and not the model."""
    import pymc as pm
    import pytensor.tensor as pt

    family, data = problem.family, problem.data
    with pm.Model(coords=problem.coords | family.schema.observed(data)[2]) as model:
        values = {free.name: free.to_pymc() for free, _ in problem.hyperparameters}
        theta = [
            _latent(term.bind(values, pt), problem, transforms or {}) for term in problem.terms
        ]
        dims = (data.site_dim, *family.theta_coords(data))
        pm.Deterministic("theta", family.theta_at_rows(theta, data, pt), dims=dims)
        observed = family.observe(theta, data)
        if data.weights is not None:
            terms = pm.logp(observed, family.schema.observed(data)[1])
            pm.Potential("row_weighting", ((data.weights - 1) * terms).sum())
    return model


def _latent(bound: BoundTerm, problem: Problem, transforms: Mapping[str, object]) -> Tensor:
    import pymc as pm
    import pytensor.tensor as pt

    term, latent = bound.term, bound.term.latent
    theta = bound.offset + pt.zeros((1 if latent.shared else len(problem.sites), latent.width))

    def options(name: str) -> dict[str, object]:
        return {"dims": problem.dims[name] or None, "default_transform": transforms.get(name)}

    if term.intercept:
        theta += _intercept(term, **options(term.intercept_name))
    if term.rank:
        weights = pm.Normal(term.weights_name, **options(term.weights_name))
        if (interpolator := term.interpolator(problem.sites)) is not None:
            at_pivots = bound.basis.symbolic_factor(pt) @ weights.T
            varying = pt.as_tensor(interpolator) @ at_pivots
        elif term.kernel_slots:
            varying = bound.basis.symbolic_features(problem.sites, pt) @ weights.T
        else:
            varying = pt.as_tensor(bound.basis.features(problem.sites)) @ weights.T
        theta += bound.sigma * (varying if latent.coords else varying[:, None])
    return theta


def _intercept(term: Term, **options: object) -> Tensor:
    import pymc as pm

    name, latent = term.intercept_name, term.latent
    prior = latent.intercept_mean, latent.intercept_sd
    if not term.flat_intercept and latent.start is None:
        return pm.Normal(name, *prior, **options)
    start = np.zeros([latent.width] * len(latent.coords))
    start += latent.intercept_mean if latent.start is None else latent.start
    # A support point and not an `initval`, which `pm.compute_log_likelihood` refuses.
    options["support_point"] = lambda variable, *_: variable.zeros_like() + start
    if term.flat_intercept:
        # Not quite flat: a hinge's slopes can cancel, and nutpie crashes on a gradient of zero.
        return pm.CustomDist(name, start, logp=lambda value, _: -1e-14 * value**2, **options)
    return pm.CustomDist(
        name, *prior, dist=lambda mean, sd, size: pm.Normal.dist(mean, sd, size=size), **options
    )
