"""Assemble a fit's DataTree, with the groups and names that ArviZ expects."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array, Coords, labelled
from bayes_kfam.core.problem import Problem
from bayes_kfam.data.observations import Data
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.protocols import Likelihood
from bayes_kfam.inference.point import PointEstimate
from bayes_kfam.results.draws import Draws

#: Per-row draws are stored up to this many numbers, and computed on demand beyond it.
STORED_VALUES = 8_000_000
_BLOCK_VALUES = 30_000  # about what a processor's cache holds


def build_tree(
    estimate: PointEstimate, posterior: xr.Dataset | None, statistics: xr.Dataset | None, seed: int
) -> xr.DataTree:
    """The groups of `Fit.idata`. `statistics` are the sampler's, so only MCMC has them."""
    problem = estimate.problem
    family, data, columns = problem.family, problem.data, problem.family.schema.columns
    name, observed, extra = family.schema.observed(data)
    point = _point_estimate(estimate)
    constants = family.schema.constants(data)
    groups = {
        "point_estimate": point,
        "observed_data": xr.Dataset({name: labelled(observed, ("obs", *extra), extra)}),
    }
    if constants:
        coords = {"column": list(columns.names)}
        groups["constant_data"] = xr.Dataset(
            {key: labelled(v, ("obs", "column")[: v.ndim], coords) for key, v in constants.items()}
        ).transpose(..., "obs")  # `az.plot_lm` draws along the last dimension
    if statistics is not None:
        groups["sample_stats"] = statistics.drop_attrs()
    if posterior is not None:
        names = [term.sites_name for term in problem.terms if term.sites_name in posterior]
        kept = [
            posterior[name].to_numpy().reshape(-1, *posterior[name].shape[2:]) for name in names
        ]
        groups["posterior"] = posterior = posterior.drop_vars(names).drop_attrs()
        count = posterior.sizes["chain"] * posterior.sizes["draw"]
        if count * max(point["theta"].size, observed.size) <= STORED_VALUES:
            chunks: Iterable[tuple[Latents, Data]] = [(kept, data)]
            if not kept:
                draws = Draws.read(problem, point, posterior)
                chunks = replace(draws, as_fitted=True).chunks(data, family)
            rows = _row_draws(problem, chunks, posterior.sizes["chain"], seed)
            for group, dataset in rows.items():
                groups[group] = groups[group].merge(dataset) if group in groups else dataset
        if statistics is not None and (priors := log_priors(problem, posterior)):
            groups["log_prior"] = priors
        if not isinstance(family, Likelihood):
            groups["posterior"].attrs["kind"] = "generalised posterior: the loss is no likelihood"
    tree = xr.DataTree.from_dict(groups)
    tree.attrs["bayes_kfam_version"] = version("bayes-kfam")
    return tree


def log_priors(problem: Problem, posterior: xr.Dataset) -> xr.Dataset:
    """Each draw's log prior density, for the priors that power scaling should vary.

    Those are the priors of the hyperparameters and the intercepts. A hyperparameter's density is
    that of its log, so that a power widens the prior and does not shift it.
    """
    terms = {}
    for free, _ in problem.hyperparameters:
        draws = posterior[free.name]
        terms[free.name] = draws.copy(data=free.prior.logpdf(draws.to_numpy())) + np.log(draws)
    for term in problem.terms:
        if term.intercept and not term.flat_intercept:
            draws, latent = posterior[term.intercept_name], term.latent
            z = (draws - latent.intercept_mean) / latent.intercept_sd
            terms[term.intercept_name] = -0.5 * z**2
        elif (conjugate := term.latent.law) is not None:
            values = posterior[term.intercept_name].to_numpy()
            values = conjugate.log_density(values.reshape(*values.shape[:2], -1))
            terms[term.intercept_name] = labelled(values, ("chain", "draw"), {})
    return xr.Dataset(terms)


def _point_estimate(estimate: PointEstimate) -> xr.Dataset:
    """The MAP's variables, θ at the training rows, and the representer coefficients α."""
    problem, mode = estimate.problem, estimate.mode
    family, data = problem.family, problem.data
    point = problem.variables(
        problem.named_values(estimate.values) | problem.named_weights(mode.weights)
    )
    dims = (data.site_dim, *family.theta_coords(data))
    point["theta"] = labelled(family.theta_at_rows(mode.theta, data), dims, problem.coords)
    bound = problem.bind(estimate.values)
    alpha = [
        b.sigma**2 * g
        for b, g in zip(bound, mode.gradient, strict=True)
        if not b.term.latent.shared
    ]
    if alpha:
        # Where g is an integral, its quadrature nodes carry coefficients as well as the rows.
        joined = family.mixed(alpha)[:, : point["theta"][0].size]  # less any dispersion
        dims = ("obs" if len(joined) == len(data) else "site", *dims[1:])
        point["alpha"] = labelled(joined if dims[1:] else joined[:, 0], dims, problem.coords)
    return point


def _in_blocks(function: Callable[..., Array], theta: Latents, *others: object) -> Array:
    """A few draws at a time, so that the function's temporary arrays stay in cache."""
    step = max(_BLOCK_VALUES // theta[0][0].size, 32)
    for start in range(0, len(theta[0]), step):
        block = function([part[start : start + step] for part in theta], *others)
        if not start:
            whole = np.empty((len(theta[0]), *block.shape[1:]), block.dtype)
        whole[start : start + step] = block
    return whole


def _row_draws(
    problem: Problem, chunks: Iterable[tuple[Latents, Data]], chains: int, seed: int
) -> dict[str, xr.Dataset]:
    """θ, the pointwise log likelihood and replicated data, from one pass over the draws."""
    family, data = problem.family, problem.data
    name, _, extra = family.schema.observed(data)
    rng = np.random.default_rng([seed, 1])
    parts: dict[tuple[str, str, tuple[str, ...]], list[Array]] = {}

    def keep(group: str, variable: str, coords: Coords, values: Array) -> None:
        parts.setdefault((group, variable, tuple(coords)), []).append(values)

    for theta, chunk in chunks:
        keep("posterior", "theta", family.theta_coords(data), family.theta_at_rows(theta, chunk))
        if isinstance(family, Likelihood):
            terms = _in_blocks(family.pointwise, theta, chunk)
            keep(
                "log_likelihood",
                name,
                {},
                terms if chunk.weights is None else terms * chunk.weights,
            )
            with suppress(NotImplementedError):  # a user's family need not have a sampler
                new = _in_blocks(family.replicate, theta, chunk, rng)
                keep("posterior_predictive", name, extra, new)
    groups = {}
    for (group, variable, dims), pieces in parts.items():
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        values = values.reshape(chains, -1, *values.shape[1:])
        rows = data.site_dim if group == "posterior" else "obs"
        array = labelled(values, ("chain", "draw", rows, *dims), problem.coords | extra)
        groups[group] = xr.Dataset({variable: array})
    return groups
