"""Density estimation."""

import numpy as np
from scipy.spatial import KDTree

from bayes_kfam._util.arrays import Array, softmax, spread_indices
from bayes_kfam.data.observations import Data
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.integrated import IntegratedFamily
from bayes_kfam.families.latent import Latent
from bayes_kfam.families.quadrature import Quadrature, normal_log_density, resolvable
from bayes_kfam.kernels.inputs import Inputs
from bayes_kfam.kernels.priors import LogNormal


class Density(IntegratedFamily):
    """p(x) = h(x) exp(θ(x) − g), where h has independent normal columns fitted to the data.

    g comes from a grid in one and two dimensions, and from quasi-Monte Carlo above that. A constant
    column is a point mass: it adds nothing to the log density, and any other value has density 0.

    Parameters
    ----------
    nodes : int, optional
        The number of nodes for g. By default 256, 1,600 and 4,096 in one, two and more dimensions.
    """

    name = "density"

    #: Rows of the mean, standard deviation, minimum and maximum of the columns that vary.
    _summary: Array
    #: A row with the constant columns' values.
    _fixed: Array
    #: Some of the rows, around which quasi-Monte Carlo places half its nodes.
    _landmarks: Array

    def learn(self, data: Data, standardize: bool) -> dict[str, object]:
        if self.schema.columns.constant.all():
            raise ValueError("All rows of X are identical, so it has no density. Use `one_class`.")
        x = data.x[:, ~self.schema.columns.constant]
        fixed = data.x[0] * self.schema.columns.constant
        summary = np.array([x.mean(axis=0), x.std(axis=0), x.min(axis=0), x.max(axis=0)])
        return {"_summary": summary, "_fixed": fixed, "_landmarks": x[spread_indices(len(x), 500)]}

    @property
    def _on_grid(self) -> bool:
        return self._summary.shape[1] <= 2

    def _node_count(self) -> int:
        return self.nodes or {1: 256, 2: 1600}.get(self._summary.shape[1], 4096)

    def build_quadrature(self) -> Quadrature:
        mean, sd, low, high = self._summary
        count = self._node_count() * (4 if self._refinement else 1)
        if not self._on_grid:
            return Quadrature.normal_sobol(mean, sd, self._landmarks, count, self._refinement)
        return Quadrature.normal_grid(mean, sd, low, high, round(count ** (1 / len(mean))))

    def _with_constants(self, points: Array) -> Array:
        whole = np.broadcast_to(self._fixed, (*points.shape[:-1], len(self._fixed))).copy()
        whole[..., ~self.schema.columns.constant] = points
        return whole

    def sites(self, data: Data) -> Array:
        return np.vstack([data.x, self._with_constants(self.quadrature.nodes)])

    def basis_sites(self, data: Data) -> Array:
        """The nodes around the observations, and enough others to cover the base measure."""
        nodes, weights = self.quadrature.nodes, np.exp(self.quadrature.log_weights)
        rows = data.x[spread_indices(len(data), 5000)][:, ~self.schema.columns.constant]
        near = KDTree(nodes).query(rows, k=6)[1]
        cover = np.arange(len(nodes) // 32)
        if self._on_grid:  # whose far corners hold next to no mass, and would take most of the rank
            order = np.argsort(weights, kind="stable")
            cover = order[weights[order].cumsum() > 1e-3]
        return self._with_constants(nodes[np.union1d(near, cover)])

    @property
    def largest_rank(self) -> float:
        # Scattered nodes can only keep watch on far fewer features than there are nodes.
        return np.inf if self._on_grid else max(self._node_count() // 8, 16)

    def latents(self, data: Data) -> list[Latent]:
        return [Latent(sigma=LogNormal(0.0, 1.0), intercept_sd=0.0)]

    def kernel_inputs(self, data: Data) -> Inputs:
        sd = self._summary[1]
        if not self._on_grid:
            shortest = sd.mean() * min(
                10 * self._node_count() ** (-1 / len(sd)), np.sqrt(len(sd)) / 1.5
            )
        else:
            shortest = 1.5 * self.quadrature.widths.min(axis=0).max()
        return resolvable(super().kernel_inputs(data), shortest, typical=0.5)

    def log_base(self, data: Data) -> Array:
        constant = self.schema.columns.constant
        jacobian = np.log(self.schema.columns.scale[~constant]).sum()
        base = normal_log_density(data.x[:, ~constant], *self._summary[:2]) - jacobian
        if not constant.any():
            return base
        seen = self.schema.columns.decode(self._fixed)[constant]
        elsewhere = ~np.isclose(
            self.schema.columns.decode(data.x)[:, constant], seen, rtol=1e-12, atol=0
        )
        return np.where(elsewhere.any(axis=1), -np.inf, base)

    def expectation(self, theta: Latents, data: Data) -> Array:
        return np.exp(self.pointwise(theta, data))

    def draw(self, theta: Latents, data: Data, size: int, rng: np.random.Generator) -> Array:
        probabilities = softmax(self.node_terms(theta, data))[..., 0, :]
        points = self.quadrature.draw(probabilities, size, rng)
        return self.schema.columns.decode(self._with_constants(points))

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        return self.draw(theta, data, len(data), rng)
