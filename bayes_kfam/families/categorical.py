"""Any number of classes, as one softmax model."""

from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array, Namespace, Tensor, logsumexp, softmax
from bayes_kfam.data.observations import Data, Prepared
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.exponential import ExponentialFamily
from bayes_kfam.families.labels import LabelFamily
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.mixing import Mixing
from bayes_kfam.kernels.base import Kernel
from bayes_kfam.kernels.joint import Joint
from bayes_kfam.kernels.priors import LogNormal
from bayes_kfam.storage.registry import with_attributes


def softmax_covariance(p: Array) -> Array:
    """diag(p) − p pᵀ, the covariance (..., C, C) of a one-hot class with probabilities (..., C)."""
    return p[..., None] * (np.eye(p.shape[-1]) - p[..., None, :])


class Categorical(LabelFamily, ExponentialFamily):
    """Any number of classes: p(y | x) = exp θ(x, y) / Σ exp θ(x, y′), the softmax model.

    The joint kernel is k(x, x′) δ(y, y′), so each class has a function of its own, and all share
    the kernel and σ (Canu and Smola 2006). With `bk.kernels.Joint`, similar classes share strength.

    Examples
    --------
    >>> model = bk.KernelModel("categorical", kernel=bk.kernels.RBF(0.5), sigma=2.0)
    >>> fit = model.fit([1, 2, 5, 6, 9, 10], ["a", "a", "b", "b", "c", "c"], method="map")
    >>> fit.classify([1.5, 5.5, 9.5]).tolist()
    ['a', 'b', 'c']
    """

    name, link_name = "categorical", "log odds"

    def latents(self, data: Data) -> list[LatentFunction]:
        # With two classes, these scales give the log odds the same prior as `Bernoulli` does.
        sigma = LogNormal(np.log(2) / 2, 1.0)
        return [
            LatentFunction(coords=self.schema.class_coords, sigma=sigma, intercept_sd=1.25 * 2**0.5)
        ]

    def with_joint_kernel(self, kernel: Joint) -> tuple[Self, Kernel | None]:
        """The classes' functions are mixed by the symmetric root of their similarity."""
        similarity = kernel.between(self.schema.classes)
        if np.array_equal(similarity, np.eye(len(similarity))):
            return self, kernel.x
        if np.ptp(similarity) <= 1e-10 * np.abs(similarity).max():
            raise ValueError(
                "The similarity makes all classes alike, so x could not tell them apart."
            )
        variances, vectors = np.linalg.eigh(similarity)
        root = vectors * np.sqrt(variances.clip(0)) @ vectors.T
        return with_attributes(self, _mixing=Mixing(root)), kernel.x

    def statistic(self, y: Array) -> Array:
        return np.eye(len(self.schema.classes))[y]

    def log_partition(self, theta: Tensor, xp: Namespace) -> Tensor:
        return logsumexp(theta, xp)

    def expected_statistic(self, theta: Array) -> Array:
        return softmax(theta)

    def moments(self, theta: Array) -> tuple[Array, Array]:
        p = softmax(theta)
        return p, softmax_covariance(p)

    def value_and_gradient(self, theta: Latents, data: Prepared) -> tuple[float, Latents]:
        # With one exponential, and by rows of classes, since a sampler calls this at every step.
        scores = self.natural_parameter(theta, data).T
        shares = np.exp(scores := scores - scores.max(axis=0))
        totals = shares.sum(axis=0)
        value = data.total(scores[data.y, np.arange(len(data))] - np.log(totals))
        residual = data.statistic - (shares / totals).T
        return self.in_latents(value, data.weighted(residual), theta, data)

    def expectation(self, theta: Latents, data: Data) -> Array:
        return softmax(self.mixed(theta))

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm

        scores = self.mixed(theta, pm.math)
        return pm.Categorical("y", logit_p=scores, observed=self.observed_data(data), dims="obs")
