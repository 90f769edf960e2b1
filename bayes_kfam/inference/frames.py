"""The posterior in the coordinates (η, z), where the weights are w = m(η) + L(η)⁻ᵀ z."""

from dataclasses import dataclass
from typing import Self

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import Latents
from bayes_kfam.inference.gaussian import Gaussian, PseudoLikelihood


@dataclass(frozen=True, eq=False)
class Frame:
    """Everything that depends on the unconstrained hyperparameters η alone."""

    point: Array
    objective: Objective
    gaussian: Gaussian
    log_weight: float  # the log prior of η and the log Jacobian of z → w

    @classmethod
    def at(cls, problem: Problem, pseudo: PseudoLikelihood, point: Array) -> Self:
        return cls.of(Objective.at(problem, problem.constrain(point)), pseudo, point)

    @classmethod
    def of(cls, objective: Objective, pseudo: PseudoLikelihood, point: Array) -> Self:
        gaussian = pseudo.posterior(objective)
        log_weight = objective.problem.log_prior(point) + gaussian.log_volume
        return cls(point, objective, gaussian, log_weight)

    def state(self, z: Array) -> "State":
        weights = self.gaussian.colour(z)
        value, gradient, theta = self.objective.evaluate(weights)
        return State(self, z, weights, theta, gradient, value + self.log_weight)


@dataclass(frozen=True, eq=False)
class State:
    frame: Frame
    z: Array
    weights: Array
    theta: Latents
    gradient: Array
    log_density: float

    @property
    def log_posterior(self) -> float:
        """The log density of (η, w), which is the PyMC model's."""
        return self.log_density - self.frame.gaussian.log_volume

    def force(self) -> Array:
        """The gradient in z of the log density's departure from a standard normal."""
        return self.frame.gaussian.pull(self.gradient) + self.z
