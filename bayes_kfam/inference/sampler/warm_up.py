"""The warm-up, in stages after each of which the chains pool their draws to refit the guide.

All adaptation ends with it.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from bayes_kfam._util.arrays import spread_indices
from bayes_kfam.inference.point import PointEstimate
from bayes_kfam.inference.sampler.chain import Walker
from bayes_kfam.inference.sampler.frames import Guide
from bayes_kfam.inference.sampler.mixture import Mixture
from bayes_kfam.inference.sampler.space import Space, Visit
from bayes_kfam.inference.sampler.stand_in import StandIn

_STAGES = (0.01, 0.04, 0.14, 0.32, 0.56, 0.88, 1.0)  # where each ends, as a share of the warm-up
_FEWEST_REFITTED = 30
_MAX_SWEEPS = 6
_PROBES = 48  # entries of u whose mixing is watched


def stage_lengths(tune: int) -> list[int]:
    ends = np.unique(np.ceil(np.array(_STAGES) * tune).astype(int))
    return [int(length) for length in np.diff(ends, prepend=0) if length]


def first_guide(space: Space, estimates: Sequence[PointEstimate], mixture: Mixture) -> Guide:
    """With the expansion at each mode's MAP."""
    stand_ins = []
    for estimate, point in zip(estimates, mixture.centres, strict=True):
        prior = space.prior(point)
        visit = Visit(point, space.values(prior, estimate.mode.weights), prior.means, prior.levels)
        stand_ins.append(StandIn.at_mode(space, visit))
    return Guide(space, mixture, stand_ins)


def warm(guide: Guide, count: int, walker: Walker) -> tuple[Walker, list[Visit]]:
    return walker, [state.visit() for state, _ in walker.run(guide, count, tuning=True)]


def stickiness(visits: Sequence[Sequence[Visit]]) -> float:
    """The correlation between successive draws, of the slowest quantity watched."""
    probes = spread_indices(len(visits[0][0].u), _PROBES)
    watched = np.array([[np.append(v.point, v.u[probes]) for v in chain] for chain in visits])
    # Ranks, as R-hat and ESS use, so that a heavy tail does not set the figure.
    flat = watched.reshape(-1, watched.shape[-1])
    ranks = flat.argsort(axis=0, kind="stable").argsort(axis=0).reshape(watched.shape)
    jumps = np.mean(np.diff(ranks, axis=1) ** 2.0, axis=(0, 1))
    return float(np.clip(1 - np.min(jumps / ranks.var(axis=(0, 1))) / 2, 0.01, 0.999))


def sweeps_needed(correlation: float, sweeps: int, last: bool) -> int:
    """Enough for each draw that the slowest quantity half forgets the one before."""
    needed = math.ceil(sweeps * math.log(0.55) / math.log(correlation) - 0.25)
    return min(max(needed, 1), _MAX_SWEEPS if last else 3)


def refitted(guide: Guide, visits: Sequence[Visit], correlation: float) -> Guide:
    points = np.array([visit.point for visit in visits])
    modes = np.array([guide.mixture.locate(point).mode for point in points])
    stand_ins = list(guide.stand_ins)
    for mode in np.flatnonzero(np.bincount(modes) >= _FEWEST_REFITTED):
        own = list(itertools.compress(visits, modes == mode))
        stand_ins[mode] = StandIn.fitted(guide.space, own)
    worth = (1 - correlation) / (1 + correlation)
    mixture = guide.mixture.refitted(points, modes, worth) if points.size else guide.mixture
    return Guide(guide.space, mixture, stand_ins)
