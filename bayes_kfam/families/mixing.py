"""Natural parameters that are a linear mixture of independent latent functions.

If independent functions f have the kernel k, and S = R R is a similarity between classes, then θ =
f R has the joint kernel k(x, x′) S(y, y′). This is the intrinsic coregionalisation model. The
intercept is then a latent of its own, which also lets it have a conjugate prior.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.data.observations import Data
from bayes_kfam.families.curvature import Curvature, Latents, RowCurvature, split_like
from bayes_kfam.families.latent import InterceptPrior, LatentFunction
from bayes_kfam.families.protocols import Likelihood, Separable
from bayes_kfam.kernels.priors import rescaled
from bayes_kfam.storage.registry import stored, with_attributes


@stored("mixing")
@dataclass(frozen=True, eq=False)
class Mixing:
    """θ = functions · root + intercept, where the intercept is a last latent with no kernel.

    `root` (J, J) is the symmetric square root of a similarity between classes, or the identity.
    `law` is a prior in place of the intercept's normal one, and each row bears an equal share of
    it.
    """

    root: Array
    law: InterceptPrior | None = None

    def latents(self, own: list[LatentFunction]) -> list[LatentFunction]:
        """The family's `own` latents without their intercepts, and then the intercept.

        For classes, σ is rescaled so that their contrasts have the same prior variance as unmixed.
        """
        coords = own[0].coords if len(own) == 1 else {"latent": [each.name for each in own]}
        base = replace(own[0], name="base", coords=coords, sigma=None, centre=0.0)
        if self.law is not None:
            mode = self.law.mode if coords else self.law.mode[0]
            base = replace(base, intercept_mean=mode, intercept_sd=np.inf, law=self.law)
        scale = 1.0
        if len(own) == 1 and (width := len(self.root)) > 1:  # classes, whose common part cancels
            scale = np.sqrt((width - 1) / ((self.root - self.root.mean(axis=0)) ** 2).sum())
        functions = [
            replace(each, centre=0.0, intercept_sd=0.0, sigma=rescaled(each.sigma, scale))
            for each in own
        ]
        return [*functions, base]

    @property
    def matrix(self) -> Array:
        """The map (2 J, J) from the functions and the intercept, side by side, to θ."""
        return np.vstack([self.root, np.eye(len(self.root))])


class NaturalForm(Likelihood, Separable):
    """A likelihood T(y) · θ − g(θ) of independent rows, whose latents may therefore be mixed."""

    has_independent_sites = True
    _mixing: Mixing | None = None

    def with_intercept_prior(self, prior: InterceptPrior) -> Self:
        """A copy whose objective includes this prior on its intercept."""
        root = np.eye(len(prior.mode)) if self._mixing is None else self._mixing.root
        return with_attributes(self, _mixing=Mixing(root, prior))

    def all_latents(self, data: Data) -> list[LatentFunction]:
        own = self.latents(data)
        return own if self._mixing is None else self._mixing.latents(own)

    def mixed(self, theta: list[Tensor], xp: Namespace = np) -> Tensor:
        """The natural parameters (..., rows, J), from the latents."""
        joined = super().mixed(theta, xp)
        return joined if self._mixing is None else joined @ self._mixing.matrix

    def in_latents(
        self, value: float, slope: Array, theta: Latents, data: Data
    ) -> tuple[float, Latents]:
        """The result of `value_and_gradient`, from the log likelihood and its gradient in θ."""
        if self._mixing is None:
            return value, split_like(slope, theta)
        slopes, prior = split_like(slope @ self._mixing.matrix.T, theta), self._mixing.law
        if prior is not None:
            value += prior.log_density(theta[-1]).mean()
            slopes[-1] += prior.slope(theta[-1]) / len(data)
        return value, slopes

    def curvature_in_latents(self, blocks: Array, theta: Latents, data: Data) -> Curvature:
        """The result of `curvature`, from each row's information (rows, J, J) about θ."""
        if self._mixing is not None:
            matrix, prior, width = self._mixing.matrix, self._mixing.law, blocks.shape[-1]
            blocks = matrix @ blocks @ matrix.T
            if prior is not None:
                blocks[:, -width:, -width:] += prior.information(theta[-1]) / len(data)
        return RowCurvature(blocks)

    def split_statistic(self, statistic: Array, data: Data) -> list[Array]:
        """T(y) as one array for each latent, such that T(y) · θ is the sum of their products."""
        widths = [latent.width for latent in self.latents(data)]
        if self._mixing is None:
            return np.split(statistic, np.cumsum(widths)[:-1], axis=1)
        return np.split(statistic @ self._mixing.matrix.T, np.cumsum(widths), axis=1)
