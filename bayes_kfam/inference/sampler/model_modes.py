"""Where a PyMC model's chains start: the modes of its evidence.

Here a Hessian in the latents' values u costs a gradient for each entry of u, which is too much for
every value of the hyperparameters η that the optimiser tries. So two steps alternate until neither
gains: Newton's method finds the mode of u, and the optimiser then moves η a short way with the
Gaussian approximation to the likelihood fixed at that mode.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.newton import newton
from bayes_kfam.inference.sampler.expansions import Expansions
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.space import Draw, Space
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Whitening, log_posterior
from bayes_kfam.inference.search.optimiser import (
    CONTENDING_GAP,
    Candidate,
    SearchCriterion,
    by_mass,
    maximise,
    with_curvature,
)

#: Further starts, as shifts of the log length scales. Each costs a search, and may find a mode.
_SHIFTS = (-3.0, -1.5, 1.5)
#: How far in η one approximation is trusted. Further takes fewer Hessians, and can be misled.
_REACH = 2.0
#: The gain in log evidence at which the search stops. Less takes more Hessians, to do what the
#: warm-up does more cheaply.
_LEAST_GAIN = 0.1
#: Modes closer than this many sds are one. Less would give a skewed mode several components.
_SEPARATION = 3.0


class _HeldEvidence(SearchCriterion[GaussianApproximation]):
    """Laplace's evidence times η's prior, with the likelihood's expansion fixed at `warm_start`.

    That is the sampler's log density at z = 0.
    """

    difference = 1e-3  # the curvature comes from differences too, and is noisy

    def __init__(self, space: Space) -> None:
        self.space = space

    def whitening(self, point: Array) -> Whitening:
        return Whitening(self.warm_start, self.space.prior(point))

    def value(self, point: Array, *, nearby: bool = False) -> float:
        with suppress(np.linalg.LinAlgError):
            return self.whitening(point).centre().log_density
        return -np.inf

    def expand_at_mode(self, point: Array, u: Array) -> None:
        """Hold the approximation at the mode of u given this η, found from this u."""
        space, prior = self.space, self.space.prior(point)

        def evaluate(u: Array) -> tuple[float, Array]:
            return log_posterior(space, prior, u, space.weights(prior, u))[0], u

        def direction(u: Array) -> tuple[Array, float]:
            self.warm_start = GaussianApproximation.fitted(space, [Draw.of(prior, u)])
            here = self.whitening(point).located(u)
            return here.whitening.centre().u - u, here.z @ here.z

        newton(evaluate, direction, [u], tolerance=0.5)


@np.errstate(all="ignore")
def find_modes(
    space: Space, points: Sequence[Array], weights: Array
) -> tuple[list[Draw], StudentMixture, list[GaussianApproximation]]:
    """Find the modes of η, and the mode of u at each.

    Parameters
    ----------
    space : Space
    points : Sequence[array]
        Values of η from which to search. Shorter and longer length scales are tried too.
    weights : array
        Weights at which the first point has a finite density. If not, it raises LinAlgError.

    Returns
    -------
    list of Draw
        The best first.
    StudentMixture
        With a component at each.
    list of GaussianApproximation
        About each.
    """
    evidence, guess = _HeldEvidence(space), 0.5 * np.eye(len(points[0]))
    first = _optimum(evidence, points[0], space.values(space.prior(points[0]), weights), guess)
    optima, others = [first], list(points[1:])
    if space.is_lengthscale.any():
        others += [first.point + shift * space.is_lengthscale for shift in _SHIFTS]

    def is_new(point: Array) -> bool:
        return not any(optimum.is_within(_SEPARATION, point) for optimum in optima)

    candidates = [evidence.evaluate(point, first.covariance) for point in others]
    for rough in maximise(evidence, candidates, _LEAST_GAIN / 3, reach=3 * _REACH):
        if is_new(rough.point) and rough.value > first.value - 2 * CONTENDING_GAP:
            with suppress(np.linalg.LinAlgError):
                evidence.warm_start = first.warm_start
                u = evidence.whitening(rough.point).centre().u
                found = _optimum(evidence, rough.point, u, rough.covariance)
                optima += [found] if is_new(found.point) else []
    optima = by_mass(optima)
    starts = [
        Draw.of(space.prior(each.point), cast(Expansions, each.warm_start.main).centre)
        for each in optima
    ]
    return starts, StudentMixture.at_optima(optima), [each.warm_start for each in optima]


def _optimum(
    evidence: _HeldEvidence, point: Array, u: Array, covariance: Array
) -> Candidate[GaussianApproximation]:
    """Alternate the two steps from this start."""
    for _ in range(25):
        evidence.expand_at_mode(point, u)
        if not (start := evidence.evaluate(point, covariance)):
            raise np.linalg.LinAlgError("The model's density is not finite at its start.")
        here = start
        (better,) = maximise(evidence, [here], _LEAST_GAIN / 3, reach=_REACH)
        if better.value < here.value + _LEAST_GAIN:
            break
        point, covariance = better.point, better.covariance
        u = evidence.whitening(point).centre().u
    return with_curvature(evidence, here)
