"""An exact sampler for the weights and the hyperparameters η together.

A Gaussian pseudo-likelihood stands in for the likelihood. Given η its posterior for the weights is
a Gaussian, w = m(η) + L(η)⁻ᵀ z. The true posterior, written in (η, z), is then nearly a product of
the evidence in η and N(0, I) in z, so the two are updated in turn:

- z by Hamiltonian dynamics that follow the N(0, I) part exactly, and need no factorisation;
- η by Metropolis, with a Crank–Nicolson proposal about a Student t: an independent draw where the
  t fits, shrinking to a local move where it does not. Each costs one factorisation.

Both accept against the true density, so a poor approximation costs speed and never accuracy. All
adaptation ends with the warm-up.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas

from bayes_kfam.arrays import Array
from bayes_kfam.curvature import Latents
from bayes_kfam.inference.gaussian import Gaussian, PseudoLikelihood
from bayes_kfam.problem import Objective, Problem

_FREEDOM = 6.0  # of the t
_MAX_LEAPFROGS = 100
_MAX_SWEEPS = 8
_DIVERGENCE = 1000.0  # an energy error, as in NUTS


@dataclass(frozen=True, eq=False)
class Start:
    """Where chains begin: the unconstrained η, its rough covariance, and the stand-in."""

    point: Array
    covariance: Array
    pseudo: PseudoLikelihood


@dataclass(frozen=True, eq=False)
class _Frame:
    """Everything that depends on η alone."""

    point: Array
    objective: Objective
    gaussian: Gaussian
    log_weight: float  # the log prior of η and the log Jacobian of z → w


@dataclass(frozen=True, eq=False)
class _State:
    frame: _Frame
    z: Array
    weights: Array
    theta: Latents
    gradient: Array
    log_density: float


class TransportSampler:
    def __init__(self, problem: Problem, start: Start, rng: np.random.Generator, tune: int) -> None:
        self.problem, self.rng, self.tune = problem, rng, tune
        self.pseudo = start.pseudo
        self.centre, self.covariance = start.point, start.covariance
        self.root = np.linalg.cholesky(start.covariance)
        self.step_size, self.innovation, self.sweeps = 0.8, 1.0, 1
        self.iteration = 0
        self._points: list[Array] = []
        self._thetas: list[Latents] = []
        self._log_step_sizes: list[float] = []
        with np.errstate(all="ignore"):
            self.state = self._dispersed_start()

    def _frame(self, point: Array) -> _Frame:
        objective = self.problem.objective(self.problem.constrain(point))
        gaussian = self.pseudo.posterior(objective)
        return _Frame(
            point, objective, gaussian, self.problem.log_prior(point) + gaussian.log_volume
        )

    def _state(self, frame: _Frame, z: Array) -> _State:
        weights = frame.gaussian.colour(z)
        value, gradient, theta = frame.objective.evaluate(weights)
        return _State(frame, z, weights, theta, gradient, value + frame.log_weight)

    def _dispersed_start(self) -> _State:
        """A draw from the approximation, drawn in towards its centre until it is plausible."""
        centre = self._frame(self.centre)
        size = len(centre.gaussian.mean)
        best = self._state(centre, np.zeros(size))
        offset, z = (
            self.root @ self.rng.standard_normal(len(self.root)),
            self.rng.standard_normal(size),
        )
        for shrink in 0.7 ** np.arange(12):
            try:
                frame = self._frame(self.centre + shrink * offset) if len(offset) else centre
            except np.linalg.LinAlgError:
                continue
            state = self._state(frame, shrink * z)
            if state.log_density > best.log_density - size - 10:
                return state
        return best

    def jump_to(self, point: Array, weights: Array) -> None:
        frame = self._frame(point)
        self.state = self._state(frame, frame.gaussian.whiten(weights))

    @np.errstate(all="ignore")
    def advance(self) -> dict[str, float]:
        """One draw, and its statistics."""
        tuning = self.iteration < self.tune
        total = {
            "diverging": 0.0,
            "n_steps": 0.0,
            "acceptance_rate": 0.0,
            "hyper_acceptance_rate": 0.0,
        }
        for _ in range(self.sweeps):
            accepted, steps, diverged = self._move_weights()
            moved = self._move_hyperparameters() if len(self.centre) else 1.0
            total["diverging"] += diverged
            total["n_steps"] += steps
            total["acceptance_rate"] += accepted / self.sweeps
            total["hyper_acceptance_rate"] += moved / self.sweeps
            if tuning:
                self._adapt_step_sizes(accepted, moved)
        self.iteration += 1
        if tuning:
            self._adapt_shapes()
        lp = self.state.log_density - self.state.frame.gaussian.log_volume
        return total | {"step_size": self.step_size, "lp": lp}

    def _accept(self, proposal: _State, log_ratio: float) -> float:
        probability = math.exp(min(log_ratio, 0.0)) if log_ratio > -np.inf else 0.0  # NaN gives 0
        if self.rng.random() < probability:
            self.state = proposal
        return probability

    def _move_weights(self) -> tuple[float, int, bool]:
        state = first = self.state
        gaussian = state.frame.gaussian
        # A quarter turn would give an independent draw if z were exactly standard normal.
        angle = self.rng.uniform(1.2, 2.0)
        steps = min(math.ceil(angle / self.step_size), _MAX_LEAPFROGS)
        step = min(angle / steps, self.step_size)
        cos, sin = math.cos(step), math.sin(step)
        momentum = self.rng.standard_normal(len(state.z))
        energy = momentum @ momentum / 2 - first.log_density
        force = gaussian.pull(state.gradient) + state.z
        for taken in range(1, steps + 1):
            momentum = momentum + step / 2 * force
            z, momentum = cos * state.z + sin * momentum, cos * momentum - sin * state.z
            state = self._state(state.frame, z)
            if state.log_density == -np.inf:  # outside the family's domain: a plain rejection
                return 0.0, taken, False
            force = gaussian.pull(state.gradient) + z
            momentum = momentum + step / 2 * force
        error = momentum @ momentum / 2 - state.log_density - energy
        return self._accept(state, -error), steps, not error < _DIVERGENCE

    def _move_hyperparameters(self) -> float:
        size = len(self.centre)
        old = blas.dtrsv(self.root, self.state.frame.point - self.centre, lower=1)
        # The t is a scale mixture of normals; given its scale, this move leaves it invariant.
        scale = math.sqrt((_FREEDOM + old @ old) / self.rng.chisquare(_FREEDOM + size))
        noise = self.innovation * scale * self.rng.standard_normal(size)
        new = math.sqrt(1 - self.innovation**2) * old + noise
        try:
            frame = self._frame(self.centre + self.root @ new)
        except np.linalg.LinAlgError:
            return 0.0
        proposal = self._state(frame, self.state.z)
        t_ratio = (_FREEDOM + size) / 2 * math.log((_FREEDOM + new @ new) / (_FREEDOM + old @ old))
        return self._accept(proposal, proposal.log_density - self.state.log_density + t_ratio)

    def _adapt_step_sizes(self, accepted: float, moved: float) -> None:
        rate = 1 / math.sqrt(5 + len(self._log_step_sizes))
        self.step_size = min(self.step_size * math.exp(rate * (accepted - 0.88)), 2.5)
        self.innovation = min(self.innovation * math.exp(rate * (moved - 0.3)), 1.0)
        self._log_step_sizes.append(math.log(self.step_size))
        self._points.append(self.state.frame.point)

    def _adapt_shapes(self) -> None:
        if self.iteration == self.tune:
            recent = self._log_step_sizes[len(self._log_step_sizes) // 2 :]
            self.step_size = math.exp(np.mean(recent))
        if len(self.centre) and self.iteration in (self.tune // 3, 2 * self.tune // 3, self.tune):
            self._refit_proposal(np.array(self._points[len(self._points) // 5 :]))

    def _refit_proposal(self, points: Array) -> None:
        if len(points) < 20:
            return
        spread = np.atleast_2d(np.cov(points.T))
        jumps = np.mean(np.diff(points, axis=0) ** 2, axis=0) / (np.diagonal(spread) + 1e-300)
        correlation = float(np.clip(1 - jumps.min() / 2, 0.01, 0.999))
        effective = len(points) * (1 - correlation) / (1 + correlation)
        trust = effective / (effective + 2 * len(self.centre))
        self.centre = trust * points.mean(axis=0) + (1 - trust) * self.centre
        self.covariance = trust * spread + (1 - trust) * self.covariance
        self.root = np.linalg.cholesky(self.covariance)
        # Enough sweeps for each draw that the slowest hyperparameter half forgets the last one.
        self.sweeps = int(np.clip(round(math.log(0.5) / math.log(correlation)), 1, _MAX_SWEEPS))
