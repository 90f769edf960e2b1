"""Begin MCMC again with a larger basis, if it reaches length scales that the first cannot hold."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.point import PointEstimate
from bayes_kfam.inference.sampling_plan import SamplingPlan
from bayes_kfam.kernels.basis import TRUSTED_ERROR


@dataclass
class GrowingBasis:
    """The present `plan`. Whenever it grows, the caller must begin its chains again."""

    plan: SamplingPlan
    #: How often it may still grow. Each time repeats the chains' work.
    restarts: int = 2

    def grows_for(self, points: Array) -> bool:
        """Widen the plan if these draws (n, η) need that, and say whether they did."""
        if not (self.restarts and (wider := self.plan.widened(points))):
            return False
        self.plan, self.restarts = wider, self.restarts - 1
        return True

    def grows_after(self, posterior: xr.Dataset, estimate: PointEstimate) -> bool:
        """As `grows_for`, but only if these finished draws would fail the basis's check."""
        problem = estimate.problem
        drawn = problem.flat_values(posterior, posterior.sizes["chain"] * posterior.sizes["draw"])
        if not drawn.size or problem.basis_error(at_short_scales(estimate, drawn)) <= TRUSTED_ERROR:
            return False
        return self.grows_for(np.array([problem.unconstrain(values) for values in drawn]))


def at_short_scales(estimate: PointEstimate, drawn: Array) -> Array:
    """The estimate's hyperparameters, with each length scale at the 5% quantile of its draws."""
    short = estimate.problem.is_lengthscale
    return np.where(short, np.quantile(drawn, 0.05, axis=0), estimate.values)
