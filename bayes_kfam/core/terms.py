"""A term: one latent's prior, which is its kernel, σ, intercept and basis."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.linalg import blas
from scipy.sparse import csr_array, hstack

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.kernels.base import (
    Average,
    Kernel,
    Sum,
    active_columns,
    free_parameters,
    kernel_diagonal,
    kernel_matrix,
    leaves_of,
    name_of,
    same_values,
    summands_of,
    with_values,
)
from bayes_kfam.kernels.basis import Basis, choose_pivots
from bayes_kfam.kernels.hyperparameters import Hyperparameter
from bayes_kfam.kernels.priors import Hyper, is_prior
from bayes_kfam.kernels.sparse import Kriging, SparsePart, conditionals
from bayes_kfam.kernels.vecchia import Conditionals
from bayes_kfam.storage.registry import stored

#: The relative step of a forward difference. A smaller one has less bias, and more rounding error.
_STEP = 1e-7
#: Names in the PyMC model. A user's kernel with such a hyperparameter has it prefixed.
_TAKEN_NAMES = (
    "sigma",
    "intercept",
    "weights",
    "theta",
    "noise",
    "basis",
    "obs",
    "x",
    "y",
    "count",
)


@stored("term")
@dataclass(frozen=True, eq=False)
class Term:
    """A latent with its resolved kernel (None if it has none), σ and pivot rows.

    `suffix` tells apart the variables of a family's several latents. The weights of a term have
    shape (width, knots + rank + intercept). The first belong to its `sparse` parts, and the next to
    the basis of the kernel's other summands. The intercept is in units of its prior sd.

    With a `reference` kernel k₀, the latent at a training site x is k₀(x, Z) k₀(Z, Z)⁻¹ u, where u
    holds its values at the pivots Z. Only the prior of u then depends on the kernel's
    hyperparameters, so MCMC need not rebuild the design for each draw.
    """

    latent: LatentFunction
    suffix: str
    kernel: Kernel | None
    sigma: Hyper
    intercept: bool
    input_names: tuple[str, ...]
    pivots: Array
    reference: Kernel | None = None
    #: A cap on the rank that is part of the model, for a latent that is meant to be simple.
    most_rank: int | None = None
    #: Whether the kernel is the default for tables.
    tabular: bool = False
    #: Whether the user gave this latent no kernel of its own, so that the fit may change it.
    is_default: bool = False
    sparse: tuple[SparsePart, ...] = ()

    @cached_property
    def rank(self) -> int:
        """The number of features in its basis."""
        return len(self.pivots)

    @cached_property
    def knots(self) -> int:
        """The number of knots in all its sparse parts."""
        return sum(len(part.knots) for part in self.sparse)

    @cached_property
    def knot_places(self) -> list[slice]:
        """Each sparse part's place among the weights."""
        ends = np.cumsum([0, *(len(part.knots) for part in self.sparse)]).tolist()
        return [slice(*pair) for pair in pairwise(ends)]

    @cached_property
    def size(self) -> int:
        """The number of weights of each function, but for the intercept."""
        return self.knots + self.rank

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The shape of its weights."""
        return self.latent.width, self.size + self.intercept

    @cached_property
    def low_rank_summands(self) -> list[int]:
        """The positions of the kernel's summands that the basis serves."""
        count = len(summands_of(self.kernel)) if self.kernel else 0
        return sorted(set(range(count)) - {part.summand for part in self.sparse})

    def low_rank(self, kernel: Kernel) -> Kernel:
        """Those summands of its kernel, or of that kernel at some hyperparameters."""
        if not self.sparse:
            return kernel
        parts = [summands_of(kernel)[i] for i in self.low_rank_summands]
        return parts[0] if len(parts) == 1 else Sum(parts)

    @property
    def weights_name(self) -> str:
        """The name of its weights in the PyMC model and the posterior."""
        return f"weights{self.suffix}"

    @property
    def sites_name(self) -> str:
        """The name under which MCMC keeps its draws at the sites."""
        return f"{self.latent.name} at the sites"

    @property
    def intercept_name(self) -> str:
        """The name of its intercept in the PyMC model and the posterior."""
        if self.latent.name == "base":  # the only intercept of mixed latents
            return "intercept"
        return self.latent.name if self.latent.shared else f"intercept{self.suffix}"

    @cached_property
    def flat_intercept(self) -> bool:
        """Whether its intercept has no normal prior."""
        return self.intercept and bool(np.isinf(self.latent.intercept_sd))

    @cached_property
    def intercept_unit(self) -> float:
        """What a unit of the last weight adds to θ."""
        return 1.0 if self.flat_intercept else self.latent.intercept_sd

    @cached_property
    def kernel_slots(self) -> list[tuple[int, str, Hyperparameter]]:
        """(leaf, attribute, hyperparameter) for each free parameter of the kernel.

        A leaf is one of the simple kernels in a sum or product, and is given by its number.
        """
        if self.kernel is None:
            return []
        free, leaves = free_parameters(self.kernel), leaves_of(self.kernel)
        uses = Counter(attribute for number, attribute, _ in free if not name_of(leaves[number]))
        numbers = np.cumsum([not name_of(leaf) for leaf in leaves])
        slots = []
        for number, attribute, prior in free:
            leaf, size = leaves[number], np.size(prior.ppf(0.5))
            names = np.array(self.input_names, dtype=object)
            columns = tuple(active_columns(leaf, names[None])[0])
            labels = None
            if attribute == "lengthscale" and getattr(leaf, "per_column", False):
                labels = columns
            elif np.ndim(prior.ppf(0.5)):
                labels = columns if size == len(columns) else tuple(map(str, range(size)))
            name = f"kernel_{attribute}" if attribute in _TAKEN_NAMES else attribute
            if name_of(leaf) or uses[attribute] > 1:
                name += f"_{name_of(leaf) or numbers[number]}"
            slots.append((number, attribute, Hyperparameter(name + self.suffix, prior, labels)))
        return slots

    @cached_property
    def summand_of_leaf(self) -> list[int]:
        """For each leaf of the kernel, the position of its summand."""
        summands = summands_of(self.kernel) if self.kernel else ()
        return [i for i, summand in enumerate(summands) for _ in leaves_of(summand)]

    @cached_property
    def low_rank_leaves(self) -> list[int]:
        """The numbers of the leaves in the low-rank summands."""
        return [leaf for leaf, i in enumerate(self.summand_of_leaf) if i in self.low_rank_summands]

    @cached_property
    def low_rank_slots(self) -> list[tuple[int, str, Hyperparameter]]:
        """The `kernel_slots` of those leaves, which are numbered among themselves."""
        own = self.low_rank_leaves
        return [(own.index(leaf), a, free) for leaf, a, free in self.kernel_slots if leaf in own]

    @cached_property
    def scales(self) -> dict[str, Hyper]:
        """σ and the level, by name, whether fixed or free."""
        scales = {} if self.kernel is None else {f"sigma{self.suffix}": self.sigma}
        return scales | dict([self.latent.level] if self.latent.level else [])

    @cached_property
    def hyperparameters(self) -> list[Hyperparameter]:
        """The free ones, in the order of the flat vector: the kernel's, σ, and the level."""
        free = [
            Hyperparameter(name, value) for name, value in self.scales.items() if is_prior(value)
        ]
        return [slot[2] for slot in self.kernel_slots] + free

    @cached_property
    def is_lengthscale(self) -> Array:
        """For each entry of its free hyperparameters, whether it is a length scale."""
        flags = [free.name.startswith("lengthscale") for free in self.hyperparameters]
        sizes = np.array([free.size for free in self.hyperparameters], dtype=int)
        return np.array(flags, dtype=bool).repeat(sizes)

    def bind(self, values: Mapping[str, Tensor], xp: Namespace = np) -> "BoundTerm":
        """The term with its free hyperparameters set from `values`, by name.

        `xp` is NumPy, or `pytensor.tensor` if the values are PyMC variables.
        """
        scales = {name: values.get(name, fixed) for name, fixed in self.scales.items()}
        offset = self.latent.centre
        if self.latent.level:
            offset = offset + 2 * xp.log(scales[self.latent.level[0]])
        if self.kernel is None:
            return BoundTerm(self, None, 0.0, offset)
        kernel = with_values(
            self.kernel, [(n, a, values[free.name]) for n, a, free in self.kernel_slots]
        )
        return BoundTerm(self, kernel, scales[f"sigma{self.suffix}"], offset)

    def at(self, values: Array) -> "BoundTerm":
        """`bind`, for its own free hyperparameters laid end to end."""
        named, start = {}, 0
        for free in self.hyperparameters:
            named[free.name] = values[slice(start, start + free.size) if free.labels else start]
            start += free.size
        return self.bind(named)

    def with_pivots(
        self,
        bound: Sequence["BoundTerm"],
        sites: Array,
        tolerance: float,
        max_rank: int,
        shares: Array | None,
    ) -> Self:
        """As `Problem.with_pivots`, given the term at each row of hyperparameters."""
        if self.sparse and not self.knots:
            summands = summands_of(bound[0].kernel)
            placed = tuple(part.placed(summands[part.summand], sites) for part in self.sparse)
            return replace(self, sparse=placed).with_pivots(
                bound, sites, tolerance, max_rank, shares
            )
        if not self.low_rank_summands:
            return self
        kernel, reference = bound[0].basis.kernel, None
        if shares is not None and self.low_rank_slots:
            weights = shares * [(each.sigma / bound[0].sigma) ** 2 for each in bound]
            kernel = reference = Average([each.basis.kernel for each in bound], weights)
        most = min(max_rank, self.most_rank or max_rank)
        rows = choose_pivots(kernel, sites, tolerance=tolerance, max_rank=most)
        return replace(self, pivots=sites[rows], reference=reference)

    def unplaced(self) -> Self:
        """With no pivots or knots, for other sites."""
        sparse = tuple(part.unplaced() for part in self.sparse)
        return replace(self, pivots=self.pivots[:0], reference=None, sparse=sparse)

    def krigings(self, sites: Array, snap: bool = False) -> list[Kriging]:
        """What takes each sparse part from its knots to these sites."""
        return [Kriging(part, sites, snap) for part in self.sparse]

    def interpolator(self, sites: Array) -> Array | None:
        """The matrix from values at the pivots to values at the sites, given a `reference`."""
        return (
            None
            if self.reference is None
            else Basis(self.reference, self.pivots).interpolator(sites)
        )


@dataclass(frozen=True, eq=False)
class BoundTerm:
    """A term at given hyperparameters. `offset` is its prior mean without the intercept's."""

    term: Term
    _kernel: Kernel | None
    sigma: Tensor
    offset: Tensor

    @property
    def kernel(self) -> Kernel:
        """Its kernel at these hyperparameters."""
        assert self._kernel is not None, "the term has no kernel"
        return self._kernel

    @cached_property
    def basis(self) -> Basis:
        """The low-rank summands of that, with the pivots."""
        return Basis(self.term.low_rank(self.kernel), self.term.pivots)

    @property
    def sparse_summands(self) -> list[Kernel]:
        """The summand of each sparse part."""
        return [summands_of(self.kernel)[part.summand] for part in self.term.sparse]

    @cached_property
    def sparse_priors(self) -> list[Conditionals]:
        """The prior of each sparse part's values at its knots."""
        pairs = zip(self.term.sparse, self.sparse_summands, strict=True)
        return [conditionals(part.neighbourhoods, summand, self.sigma) for part, summand in pairs]

    def sparse_root(self, x: Array, *, inverse: bool = False, transposed: bool = False) -> Array:
        """U x for x (knots, c), where U takes values at the knots to their weights."""
        pairs = zip(self.sparse_priors, self.term.knot_places, strict=True)
        parts = [prior.apply(x[at], inverse=inverse, transposed=transposed) for prior, at in pairs]
        return parts[0] if len(parts) == 1 else np.vstack(parts)

    def kriged(self, krigings: Sequence[Kriging]) -> tuple[csr_array, list[Array]]:
        """The matrix (sites, knots) for the sparse parts' mean, and each one's sd about that."""
        pairs = zip(krigings, self.sparse_summands, strict=True)
        means, sds = zip(
            *(each.moments(summand, self.sigma) for each, summand in pairs), strict=True
        )
        return means[0] if len(means) == 1 else hstack(means, "csr"), list(sds)

    def sparse_gradient(self, values: Array, by_entries: Sequence[Array]) -> Array:
        """A gradient in the entries of each part's U, as one in the term's own hyperparameters.

        `values` are those. The kernel's own derivatives are forward differences.
        """
        term, gradient = self.term, np.zeros(len(values))
        by_pairs = [p.pullback(g) for p, g in zip(self.sparse_priors, by_entries, strict=True)]
        for i, step in enumerate(np.diag(_STEP * values)):
            moved = term.at(values + step)
            for j, summand in enumerate(moved.sparse_summands):
                if moved.sigma != self.sigma or not same_values(summand, self.sparse_summands[j]):
                    change = moved.sparse_priors[j].covariances - self.sparse_priors[j].covariances
                    gradient[i] += by_pairs[j] @ change / step[i]
        return gradient

    @property
    def prior_mean(self) -> Tensor:
        """θ where all the weights are zero."""
        return self.offset + (self.term.latent.intercept_mean if self.term.intercept else 0.0)

    def design(self, sites: Array, interpolator: Array | None = None) -> Array:
        """The dense part of the matrix D in θ = prior_mean + D wᵀ: all but the knots' columns."""
        term = self.term
        design = np.empty((1 if term.latent.shared else len(sites), term.rank + term.intercept))
        if interpolator is not None:
            design[:, : term.rank] = interpolator @ (self.sigma * self.basis.factor)
        elif term.rank:
            self.basis.features(sites, scale=self.sigma, out=design[:, : term.rank])
        design[:, term.rank :] = term.intercept_unit
        return design

    def coefficients(self, weights: Array) -> Array:
        """σ L⁻ᵀ wᵀ (rank, width): the multiple of each pivot's kernel, for one set of weights."""
        own = weights[:, : self.term.rank].T
        return blas.dtrsm(self.sigma, self.basis.factor, own, lower=1, trans_a=1)

    def values(self, sites: Array, weights: Array) -> Array:
        """D wᵀ (sites, width) for one set of dense weights, without forming the design."""
        term, coefficients = self.term, self.coefficients(weights)
        constant = (term.intercept_unit * weights[:, term.rank :]).sum(axis=1)
        return kernel_matrix(self.basis.kernel, sites, term.pivots) @ coefficients + constant

    def at_pivots(self, weights: Array) -> Array:
        """σ L w: θ at the pivots less its mean and intercept, for any dense weights."""
        return self.sigma * weights[..., : self.term.rank] @ self.basis.factor.T

    def residual_variance(self, sites: Array, design: Array) -> Array:
        """The prior variance at each site that the basis leaves out."""
        features = design[:, : self.term.rank]
        total = self.sigma**2 * kernel_diagonal(self.basis.kernel, sites)
        return np.maximum(total - np.einsum("ij,ij->i", features, features), 0)
