"""Draws from any PyMC model, as it is written. Importing this is slow."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pymc.initial_point import make_initial_point_fn
from pymc.pytensorf import compile as compile_graph
from pytensor.graph import ancestors, graph_replace

from bayes_kfam._util.arrays import Array, numbered, spread_indices
from bayes_kfam._util.parallel import blas_threads
from bayes_kfam.checks import Check
from bayes_kfam.inference.chains import Chains
from bayes_kfam.inference.diagnostics import (
    COARSE_FOR_DRAWS,
    SamplerOutput,
    basis_check,
)
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.inference.sampler.choice import choose_sampler, first_states
from bayes_kfam.inference.sampler.expansions import Expansions
from bayes_kfam.inference.sampler.model_modes import find_modes
from bayes_kfam.inference.sampler.model_space import ModelSpace, UnsuitedModel, terms_of
from bayes_kfam.inference.sampler.record import Record
from bayes_kfam.inference.time_estimate import TimeEstimate

#: The options of `pm.sample` that our own sampler honours too.
_SHARED_OPTIONS = {"cores", "initvals", "quiet", "target_accept", "var_names"}
#: The most terms of the log likelihood that are kept, at 8 bytes each.
_SCORED_VALUES = 50_000_000


class ModelRun:
    """MCMC for a PyMC model: by our own chains if it suits them, and by `pm.sample` if not.

    Parameters
    ----------
    model : pymc.Model
    sampling : RunOptions
    options : mapping
        Further arguments of `pm.sample`.
    starts : sequence of mappings
        Values of some variables, near which the posterior may have modes.
    """

    def __init__(
        self,
        model: pm.Model,
        sampling: RunOptions,
        options: Mapping[str, Any],
        starts: Sequence[Mapping[str, Array]] = (),
    ) -> None:
        if not model.free_RVs:
            raise ValueError("The model has no free variable to sample.")
        self.model, self.sampling, self.options = model, sampling, options
        self._chains: Chains | None = None
        if sampling.sampler == "transport" and set(options) <= _SHARED_OPTIONS:
            with suppress(UnsuitedModel, np.linalg.LinAlgError):
                self._chains = _own_chains(model, sampling, options, starts)

    def warm_up(self) -> Iterator[dict[str, Array]]:
        """As `Chains.warm_up`, with the draws by name. If it is not called, `sample` calls it.

        It does nothing for chains that are warm, or for `pm.sample`, which has its own warm-up.
        """
        if self._chains is None or self._chains.states[0].iterations:
            return
        space = cast(ModelSpace, self._chains.sampler.space)
        try:
            yield from map(space.hyperparameters, self._chains.warm_up())
        except np.linalg.LinAlgError:
            self._chains = None

    def sample(self, nuts_tune: int, scored: bool = False) -> tuple[xr.DataTree, list[Check]]:
        """Draw from the posterior.

        Parameters
        ----------
        nuts_tune : int
            The warm-up's length for `pm.sample`.
        scored : bool
            Whether to add the pointwise log likelihood, unless it is too large to keep.

        Returns
        -------
        xarray.DataTree
            With the groups that `pm.sample` gives.
        list of Check
            Of convergence. Nothing has warned of them.
        """
        size = sum(np.size(values) for values in find_observations(self.model).values())
        scored = scored and 0 < size * self.sampling.chains * self.sampling.draws <= _SCORED_VALUES
        deque(self.warm_up(), 0)
        if self._chains is None:
            return self._by_pymc(nuts_tune, scored)
        return self._by_own_chains(self._chains, scored)

    def _by_pymc(self, tune: int, scored: bool) -> tuple[xr.DataTree, list[Check]]:
        model, sampling = self.model, self.sampling
        tree = pm.sample(
            sampling.draws,
            tune=tune,
            chains=sampling.chains,
            model=model,
            random_seed=sampling.seed,
            progressbar=sampling.progressbar,
            **{"compute_convergence_checks": False, **self.options},
        )
        whole = all(variable.name in tree["posterior"] for variable in model.free_RVs)
        if scored and whole and "log_likelihood" not in tree.children:
            pm.compute_log_likelihood(tree, model=model, progressbar=False)
        drawn = tree["posterior"].to_dataset(), tree["sample_stats"].to_dataset()
        return tree, SamplerOutput(*drawn, partial(_moving, model)).checks

    def _by_own_chains(self, chains: Chains, scored: bool) -> tuple[xr.DataTree, list[Check]]:
        model, space = self.model, cast(ModelSpace, chains.sampler.space)
        every = [v.name for v in model.free_RVs + model.deterministics]
        names = self.options.get("var_names") or every
        coords, dims = coords_and_dims_for_inferencedata(model)
        labelled = partial(dict_to_dataset, coords=coords, inference_library=pm)
        observed = [variable.name for variable in model.observed_RVs] * scored
        evaluate = space.variables(names, scored)

        def name(kept: Record) -> xr.Dataset:
            leading = kept.u.shape[:2]
            rows = [
                evaluate(kept.points[i], kept.u[i], kept.weights[i]) for i in np.ndindex(leading)
            ]
            columns = zip([*names, *observed], map(np.array, zip(*rows, strict=True)), strict=True)
            named = {key: each.reshape(*leading, *each.shape[1:]) for key, each in columns}
            # A row of a multivariate observation has one term, and so one dimension fewer.
            own: dict[Hashable, Sequence[Hashable]] = {
                key: list(dims[key])[: named[key].ndim - 2] for key in named if key in dims
            }
            return numbered(labelled(named, dims=own))

        samples = chains.sample(name, lambda drawn: _moving(model, drawn[names]))
        groups = {"posterior": samples.posterior[names], "sample_stats": samples.statistics}
        groups |= {"log_likelihood": samples.posterior[observed]} if observed else {}
        fixed = {"observed_data": find_observations(model), "constant_data": find_constants(model)}
        groups |= {
            key: labelled(values, dims=dims, sample_dims=[])
            for key, values in fixed.items()
            if values
        }
        return xr.DataTree.from_dict(groups), samples.checks


def _own_chains(
    model: pm.Model,
    sampling: RunOptions,
    options: Mapping[str, Any],
    starts: Sequence[Mapping[str, Array]],
) -> Chains:
    """The default sampler's chains before their warm-up. It may raise `UnsuitedModel`."""
    if not terms_of(model) or not isinstance(initial := options.get("initvals") or {}, dict):
        raise UnsuitedModel
    timer = TimeEstimate("pymc", sampling.progressbar)
    points = [
        make_initial_point_fn(model=model, overrides={**start, **initial})(sampling.seed)
        for start in starts or [{}]
    ]
    space = ModelSpace(model, points[0])
    others = space.rest.flat(points[0])
    weights = np.append(np.zeros(len(space.precision) - len(others)), others)
    with blas_threads(1):
        modes = find_modes(space, [space.outer.flat(point) for point in points], weights)
        sampler = choose_sampler(space, *modes)
    for approximation, start in zip(sampler.approximations, sampler.starts, strict=True):
        gram = cast(Expansions, approximation.main).at(space.prior(start.point), start.u[:0]).gram
        if np.any(np.diagonal(gram)[space.precision == 0] < 1e-200):
            raise UnsuitedModel  # a variable with no curvature to set its scale
    rngs = np.random.default_rng(sampling.seed).spawn(sampling.chains)
    states = first_states(sampler, rngs, options.get("target_accept"))
    return Chains(sampler, states, sampling, timer)


def _moving(model: pm.Model, posterior: xr.Dataset) -> xr.Dataset:
    """The entries that vary, and any free variable that never moved, which must fail its check."""
    watched: dict[object, tuple[tuple[str, ...], Array]] = {}
    continuous = {v.name for v in model.free_RVs if v.dtype.startswith("float")}
    for name, draws in posterior.data_vars.items():
        values = draws.to_numpy().reshape(*draws.shape[:2], -1).astype(float)
        moving = np.isfinite(values).all(axis=(0, 1)) & (np.ptp(values, axis=(0, 1)) > 0)
        kept = values if name in continuous and not moving.any() else values[..., moving]
        watched |= {name: (("chain", "draw", f"{name} entry"), kept)} if kept.size else {}
    return xr.Dataset(watched)


def basis_checks(model: pm.Model, posterior: xr.Dataset) -> dict[str, Check]:
    """Check the low-rank basis of each of this package's Gaussian processes in a PyMC model.

    Each is checked at the posterior 5% quantiles of its length scales, and the medians of the rest.

    Parameters
    ----------
    model : pm.Model
    posterior : xarray.Dataset
        Its draws. A process is skipped if they lack any of its hyperparameters.

    Returns
    -------
    dict[str, Check]
        By the name of the process's weights.
    """
    checks, draws = {}, posterior.stack(sample=("chain", "draw")).transpose("sample", ...)
    for node in terms_of(model):
        term, sites, graph = node.op.term, node.op.sites, node.inputs[2]
        above = set(ancestors([graph], blockers=model.free_RVs))
        variables = [v for v in model.free_RVs if v in above]
        if term.most_rank or any(v.name not in draws for v in variables):
            continue
        inputs = {v: v.type() for v in variables}
        (graph,) = graph_replace([graph], inputs, strict=False)
        evaluate = compile_graph([*inputs.values()], graph, mode="FAST_COMPILE")
        rows = spread_indices(draws.sizes["sample"], 200)
        columns = [draws[v.name].to_numpy()[rows] for v in variables]
        values = np.array([evaluate(*(each[i] for each in columns)) for i in range(len(rows))])
        short = term.is_lengthscale
        edge = np.where(short, np.quantile(values, 0.05, axis=0), np.median(values, axis=0))
        error = term.at(edge).basis.error(sites, term.reference) if term.rank else 0.0
        checks[str(node.inputs[1].name)] = basis_check(term.rank, error, COARSE_FOR_DRAWS)
    return checks
