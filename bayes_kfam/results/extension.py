"""Fits of a built model to which the user has added. Each use of it imports PyMC."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array, numbered, spread_indices
from bayes_kfam._util.interrupts import interruptible
from bayes_kfam.checks import Check
from bayes_kfam.core.budget import Budget
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import Latents, RowCurvature
from bayes_kfam.families.protocols import Likelihood
from bayes_kfam.inference.diagnostics import COARSE_FOR_DRAWS
from bayes_kfam.inference.gaussian import PseudoLikelihood
from bayes_kfam.inference.growing_basis import GrowingBasis
from bayes_kfam.inference.mode import Mode
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.inference.pipeline import Inference, checked, plan_for_any_sampler
from bayes_kfam.inference.point import PointEstimate
from bayes_kfam.inference.sampling_plan import SamplingPlan
from bayes_kfam.results.draws import Draws, training_draws
from bayes_kfam.results.tree import STORED_VALUES, build_tree
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    import pymc as pm

type Extend = Callable[["pm.Model"], object]


@stored("extension")
@dataclass(frozen=True, eq=False)
class Extension:
    """The names of what was added. The function is code, which a saved fit does not hold."""

    names: tuple[str, ...]

    @cached_property
    def function(self) -> Extend | None:
        return None

    def __getstate__(self) -> dict[str, object]:
        return {"names": self.names}


def extended_model(problem: Problem, extend: Extend) -> tuple["pm.Model", Extension]:
    import pymc as pm

    from bayes_kfam.core.pymc_model import build_model

    model = build_model(problem)
    before = set(model.named_vars)
    data = [variable.get_value() for variable in model.data_vars]
    with model:
        returned = extend(model)
    pairs = zip(model.data_vars, data, strict=False)
    if (isinstance(returned, pm.Model) and returned is not model) or not all(
        np.array_equal(variable.get_value(), old, equal_nan=True) for variable, old in pairs
    ):
        raise ValueError(
            "`extend` may only add to the model that it is given, or the fit's predictions would "
            "be of another. To sample a changed model, use `build` and `bk.sample`."
        )
    extension = Extension(tuple(name for name in model.named_vars if name not in before))
    vars(extension)["function"] = extend
    return model, extension


def infer_extended(
    problem: Problem, extend: Extend, budget: Budget, sampling: RunOptions
) -> tuple[Inference, xr.DataTree, Extension]:
    """As `infer`, by MCMC on the extended model. The DataTree also holds any data that it adds.

    An extension can move the length scales far from where the basis was made accurate. The model is
    then built again, with a larger one.
    """
    from bayes_kfam.inference.pymc_sampling import ModelRun

    plan = plan_for_any_sampler(problem, budget, sampling.progressbar)
    starts = [plan.problem.named_values(plan.problem.constrain(at)) for at in plan.mixture.centres]
    options: dict[str, object] = {}
    if sampling.sampler == "nuts" or not isinstance(problem.family, Likelihood):
        sampling = replace(sampling, sampler="nuts")
        options["target_accept"] = 0.95
    basis = GrowingBasis(plan)
    while True:
        model, extension = extended_model(basis.plan.with_basis, extend)
        names = [v.name for v in model.free_RVs + model.deterministics if v.name != "theta"]
        with interruptible():
            run = ModelRun(model, sampling, options | {"var_names": names}, starts)
            if any(basis.grows_for(_points(plan, drawn)) for drawn in run.warm_up()):
                continue
            tree, checks = run.sample(nuts_tune=2 * sampling.tune)
        posterior = numbered(tree["posterior"].to_dataset())[names]
        estimate = _centre(basis.plan.with_basis, posterior)
        if not basis.grows_after(posterior, estimate):
            break
    statistics = numbered(tree["sample_stats"].to_dataset())
    idata = build_tree(estimate, posterior, statistics, sampling.seed)
    idata["point_estimate"] = (
        idata["point_estimate"].to_dataset().drop_vars("alpha", errors="ignore")
    )
    for group in {"observed_data", "constant_data"} & set(tree.children):
        own = idata[group].to_dataset() if group in idata.children else xr.Dataset()
        added = tree[group].to_dataset()[[n for n in extension.names if n in tree[group]]]
        idata[group] = own.merge(added.drop_attrs())
    inference = Inference(estimate, checks, posterior, statistics)
    return checked(inference, budget, COARSE_FOR_DRAWS), idata, extension


def _points(plan: SamplingPlan, drawn: Mapping[str, Array]) -> Array:
    """Draws (n, η), from those by name. A hyperparameter that has none is at its mode."""
    problem, count = plan.problem, max(map(len, drawn.values()), default=1)
    at_mode = problem.named_values(np.tile(plan.served[0], (count, 1)))
    values = problem.flat_values({**at_mode, **drawn}, count)
    return np.array([problem.unconstrain(each) for each in values])


def _centre(problem: Problem, posterior: xr.Dataset) -> PointEstimate:
    """The median hyperparameters, with the weights that there give θ its posterior mean."""
    size = posterior.sizes["chain"] * posterior.sizes["draw"]
    values, weights = problem.flat_values(posterior, size), problem.flat_weights(posterior, size)
    count = int(np.clip(STORED_VALUES // len(problem.sites), 200, 4000))
    some, median = spread_indices(len(values), count), np.median(values, axis=0)
    thetas = [theta for _, theta in training_draws(Draws(problem, values[some], weights[some]))]
    objective, by_term = Objective.at(problem, median), list(zip(*thetas, strict=True))
    penalties = [1e-3 * np.var(draws, axis=0).mean() + 1e-12 for draws in by_term]
    central = _weights_near(objective, [np.mean(draws, axis=0) for draws in by_term], penalties)
    theta = objective.theta(central)
    value, gradient = objective.likelihood(theta)
    return PointEstimate(
        problem, median, Mode(central, theta, gradient, value, Check("", True, ""))
    )


def _weights_near(objective: Objective, theta: Latents, penalties: list[float]) -> Array:
    """As `Objective.weights_near`, also with sparse parts."""
    if not objective.problem.is_sparse:
        return objective.weights_near(theta, penalties)
    precisions = np.diag(np.repeat(np.reciprocal(penalties), objective.problem.widths))
    curvature = RowCurvature(np.tile(precisions, (len(theta[0]), 1, 1)))
    return (
        PseudoLikelihood(theta, [0 * part for part in theta], curvature).posterior(objective).mean
    )
