"""The warm-up, in stages after each of which the chains pool their draws to refit the guide."""

import math
from collections.abc import Sequence

import numpy as np

from bayes_kfam._util.arrays import spread_indices
from bayes_kfam.inference.point import PointEstimate
from bayes_kfam.inference.sampler.chain import Chain
from bayes_kfam.inference.sampler.frames import Guide
from bayes_kfam.inference.sampler.joint import JointChain, JointGuide
from bayes_kfam.inference.sampler.mixture import Mixture
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.space import Visit
from bayes_kfam.inference.sampler.stand_in import StandIn
from bayes_kfam.inference.sampler.walker import Walker

_STAGES = (0.01, 0.04, 0.14, 0.32, 0.56, 0.88, 1.0)  # where each ends, as a share of the warm-up
_MAX_SWEEPS = 6
_PROBES = 48  # entries of u whose mixing is watched

type AnyGuide = Guide | JointGuide


def stage_lengths(tune: int) -> list[int]:
    ends = np.unique(np.ceil(np.array(_STAGES) * tune).astype(int))
    return [int(length) for length in np.diff(ends, prepend=0) if length]


def first_chains(
    space: ProblemSpace,
    estimates: Sequence[PointEstimate],
    mixture: Mixture,
    rngs: Sequence[np.random.Generator],
    jointly: bool,
) -> tuple[AnyGuide, list[Walker]]:
    """With the expansion at each mode's MAP, and the chains shared among the modes."""
    homes = []
    for estimate, point in zip(estimates, mixture.centres, strict=True):
        prior = space.prior(point)
        homes.append(Visit.of(prior, space.values(prior, estimate.mode.weights)))
    if jointly:
        guide = JointGuide.first(space, homes, mixture)
        return guide, [Walker(rng, i % len(homes), step_size=0.3) for i, rng in enumerate(rngs)]
    stand_ins = [StandIn.at_mode(space, home) for home in homes]
    # With no hyperparameter to move, a rejected path wastes the whole draw.
    target = 0.84 if mixture.centres.size else 0.9
    walkers = [Walker(rng, i % len(homes), target_accept=target) for i, rng in enumerate(rngs)]
    return Guide(space, mixture, stand_ins), walkers


def chain_of(guide: AnyGuide, walker: Walker) -> Chain | JointChain:
    return JointChain(guide, walker) if isinstance(guide, JointGuide) else Chain(guide, walker)


def warm(guide: AnyGuide, count: int, walker: Walker) -> tuple[Walker, list[Visit]]:
    draws = chain_of(guide, walker).run(count, tuning=True)
    return walker, [Visit.of(draw.prior, draw.u) for draw in draws]


def stickiness(visits: Sequence[Sequence[Visit]]) -> float:
    """The correlation between successive draws, of the slowest quantity watched."""
    probes = spread_indices(len(visits[0][0].u), _PROBES)
    watched = np.array([[np.append(v.point, v.u[probes]) for v in chain] for chain in visits])
    # Ranks, as R-hat and ESS use, so that a heavy tail does not set the figure.
    flat = watched.reshape(-1, watched.shape[-1])
    ranks = flat.argsort(axis=0, kind="stable").argsort(axis=0).reshape(watched.shape)
    correlations = []
    for lag in 1, 3:  # where the momentum lasts, one draw's move understates how far several go
        jumps = np.mean((ranks[:, lag:] - ranks[:, :-lag]) ** 2.0, axis=(0, 1))
        correlations.append((1 - jumps / ranks.var(axis=(0, 1)) / 2).clip(0) ** (1 / lag))
    return float(np.clip(np.min(correlations, axis=0).max(), 0.01, 0.999))


def sweeps_needed(correlation: float, sweeps: int, last: bool) -> int:
    """Enough for each draw that the slowest quantity half forgets the one before."""
    needed = math.ceil(sweeps * math.log(0.55) / math.log(correlation) - 0.25)
    return min(max(needed, 1), _MAX_SWEEPS if last else 3)
