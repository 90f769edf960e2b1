"""One chain. It updates in turn:

- z, by Hamiltonian dynamics;
- η at fixed z, by Metropolis about the mixture, at the cost of one factorisation;
- now and then, η at fixed weights, which works where the stand-in fails.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.frames import Frame, Guide, State, log_posterior
from bayes_kfam.inference.sampler.hamiltonian import propose
from bayes_kfam.inference.sampler.space import Visit

_SHORT_SHARE = 0.15
_WIDEST_ANGLE = 2.05
STATISTICS = ("diverging", "n_steps", "acceptance_rate", "hyper_acceptance_rate", "step_size", "lp")


def _need(state: State) -> float:
    return min(max(float(state.z @ state.z) / len(state.z) - 1.1, 0.02), 1.0)


@dataclass
class Walker:
    """A draw is `sweeps` rounds of moves, so that successive draws differ enough."""

    rng: np.random.Generator
    #: The mode at which it begins.
    home: int = 0
    step_size: float = 0.8
    angle: float = 1.2
    sweeps: int = 1
    target_accept: float = 0.84
    last: Visit | None = None
    guide: Guide = field(init=False, repr=False)
    state: State = field(init=False, repr=False)

    def run(
        self, guide: Guide, count: int, tuning: bool
    ) -> Iterator[tuple[State, tuple[float, ...]]]:
        """Each draw, with its `STATISTICS`. Between runs a chain holds no large matrix."""
        self.guide = guide
        log_step_sizes: list[float] = []
        with np.errstate(all="ignore"):
            last = self.last
            self.state = (
                self._frame(last.point).located(last.u) if last else self._dispersed_start()
            )
            for _ in range(count):
                diverged, steps, rates, hyper_rates = False, 0, [], []
                for _ in range(self.sweeps):
                    for _ in range(self._repeats()):
                        proposal = propose(self.state, self.step_size, self.rng)
                        rates.append(self._accept(proposal.state, proposal.log_ratio))
                        diverged, steps = diverged or proposal.diverged, steps + proposal.steps
                    hyper_rates.append(self._move_hyperparameters())
                    if tuning:
                        accepted = 0.0 if proposal.refined else rates[-1]
                        self._adapt(accepted, hyper_rates[-1], len(log_step_sizes))
                        log_step_sizes.append(math.log(self.step_size))
                means = sum(rates) / len(rates), sum(hyper_rates) / len(hyper_rates)
                yield (
                    self.state,
                    (diverged, steps, *means, self.step_size, self.state.log_posterior),
                )
        if log_step_sizes:
            self.step_size = math.exp(np.mean(log_step_sizes[len(log_step_sizes) // 2 :]))
        self.last = self.state.visit()
        del self.state, self.guide

    def _frame(self, point: Array) -> Frame:
        return Frame(self.guide, self.guide.space.prior(point))

    def _repeats(self) -> int:
        """Where a factorisation costs many steps of z, a second path is nearly free."""
        free = len(self.state.frame.prior.point) > 0
        return 2 if free and len(self.state.z) * self.step_size > 150 > 125 * self.step_size else 1

    def _dispersed_start(self) -> State:
        """A draw from the approximation, drawn in towards its centre until it is plausible."""
        mixture = self.guide.mixture
        point, root = mixture.centres[self.home], mixture.roots[self.home]
        frame = self._frame(point)
        best = frame.located(self.guide.stand_ins[self.home].anchors[0].vectors[0])
        offset, z = (
            root @ self.rng.standard_normal(len(root)),
            self.rng.standard_normal(len(best.z)),
        )
        for shrink in 0.7 ** np.arange(12):
            with suppress(np.linalg.LinAlgError):
                frame = self._frame(point + shrink * offset) if len(offset) else frame
                state = frame.state(shrink * z)
                if state.log_density > best.log_density - len(z) - 10:
                    return state
        return best

    def _accept(self, proposal: State, log_ratio: float) -> float:
        probability = math.exp(min(log_ratio, 0.0)) if log_ratio > -np.inf else 0.0  # NaN gives 0
        if self.rng.random() < probability:
            self.state = proposal
        return probability

    def _move_hyperparameters(self) -> float:
        old, rate = self.state, 0.0
        if not len(old.frame.prior.point):
            return 1.0
        # Some shorter moves, which get out of a tail where the mixture is too thin.
        angle = self.angle * (0.3 if self.rng.random() < _SHORT_SHARE else 1.0)
        with suppress(np.linalg.LinAlgError):
            frame = self._frame(self.guide.mixture.step(old.frame.location, angle, self.rng))
            new = frame.state(old.z)
            proposed = frame.location.log_density - old.frame.location.log_density
            rate = self._accept(new, new.log_density - old.log_density - proposed)
        for _ in range(2):
            if self.rng.random() < _need(self.state):
                self._move_at_fixed_weights()
        return rate

    def _move_at_fixed_weights(self) -> None:
        """A random walk in η that keeps w, tried the more often the further z is from N(0, I).

        Where σ is far larger than any stand-in was fitted for, those would trap the chain.
        """
        space, state, rng = self.guide.space, self.state, self.rng
        root = self.guide.mixture.roots[0]
        step = root @ rng.standard_normal(len(root)) * (0.3 if rng.random() < 0.5 else 0.8)
        if rng.random() < 0.6:  # amplitudes alone, which can go further
            step = np.where(space.is_lengthscale, 0, 2 * step)
        with suppress(np.linalg.LinAlgError):
            prior = space.prior(state.frame.prior.point + step)
            u = space.values(prior, state.weights)
            # Two stages of acceptance, so that only a likely move pays for a factorisation.
            gain = log_posterior(space, prior, u, state.weights)[0] - state.log_posterior
            if gain > -rng.exponential():
                proposal = Frame(self.guide, prior).located(u)
                self._accept(proposal, math.log(_need(proposal) / _need(state)))

    def _adapt(self, accepted: float, moved: float, done: int) -> None:
        rate = 1 / math.sqrt(8 + done)
        self.step_size = min(self.step_size * math.exp(rate * (accepted - self.target_accept)), 2.5)
        self.angle = min(self.angle * math.exp(rate * (moved - 0.28)), _WIDEST_ANGLE)
