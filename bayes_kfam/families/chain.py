"""Sequences of labels: a kernel conditional random field."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np

from bayes_kfam._util.arguments import check_number
from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.data.sequences import Layout, as_sequences, read_paths, read_sequences
from bayes_kfam.data.tables import read_positive
from bayes_kfam.families import chain_recursions as recursions
from bayes_kfam.families.base import Coords, Data, Latent
from bayes_kfam.families.categorical import Categorical
from bayes_kfam.families.chain_moments import ChainMoments
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.labels import LabelFamily, find_classes, label_codes
from bayes_kfam.kernels.basis import Basis
from bayes_kfam.kernels.joint import JointKernel
from bayes_kfam.storage.registry import stored, with_attributes

_PATTERN_WAVES = 16


@stored("sequence_data")
@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceData(Data):
    """An observation is a sequence. `x` and `y` hold the positions of all of them, end to end."""

    lengths: Array
    #: Kept by `take`, so that all parts of the data pad to one width.
    longest: int

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, rows: Array | slice) -> Self:
        part, sites = self.layout.take(rows)
        return replace(
            self,
            x=self.x[sites],
            y=None if self.y is None else self.y[sites],
            weights=None if self.weights is None else self.weights[rows],
            lengths=part.lengths,
        )

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.lengths)

    def pair_counts(self, classes: int) -> Array:
        """How often each sequence makes each transition, as (sequences, from × to)."""
        later = np.flatnonzero(self.layout.position)
        cells = (self.layout.sequence[later] * classes + self.y[later - 1]) * classes + self.y[
            later
        ]
        return np.bincount(cells, minlength=len(self) * classes**2).reshape(len(self), -1)


class ChainJointKernel(JointKernel):
    """Σₛ Σₜ k(xₛ, x′ₜ) δ(yₛ, y′ₜ), plus the number of pairs of transitions that match."""

    def __call__(self, X: Any, y: Any = None, X2: Any = None, y2: Any = None) -> Array:
        return self._summed(X, y, X2, y2, 1.0, 0.0, float(self._family.transition_sd > 0))  # type: ignore[attr-defined]

    def covariance(self, X: Any, y: Any = None, X2: Any = None, y2: Any = None) -> Array:
        nodes, *links = self._terms
        intercept = nodes.term.intercept * nodes.term.intercept_unit**2
        transition = sum(bound.term.intercept_unit**2 for bound in links)
        return self._summed(X, y, X2, y2, nodes.sigma**2, intercept, transition)

    def _summed(
        self, X: Any, y: Any, X2: Any, y2: Any, node: float, constant: float, transition: float
    ) -> Array:
        family: Any = self._family
        family.check_response(y if X2 is None else y2)
        family.check_response(y)
        left = family.encode(X, y)
        right = left if X2 is None else family.encode(X2, y2)
        sites = node * self._terms[0].basis.kernel._gram(left.x, right.x) + constant
        sites = np.add.reduceat(sites * (left.y[:, None] == right.y), left.layout.starts)
        pairs = np.inner(*(data.pair_counts(len(family._classes)) for data in (left, right)))
        return np.add.reduceat(sites, right.layout.starts, axis=1) + transition * pairs


class Chain(LabelFamily):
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
    theta_dim = "site"

    def __init__(self, *, transition_sd: float = 2.0) -> None:
        fixed = np.ndim(transition_sd) == 0 and transition_sd == 0
        self.transition_sd = 0.0 if fixed else check_number(transition_sd, "transition_sd")

    def learn(self, X: Any, y: Any, *, standardize: bool) -> Self:
        sequences = as_sequences(X, "X")
        table, lengths = read_sequences(sequences)
        self.check_response(y)
        classes = find_classes(read_paths(y, sequences, lengths))
        columns = self.learn_columns(table, standardize)
        return with_attributes(self, _columns=columns, _classes=classes)

    def encode(self, X: Any, y: Any = None, **rows: Any) -> SequenceData:
        self.check_row_arguments(rows)
        sequences = as_sequences(X, "X")
        table, lengths = read_sequences(sequences)
        weights = rows.get("weights")
        if np.ndim(weights) and len(weights) != len(lengths):  # type: ignore[arg-type]
            raise ValueError(f"weights needs one number for each of the {len(lengths)} sequences.")
        return SequenceData(
            self._columns.encode(table),
            None if y is None else label_codes(read_paths(y, sequences, lengths), self._classes),
            None if weights is None else read_positive(weights, "weights", len(lengths)),
            lengths=lengths,
            longest=int(lengths.max()),
        )

    def latents(self, data: Data) -> list[Latent]:
        nodes = with_attributes(Categorical(), _classes=self._classes).latents(data)
        if not self.transition_sd:
            return nodes
        pairs = {"pair": [f"{a} → {b}" for a, b in product(self._classes.tolist(), repeat=2)]}
        sd = self.transition_sd
        return [*nodes, Latent("transition", pairs, sigma=None, intercept_sd=sd, shared=True)]

    def potentials(self, theta: list[Tensor], xp: Namespace = np) -> tuple[Tensor, Tensor]:
        """θ at the sites and the matrix A."""
        draws = theta[0].shape[:-2] if xp is np else ()
        shape = (*draws, len(self._classes), len(self._classes))
        return theta[0], theta[1].reshape(shape) if self.transition_sd else xp.zeros(shape)

    def _scores(self, theta: list[Tensor], data: Any, xp: Namespace = np) -> Tensor:
        """The summed potentials along each observed path."""
        layout, (nodes, links) = data.layout, self.potentials(theta, xp)
        terms = nodes[..., np.arange(len(data.y)), data.y]
        terms = terms + links[..., np.roll(data.y, 1), data.y] * (layout.position > 0)
        if xp is np:
            return np.add.reduceat(terms, layout.starts, axis=-1)
        return xp.zeros(len(data))[layout.sequence].inc(terms)

    def pointwise(self, theta: list[Tensor], data: Any, xp: Namespace = np) -> Tensor:
        chain = *self.potentials(theta, xp), data.layout
        if xp is np:
            return self._scores(theta, data) - recursions.log_partition(*chain)
        return self._scores(theta, data, xp) - recursions.symbolic_log_partition(*chain, xp)

    def value_and_gradient(self, theta: Latents, data: Any) -> tuple[float, Latents]:
        moments, layout, classes = self.curvature(theta, data), data.layout, len(self._classes)
        weights = np.ones(len(data.y)) if data.weights is None else data.weights[layout.sequence]
        nodes = -moments.expected[layout.unpack]
        nodes[np.arange(len(nodes)), data.y] += weights
        cells = data.y[:-1] * classes + data.y[1:]
        counts = np.bincount(cells, (weights * (layout.position > 0))[1:], classes**2)
        links = counts - moments.expected_pairs.ravel()
        value = data.total(self._scores(theta, data) - moments.log_partition)
        return value, [nodes, links[None]][: len(theta)]

    def curvature(self, theta: Latents, data: Any) -> ChainMoments:
        return ChainMoments.at(*self.potentials(theta), data.layout, data.weights)

    def observed(self, data: Any) -> tuple[str, Array, Coords]:
        padded = data.layout.padded(data.y, data.longest, -1)
        return "y", padded, {"position": np.arange(data.longest)}

    def constants(self, data: Any) -> dict[str, Array]:
        weights = {} if data.weights is None else {"row_weight": data.weights}
        return {"length": data.lengths} | weights

    def theta_at_rows(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        return theta[0]

    def theta_coords(self, data: Data) -> Coords:
        return self.expectation_coords()

    def expectation(self, theta: Latents, data: Any) -> Array:
        return recursions.marginals(*self.potentials(theta), data.layout)

    def paths(self, theta: Latents, data: Any, rng: np.random.Generator) -> Array:
        return recursions.sample_paths(*self.potentials(theta), data.layout, rng)

    def replicate(self, theta: Latents, data: Any, rng: np.random.Generator) -> Array:
        return data.layout.padded(self.paths(theta, data, rng), data.longest, -1)

    def residual_pattern(self, sites: Array, basis: Basis) -> Array:
        # Positions interact, so one shared error would push a whole sequence towards one class.
        # Random waves give alike rows alike errors, and unlike rows nearly independent ones.
        reach = np.sqrt(basis.pivots.var(axis=0).sum()) / 2 or 1.0
        waves = np.random.RandomState(0).standard_normal((sites.shape[1], _PATTERN_WAVES))
        phase = sites @ waves / reach
        return np.hstack([np.cos(phase), np.sin(phase)]) / np.sqrt(_PATTERN_WAVES)

    def joint_kernel_type(self) -> type[JointKernel]:
        return ChainJointKernel

    def result_type(self) -> Any:
        from bayes_kfam.results.chain import ChainFit

        return ChainFit
