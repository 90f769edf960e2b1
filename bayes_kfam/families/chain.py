"""Sequences of labels: a kernel conditional random field."""

from itertools import product

import numpy as np

from bayes_kfam._util.arguments import check_number
from bayes_kfam._util.arrays import Array, Coords, Namespace, Tensor
from bayes_kfam.data.observations import Data, Prepared
from bayes_kfam.data.responses import Labels
from bayes_kfam.data.schema import Reader
from bayes_kfam.families import chain_recursions as recursions
from bayes_kfam.families.categorical import Categorical
from bayes_kfam.families.chain_moments import ChainMoments
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.labels import LabelFamily
from bayes_kfam.families.latent import Latent
from bayes_kfam.families.protocols import CoupledSites, Likelihood
from bayes_kfam.kernels.basis import Basis
from bayes_kfam.storage.registry import with_attributes

_PATTERN_WAVES = 16


class Chain(LabelFamily, Likelihood, CoupledSites):
    """p(y | x) ∝ exp(Σₜ θ(xₜ, yₜ) + Σₜ A[yₜ₋₁, yₜ]), for a sequence of labels y.

    θ has the prior of the categorical family. X and y are lists with one array for each sequence,
    and `weights` has one number for each.

    Parameters
    ----------
    transition_sd : float
        Each entry of A has the prior Normal(0, transition_sd). Zero fixes the transitions at zero,
        which leaves the categorical model.
    """

    name = "chain"
    reader = Reader(Labels, sequences=True, mixed=False)

    def __init__(self, *, transition_sd: float = 2.0) -> None:
        fixed = np.ndim(transition_sd) == 0 and transition_sd == 0
        self.transition_sd = 0.0 if fixed else check_number(transition_sd, "transition_sd")

    def latents(self, data: Data) -> list[Latent]:
        nodes = with_attributes(Categorical(), schema=self.schema).latents(data)
        if not self.transition_sd:
            return nodes
        pairs = {"pair": [f"{a} → {b}" for a, b in product(self.schema.classes.tolist(), repeat=2)]}
        sd = self.transition_sd
        return [*nodes, Latent("transition", pairs, sigma=None, intercept_sd=sd, shared=True)]

    def potentials(self, theta: list[Tensor], xp: Namespace = np) -> tuple[Tensor, Tensor]:
        """θ at the sites and the matrix A."""
        draws = theta[0].shape[:-2] if xp is np else ()
        shape = (*draws, len(self.schema.classes), len(self.schema.classes))
        return theta[0], theta[1].reshape(shape) if self.transition_sd else xp.zeros(shape)

    def _scores(self, theta: list[Tensor], data: Prepared, xp: Namespace = np) -> Tensor:
        """The summed potentials along each observed path."""
        layout, (nodes, links) = data.layout, self.potentials(theta, xp)
        terms = nodes[..., np.arange(len(data.y)), data.y]
        terms = terms + links[..., np.roll(data.y, 1), data.y] * (layout.position > 0)
        if xp is np:
            return np.add.reduceat(terms, layout.starts, axis=-1)
        return xp.zeros(len(data))[layout.sequence].inc(terms)

    def pointwise(self, theta: list[Tensor], data: Prepared, xp: Namespace = np) -> Tensor:
        chain = *self.potentials(theta, xp), data.layout
        if xp is np:
            return self._scores(theta, data) - recursions.log_partition(*chain)
        return self._scores(theta, data, xp) - recursions.symbolic_log_partition(*chain, xp)

    def value_and_gradient(self, theta: Latents, data: Prepared) -> tuple[float, Latents]:
        moments, layout, classes = (
            self.curvature(theta, data),
            data.layout,
            len(self.schema.classes),
        )
        weights = np.ones(len(data.y)) if data.weights is None else data.weights[layout.sequence]
        nodes = -moments.expected[layout.unpack]
        nodes[np.arange(len(nodes)), data.y] += weights
        cells = data.y[:-1] * classes + data.y[1:]
        counts = np.bincount(cells, (weights * (layout.position > 0))[1:], classes**2)
        links = counts - moments.expected_pairs.ravel()
        value = data.total(self._scores(theta, data) - moments.log_partition)
        return value, [nodes, links[None]][: len(theta)]

    def curvature(self, theta: Latents, data: Prepared) -> ChainMoments:
        return ChainMoments.at(*self.potentials(theta), data.layout, data.weights)

    def theta_at_rows(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        return theta[0]

    def theta_coords(self, data: Data) -> Coords:
        return self.schema.class_coords

    def expectation(self, theta: Latents, data: Prepared) -> Array:
        return recursions.marginals(*self.potentials(theta), data.layout)

    def paths(self, theta: Latents, data: Prepared, rng: np.random.Generator) -> Array:
        return recursions.sample_paths(*self.potentials(theta), data.layout, rng)

    def replicate(self, theta: Latents, data: Prepared, rng: np.random.Generator) -> Array:
        return data.layout.padded(self.paths(theta, data, rng), data.longest, -1)

    def residual_pattern(self, sites: Array, basis: Basis) -> Array:
        # Positions interact, so one shared error would push a whole sequence towards one class.
        # Random waves give alike rows alike errors, and unlike rows nearly independent ones.
        reach = np.sqrt(basis.pivots.var(axis=0).sum()) / 2 or 1.0
        waves = np.random.RandomState(0).standard_normal((sites.shape[1], _PATTERN_WAVES))
        phase = sites @ waves / reach
        return np.hstack([np.cos(phase), np.sin(phase)]) / np.sqrt(_PATTERN_WAVES)
