"""One Markov chain: what all chains share, what each keeps between runs, and its loop.

A move is any function of a `Chain` that leaves the posterior invariant. It may replace the chain's
`position`, and reports how it went. In the warm-up, each move's step size adapts by Robbins–Monro
steps on its log, towards an acceptance rate.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.metric import Metric
from bayes_kfam.inference.sampler.mixing import Propagation, QuantileHistograms, can_propagate
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.record import Record
from bayes_kfam.inference.sampler.schedule import Schedule
from bayes_kfam.inference.sampler.space import Draw, LatentPrior, Space
from bayes_kfam.inference.sampler.surrogate import Pool, Surrogate
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Position, Whitening

type Move = Callable[["Chain"], None]


class SlowEntries(NamedTuple):
    """The `entries` of η that the joint move mixes slowly, and a mixture that is fitted to them."""

    entries: Array
    mixture: StudentMixture


@dataclass(frozen=True, eq=False)
class Sampler:
    """What all chains share: their moves, and what the warm-up fits for those."""

    space: Space
    schedule: Schedule[Move]
    #: A mode of the weights at each mode of the hyperparameters η.
    starts: Sequence[Draw]
    mixture: StudentMixture
    #: One for each mode of η, or one for all.
    approximations: Sequence[GaussianApproximation]
    #: Only for moves that follow the gradient in η: one for each approximation.
    metrics: Sequence[Metric] = ()
    #: How z maps to u. Moves carry z from one η to another, so it is the same for all.
    whitening_kind: type[Whitening] = Whitening
    slow: SlowEntries | None = None
    #: Only for Metropolis steps and jumps in η.
    surrogate: Surrogate | None = None
    #: The mixture's log density under which η counts as in its tails.
    tails_from: float = -math.inf
    #: Only for Student's errors: the pairs of rows of which θ can follow either, but not both.
    rival_rows: Sequence[tuple[int, int]] = ()

    @cached_property
    def histograms(self) -> list[QuantileHistograms]:
        """Only for Student's errors with a constant scale: their mixing variables in each mode."""
        if not can_propagate(space := self.space):
            return []
        priors = map(space.prior, map(self.mixture.centre_of, range(len(self.approximations))))
        return [QuantileHistograms.of(Propagation.settled(space, p).probabilities) for p in priors]

    def mode_of(self, point: Array) -> int:
        """Which approximation belongs to this η."""
        return self.mixture.locate(point).mode if len(self.approximations) > 1 else 0

    def modes_of(self, points: Array) -> Array:
        """Likewise, for each of the points (n, η)."""
        several = len(self.approximations) > 1
        return self.mixture.modes_of(points) if several else np.zeros(len(points), int)

    def whitening(
        self, prior: LatentPrior, noise_z: Array | None = None, u: Array | None = None
    ) -> Whitening:
        """As `Whitening`, under the approximation that belongs to this η."""
        return self.whitening_kind(
            self.approximations[self.mode_of(prior.point)], prior, noise_z, u
        )

    def position(self, point: Array, u: Array) -> Position:
        """The position with this η and u."""
        return self.whitening(self.space.prior(point), u=u).located(u)

    def in_coordinates_of(self, mode: int, position: Position) -> Position:
        """The same η and u under this mode's approximation.

        Approximations that are exact all map the main z to the same u, so that z is kept.
        """
        old, approximation = position.whitening, self.approximations[mode]
        if old.approximation is approximation:
            return position
        new = old.with_same_noise(approximation, old.prior, position.u)
        return new.position(position.z) if approximation.is_exact else new.located(position.u)


@dataclass
class StepSize:
    """A move's step size, the largest that it may become, and the acceptance rate that it seeks."""

    value: float
    largest: float
    target: float
    _logs: list[float] = field(default_factory=list)

    def adapt(self, accepted: float) -> None:
        """Take one Robbins–Monro step, given a move's probability of acceptance."""
        gain = (accepted - self.target) / math.sqrt(8 + len(self._logs))
        self.value = min(self.value * math.exp(gain), self.largest)
        self._logs.append(math.log(self.value))

    def settle(self) -> None:
        """End a stage of the warm-up, at the geometric mean over its later part."""
        if self._logs:
            self.value, self._logs = math.exp(np.mean(self._logs[len(self._logs) // 3 :])), []


@dataclass
class ChainState:
    """A chain's random numbers, tuning and last draw. It is small, as it travels to workers."""

    rng: np.random.Generator
    #: Which mode of the hyperparameters η it begins at.
    mode_index: int
    #: Of the move in z, of the move in η, and of any in a noise block's z alone.
    latent_step: StepSize
    hyper_step: StepSize
    noise_step: StepSize
    #: Iterations for each draw that is kept, and all those made so far.
    thinning: int = 1
    iterations: int = 0
    last: Draw | None = None

    @property
    def steps(self) -> tuple[StepSize, ...]:
        """All its step sizes."""
        return self.latent_step, self.hyper_step, self.noise_step


class Evaluations(NamedTuple):
    """What the moves have computed of the log density, to which the sampler is refitted."""

    #: Each a point and the gradient there, as two rows, for the next metric.
    gradients: list[Array]
    #: For the next surrogate, as `surrogate.trial` gives them.
    trials: list[Array]
    #: The probabilities of acceptance of jumps in all of η, for the choice of how many to make.
    jump_rates: list[float]


class Chain:
    """A chain that resumes from its `ChainState`, and updates that. With `tuning`, it adapts."""

    @np.errstate(all="ignore")
    def __init__(self, sampler: Sampler, state: ChainState, tuning: bool) -> None:
        self.sampler, self.state, self.rng, self.tuning = sampler, state, state.rng, tuning
        last = state.last
        self.position = sampler.position(last.point, last.u) if last else self._dispersed_start()
        #: For a move whose momentum persists: that momentum, and its uniform variable.
        self.persistent: tuple[Array, float] | None = None
        #: For jumps in η: their candidates.
        self.pool: Pool | None = None
        self.seen = Evaluations([], [], [])
        #: Since the last kept draw: any divergence, the leapfrog steps, and the acceptance rates.
        self.diverged, self.steps = False, 0
        self.latent_rates, self.hyper_rates = [1.0], [1.0]

    def run(self, count: int) -> Record:
        """The next `count` kept draws."""
        state, cycle, kept = self.state, self.sampler.schedule.cycle(), []
        with np.errstate(all="ignore"):
            for _ in range(count):
                for _ in range(state.thinning):
                    for move in cycle[state.iterations % len(cycle)]:
                        move(self)
                    state.iterations += 1
                kept.append(self._kept())
        for step in state.steps:
            step.settle()
        state.last = Draw.of(self.position.whitening.prior, self.position.u)
        return Record.of_chain(kept)

    def accept(self, candidate: Position, log_ratio: float) -> float:
        """The Metropolis–Hastings test. It returns the probability of acceptance."""
        probability = math.exp(min(log_ratio, 0.0)) if log_ratio > -np.inf else 0.0  # NaN gives 0
        if self.rng.random() < probability:
            self.position = candidate
        return probability

    def _dispersed_start(self) -> Position:
        """A draw from the approximation, shrunk towards the mode until not far out in a tail."""
        sampler, rng, start = self.sampler, self.rng, self.sampler.starts[self.state.mode_index]
        best, root = sampler.position(start.point, start.u), sampler.mixture.roots
        offset = root[sampler.mixture.locate(start.point).shares.argmax()] @ rng.standard_normal(
            len(start.point)
        )
        z, noise_z = (rng.standard_normal(len(v)) for v in (best.z, best.whitening.noise_z))
        for shrink in 0.7 ** np.arange(12):
            with suppress(np.linalg.LinAlgError):
                prior = sampler.space.prior(start.point + shrink * offset)
                position = sampler.whitening(prior, shrink * noise_z).position(shrink * z)
                if position.log_density > best.log_density - len(z) - len(noise_z) - 10:
                    return position
        return best

    def _kept(self) -> tuple[Array, ...]:
        """The position's fields in a `Record`. With no move of a kind, its last rate repeats."""
        position, space = self.position, self.sampler.space
        prior, u, weights, lp = (
            position.whitening.prior,
            position.u,
            position.weights,
            position.log_posterior,
        )
        if space.contrasts is not None and len(space.contrasts) < space.contrasts.shape[1]:
            # The sum over the classes changes no probability, so it is drawn from its prior.
            classes, size = space.places[0][1]
            shared = self.rng.standard_normal(size)
            weights = weights + np.tile(shared / classes**0.5, classes)
            u, lp = space.values(prior, weights), lp - float(shared @ shared) / 2
        rates = []
        for seen in self.latent_rates, self.hyper_rates:
            rates.append(sum(seen[1:]) / len(seen[1:]) if seen[1:] else seen[0])
            seen[:] = rates[-1:]
        statistics = self.diverged, self.steps, *rates, self.state.latent_step.value, lp
        self.diverged, self.steps = False, 0
        return prior.point, u, prior.levels, prior.values, weights, np.array(statistics)
