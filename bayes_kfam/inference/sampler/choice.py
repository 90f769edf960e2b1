"""Choose a sampler's moves from its model.

| The first that holds of the model                          | The hyperparameters η move by |
|------------------------------------------------------------|-------------------------------|
| No hyperparameter is free                                  | Nothing                       |
| It is a PyMC model, or has a sparse part                   | Metropolis steps: `moves.py`  |
| Labels with many hyperparameters                           | Their gradient: `joint.py`    |
| Labels that do not separate                                | Metropolis steps              |
| Three or more length scales, or a noise latent that varies | Their gradient                |
| Any other                                                  | Metropolis steps              |

Labels are the responses of `bernoulli` and `categorical`. Where they separate, they only bound θ,
and z is too far from normal for long Metropolis steps.

The whitened latents z always have a move of their own as well, which needs no factorisation. A
move by the gradient costs about ten Metropolis steps. So jumps in η come between two of them, as
many as the warm-up finds to pay. `with_reserve` has other moves for chains that prove slow.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from bayes_kfam.inference.sampler import interweaving, moves
from bayes_kfam.inference.sampler.chain import ChainState, Move, Sampler, StepSize
from bayes_kfam.inference.sampler.collapsed import (
    CollapsedWhitening,
    GivenMixing,
    can_collapse,
    score_moments,
)
from bayes_kfam.inference.sampler.joint import move_jointly
from bayes_kfam.inference.sampler.marginal import MarginalWhitening, suits_marginal
from bayes_kfam.inference.sampler.metric import Metric
from bayes_kfam.inference.sampler.mixing import is_scale_mixture
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.noise import PseudoObservations, can_follow_noise
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.scale_mixture import move_given_mixing, redraw_mixing
from bayes_kfam.inference.sampler.schedule import Schedule
from bayes_kfam.inference.sampler.separation import may_separate, separates
from bayes_kfam.inference.sampler.space import Draw, Space
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Whitening

#: The acceptance rate of Hamiltonian moves. A higher one takes more, smaller steps. With no
#: hyperparameter to move, a rejected trajectory wastes the whole draw, and the second is used.
_ACCEPTED, _ACCEPTED_ALONE = 0.84, 0.93
#: The length scales from which moves follow the gradient. Such a move mixes the better, beside
#: Metropolis steps, the more there are.
_MANY_LENGTHSCALES = 3
#: The most hyperparameters that are offered jumps. With more, those are seldom accepted.
_MOST_JUMPED = 16
#: A jump in all of η, and a trajectory for far out in the tails, where jumps fail.
_JUMPS = moves.jump, partial(moves.in_the_tails, move=move_jointly, times=1, depth=2.5)
#: The most short steps that Metropolis chains add in the tails, in each iteration.
_MOST_SHORT_STEPS = 3
#: Moves that each cost a factorisation, and pay only in some of the iterations.
_RESCALE_AT_TIMES = partial(moves.now_and_then, move=interweaving.rescale, chance=0.3)
_EXCHANGE_AT_TIMES = partial(moves.now_and_then, move=moves.exchange_lengthscales, chance=0.5)


def choose_sampler(
    space: Space,
    starts: Sequence[Draw],
    mixture: StudentMixture,
    approximations: Sequence[GaussianApproximation] = (),
) -> Sampler:
    """The sampler for a model, before its warm-up.

    Parameters
    ----------
    space : Space
    starts : Sequence[Draw]
        The mode of the weights at each mode of the hyperparameters, the best first.
    mixture : StudentMixture
        With a component at each of those.
    approximations : Sequence[GaussianApproximation]
        About each of the `starts`, if the search for them has left any.

    Returns
    -------
    Sampler
    """
    if isinstance(space, ProblemSpace) and _gradient_pays(space, starts[0]):
        return _with_joint_moves(space, starts, mixture)
    approximations = approximations or [GaussianApproximation.fitted(space, [s]) for s in starts]
    schedule = _without_gradient(approximations[0])
    kind = _whitening_kind(approximations[0], starts)
    return Sampler(space, schedule, starts, mixture, approximations, whitening_kind=kind)


def _short_steps(space: Space) -> Move:
    """Short steps in the tails. Few hyperparameters need few, as the mixture fits those well."""
    times = min(max(len(space.is_lengthscale) - 1, 1), _MOST_SHORT_STEPS)
    return partial(moves.in_the_tails, move=moves.step_locally, times=times, depth=1.0)


def _without_gradient(approximation: GaussianApproximation) -> Schedule[Move]:
    """Metropolis steps in every iteration, with any move that suits the family in reserve."""
    space = approximation.space
    every: list[Move] = [moves.move_latents]
    reserve: list[Move] = []
    if len(space.is_lengthscale):
        every += [moves.move_hyperparameters, _short_steps(space)]
        if not isinstance(space, ProblemSpace):
            every += [interweaving.move_under_tempering]
        elif not (space.problem.is_sparse or approximation.is_exact):
            every += [interweaving.move_at_fixed_weights]
    every += [moves.move_noise] if approximation.noise else []
    if is_scale_mixture(space):
        reserve = [move_given_mixing]
    elif may_separate(space) and space.priors[0].sigma_at is not None:
        reserve = [_RESCALE_AT_TIMES]
    return Schedule(every, reserve=reserve)


def _noise_varies(space: ProblemSpace) -> bool:
    return can_follow_noise(space) and space.problem.terms[1].rank > 0


def _gradient_pays(space: ProblemSpace, mode: Draw) -> bool:
    if space.problem.is_sparse:
        return False
    if may_separate(space):
        if len(space.is_lengthscale) > _MOST_JUMPED:
            return True
        if not separates(space.prior(mode.point)):
            return False
    many = space.is_lengthscale.sum() >= _MANY_LENGTHSCALES
    return space.problem.family.is_smooth and bool(many or _noise_varies(space))


def _with_joint_moves(
    space: ProblemSpace, starts: Sequence[Draw], mixture: StudentMixture
) -> Sampler:
    follow_noise = can_follow_noise(space)
    approximation = GaussianApproximation.fitted(space, starts[:1], in_cells=False)
    main: list[Move] = [move_jointly, moves.swap_modes]
    main += [moves.move_latents] if approximation.is_exact else []  # which the path leaves out
    main += [moves.redraw_slow_hyperparameters] if space.contrasts is None else []
    main += [] if follow_noise or space.priors[0].sigma_at is None else [interweaving.rescale]
    main += [moves.move_noise_level] if follow_noise and 1 in space.with_level else []
    main += [_EXCHANGE_AT_TIMES] if len(space.correlated_lengthscales) else []
    metric = Metric.first(approximation, mixture.centres[0], mixture.covariances[0] / 2)
    quick: list[Move] = [moves.move_latents]
    quick += [moves.move_noise] if approximation.noise else []
    jumps = _JUMPS if len(space.is_lengthscale) <= _MOST_JUMPED else ()
    reserve: list[Move] = [move_given_mixing] if is_scale_mixture(space) else []
    schedule = Schedule[Move](main, quick, jumps, reserve)
    kind = _whitening_kind(approximation, starts)
    return Sampler(space, schedule, starts, mixture, [approximation], [metric], kind)


def with_reserve(sampler: Sampler, draws: Sequence[Draw]) -> Sampler:
    """The sampler for chains that its usual moves do not serve, given a few draws or modes.

    Joint moves under Student's errors go over to the coordinates of `collapsed.py` if they can, and
    each iteration begins with a draw of the mixing variables. Other chains add any reserve moves.
    """
    schedule = sampler.schedule
    if not (sampler.metrics and can_collapse(sampler.space)):
        return replace(sampler, schedule=replace(schedule, uses_reserve=True))
    if sampler.whitening_kind is CollapsedWhitening:
        return sampler
    each = [GivenMixing(**vars(approximation)) for approximation in sampler.approximations]
    moments, main = score_moments(sampler.space, draws), [redraw_mixing, *schedule.main]
    count = min(schedule.iterations_with_jumps, 1)  # until any warm-up sets their pace anew
    return replace(
        sampler,
        schedule=Schedule(main, [redraw_mixing], schedule.jumps, iterations_with_jumps=count),
        approximations=each,
        metrics=[metric.with_scores(*moments) for metric in sampler.metrics],
        whitening_kind=CollapsedWhitening,
    )


def _whitening_kind(
    approximation: GaussianApproximation, starts: Sequence[Draw]
) -> type[Whitening]:
    """The marginal one for normal errors, if it suits every mode."""
    if not approximation.is_exact:
        return Whitening
    data, prior = cast(PseudoObservations, approximation.main), approximation.space.prior
    noise = slice(data.block.span.stop, None)
    suits = all(suits_marginal(data, prior(start.point), start.u[noise]) for start in starts)
    return MarginalWhitening if suits else Whitening


def first_states(
    sampler: Sampler, rngs: Sequence[np.random.Generator], target_accept: float | None = None
) -> list[ChainState]:
    """A chain for each generator. They start at the modes of the hyperparameters in turn.

    A Crank–Nicolson angle may pass π / 2, where successive draws are anticorrelated. That helps
    estimates of means and harms those of variances, so it stops at 2.05.
    """
    target = target_accept or (_ACCEPTED if len(sampler.space.is_lengthscale) else _ACCEPTED_ALONE)
    return [
        ChainState(
            rng,
            i % len(sampler.starts),
            StepSize(0.8, largest=2.5, target=target),
            StepSize(0.3, largest=1.2, target=target)
            if sampler.metrics
            else StepSize(1.2, largest=2.05, target=0.28),
            StepSize(0.8, largest=np.pi / 2, target=0.3),
        )
        for i, rng in enumerate(rngs)
    ]
