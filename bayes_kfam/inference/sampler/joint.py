"""The joint move: Hamiltonian Monte Carlo on the hyperparameters η and the whitened latents z.

It is for many hyperparameters, where Metropolis steps are too slow. The coordinates x hold η, any
scores of `collapsed.py`, any noise block's z, and then the main block's z unless that is exactly
standard normal. `metric.py` rescales them to a nearly standard normal q, whose own dynamics are
followed exactly, as in `hamiltonian.py`.

The main z is *fast*: it moves with no new factorisation. The other coordinates are *slow*. The
integrator has multiple time steps: several fast ones to each slow one, whose gradient is averaged
over them. Trajectories are short, and the momentum is only partly refreshed between them (Horowitz
1991). The uniform variable of the acceptance test is not drawn afresh but drifts, so that
rejections, which reverse the momentum, come in runs (Neal 2020).

Where η has several modes, each has its own approximation and metric. A trajectory draws which of
them to use, mode k with a probability r(k | η) that favours the nearest. As k is an auxiliary
variable, the acceptance ratio gains the factor r(k | end) / r(k | start). So a trajectory may end
in another mode, and no chain is trapped near the border between two. A trajectory that begins
outside mode k may well fail. So it is not tried again with smaller steps, does not adapt the step
size, and is no divergence.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.chain import Chain, Sampler
from bayes_kfam.inference.sampler.gradient import slow_gradient
from bayes_kfam.inference.sampler.hamiltonian import Trajectory, refine
from bayes_kfam.inference.sampler.metric import Metric
from bayes_kfam.inference.sampler.mixture import pick
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.whitening import Position, Whitening

#: The fewest and the most steps of z to each slow step, where z is far from normal. More allow
#: longer slow steps, and each costs a likelihood.
_FAST_STEPS = 3, 40
#: How many times shorter they are than steps of z alone, so that their errors waste few gradients.
_FAST_MARGIN = 1.5
#: The simulated time of a trajectory. At π / 2 a standard normal would forget its start, and beyond
#: that its squares mix worse.
_PATH_TIME = 1.9
#: The fewest and the most slow steps in one. Fewer lose less to a rejection, and evaluate more end
#: points.
_PATH_STEPS = 2, 4
#: The simulated time in which the momentum's autocorrelation falls to 1 / e. A longer one travels
#: further in one direction, but changes the energy more slowly.
_MEMORY = 4.0
#: The squared momentum at which a trajectory is given up as divergent. A higher one only prolongs
#: it.
_BLOWN_UP = 1e7
#: The uniform variable's move for each trajectory. Less makes longer runs of both outcomes.
_DRIFT = 0.08
#: The share of trajectories whose mode is drawn without regard to η. More cross between modes
#: sooner, and are wasted where those lie apart.
_ANY_MODE = 0.1


def move_jointly(chain: Chain) -> None:
    """One short trajectory, which continues from the momentum of the last."""
    sampler, rng, step = chain.sampler, chain.rng, chain.state.hyper_step
    steps = min(max(round(_PATH_TIME / step.value), _PATH_STEPS[0]), _PATH_STEPS[1])
    size = step.value * rng.uniform(0.7, 1.2)
    chances = _mode_chances(sampler, chain.position)
    mode = pick(chances, rng) if len(chances) > 1 else 0
    integrator = _Integrator(sampler, mode, size, steps, chain.state.latent_step.value)
    fresh = rng.standard_normal(len(integrator.metric.centre))
    momentum, uniform = chain.persistent or (rng.standard_normal(len(fresh)), rng.uniform(-1, 1))
    kept = math.exp(-integrator.step * steps / _MEMORY)
    momentum = kept * momentum + (1 - kept**2) ** 0.5 * fresh
    uniform = (uniform + _DRIFT + 1) % 2 - 1

    began_inside = _mode_at(sampler, chain.position) == mode
    follow = partial(refine, integrator.follow) if began_inside else integrator.follow
    chain.persistent = -momentum, uniform  # as a rejection leaves it
    with suppress(np.linalg.LinAlgError):
        path = follow(sampler.in_coordinates_of(mode, chain.position), momentum)
        chain.steps += path.steps
        if began_inside:
            _report(chain, path, integrator.diverged(path))
        end_mode = _mode_at(sampler, path.end)
        ratio = np.exp(-path.energy_error) * _mode_chances(sampler, path.end)[mode] / chances[mode]
        # The way back from another mode would not be refined.
        if abs(uniform) < ratio and (end_mode == mode or not path.refined):
            chain.position = sampler.in_coordinates_of(end_mode, path.end)
            chain.persistent = path.momentum, uniform / ratio
            if began_inside and end_mode == mode and not path.refined:
                chain.seen.gradients.extend(integrator.gradients)


def _report(chain: Chain, path: Trajectory[Position], diverged: bool) -> None:
    """Note how a trajectory went and, in the warm-up, adapt the step size to it."""
    chain.diverged |= diverged
    chain.hyper_rates.append(rate := min(np.exp(-path.energy_error), 1))
    if chain.tuning:
        chain.state.hyper_step.adapt(0.0 if path.refined else rate)


def _mode_at(sampler: Sampler, position: Position) -> int:
    return sampler.mode_of(position.whitening.prior.point)


def _mode_chances(sampler: Sampler, position: Position) -> Array:
    """r(k | η) for each mode k: mostly its share of the mixture's density at η."""
    if (count := len(sampler.approximations)) == 1:
        return np.ones(1)
    mixture = sampler.mixture
    shares = np.bincount(mixture.modes, mixture.locate(position.whitening.prior.point).shares)
    return (1 - _ANY_MODE) * shares / shares.sum() + _ANY_MODE / count


def _turn(q: Array, momentum: Array, angle: float) -> None:
    """The exact dynamics of a standard normal, in place."""
    cos, sin = math.cos(angle), math.sin(angle)
    q[:], momentum[:] = cos * q + sin * momentum, cos * momentum - sin * q


@dataclass
class _Integrator:
    """Simulates trajectories of `steps` steps, and holds what it met on the last of them."""

    sampler: Sampler
    #: Whose metric and approximation it uses.
    mode: int
    step: float
    steps: int
    #: The step size that suits z alone.
    latent_step: float
    gradients: list[Array] = field(default_factory=list)
    left_domain: bool = False

    @property
    def metric(self) -> Metric:
        return self.sampler.metrics[self.mode]

    def follow(self, start: Position, momentum: Array, fineness: int = 1) -> Trajectory[Position]:
        """One trajectory, with each slow step divided into `fineness` parts."""
        metric, step, steps = self.metric, self.step / fineness, self.steps * fineness
        y = metric.skew.unskewed(start.whitening.prior.point)
        x = np.concatenate([y, start.whitening.noise_z, start.z])
        q, p, slow = metric.whiten(x[: len(momentum)]), momentum.copy(), slice(metric.slow)
        self.gradients, self.left_domain = [], True
        try:
            for taken in range(steps):
                _turn(q[slow], p[slow], step if taken else step / 2)
                self._kick(q, p, step)
                if not p @ p < _BLOWN_UP:
                    break
            _turn(q[slow], p[slow], step / 2)
            z = (x := metric.colour(q))[metric.slow :]
            end = self._whitening(x).position(z if len(z) else start.z)
            self.left_domain = end.log_density == -np.inf
        except np.linalg.LinAlgError:
            return Trajectory(start, p, np.inf, steps, False)
        error = (p @ p - momentum @ momentum) / 2 + start.log_density - end.log_density
        error += metric.skew.log_jacobian(y) - metric.skew.log_jacobian(x[: metric.outer])
        return Trajectory.judged(end, p, error, steps)

    def diverged(self, path: Trajectory[Position]) -> bool:
        """Whether it was unstable, other than by leaving the domain at an ordinary speed."""
        blown_up = path.momentum @ path.momentum >= _BLOWN_UP
        return not path.stable and bool(blown_up or not self.left_domain)

    def _whitening(self, x: Array) -> Whitening:
        space, metric = self.sampler.space, self.metric
        prior = space.prior(metric.skew.skewed(x[: metric.outer]))
        noise_z = x[metric.outer : metric.slow]
        return self.sampler.whitening_kind(self.sampler.approximations[self.mode], prior, noise_z)

    def _kick(self, q: Array, p: Array, step: float) -> None:
        """One step at fixed slow coordinates, in which only their momentum and the fast z move."""
        metric, slow, fast = self.metric, slice(self.metric.slow), slice(self.metric.slow, None)
        whitening, gradient = self._whitening(x := metric.colour(q)), np.zeros(len(q))
        positions, inner = [], self._fast_steps(whitening)
        for i in range(inner):
            _turn(q[fast], p[fast], step / inner / (1 if i else 2))
            positions.append(whitening.position((x := metric.colour(q))[fast]))
            gradient[fast] = positions[-1].force() - x[fast]
            p += step / inner * metric.pull(gradient)
            p[fast] += step / inner * q[fast]
        if inner:
            _turn(q[fast], p[fast], step / inner / 2)
        by_slow, outer = np.zeros(len(q)), slice(metric.outer)
        by_slow[slow] = gradient[slow] = slow_gradient(whitening, positions)
        by_slow[outer] = metric.skew.pull(x[outer], gradient[outer])
        p[slow] += step * (metric.pull(by_slow)[slow] + q[slow])
        x[outer] = whitening.prior.point
        self.gradients.append(np.array([x, gradient]))

    def _fast_steps(self, whitening: Whitening) -> int:
        """With few labels or counts for each weight, z is far from normal and needs several."""
        if self.metric.slow == len(self.metric.centre):
            return 0
        space = cast(ProblemSpace, self.sampler.space)
        sites, size = space.linear.dense_designs[0].shape
        if len(space.places) > 1 or sites >= 10 * size:
            return 1
        needed = _FAST_MARGIN * self.step * whitening.main.stiffness / self.latent_step
        return math.ceil(min(max(_FAST_STEPS[0], needed), _FAST_STEPS[1]))
