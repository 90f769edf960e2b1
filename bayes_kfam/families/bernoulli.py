"""Two classes: kernel logistic regression."""

import numpy as np

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.data.observations import Data, Prepared
from bayes_kfam.data.responses import Labels
from bayes_kfam.data.schema import Reader, Reading
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.exponential import ExponentialFamily
from bayes_kfam.families.labels import LabelFamily, require_two_classes
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.kernels.priors import LogNormal


class Bernoulli(LabelFamily, ExponentialFamily):
    """Two classes: p(y | x) = exp(y θ(x)) / (2 cosh θ(x)), which is kernel logistic regression.

    y is +1 for the later of the two classes, in their sorted or declared order, and −1 for the
    other. The joint kernel is k(x, x′) y y′, and the log odds are 2θ (Canu and Smola 2006).

    Examples
    --------
    >>> model = bk.KernelModel("bernoulli", kernel=bk.kernels.Linear(), sigma=1.0)
    >>> fit = model.fit([1, 2, 3, 4, 5, 6], ["no", "no", "yes", "no", "yes", "yes"], method="map")
    >>> fit.classify([0, 7]).tolist()
    ['no', 'yes']
    """

    name, link_name = "bernoulli", "log odds"
    link_scale = 2.0
    reader = Reader(Labels, ("weights", "offset"))

    def learn(self, data: Data, reading: Reading) -> dict[str, object]:
        require_two_classes(self)
        return super().learn(data, reading)

    def latents(self, data: Data) -> list[LatentFunction]:
        return [LatentFunction(sigma=LogNormal(0.0, 1.0), intercept_sd=1.25)]

    def statistic(self, y: Array) -> Array:
        return 2.0 * y[:, None] - 1

    def log_partition(self, theta: Tensor, xp: Namespace) -> Tensor:
        if xp is not np:
            return xp.logaddexp(theta[..., 0], -theta[..., 0])
        size = np.abs(theta[..., 0])  # several times faster than np.logaddexp
        return size + np.log1p(np.exp(-2 * size))

    def expected_statistic(self, theta: Array) -> Array:
        return np.tanh(theta)

    def moments(self, theta: Array) -> tuple[Array, Array]:
        mean = np.tanh(theta)
        return mean, (1 - mean**2)[..., None]

    def value_and_gradient(self, theta: Latents, data: Prepared) -> tuple[float, Latents]:
        if len(theta) > 1:
            return super().value_and_gradient(theta, data)
        # With one exponential and one logarithm, which are most of a sampler's work on many rows.
        signs = 2 * data.statistic[:, 0]
        odds = theta[0][:, 0] * signs
        tail = np.exp(-np.abs(odds))
        value = data.total(np.minimum(odds, 0) - np.log(total := 1 + tail))
        return value, [data.weighted(signs * np.maximum(tail, odds < 0) / total)[:, None]]

    def expectation(self, theta: Latents, data: Data) -> Array:
        return super().expectation([self.mixed(theta)], data)

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        # A softmax along an axis of two would cost as much as the sampling did.
        against = np.exp(np.minimum(-2 * self.mixed(theta)[..., 0], 700))
        return (rng.random(against.shape) * (1 + against) > against).astype(int)

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm

        odds = 2 * self.mixed(theta, pm.math)[:, 0]
        return pm.Bernoulli("y", logit_p=odds, observed=self.observed_data(data), dims="obs")
