"""The transport sampler as a PyMC step method, and chains of it through `pm.sample`."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pymc.step_methods.compound import BlockedStep

from bayes_kfam._util.parallel import progress
from bayes_kfam.core.pymc_model import build_model
from bayes_kfam.families.curvature import Latents
from bayes_kfam.inference.transport import TransportSampler


class TransportStep(BlockedStep):
    """Updates every free variable of the model that `build_model` makes of the sampler's problem.

    It evaluates that model's density in NumPy, so nothing is compiled.
    """

    name = "transport"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {
        "diverging": (bool, []),
        "n_steps": (np.int64, []),
        "acceptance_rate": (np.float64, []),
        "hyper_acceptance_rate": (np.float64, []),
        "step_size": (np.float64, []),
        "lp": (np.float64, []),
    }

    def __init__(
        self,
        *,
        sampler: TransportSampler,
        model: pm.Model,
        keep_theta: bool,
        on_draw: Callable[[], Any],
    ) -> None:
        self.thetas: list[Latents] | None = [] if keep_theta else None
        self.vars = model.value_vars
        self.sampler, self.problem, self.on_draw = sampler, sampler.problem, on_draw
        self.value_names = {rv.name: value.name for rv, value in model.rvs_to_values.items()}

    def step(self, point: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        statistics = self.sampler.advance()
        self.on_draw()
        state = self.sampler.state
        if self.thetas is not None and self.sampler.iteration > self.sampler.tune:
            self.thetas.append(state.theta)
        named = self.problem.named_values(state.frame.point) | self.problem.named_weights(
            state.weights
        )
        return {self.value_names[name]: np.asarray(v) for name, v in named.items()}, [statistics]


def sample_chain(
    draws: int, keep_theta: bool, progressbar: bool, sampler: TransportSampler
) -> tuple[xr.Dataset, xr.Dataset, TransportSampler]:
    """The chain's next draws and their statistics, and the chain as it then stands.

    With `keep_theta`, the draws also hold each latent at its sites, as its term's `sites_name`.
    """
    problem, tune = sampler.problem, max(sampler.tune - sampler.iteration, 0)
    sampler.resume()
    # PyMC has only to undo the hyperparameters' transforms, which is not worth compiling.
    interpreted = pytensor.config.change_flags(mode="FAST_COMPILE", cxx="")
    with interpreted, progress(None, "Sampling", progressbar, total=tune + draws) as bar:
        model = build_model(problem)
        step = TransportStep(
            sampler=sampler, model=model, keep_theta=keep_theta, on_draw=bar.update
        )
        trace = pm.sample(
            draws,
            tune=tune,
            chains=1,
            cores=1,
            blas_cores=None,
            step=step,
            model=model,
            var_names=list(problem.dims),
            random_seed=0,  # unused: the chain has its own generator
            quiet=True,
            compute_convergence_checks=False,
        )
    sampler.suspend()
    posterior = trace["posterior"].to_dataset()
    for term, values in zip(problem.terms, zip(*step.thetas or [], strict=True), strict=False):
        name = term.sites_name
        posterior[name] = ("chain", "draw", f"{name} row", f"{name} column"), np.array([values])
    return posterior, trace["sample_stats"].to_dataset(), sampler
