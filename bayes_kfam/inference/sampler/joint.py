"""A chain that moves η and z together by Hamiltonian dynamics, for many hyperparameters.

A path takes several steps of the fast z to each of the slow coordinates, which feel its mean force.
Paths are short, and the momentum lasts over several (Horowitz 1991). The uniform variable that
accepts them moves slowly too, so that rejections come in runs (Neal 2020).
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import RowCurvature
from bayes_kfam.inference.point import PointEstimate
from bayes_kfam.inference.sampler.frames import log_posterior
from bayes_kfam.inference.sampler.hamiltonian import Path, refine
from bayes_kfam.inference.sampler.metric import Metric
from bayes_kfam.inference.sampler.mixture import Mixture
from bayes_kfam.inference.sampler.problem_space import ProblemSpace, has_many_classes
from bayes_kfam.inference.sampler.pseudo_data import follows_noise
from bayes_kfam.inference.sampler.space import Visit
from bayes_kfam.inference.sampler.transport import Section, Transport
from bayes_kfam.inference.sampler.walker import Draw, Walker

_FEWEST_LENGTHSCALES, _MOST_FOR_METROPOLIS = 3, 12
_WIDE_CLASSES = 600  # weights
_FEWEST_REFITTED, _MOST_REFITTED = 30, 300
_FAST_STEPS = 4
_PATH_STEPS = 3
_MEMORY = 4.0  # the time over which the momentum fades
_BLOWN_UP = 1e7  # a squared momentum
_DRIFT = 0.08  # of the uniform variable, for each path
_LEVEL_SHARE, _SWAP_SHARE = 0.6, 0.3  # of paths, after which each jump is tried


def can_move_jointly(estimate: PointEstimate) -> bool:
    """Whether there are several length scales, and a likelihood that pseudo-data can stand for."""
    problem = estimate.problem
    # Many classes share one factorisation here, which pays even for one length scale.
    wide = has_many_classes(problem) and len(problem.precision) > _WIDE_CLASSES
    return bool(
        problem.is_lengthscale.sum() >= (1 if wide else _FEWEST_LENGTHSCALES)
        and problem.precision.all()
        and all(term.latent.level for term in problem.terms[1:])
        and isinstance(problem.family.curvature(estimate.mode.theta, problem.data), RowCurvature)
    )


def must_move_jointly(problem: Problem) -> bool:
    """Whether Metropolis moves, which cost a third as much, are not worth a try."""
    many = len(problem.is_lengthscale) > _MOST_FOR_METROPOLIS
    return many or follows_noise(problem) or has_many_classes(problem)


@dataclass(frozen=True, eq=False)
class JointGuide:
    """What the chains share and the warm-up refits. The mixture proposes jumps between modes."""

    transport: Transport
    metric: Metric
    mixture: Mixture
    homes: Sequence[Visit]

    @classmethod
    def first(cls, space: ProblemSpace, homes: Sequence[Visit], mixture: Mixture) -> Self:
        transport = Transport(space, homes[:1])
        metric = Metric.about(mixture.centres[0], mixture.covariances[0] / 2, transport.size)
        return cls(transport, metric, mixture, homes)

    @np.errstate(all="ignore")
    def refitted(self, visits: Sequence[Visit], correlation: float) -> Self:
        if len({visit.point.tobytes() for visit in visits}) < _FEWEST_REFITTED:
            return self
        transport, gradients = Transport(self.transport.space, visits), []
        x = [transport.coordinates(visits[i]) for i in spread_indices(len(visits), _MOST_REFITTED)]
        for each in x:
            section = Section(transport, each)
            gradients.append(section.slow_gradient([slope := section.slope(each)]))
            gradients[-1][transport.fast] = slope.by_z.ravel()
        metric = Metric.fitted(transport, np.array(x), np.array(gradients))
        return replace(self, transport=transport, metric=metric)


class _State:
    def __init__(self, guide: JointGuide, q: Array) -> None:
        self.q, self.x, space = q, guide.metric.colour(q), guide.transport.space
        self.log_density = -np.inf
        with suppress(np.linalg.LinAlgError):
            self.section = Section(guide.transport, self.x)
            prior, (self.u, log_volume) = self.section.prior, self.section.values(self.x)
            self.weights = space.weights(prior, self.u)
            self.log_posterior = log_posterior(space, prior, self.u, self.weights)[0]
            self.log_density = self.log_posterior + log_volume


def _turn(q: Array, momentum: Array, angle: float) -> None:
    """The exact dynamics of a standard normal, in place."""
    cos, sin = math.cos(angle), math.sin(angle)
    q[:], momentum[:] = cos * q + sin * momentum, cos * momentum - sin * q


def _follow(
    guide: JointGuide, step: float, steps: int, start: _State, momentum: Array, fineness: int
) -> Path[_State]:
    transport, metric, step = guide.transport, guide.metric, step / fineness
    q, p, slow, fast = start.q.copy(), momentum.copy(), transport.slow, transport.fast
    # A few rows of labels or counts make steep walls. Else z is as good as normal given the rest.
    sites, size = transport.data[0].design.shape
    inner = _FAST_STEPS if len(transport.space.priors) == 1 and sites < 10 * size else 1
    for taken in range(steps * fineness):
        _turn(q[slow], p[slow], step if taken else step / 2)
        try:
            section, slopes = Section(transport, metric.colour(q)), []
        except np.linalg.LinAlgError:
            return Path(_State(guide, q), p, np.inf, taken, False)
        for i in range(inner):
            _turn(q[fast], p[fast], step / inner / (1 if i else 2))
            slopes.append(section.slope(metric.colour(q)))
            gradient = np.zeros(len(q))
            gradient[fast] = slopes[-1].by_z.ravel()
            p += step / inner * (metric.pull(gradient) + q)
        _turn(q[fast], p[fast], step / inner / 2)
        p += step * metric.pull(section.slow_gradient(slopes))
        if not p @ p < _BLOWN_UP:
            break
    _turn(q[slow], p[slow], step / 2)
    end = _State(guide, q)
    error = (p @ p - momentum @ momentum) / 2 + start.log_density - end.log_density
    return Path.judged(end, p, error, steps * fineness)


def _diverged(path: Path[_State]) -> bool:
    """To run into the edge of the family's domain at an ordinary speed is a plain rejection."""
    blown_up = path.momentum @ path.momentum >= _BLOWN_UP
    return not path.stable and bool(blown_up or path.end.log_density > -np.inf)


class JointChain:
    """A sweep is one step of the slow coordinates."""

    _state: _State

    def __init__(self, guide: JointGuide, walker: Walker) -> None:
        self._guide, self._walker, self.rng = guide, walker, walker.rng

    def run(self, count: int, tuning: bool) -> Iterator[Draw]:
        guide, walker, rng, log_step_sizes = self._guide, self._walker, self.rng, list[float]()
        paths = math.ceil(walker.sweeps / _PATH_STEPS)
        steps = math.ceil(walker.sweeps / paths)
        with np.errstate(all="ignore"):
            x = guide.transport.coordinates(walker.last or guide.homes[walker.home])
            self._state = _State(guide, guide.metric.whiten(x))
            if not walker.last:
                self._disperse()
            momentum, uniform = rng.standard_normal(len(x)), rng.uniform(-1, 1)
            for _ in range(count):
                diverged, taken, rate = False, 0, 0.0
                for _ in range(paths):
                    step = walker.step_size * rng.uniform(0.7, 1.2)
                    kept = math.exp(-step * steps / _MEMORY)
                    momentum = kept * momentum + (1 - kept**2) ** 0.5 * rng.standard_normal(len(x))
                    uniform = (uniform + _DRIFT + 1) % 2 - 1
                    path = refine(partial(_follow, guide, step, steps), self._state, momentum)
                    if abs(uniform) < (ratio := np.exp(-path.energy_error)):
                        self._state, momentum, uniform = path.end, path.momentum, uniform / ratio
                    else:
                        momentum = -momentum
                    diverged |= _diverged(path)
                    taken += path.steps
                    rate += min(ratio, 1) / paths
                    self._jump()
                    if tuning:
                        gap = (0 if path.refined else min(ratio, 1)) - walker.target_accept
                        walker.step_size *= math.exp(gap / math.sqrt(16 + len(log_step_sizes)))
                        walker.step_size = min(walker.step_size, 1.2)
                        log_step_sizes.append(math.log(walker.step_size))
                yield self._draw(diverged, taken, rate)
        if log_step_sizes:
            walker.step_size = math.exp(np.mean(log_step_sizes[len(log_step_sizes) // 4 :]))
        walker.last = Visit.of(self._state.section.prior, self._state.u)

    def _disperse(self) -> None:
        home = self._state
        offset = self.rng.standard_normal(len(home.q))
        for shrink in 0.7 ** np.arange(12):
            state = _State(self._guide, home.q + shrink * offset)
            if state.log_density > home.log_density - len(offset) - 10:
                self._state = state
                return

    def _jump(self) -> None:
        """Metropolis moves where paths are slow: between modes, and in a noise level that the
        data bounds only from above.
        """
        transport, mixture, rng = self._guide.transport, self._guide.mixture, self.rng
        has_level = transport.data[0].following and transport.space.priors[1].level_at is not None
        if has_level and rng.random() < _LEVEL_SHARE:
            self._try(self._state.section.with_level_moved(self._state.x, 1.2 * rng.normal()), 0.0)
        if mixture.has_rivals and rng.random() < _SWAP_SHARE:
            here = mixture.locate(self._state.x[: transport.outer])
            point = mixture.swap(here, rng)
            x = np.append(point, self._state.x[transport.outer :])
            self._try(x, mixture.locate(point).log_density - here.log_density)

    def _try(self, x: Array, log_proposal_ratio: float) -> None:
        state = _State(self._guide, self._guide.metric.whiten(x))
        if (
            state.log_density - self._state.log_density - log_proposal_ratio
            > -self.rng.exponential()
        ):
            self._state = state

    def _draw(self, diverged: bool, steps: int, rate: float) -> Draw:
        state, transport = self._state, self._guide.transport
        prior, u, weights, lp = state.section.prior, state.u, state.weights, state.log_posterior
        classes, size = transport.space.places[0][1]
        if len(transport.data[0].contrasts) < classes:
            # What all classes share changes no probability, and so keeps its prior.
            shared = self.rng.standard_normal(size)
            weights, lp = (
                weights + np.tile(shared / classes**0.5, classes),
                lp - float(shared @ shared) / 2,
            )
            u = transport.space.values(prior, weights)
        return Draw(prior, u, weights, (diverged, steps, rate, rate, self._walker.step_size, lp))
