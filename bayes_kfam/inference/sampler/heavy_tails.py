"""Look for a mode of the hyperparameters η in which Student's errors have heavy tails.

A rough θ with a small, nearly normal noise and a smoother θ with many outliers can both explain a
table. Laplace's approximation, which guides the search, sees only the first, and the chains pass to
the second too seldom for their checks to show it. So a search by the evidence of `mixing.py` starts
from a smoother θ and heavy tails. It counts if it ends with mass, and beyond a dip in the evidence.
"""

from dataclasses import dataclass

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.chain import Sampler
from bayes_kfam.inference.sampler.choice import with_reserve
from bayes_kfam.inference.sampler.mixing import Propagation, can_propagate
from bayes_kfam.inference.sampler.new_modes import with_added_mode
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.space import Draw
from bayes_kfam.inference.search.optimiser import (
    Candidate,
    SearchCriterion,
    bfgs,
    mass_shares,
    with_curvature,
)
from bayes_kfam.inference.search.starts import within_priors

#: The start's prior quantile of ν, and the factor on its length scales.
_HEAVY, _SMOOTHER = 0.03, 1.5
#: The most steps of the search, and the gain in log evidence at which it stops.
_STEPS, _LEAST_GAIN = 20, 0.1
#: How far the evidence must dip between two modes. The chains cross a lesser dip unaided.
_DIP = 2.0
#: The least share of the mass that is worth a mode, and its least distance in sds from any other.
_LEAST_SHARE, _APART = 0.005, 3.0


@dataclass
class _Evidence(SearchCriterion):
    """That of expectation propagation. A finite difference holds the rows' precisions."""

    space: ProblemSpace
    warm_start: Propagation | None = None

    def value(self, point: Array, *, nearby: bool = False) -> float:
        mixing = self.warm_start.mixing if self.warm_start else None
        try:
            if nearby and mixing is not None:
                return Propagation.swept(self.space, self.space.prior(point), mixing).log_density
            self.warm_start = Propagation.settled(self.space, self.space.prior(point), mixing)
        except np.linalg.LinAlgError:
            return -np.inf
        return self.warm_start.log_density


def with_any_heavy_tails(sampler: Sampler) -> Sampler:
    """The sampler with one more mode, if Student's errors have a free ν and scale that give one."""
    space = sampler.space
    if not can_propagate(space) or len(space.level_places) < 2:
        return sampler
    evidence, mixture = _Evidence(space), sampler.mixture
    if not (known := evidence.evaluate(mixture.centres[0], mixture.covariances[0])):
        return sampler
    if not (start := evidence.evaluate(_heavy_start(space, known), known.covariance)):
        return sampler
    found = bfgs(evidence, start, _LEAST_GAIN, steps=_STEPS, known=[known])
    dip = min(found.value, known.value) - evidence.value((found.point + known.point) / 2)
    if not dip > _DIP:
        return sampler
    share = mass_shares([found := with_curvature(evidence, found), known])[0]
    if share < _LEAST_SHARE or any(found.is_within(_APART, other) for other in mixture.centres):
        return sampler
    draw = Draw.of(space.prior(found.point), found.warm_start.u)
    return with_reserve(
        with_added_mode(sampler, draw, found.covariance, share), [sampler.starts[0], draw]
    )


def _heavy_start(space: ProblemSpace, known: Candidate[Propagation]) -> Array:
    """Heavy tails, longer length scales, and a scale that is the median error of a left-out row."""
    problem, (noise, freedom) = space.problem, space.level_places
    values = problem.constrain(known.point) * np.where(space.is_lengthscale, _SMOOTHER, 1)
    scale = np.exp(space.prior(known.point).means[1] / 2)
    values[noise] *= max(np.median(abs(known.warm_start.left_out_errors)) / scale, 1)
    values[freedom] = problem.prior_quantile(_HEAVY)[freedom]
    return problem.unconstrain(within_priors(problem, values))
