"""The pairwise binary Markov random field, for several yes/no labels at once.

With m labels as spins s = ±1, the latents are the fields θ (sites, m) and the couplings J (1,
edges). The normaliser g sums over all 2ᵐ sets of labels. A trained family is one of three
subclasses, which compute g exactly, bound it, or avoid it by the pseudo-likelihood.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import combinations
from typing import cast

import numpy as np

from bayes_kfam._util.arguments import check_number, choose
from bayes_kfam._util.arrays import Array, Coords, Namespace, Tensor
from bayes_kfam._util.memory import require_memory
from bayes_kfam.data.graphs import GraphLike, read_graph
from bayes_kfam.data.label_sets import LabelSetReader
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import LabelSets
from bayes_kfam.data.schema import Reading
from bayes_kfam.families.base import Family
from bayes_kfam.families.curvature import Curvature, Latents
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.markov_field.curvature import (
    ConditionalCurvature,
    FieldCurvature,
    coupling_matrix,
    local_fields,
    pulled_back,
)
from bayes_kfam.families.markov_field.enumeration import (
    MOST_LABELS,
    Enumeration,
    coupled_score,
    symbolic_log_partition,
)
from bayes_kfam.families.markov_field.gibbs import Gibbs, colours
from bayes_kfam.families.markov_field.relaxation import Relaxation, symbolic_bound
from bayes_kfam.families.protocols import Likelihood, Predictive, Separable
from bayes_kfam.kernels.priors import LogNormal
from bayes_kfam.storage.registry import attributes, restore, with_attributes

#: The most labels that "auto" enumerates. More would give more fits a true likelihood, and each
#: further label doubles the cost.
_AUTO_LABELS = 12
#: The most edges. The Hessian is dense in them, so more would need quadratic memory and cubic time.
_MOST_EDGES = 5000
#: The values that are held at a time. More would need fewer calls, and overflow the cache.
_BLOCK_VALUES = 400_000
#: The Gibbs chains for each row, shared among the draws. More lessen the error, and cost more.
_GIBBS_CHAINS = 32
#: The draws that are sampled together. More would need fewer calls, and more memory.
_GIBBS_DRAWS = 50
#: Newton's steps for the shift of a pseudo-likelihood's fields, and the most that one adds to them
#: all. Longer steps can overshoot from one mode to another.
_MATCHING_STEPS, _LONGEST_SHIFT = 8, 1.0


class MarkovField(Predictive, Separable):
    """p(y | x) ∝ exp(Σᵢ θᵢ(x) sᵢ + Σ Jᵢⱼ sᵢ sⱼ), where sᵢ = 2yᵢ − 1 and J is zero off the graph.

    y has one 0/1 column for each label. With no X it is an Ising model. The log odds ratio of two
    labels, given x and the others, is 4 Jᵢⱼ.

    Parameters
    ----------
    graph : networkx.Graph or list of pairs, optional
        Its nodes are the names or positions of y's columns. By default every pair has an edge.
    partition : {"auto", "exact", "semidefinite", "pseudo"}
        How the sum over all sets of labels is dealt with. "exact" enumerates them, for at most 16
        labels, and is the only likelihood. "semidefinite" bounds the sum from above, which shrinks
        the couplings. "pseudo" fits each label given the others. "auto" is "exact" for up to 12
        labels, and otherwise "pseudo".
    coupling_sd : float
        Each coupling has the prior Normal(0, coupling_sd).

    Examples
    --------
    Two labels that mostly agree have a positive coupling.

    >>> y = np.repeat([[0, 0], [1, 1], [0, 1], [1, 0]], [40, 40, 10, 10], axis=0)
    >>> fit = bk.KernelModel(MarkovField(coupling_sd=10.0)).fit(y, method="map")
    >>> np.exp(4 * fit.edges()["map"]).round().tolist()  # the odds ratio
    [16.0]
    """

    name = "markov_field"
    reader = LabelSetReader(LabelSets)
    _edges: Array
    _solver: type[Enumeration | Relaxation] = Enumeration

    def __init__(
        self, graph: GraphLike | None = None, partition: str = "auto", *, coupling_sd: float = 0.5
    ) -> None:
        self.graph = None if graph is None else read_graph(graph)
        self.partition = choose(partition, ("auto", *_KINDS), "partition")
        self.coupling_sd = check_number(coupling_sd, "coupling_sd")

    def __repr__(self) -> str:
        return super().__repr__().replace(type(self).__name__, "MarkovField", 1)

    def learn(self, data: Data, reading: Reading) -> dict[str, object]:
        size, partition = len(self.labels), self.partition
        if partition == "auto":
            partition = "exact" if size <= _AUTO_LABELS else "pseudo"
        if partition == "exact" and size > MOST_LABELS:
            raise ValueError(
                f"partition='exact' enumerates every set of labels, and its limit is {MOST_LABELS} "
                f"labels, but y has {size}. Use partition='pseudo' or 'semidefinite'."
            )
        edges = None if self.graph is None else self.graph.edges_between(tuple(self.labels))
        total = size * (size - 1) // 2 if edges is None else len(edges)
        if total > _MOST_EDGES:
            raise ValueError(
                f"The graph has {total:,} edges, and the limit is {_MOST_EDGES:,}. Give "
                "MarkovField a `graph` with fewer."
            )
        if partition != "pseudo" and data.x.size:
            require_memory(
                3 * len(data) * size * (size + total),
                f"partition={partition!r} with {len(data):,} rows and {total:,} edges",
                "Use fewer edges, or partition='pseudo'.",
            )
        pairs = list(combinations(range(size), 2)) if edges is None else edges
        return {"partition": partition, "_edges": np.array(pairs, dtype=int).reshape(-1, 2)}

    def suited_to(self, data: Data) -> Family:
        return self._as(self.partition)

    def _as(self, partition: str) -> "MarkovField":
        """This family as the subclass for another `partition`."""
        state = attributes(self) | {"partition": partition}
        return cast(MarkovField, restore(_KINDS[partition], state))

    @cached_property
    def labels(self) -> list[str]:
        """The names of the labels."""
        return self.schema.class_coords["node"]

    @property
    def edges(self) -> Array:
        """Pairs of positions among the labels, with shape (edges, 2)."""
        return self._edges

    def edge_coords(self) -> Coords:
        """A name for each edge, made of its labels' names."""
        return {"edge": [f"{self.labels[i]} – {self.labels[j]}" for i, j in self._edges]}

    def latents(self, data: Data) -> list[LatentFunction]:
        # As for the bernoulli family, and wider by what the neighbours add where labels are rare.
        degree = np.bincount(self._edges.ravel(), minlength=1).max()
        sd, coords = np.sqrt(1.25**2 + degree * self.coupling_sd**2), self.schema.class_coords
        fields = LatentFunction(coords=coords, sigma=LogNormal(0.0, 1.0), intercept_sd=sd)
        if not self.schema.columns.names:
            fields = LatentFunction("field", coords, sigma=None, intercept_sd=sd, shared=True)
        couplings = LatentFunction(
            "coupling", self.edge_coords(), sigma=None, intercept_sd=self.coupling_sd, shared=True
        )
        return [fields, couplings][: 1 + bool(len(self._edges))]

    def theta_at_rows(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        return theta[0] if self.schema.columns.names else theta[0] + np.zeros((len(data), 1))

    def theta_coords(self, data: Data) -> Coords:
        return self.schema.class_coords

    def joint_features(self, data: Data) -> tuple[Array, list[Array]]:
        spins = _spins(data)
        products = spins[:, self._edges].prod(axis=-1)
        return data.x, [spins, products][: 1 + bool(len(self._edges))]

    def couplings(self, theta: list[Tensor], xp: Namespace = np) -> Tensor:
        """J as a symmetric matrix (..., m, m)."""
        size, (i, j) = len(self.labels), self._edges.T
        if xp is np:
            values = theta[1][..., 0, :] if len(theta) > 1 else theta[0][..., 0, :0]
            return coupling_matrix(values, self._edges, size)
        upper = xp.zeros((size, size))
        upper = upper[i, j].set(theta[1][0]) if len(theta) > 1 else upper
        return upper + upper.T

    # The objective θ(x, y) − g, where `_solver` gives g or a bound on it

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        if xp is np:
            return self._scores(theta, data) - self._log_partition(self._solver, theta)
        return self._symbolic(xp.as_tensor(data.y), theta[0], self.couplings(theta, xp), xp)

    def _symbolic(self, y: Tensor, fields: Tensor, couplings: Tensor, pt: Namespace) -> Tensor:
        spins = 2.0 * y - 1
        score = (fields * spins).sum(axis=-1) + coupled_score(spins, couplings)
        return score - self._symbolic_g(fields, couplings, pt)

    def value_and_gradient(self, theta: Latents, data: Data) -> tuple[float, Latents]:
        spins, (i, j) = _spins(data), self._edges.T
        fields = data.weighted(spins)
        products = (fields.T @ spins)[i, j][None]
        fields = fields if self.schema.columns.names else fields.sum(axis=0, keepdims=True)
        gradient = [fields, products][: len(theta)]
        value = sum(np.vdot(part, slope) for part, slope in zip(theta, gradient, strict=True))
        for rows, solved, weights in self._solved(theta, data, self._width):
            value -= weights @ solved.log_partition
            fields[rows] -= weights[:, None] * solved.means()
            products -= solved.summed_products(weights, self._edges)
        return value, gradient

    def curvature(self, theta: Latents, data: Data) -> Curvature:
        size, total = len(self.labels), len(self._edges)
        blocks, corner = np.empty((len(theta[0]), size, size + total)), np.zeros((total, total))
        width = 2**size if self._solver is Enumeration else size * (size + total) // 8
        for rows, solved, weights in self._solved(theta, data, width):
            blocks[rows], part = solved.covariances(weights, self._edges)
            corner += part
        return FieldCurvature(blocks, corner)

    def _solved(
        self, theta: Latents, data: Data, width: int
    ) -> Iterator[tuple[slice, Enumeration | Relaxation, Array]]:
        """Blocks of rows, each with the solution for its g and with its weights."""
        weights, couplings = data.weighted(np.ones(len(data))), self.couplings(theta)
        weights = weights if self.schema.columns.names else weights.sum(keepdims=True)
        for rows in _slices(len(weights), width):
            yield rows, self._solver(theta[0][rows], couplings), weights[rows]

    def _symbolic_g(self, fields: Tensor, couplings: Tensor, pt: Namespace) -> Tensor:
        return symbolic_log_partition(fields, couplings, len(self.labels), pt)

    # Predictions, from the field itself

    @property
    def enumerable(self) -> bool:
        """Whether there are so few labels that predictions can sum over all their sets."""
        return len(self.labels) <= MOST_LABELS

    @property
    def why_unscored(self) -> str | None:
        if self.enumerable:
            return None
        return (
            f"The probability of a whole set of labels needs enumeration, whose limit is "
            f"{MOST_LABELS} labels, and a pseudo-likelihood is no substitute for it."
        )

    def _predictive(self, theta: Latents) -> Latents:
        """The fields and couplings from which predictions are made."""
        return theta

    def expectation(self, theta: Latents, data: Data) -> Array:
        return self.theta_at_rows([self._probabilities(self._predictive(theta))], data)

    def _probabilities(self, theta: Latents) -> Array:
        """The marginal probability (..., sites, m) of each label, exactly or by Gibbs sampling."""
        if self.enumerable:
            means = self._blocks(lambda *field: Enumeration(*field).means(), theta)
            return ((1 + means) / 2).clip(0, 1)
        self._check_mixing(theta)
        flat, means = (
            [part.reshape(-1, *part.shape[-2:]) for part in theta],
            np.empty(theta[0].shape),
        )
        draws, sites, size = flat[0].shape
        # With no X there is a single site, which can afford more chains.
        chains = -(-_GIBBS_CHAINS // draws) * (1 if self.schema.columns.names else 16)
        for first in range(0, draws, _GIBBS_DRAWS):  # the same random numbers for any rows
            some = [part[first : first + _GIBBS_DRAWS] for part in flat]
            couplings, out = self.couplings(some), means.reshape(flat[0].shape)[first:]
            for rows in _slices(sites, len(couplings) * chains * size):
                sampler = self._gibbs(some[0][:, rows], couplings)
                out[:_GIBBS_DRAWS, rows] = sampler.means(chains, first)
        return (1 + means) / 2

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        theta = self._predictive([self.theta_at_rows(theta, data), *theta[1:]])
        return (self._draw(theta, rng) > 0).astype(int)

    def _draw(self, theta: Latents, rng: np.random.Generator) -> Array:
        if self.enumerable:
            return self._blocks(lambda *field: Enumeration(*field).draw(rng), theta)
        self._check_mixing(theta)
        return self._blocks(lambda *field: self._gibbs(*field).draw(rng), theta)

    def most_probable(self, theta: Latents, data: Data) -> Array:
        """The most probable set of labels (..., rows, m), exactly or by simulated annealing."""
        solver, size = Enumeration if self.enumerable else self._gibbs, len(self.labels)
        width = 2**size if self.enumerable else 8 * size
        spins = self._blocks(lambda *field: solver(*field).mode(), self._predictive(theta), width)
        return (self.theta_at_rows([spins], data) > 0).astype(int)

    def log_probability(self, theta: Latents, data: Data) -> Array:
        if self.why_unscored:
            raise ValueError(f"{self.why_unscored} Score each label's probability instead.")
        if data.y is None:
            raise ValueError("There are no labels to score.")
        theta = self._predictive(theta)
        return self._scores(theta, data) - self._log_partition(Enumeration, theta)

    def _scores(self, theta: Latents, data: Data) -> Array:
        """θ · s + sᵀ J s / 2 at the observed labels."""
        _, (spins, *products) = self.joint_features(data)
        coupled = [theta[1][..., 0, :] @ each.T for each in products]
        return sum(coupled, np.vecdot(theta[0], spins))

    def _log_partition(self, solver: type[Enumeration | Relaxation], theta: Latents) -> Array:
        return self._blocks(lambda *field: solver(*field).log_partition, theta)

    def _gibbs(self, fields: Array, couplings: Array) -> Gibbs:
        return Gibbs(fields, couplings, self._colours)

    @cached_property
    def _colours(self) -> list[Array]:
        return colours(self._edges, len(self.labels))

    def _check_mixing(self, theta: Latents) -> None:
        first = [part.reshape(-1, *part.shape[-2:])[:1, :20] for part in theta]
        self._gibbs(first[0], self.couplings(first)).warn_if_stuck()

    @property
    def _width(self) -> int:
        """About how many numbers a prediction holds for each row."""
        return 2 ** ((len(self.labels) + 1) // 2) if self.enumerable else len(self.labels)

    def _blocks(
        self, function: Callable[[Array, Array], Array], theta: Latents, width: int | None = None
    ) -> Array:
        """`function(fields, couplings)` in blocks of draws or rows, of `width` values a row."""
        *lead, sites, _ = theta[0].shape
        flat, width = [part.reshape(-1, *part.shape[-2:]) for part in theta], width or self._width
        results = []
        table = 2 ** len(self.labels) if self.enumerable else len(self.labels) ** 2
        for draws in _slices(len(flat[0]), sites * width + table):
            couplings = self.couplings([part[draws] for part in flat])
            parts = [function(flat[0][draws, rows], couplings) for rows in _slices(sites, width)]
            results.append(np.concatenate(parts, axis=1))
        return np.concatenate(results).reshape(*lead, *results[0].shape[1:])


class ExactField(MarkovField, Likelihood):
    """The field with g by enumeration, which is a true likelihood."""

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        # PyMC gives the couplings a leading axis of one, for the rows.
        def logp(y: Tensor, fields: Tensor, couplings: Tensor) -> Tensor:
            return self._symbolic(y, fields, couplings[(0,) * (couplings.ndim - 2)], pt)

        def random(
            fields: Array, couplings: Array, rng: np.random.Generator, size: Tensor
        ) -> Array:
            fields = fields if size is None else np.broadcast_to(fields, (*size, fields.shape[-1]))
            spins = Enumeration(fields, couplings[(0,) * (couplings.ndim - 2)]).draw(rng)
            return (spins > 0).astype(int)

        return pm.CustomDist(
            "y",
            theta[0],
            self.couplings(theta, pt),
            logp=logp,
            random=random,
            signature="(m),(m,m)->(m)",
            dtype="int64",
            observed=self.observed_data(data),
            dims=("obs", "node"),
        )


class RelaxedField(MarkovField):
    """The field with the semidefinite bound in place of g.

    It predicts by the relaxation too, whose errors then largely cancel those of the fit (Wainwright
    2006).
    """

    _solver = Relaxation
    has_costly_hessian = True

    def _symbolic_g(self, fields: Tensor, couplings: Tensor, pt: Namespace) -> Tensor:
        return symbolic_bound(fields, couplings, len(self.labels), pt)

    def surrogate_for_search(self) -> Family:
        """The pseudo-likelihood, since the slack of the bound changes with θ."""
        return self._as("pseudo")

    @property
    def why_unscored(self) -> str:
        return "The semidefinite relaxation gives a bound, not the probability of a set of labels."

    @property
    def _width(self) -> int:
        return 4 * len(self.labels) ** 2

    def _probabilities(self, theta: Latents) -> Array:
        return self._blocks(lambda *field: Relaxation(*field).probabilities(), theta)

    def _draw(self, theta: Latents, rng: np.random.Generator) -> Array:
        return self._blocks(lambda *field: Relaxation(*field).draw(rng), theta)


class PseudoField(MarkovField):
    """The pseudo-likelihood Πᵢ p(sᵢ | the other spins), which needs no g (Besag 1975).

    It never compares two distant sets of labels, so it can misjudge how often each occurs.
    Predictions therefore add `_shift` to the fields, which `matched_to` learns.
    """

    _shift: Array | float = 0.0

    def matched_to(
        self, theta: Latents, data: Data, shares: Array, rng: np.random.Generator
    ) -> "PseudoField":
        """With a shift at which the labels have these `shares`, as by maximum likelihood.

        Newton's steps find it, from sets of labels that are simulated at these draws of θ.
        """
        family = self
        for step in range(_MATCHING_STEPS):
            with warnings.catch_warnings(action="ignore"):  # a prediction will warn of the same
                spins = 2.0 * family.replicate(theta, data, rng).reshape(-1, len(shares)) - 1
            gap, covariance = 2 * shares - 1 - spins.mean(axis=0), np.cov(spins.T)
            error = np.sqrt(covariance.diagonal().clip(0.1) / len(spins))
            if step == 0 and (np.abs(gap) < 4 * error).all():
                break
            change = np.linalg.solve(covariance + 0.05 * np.eye(len(gap)), gap)
            change /= max(1.0, np.abs(change).sum() / _LONGEST_SHIFT)
            family = with_attributes(self, _shift=family._shift + change / (1 + step // 4))
        return family

    def _predictive(self, theta: Latents) -> Latents:
        return [theta[0] + self._shift, *theta[1:]]

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        spins = _spins(data)
        local = theta[0] + xp.matmul(spins, self.couplings(theta, xp))
        return -xp.logaddexp(0, -2 * spins * local).sum(axis=-1)

    def value_and_gradient(self, theta: Latents, data: Data) -> tuple[float, Latents]:
        spins = _spins(data)
        margin = spins * local_fields(theta, spins, self._edges)
        tail = np.exp(-2 * np.abs(margin))
        value = data.total((np.minimum(2 * margin, 0) - np.log1p(tail)).sum(axis=1))
        slopes = data.weighted(2 * spins * np.where(margin > 0, tail, 1) / (1 + tail))
        return value, pulled_back(slopes, theta, spins, self._edges)

    def curvature(self, theta: Latents, data: Data) -> Curvature:
        spins = _spins(data)
        variances = 1 - np.tanh(local_fields(theta, spins, self._edges)) ** 2
        weights = data.weighted(np.broadcast_to(variances, spins.shape))
        return ConditionalCurvature(spins, weights, self._edges)

    def row_gradients(self, theta: Latents, data: Data) -> Latents:
        """Each row's own unweighted gradient, in the fields and in the couplings."""
        spins, (i, j) = _spins(data), self._edges.T
        slopes = spins - np.tanh(local_fields(theta, spins, self._edges))
        return [slopes, slopes[:, i] * spins[:, j] + slopes[:, j] * spins[:, i]][: len(theta)]


_KINDS: dict[str, type[MarkovField]] = {
    "exact": ExactField,
    "semidefinite": RelaxedField,
    "pseudo": PseudoField,
}


def _spins(data: Data) -> Array:
    """The labels as −1 and +1."""
    return 2.0 * data.y - 1


def _slices(length: int, width: int) -> list[slice]:
    """Slices that cover `length` items of `width` values each, in blocks that fit the cache."""
    step = max(_BLOCK_VALUES // width, 1)
    return [slice(start, start + step) for start in range(0, length, step)]
