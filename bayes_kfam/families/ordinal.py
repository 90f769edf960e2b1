"""Ordered classes, by the cumulative logit or proportional odds model (McCullagh 1980).

    P(y ≤ k) = expit(cₖ − θ),    c₀ = 0,    cₖ = cₖ₋₁ + gapₖ.

With u = cₖ − θ and l = cₖ₋₁ − θ for a row's class k, its likelihood is expit(u) expit(−l)
(1 − exp(−gapₖ)). The lowest class has only the first factor, and the highest only the second.
"""

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Ranks
from bayes_kfam.data.schema import Reader, Reading
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.labels import LabelFamily
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.parametric import WithConstants, constant
from bayes_kfam.kernels.priors import LogNormal


class Ordinal(LabelFamily, WithConstants):
    """Ratings or grades, where θ(x) adds to the log odds of being above any one class.

    y is an ordered categorical, or holds numbers. The cutpoints' distances are the hyperparameters
    `gap_1`, `gap_2` and so on, one for each class between the lowest and the highest.

    Examples
    --------
    >>> model = bk.KernelModel("ordinal", kernel=bk.kernels.Linear(), sigma=3.0)
    >>> fit = model.fit(range(9), [1, 1, 2, 1, 2, 2, 3, 2, 3], method="map")
    >>> fit.classify([0, 4, 9]).tolist()
    [1, 2, 3]
    """

    name, link_name = "ordinal", "log odds"
    reader = Reader(Ranks, ("weights", "offset"))
    #: The cutpoints of the training rows with no θ.
    _cutpoints: Array

    def learn(self, data: Data, reading: Reading) -> dict[str, object]:
        counts = np.bincount(data.y, data.weights) + 0.5
        return {"_cutpoints": special.logit(counts.cumsum()[:-1] / counts.sum())}

    def latents(self, data: Data) -> list[LatentFunction]:
        # The better x tells the classes apart, the wider the gaps are than with no θ.
        theta = LatentFunction(
            centre=-self._cutpoints[0], sigma=LogNormal(np.log(2), 1.0), intercept_sd=5.0
        )
        gaps = enumerate(np.diff(self._cutpoints), 1)
        return [
            theta,
            *(constant(f"gap_{k}", LogNormal(np.log(1.5 * gap), 1.0)) for k, gap in gaps),
        ]

    def _log_probabilities(self, theta: list[Tensor], xp: Namespace = np) -> Tensor:
        """Of every class, with shape (..., rows, classes)."""
        above, logs = theta[0][..., 0], []  # θ − cₖ
        logs.append(-xp.logaddexp(0, above))
        for level in theta[1:]:
            gap = xp.exp(level[..., 0] / 2)
            ends = xp.logaddexp(0, -above) + xp.logaddexp(0, above := above - gap)
            logs.append(xp.log(-xp.expm1(-gap)) - ends)
        return xp.stack([*logs, -xp.logaddexp(0, -above)], axis=-1)

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        return self._log_probabilities(theta, xp)[..., np.arange(len(data)), data.y]

    def _parts(self, theta: list[Array], data: Data) -> tuple[Array, ...]:
        """expit(−u) and expit(l), the derivatives of u and l in the latents, and the gaps."""
        gaps, y = np.exp(np.array(theta[1:]) / 2), data.y
        cuts = np.concatenate([[-np.inf, 0], gaps.cumsum(), [np.inf]])
        by_upper, by_lower = (
            np.column_stack([-np.ones(len(y)), gaps / 2 * (np.arange(len(gaps)) < last[:, None])])
            for last in (y, y - 1)
        )
        tails = special.expit(theta[0] - cuts[y + 1]), special.expit(cuts[y] - theta[0])
        return *tails, by_upper, by_lower, gaps

    def slopes(self, theta: list[Array], data: Data) -> list[Array]:
        upper, lower, by_upper, by_lower, gaps = self._parts(theta, data)
        slopes = upper * by_upper.T - lower * by_lower.T
        for k, gap in enumerate(gaps, 1):
            slopes[k] += (data.y == k) * gap / 2 / np.expm1(gap)
        return list(slopes)

    def information(self, theta: list[Array], data: Data) -> Array:
        upper, lower, *_ = self._parts(theta, data)
        return upper * (1 - upper) + lower * (1 - lower)

    def second_derivatives(self, theta: list[Array], data: Data) -> list[list[Array]]:
        upper, lower, by_upper, by_lower, gaps = self._parts(theta, data)
        pairs = (upper, by_upper), (lower, by_lower)
        whole = -np.sum([p * (1 - p) * by.T[:, None] * by.T for p, by in pairs], axis=0)
        for k, (gap, slope) in enumerate(zip(gaps, self.slopes(theta, data)[1:], strict=True), 1):
            whole[k, k] += slope / 2 - (data.y == k) * (gap / 4 / np.sinh(gap / 2)) ** 2
        return [list(row[: j + 1]) for j, row in enumerate(whole)]

    def expectation(self, theta: Latents, data: Data) -> Array:
        return np.exp(self._log_probabilities(theta))

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        logs = self._log_probabilities(theta, pt)
        return pm.Categorical("y", logit_p=logs, observed=self.observed_data(data), dims="obs")
