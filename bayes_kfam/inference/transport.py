"""An exact sampler for the weights and the hyperparameters η together.

A Gaussian pseudo-likelihood stands in for the likelihood. Given η its posterior for the weights is
a Gaussian, w = m(η) + L(η)⁻ᵀ z. The true posterior, written in (η, z), is then nearly a product of
the evidence in η and N(0, I) in z, so the chain updates in turn:

- z by Hamiltonian dynamics;
- η by Metropolis, with a Crank–Nicolson proposal about a Student t: an independent draw where the
  t fits, shrinking to a local move where it does not. Each costs one factorisation;
- now and then, η at fixed w, which works where the pseudo-likelihood fails.

All accept against the true density, so a poor approximation costs speed and never accuracy. The
warm-up refits the pseudo-likelihood and the t to the draws, and all adaptation ends with it.
"""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import Latents
from bayes_kfam.inference.frames import Frame, State
from bayes_kfam.inference.gaussian import PseudoLikelihood
from bayes_kfam.inference.hamiltonian import propose

_FREEDOM = 6.0  # of the t
_SHORT_SHARE = 0.2
_MAX_SWEEPS = 6
_PROBES = 16  # values of each latent whose mixing the warm-up watches
_ANCHOR_VALUES = 4_000_000  # values of θ kept to refit the pseudo-likelihood


@dataclass(frozen=True, eq=False)
class Start:
    """Where chains begin: the unconstrained η, its rough covariance, and the stand-in."""

    point: Array
    covariance: Array
    pseudo: PseudoLikelihood


def _need(state: State) -> float:
    return min(max(float(state.z @ state.z) / len(state.z) - 1.1, 0.02), 1.0)


class TransportSampler:
    """One chain. A draw is `sweeps` rounds of moves, so that successive draws differ enough."""

    state: State

    def __init__(self, problem: Problem, start: Start, rng: np.random.Generator, tune: int) -> None:
        self.problem, self.rng, self.tune = problem, rng, tune
        self.pseudo = start.pseudo
        self.centre, self.covariance = start.point, start.covariance
        self.root = np.linalg.cholesky(start.covariance)
        self.step_size, self.innovation, self.sweeps = 0.8, 1.0, 1
        self.iteration = 0
        self._position: tuple[Array, Array] | None = None
        self._probes = [spread_indices(part.size, _PROBES) for part in start.pseudo.theta]
        self._points: list[Array] = []
        self._watched: list[Array] = []
        self._thetas: list[Latents] = []
        self._log_step_sizes: list[float] = []

    @np.errstate(all="ignore")
    def resume(self) -> None:
        """Start, or go on from where `suspend` left off."""
        self.state = self._located(*self._position) if self._position else self._dispersed_start()

    def suspend(self) -> None:
        """Let go of the large matrices, before the chain is kept or sent to another worker."""
        self._position = self.state.frame.point, self.state.weights
        del self.state

    def _located(self, point: Array, weights: Array) -> State:
        frame = Frame.at(self.problem, self.pseudo, point)
        return frame.state(frame.gaussian.whiten(weights))

    def _dispersed_start(self) -> State:
        """A draw from the approximation, drawn in towards its centre until it is plausible."""
        centre = frame = Frame.at(self.problem, self.pseudo, self.centre)
        size = len(centre.gaussian.mean)
        best = centre.state(np.zeros(size))
        offset = self.root @ self.rng.standard_normal(len(self.root))
        z = self.rng.standard_normal(size)
        for shrink in 0.7 ** np.arange(12):
            with suppress(np.linalg.LinAlgError):
                if len(offset):
                    frame = Frame.at(self.problem, self.pseudo, self.centre + shrink * offset)
                state = frame.state(shrink * z)
                if state.log_density > best.log_density - size - 10:
                    return state
        return best

    @np.errstate(all="ignore")
    def advance(self) -> dict[str, float]:
        """One draw, and its statistics."""
        tuning, free = self.iteration < self.tune, len(self.centre) > 0
        # Where a factorisation costs many steps of z, more of those are nearly free.
        most = 2 if self.step_size > 1.2 else 5
        repeats = min(max(int(len(self.state.z) * self.step_size / 25), 1), most)
        diverging, steps, rates, hyper_rates = False, 0, [], []
        for _ in range(self.sweeps):
            for _ in range(repeats if free else 1):
                proposal = propose(self.state, self.step_size, self.rng)
                rates.append(self._accept(proposal.state, proposal.log_ratio))
                diverging, steps = diverging or proposal.diverged, steps + proposal.steps
            hyper_rates.append(self._move_hyperparameters() if free else 1.0)
            for _ in range(3 * free):
                self._move_at_fixed_weights()
            if tuning:
                self._adapt_step_sizes(0.0 if proposal.refined else rates[-1], hyper_rates[-1])
        self.iteration += 1
        if tuning:
            self._adapt_shapes()
        return {
            "diverging": diverging,
            "n_steps": steps,
            "acceptance_rate": sum(rates) / len(rates),
            "hyper_acceptance_rate": sum(hyper_rates) / len(hyper_rates),
            "step_size": self.step_size,
            "lp": self.state.log_posterior,
        }

    def _accept(self, proposal: State, log_ratio: float) -> float:
        probability = math.exp(min(log_ratio, 0.0)) if log_ratio > -np.inf else 0.0  # NaN gives 0
        if self.rng.random() < probability:
            self.state = proposal
        return probability

    def _move_hyperparameters(self) -> float:
        size = len(self.centre)
        old = blas.dtrsv(self.root, self.state.frame.point - self.centre, lower=1)
        # The t is a scale mixture of normals; given its scale, this move leaves it invariant.
        scale = math.sqrt((_FREEDOM + old @ old) / self.rng.chisquare(_FREEDOM + size))
        # Some shorter moves, which get out of a tail where the t is too thin.
        innovation = self.innovation * (0.45 if self.rng.random() < _SHORT_SHARE else 1.0)
        noise = innovation * scale * self.rng.standard_normal(size)
        new = math.sqrt(1 - innovation**2) * old + noise
        try:
            frame = Frame.at(self.problem, self.pseudo, self.centre + self.root @ new)
        except np.linalg.LinAlgError:
            return 0.0
        proposal = frame.state(self.state.z)
        t_ratio = (_FREEDOM + size) / 2 * math.log((_FREEDOM + new @ new) / (_FREEDOM + old @ old))
        return self._accept(proposal, proposal.log_density - self.state.log_density + t_ratio)

    def _move_at_fixed_weights(self) -> None:
        """A random walk in η that keeps w, tried the more often the further z is from N(0, I).

        Where σ is so large that classes separate, θ scales with σ, and the pseudo-likelihood, which
        holds θ in place, would trap the chain.
        """
        problem, state, rng = self.problem, self.state, self.rng
        if rng.random() >= _need(state):
            return
        step = self.root @ rng.standard_normal(len(self.root)) * rng.choice([0.3, 0.8])
        if rng.random() < 0.6:  # amplitudes alone, which can go further
            step = np.where(problem.is_lengthscale, 0, 2 * step)
        point = state.frame.point + step
        with suppress(np.linalg.LinAlgError):
            objective = Objective.at(problem, problem.constrain(point))
            log_ratio = objective.evaluate(state.weights)[0] + problem.log_prior(point)
            # Two stages of acceptance, so that only a likely move pays for a factorisation.
            if log_ratio - state.log_posterior > -rng.exponential():
                frame = Frame.of(objective, self.pseudo, point)
                proposal = frame.state(frame.gaussian.whiten(state.weights))
                self._accept(proposal, math.log(_need(proposal) / _need(state)))

    # The warm-up

    def _adapt_step_sizes(self, accepted: float, moved: float) -> None:
        rate = 1 / math.sqrt(5 + len(self._log_step_sizes))
        self.step_size = min(self.step_size * math.exp(rate * (accepted - 0.86)), 2.5)
        self.innovation = min(self.innovation * math.exp(rate * (moved - 0.3)), 1.0)
        self._log_step_sizes.append(math.log(self.step_size))
        point, theta = self.state.frame.point, self.state.theta
        probed = [part.ravel()[at] for part, at in zip(theta, self._probes, strict=True)]
        self._points.append(point)
        self._watched.append(np.concatenate([point, *probed]))

    def _adapt_shapes(self) -> None:
        room = max(_ANCHOR_VALUES // sum(part.size for part in self.state.theta), 20)
        self._thetas = [*self._thetas[-room:], self.state.theta]
        if self.iteration not in (self.tune // 6, self.tune // 2, self.tune):
            return
        if len(self._thetas) < 20:
            return
        watched = np.array(self._watched[len(self._watched) // 5 :])
        jumps = np.mean(np.diff(watched, axis=0) ** 2, axis=0) + 1e-300
        correlation = float(np.clip(1 - np.min(jumps / watched.var(axis=0)) / 2, 0.01, 0.999))
        if len(self.centre):
            self._refit_proposal(np.array(self._points[len(self._points) // 5 :]), correlation)
        # Enough sweeps for each draw that the slowest quantity half forgets the last one.
        sweeps = round(math.log(0.5) / math.log(correlation))
        self.sweeps = min(max(sweeps, 1), _MAX_SWEEPS if self.iteration == self.tune else 3)
        if self.iteration == self.tune:
            recent = self._log_step_sizes[len(self._log_step_sizes) // 2 :]
            self.step_size = math.exp(np.mean(recent))
            self._points, self._thetas = [], []
        else:
            self.pseudo = PseudoLikelihood.average(self.problem, self._thetas[10:])
            self.state = self._located(self.state.frame.point, self.state.weights)
        self._watched, self._log_step_sizes = [], []

    def _refit_proposal(self, points: Array, correlation: float) -> None:
        effective = len(points) * (1 - correlation) / (1 + correlation)
        trust = effective / (effective + 2 * len(self.centre))
        self.centre = trust * points.mean(axis=0) + (1 - trust) * self.centre
        self.covariance = trust * np.atleast_2d(np.cov(points.T)) + (1 - trust) * self.covariance
        self.root = np.linalg.cholesky(self.covariance)
