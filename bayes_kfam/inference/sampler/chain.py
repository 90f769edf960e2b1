"""A chain for a few hyperparameters. It updates in turn:

- z, by Hamiltonian dynamics;
- η at fixed z, by Metropolis about the mixture, at the cost of one factorisation;
- now and then, η at fixed weights, which works where the stand-in fails.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.frames import Frame, Guide, State, log_posterior
from bayes_kfam.inference.sampler.hamiltonian import propose
from bayes_kfam.inference.sampler.space import Visit
from bayes_kfam.inference.sampler.walker import Draw, Walker

_SHORT_SHARE = 0.15
_WIDEST_ANGLE = 2.05


def _need(state: State) -> float:
    return min(max(float(state.z @ state.z) / len(state.z) - 1.1, 0.02), 1.0)


class Chain:
    state: State

    def __init__(self, guide: Guide, walker: Walker) -> None:
        self.guide, self.walker, self.rng = guide, walker, walker.rng

    def run(self, count: int, tuning: bool) -> Iterator[Draw]:
        walker, log_step_sizes = self.walker, list[float]()
        with np.errstate(all="ignore"):
            last = walker.last
            self.state = (
                self._frame(last.point).located(last.u) if last else self._dispersed_start()
            )
            for _ in range(count):
                diverged, steps, rates, hyper_rates = False, 0, [], []
                for _ in range(walker.sweeps):
                    for _ in range(self._repeats()):
                        path, failed = propose(self.state, walker.step_size, self.rng)
                        rates.append(self._accept(path.end, -path.energy_error))
                        diverged, steps = diverged or failed, steps + path.steps
                    hyper_rates.append(self._move_hyperparameters())
                    if tuning:
                        accepted = 0.0 if path.refined else rates[-1]
                        self._adapt(accepted, hyper_rates[-1], len(log_step_sizes))
                        log_step_sizes.append(math.log(walker.step_size))
                means = sum(rates) / len(rates), sum(hyper_rates) / len(hyper_rates)
                state = self.state
                statistics = diverged, steps, *means, walker.step_size, state.log_posterior
                yield Draw(state.frame.prior, state.u, state.weights, statistics)
        if log_step_sizes:
            walker.step_size = math.exp(np.mean(log_step_sizes[len(log_step_sizes) // 2 :]))
        walker.last = Visit.of(self.state.frame.prior, self.state.u)

    def _frame(self, point: Array) -> Frame:
        return Frame(self.guide, self.guide.space.prior(point))

    def _repeats(self) -> int:
        """Where a factorisation costs many steps of z, a second path is nearly free."""
        free, step = len(self.state.frame.prior.point) > 0, self.walker.step_size
        return 2 if free and len(self.state.z) * step > 150 > 125 * step else 1

    def _dispersed_start(self) -> State:
        """A draw from the approximation, drawn in towards its centre until it is plausible."""
        mixture, home = self.guide.mixture, self.walker.home
        point, root = mixture.centres[home], mixture.roots[home]
        frame = self._frame(point)
        best = frame.located(self.guide.stand_ins[home].anchors[0].vectors[0])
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
        angle = self.walker.angle * (0.3 if self.rng.random() < _SHORT_SHARE else 1.0)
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
        walker, rate = self.walker, 1 / math.sqrt(8 + done)
        walker.step_size = min(
            walker.step_size * math.exp(rate * (accepted - walker.target_accept)), 2.5
        )
        walker.angle = min(walker.angle * math.exp(rate * (moved - 0.28)), _WIDEST_ANGLE)
