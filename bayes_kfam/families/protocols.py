"""Interfaces for what only some families can do. More are in `margin` and `integrated`."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from bayes_kfam._util.arrays import Array, Tensor
from bayes_kfam.data.observations import Data
from bayes_kfam.families.base import Family
from bayes_kfam.families.curvature import Latents
from bayes_kfam.kernels.basis import Basis


class Predictive(Family):
    """A family that gives a distribution of the observations, to score them and to draw from."""

    @abstractmethod
    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        """A draw of the observed variable for each draw of θ."""

    def log_probability(self, theta: Latents, data: Data) -> Array:
        """log p(y | θ) for each observation (..., rows). For a likelihood it is `pointwise`."""
        return self.pointwise(theta, data)

    def log_predictive(self, theta: Latents, data: Data) -> Array:
        """log p(y) for each observation, with p averaged over the draws on the first axis of θ."""
        terms = self.log_probability(theta, data)
        return logsumexp(terms, axis=0) - np.log(len(terms))

    @property
    def why_unscored(self) -> str | None:
        """Why `log_probability` cannot be computed, or None if it can."""
        return None


class Tempered(Family):
    """A loss with no natural scale, whose generalised posterior is prior × exp(−rate × loss).

    `learning_rate` is that rate, or None until it has been chosen from the data.
    """

    learning_rate: float | None

    @abstractmethod
    def surrogate(self) -> Family:
        """A likelihood with the same minimiser, for a pilot fit."""

    @abstractmethod
    def mean_curvature(self, theta: Latents) -> Array:
        """The expected second derivative of each row's loss at a rate of 1, were this θ true.

        The loss must be scaled so that its first derivative then has a variance of 1.
        """


class Likelihood(Predictive):
    """A family whose probabilities are normalised, so that the evidence and LOO have a meaning."""

    #: Whether `symbolic_pointwise` scores the value that it is given, whatever θ was built for.
    scores_any_value = False

    #: The imaginary rows of a conjugate prior that its objective includes, if any.
    prior_rows: float | None = None

    @property
    def has_evidence(self) -> bool:
        return True

    def symbolic_pointwise(self, theta: list[Tensor], value: Tensor, data: Data) -> Tensor:
        """`pointwise` in PyTensor. An override scores `value` in place of the data."""
        import pytensor.tensor as pt

        return self.pointwise(theta, data, pt)

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt
        from pytensor.raise_op import CheckAndRaise

        name, value, coords = self.schema.observed(data)
        settable = type(self).symbolic_pointwise is not Likelihood.symbolic_pointwise
        observed = self.observed_data(data) if settable else value
        shapes = ",".join(f"(s{i},j{i})" for i in range(len(theta)))
        remedy = "Use pm.set_data" if settable else "Build the model again"
        same = CheckAndRaise(ValueError, f"θ was built for other values of {name}. {remedy}.")

        def own(parameters: Sequence[Tensor]) -> list[Tensor]:
            return [part[(0,) * (part.ndim - 2)] for part in parameters[:-1]]

        def logp(given: Tensor, *parameters: Tensor) -> Tensor:
            terms = self.symbolic_pointwise(own(parameters), given, data)
            if not self.scores_any_value:
                terms = same(terms, pt.eq(given, parameters[-1]).all())
            return pt.where(pt.isnan(terms), -np.inf, terms)

        def random(*parameters: Array, rng: np.random.Generator, size: tuple[int, ...]) -> Array:
            rows = data.take(np.zeros(size[0], dtype=int)) if settable else data
            return self.replicate(own(parameters), rows, rng)

        return pm.CustomDist(
            name,
            *theta,
            pt.zeros(()) if self.scores_any_value else observed,
            logp=logp,
            random=random,
            signature=f"{shapes},(d)->(d)" if coords else f"{shapes},()->()",
            observed=observed,
            dims=("obs", *coords),
        )


class Separable(Family):
    """A family whose joint kernel is Σⱼ kⱼ(x, x′) Tⱼ(y) Tⱼ(y′)."""

    def joint_features(self, data: Data) -> tuple[Array, list[Array]]:
        """Kernel inputs and, for each latent, T(y) such that θ(x, y) = Σ T(y) · θ(x)."""
        return self.sites(data)[: len(data)], [np.ones((len(data), 1))]


class CoupledSites(Family):
    """A family in which one prediction uses θ at several sites, whose correlation matters."""

    @abstractmethod
    def residual_pattern(self, sites: Array, basis: Basis) -> Array:
        """A factor A (sites, columns) of the correlation of what the basis leaves out of θ.

        A Aᵀ approximates that correlation. Each row has a norm of 1, or of 0 to add nothing there.
        """
