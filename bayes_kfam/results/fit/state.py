"""What a fit holds, from which all its methods work."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, cast

import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import Check
from bayes_kfam.core.joint import ModelKernel
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.base import Family
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.inference.pipeline import Inference
from bayes_kfam.kernels.joint import JointKernel
from bayes_kfam.results.extension import Extension
from bayes_kfam.results.solution import Solution

if TYPE_CHECKING:
    from bayes_kfam.model import KernelModel


@dataclass(frozen=True, eq=False, repr=False)
class FitState[F: Family]:
    """The fields of a `Fit`, which documents them, and what can be read straight from those."""

    model: "KernelModel"
    method: str
    idata: xr.DataTree
    checks: tuple[Check, ...]
    log_evidence: float | None
    basis_error: float
    random_seed: int
    _problem: Problem
    seconds: float = 0.0
    _extension: Extension | None = None

    @property
    def converged(self) -> bool:
        """Whether the optimiser or the sampler passed all its checks."""
        return all(check.passed for check in self.checks if check.convergence)

    @property
    def rank(self) -> int:
        """The number of features and knots of a latent (the largest, if there are several)."""
        return max(term.size for term in self._problem.terms)

    @property
    def hyperparameters(self) -> dict[str, Array | float]:
        """The free hyperparameters' values at the point estimate. MCMC draws are in `idata`."""
        point = self.idata["point_estimate"]
        values = {
            free.name: point[free.name].to_numpy() for free, _ in self._problem.hyperparameters
        }
        return {name: value if value.ndim else float(value) for name, value in values.items()}

    @property
    def alpha(self) -> xr.DataArray:
        """The MAP's coefficients in θ(x) = constant + Σᵢ αᵢ k(xᵢ, x), for each latent."""
        if self._extension:
            raise ValueError("An extended model has no MAP of this form, and so no α.")
        return self.idata["point_estimate"].to_dataset()["alpha"]

    @property
    def joint_kernel(self) -> JointKernel:
        """k((x, y), (x′, y′)) at the point estimate's hyperparameters."""
        return ModelKernel(self._problem.family, self._problem.bind(self._solution.point_values))

    @cached_property
    def _solution(self) -> Solution:
        return Solution(self._problem, self.idata, self.method, self.random_seed)

    @property
    def _family(self) -> F:
        return cast(F, self._solution.family)

    def _thinned(self, most: int) -> Self:
        solution = self._solution.thinned(most)
        return replace(self, idata=solution.idata, _problem=solution.problem)


def new_fit[S: FitState](
    kind: type[S],
    model: "KernelModel",
    options: RunOptions,
    found: Inference,
    idata: xr.DataTree,
    extension: Extension | None,
) -> S:
    """A fit of this kind that holds what the pipeline found."""
    results = idata, tuple(found.checks), found.log_evidence, found.basis_error, options.seed
    return kind(model, options.method, *results, found.estimate.problem, _extension=extension)
