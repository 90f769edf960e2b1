"""AdaBoost's loss, which is the bernoulli family without its normaliser."""

from typing import cast

import numpy as np

from bayes_kfam._util.arguments import check_number
from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.data.observations import Data
from bayes_kfam.data.schema import Reading
from bayes_kfam.families.bernoulli import Bernoulli
from bayes_kfam.families.curvature import Curvature, Latents, RowCurvature
from bayes_kfam.families.labels import LabelFamily, require_two_classes
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.protocols import Separable, Tempered
from bayes_kfam.storage.registry import with_attributes


class Boosting(LabelFamily, Tempered, Separable):
    """AdaBoost's loss exp(−y θ(x)), with y = ±1 for two classes (Lebanon and Lafferty 2002).

    Its expected value has the same minimiser as the bernoulli family's, so the log odds are 2θ. It
    is no likelihood: its posterior is the generalised one, prior × exp(−learning_rate × loss).

    Parameters
    ----------
    learning_rate : float, optional
        The weight of the loss against the prior. By default it is set so that the posterior is as
        wide as the estimate's sampling distribution, on average over the rows.

    Examples
    --------
    >>> model = bk.KernelModel(Boosting(learning_rate=1.0), kernel=bk.kernels.Stumps(), sigma=1.0)
    >>> fit = model.fit([1, 2, 3, 4, 5, 6], ["no", "no", "no", "yes", "yes", "yes"], method="map")
    >>> fit.classify([0, 7]).tolist()
    ['no', 'yes']
    """

    name, link_name = "boosting", "log odds"
    has_independent_sites, link_scale = True, 2.0

    def __init__(self, *, learning_rate: float | None = None) -> None:
        given = learning_rate is not None
        self.learning_rate = check_number(learning_rate, "learning_rate") if given else None

    def learn(self, data: Data, reading: Reading) -> dict[str, object]:
        require_two_classes(self)
        return {}

    def latents(self, data: Data) -> list[LatentFunction]:
        return self.surrogate().latents(data)

    def surrogate(self) -> Bernoulli:
        return with_attributes(Bernoulli(), schema=self.schema)

    def mean_curvature(self, theta: Latents) -> Array:
        return 1 / np.cosh(theta[0][:, 0].clip(-30, 30))

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        return -cast(float, self.learning_rate) * xp.exp(-_signs(data) * theta[0][..., 0])

    def value_and_gradient(self, theta: Latents, data: Data) -> tuple[float, Latents]:
        terms = data.weighted(self.pointwise(theta, data))
        return terms.sum(), [(-_signs(data) * terms)[:, None]]

    def curvature(self, theta: Latents, data: Data) -> Curvature:
        return RowCurvature(-data.weighted(self.pointwise(theta, data))[:, None, None])

    def log_probability(self, theta: Latents, data: Data) -> Array:
        return -np.logaddexp(0, -2 * _signs(data) * theta[0][..., 0])

    def joint_features(self, data: Data) -> tuple[Array, list[Array]]:
        return data.x, [_signs(data)[:, None]]


def _signs(data: Data) -> Array:
    """The classes as −1 and +1."""
    return 2.0 * data.y - 1
