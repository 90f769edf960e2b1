"""Moves of the hyperparameters η in other parametrisations, for where the approximation fails.

Where σ is far larger than any expansion was fitted for, or labels only bound θ, the curvature G
overstates what the data say. A move at fixed z then hardly changes u, and u pins η down. These
moves keep the weights instead, or most of them. Alternating the two kinds is interweaving (Yu and
Meng 2011). Each leaves the posterior invariant.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.chain import Chain
from bayes_kfam.inference.sampler.expansions import Expansions
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.whitening import Position, Whitening, log_posterior

#: The sd of a step in log σ, and the number of steps. More go further, for a likelihood each.
_SCALE_STEP, _SCALE_STEPS = 0.5, 6
#: The range of log₁₀ of the power to which the approximation is tempered. A lower power frees more
#: of u to follow η, until it frees even what the data pin down.
_LOG_POWERS = -3.0, -0.7
#: The length of a step under it, in η's posterior sds. Longer ones are rejected more.
_TEMPERED_STEP = 0.8


def rescale(chain: Chain) -> None:
    """Several random-walk steps in the first term's σ that keep the weights, and so rescale θ.

    Where classes separate, the likelihood hardly bounds θ's scale. Only the last step needs a
    factorisation.
    """
    space, old, rng = cast(ProblemSpace, chain.sampler.space), chain.position, chain.rng
    prior, at = old.whitening.prior, space.priors[0].sigma_at
    span, shape = space.places[0]

    def scaled(point: Array) -> tuple[float, Array]:
        values, log_prior = space.problem.constrained_with_prior(point)
        u = old.u.copy()
        u[span].reshape(shape)[:, : space.problem.terms[0].rank] *= values[at] / prior.values[at]
        return log_prior + space.likelihood(prior, u)[0], u

    point, (value, u) = prior.point, scaled(prior.point)
    for step in _SCALE_STEP * rng.standard_normal(_SCALE_STEPS):
        proposal = point.copy()
        proposal[at] += step
        if (new := scaled(proposal))[0] - value > -rng.exponential():
            point, (value, u) = proposal, new
    if point is not prior.point:
        with suppress(np.linalg.LinAlgError):
            chain.position = chain.sampler.position(point, u)


def move_at_fixed_weights(chain: Chain) -> None:
    """Up to two random-walk steps in η that keep the weights, if the approximation is failing.

    The acceptance is delayed (Christen and Fox 2005), so only a likely step pays for a
    factorisation.
    """
    sampler, space, rng = chain.sampler, chain.sampler.space, chain.rng
    root = sampler.mixture.roots[0]
    for _ in range(2):
        if rng.random() >= (chance := _chance_of_trying(old := chain.position)):
            continue
        step = root @ rng.standard_normal(len(root)) * (0.3 if rng.random() < 0.5 else 0.8)
        if rng.random() < 0.6:  # all but the length scales, with a longer step
            step = np.where(space.is_lengthscale, 0, 2 * step)
        with suppress(np.linalg.LinAlgError):
            prior = space.prior(old.whitening.prior.point + step)
            u = space.values(prior, old.weights)
            gain = log_posterior(space, prior, u, old.weights)[0] - old.log_posterior
            if gain > -rng.exponential():
                new = sampler.whitening(prior, u=u).located(u)
                chain.accept(new, math.log(_chance_of_trying(new) / chance))


def move_under_tempering(chain: Chain) -> None:
    """Random-walk steps in η at a fixed z of a tempered approximation, if the usual one is failing.

    A PyMC model may pin down a few combinations of u, as a potential on θ's mean does, and leave
    the rest to the prior. Then no step that keeps all the weights is accepted. With G and b both
    multiplied by a small power, those combinations stay as they are, and the rest follow η.
    """
    sampler, old, rng = chain.sampler, chain.position, chain.rng
    if rng.random() >= (chance := _chance_of_trying(old)):
        return
    usual, power = sampler.approximations[0], 10 ** rng.uniform(*_LOG_POWERS)
    tempered = replace(usual, main=cast(Expansions, usual.main).tempered(power))
    with suppress(np.linalg.LinAlgError):
        first = here = Whitening(tempered, old.whitening.prior).located(old.u)
        for step in _steps(chain):
            with suppress(np.linalg.LinAlgError):
                prior = sampler.space.prior(here.whitening.prior.point + step)
                new = Whitening(tempered, prior).position(here.z)
                here = new if new.log_density - here.log_density > -rng.exponential() else here
        if here is not first:
            new = sampler.whitening(here.whitening.prior, u=here.u).located(here.u)
            chain.accept(new, math.log(_chance_of_trying(new) / chance))


def _steps(chain: Chain) -> Array:
    """Three steps in η. The middle one is longer, and leaves the length scales as they are.

    The order reads the same backwards, which keeps the whole move reversible.
    """
    root = chain.sampler.mixture.roots[0]
    steps = chain.rng.standard_normal((3, len(root))) @ root.T * _TEMPERED_STEP / len(root) ** 0.5
    steps[1] *= np.where(chain.sampler.space.is_lengthscale, 0, 2.5)
    return steps


def _chance_of_trying(position: Position) -> float:
    """It rises as |z|² exceeds what N(0, I) expects."""
    return min(max(float(position.z @ position.z) / len(position.z) - 1.1, 0.02), 1.0)
