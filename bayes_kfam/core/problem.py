"""A model bound to its training data.

The PyMC model and every solver are built from one `Problem`, so they cannot drift apart.
`__init__.py` defines the words used here.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from bayes_kfam._util.arrays import Array, Coords, labelled
from bayes_kfam.core.sparsity import Sparsity, whole_design
from bayes_kfam.core.terms import BoundTerm, Term
from bayes_kfam.data.observations import Data
from bayes_kfam.data.weights import shuffled_rows
from bayes_kfam.families.base import Family
from bayes_kfam.families.curvature import Latents
from bayes_kfam.kernels.groups import groups_in, memberships
from bayes_kfam.kernels.hyperparameters import Hyperparameter, JointLogNormal
from bayes_kfam.storage.registry import stored

#: Where a `Group` kernel has more groups than the first, a subsample is drawn by group, with up to
#: the second number of rows from each. More rows from each tell the noise from a group's effect
#: better, and leave room for fewer groups.
FEW_GROUPS, GROUP_ROWS = 100, 20
#: With a local term, this share of a subsample lies in so many patches. More patches see more of
#: the region, and each sees shorter distances only.
_IN_PATCHES, _PATCHES = 0.75, 16


@stored("problem")
@dataclass(frozen=True, eq=False)
class Problem:
    """A trained family, its encoded data, and a term for each of its latents.

    The free hyperparameters travel as one flat vector: as `values`, or unconstrained as a `point`.
    The weights travel as another. It has no basis until `with_pivots` gives it one.
    """

    family: Family
    data: Data
    terms: tuple[Term, ...]
    #: The factor by which the row weights as given were multiplied; see `core/copies.py`.
    weight_scale: float = 1.0
    #: What the fit has added to the default model, in words.
    additions: tuple[str, ...] = ()

    @property
    def row_counts(self) -> Array:
        """The weight that the user gave each row, which is 1 if none was given."""
        return self.data.weighted(np.ones(len(self.data))) / self.weight_scale

    @cached_property
    def sites(self) -> Array:
        """The kernel inputs (sites, columns) at which the likelihood needs θ."""
        return self.family.sites(self.data)

    @cached_property
    def basis_sites(self) -> Array:
        """The inputs from which the pivots are chosen."""
        return self.family.basis_sites(self.data)

    @cached_property
    def interpolators(self) -> list[Array | None]:
        """Each term's matrix from its pivots to the sites, if it has a `reference` kernel."""
        return [term.interpolator(self.sites) for term in self.terms]

    @property
    def is_sparse(self) -> bool:
        """Whether any term has a part with a sparse precision."""
        return any(term.sparse for term in self.terms)

    @property
    def has_local_term(self) -> bool:
        """Whether a sparse part varies along columns of numbers, and so holds the fine detail."""
        return any(part.columns for term in self.terms for part in term.sparse)

    @cached_property
    def sparsity(self) -> Sparsity:
        """How the sites and the priors couple the values at the knots."""
        return Sparsity(self.terms, self.sites)

    @cached_property
    def widths(self) -> list[int]:
        """The number of functions in each term."""
        return [term.latent.width for term in self.terms]

    @cached_property
    def hyperparameters(self) -> list[tuple[Hyperparameter, slice]]:
        """Each free hyperparameter, with its place in the flat vector."""
        placed, start = [], 0
        for term in self.terms:
            for free in term.hyperparameters:
                placed.append((free, slice(start, start + free.size)))
                start += free.size
        return placed

    @cached_property
    def value_places(self) -> dict[str, slice]:
        """Each free hyperparameter's place in the flat vector, by name."""
        return {free.name: place for free, place in self.hyperparameters}

    @cached_property
    def own_values(self) -> list[slice]:
        """Each term's part of the flat hyperparameters."""
        ends = np.cumsum([0, *(len(term.is_lengthscale) for term in self.terms)]).tolist()
        return [slice(*pair) for pair in pairwise(ends)]

    @cached_property
    def is_lengthscale(self) -> Array:
        """For each entry of the flat hyperparameters, whether it is a length scale."""
        return np.concatenate([term.is_lengthscale for term in self.terms])

    def _joined(self, parts: Iterator[Array]) -> Array:
        return np.concatenate([np.empty(0), *parts])

    def prior_quantile(self, q: float) -> Array:
        """The values at which each hyperparameter is at this quantile of its prior."""
        return self._joined(free.quantile(q) for free, _ in self.hyperparameters)

    def constrain(self, point: Array) -> Array:
        """The hyperparameters' values, from their unconstrained point."""
        return self._joined(free.constrain(point[place]) for free, place in self.hyperparameters)

    def unconstrain(self, values: Array) -> Array:
        """The inverse of `constrain`."""
        return self._joined(free.unconstrain(values[place]) for free, place in self.hyperparameters)

    def log_prior(self, point: Array) -> float:
        """The hyperparameters' log prior density on the unconstrained scale."""
        return self._log_prior_terms(point).sum()

    def _log_prior_terms(self, point: Array) -> Array:
        """Each entry's own part of `log_prior`."""
        return self._joined(free.log_density(point[place]) for free, place in self.hyperparameters)

    def constrained_with_prior(self, point: Array) -> tuple[Array, float]:
        """`constrain` and `log_prior` at once, and quickly for the default priors."""
        if self._log_normal is None:
            return self.constrain(point), self.log_prior(point)
        return self._log_normal.constrained_with_density(point)

    def unconstrained_slopes(self, point: Array) -> tuple[Array, Array]:
        """The derivatives of `constrain`, entry by entry, and the gradient of `log_prior`."""
        if self._log_normal is None:
            stretch = (self.constrain(point + 1e-6) - self.constrain(point - 1e-6)) / 2e-6
            return stretch, self.log_prior_gradient(point)
        return self._log_normal.slopes(point)

    @cached_property
    def _log_normal(self) -> JointLogNormal | None:
        return JointLogNormal.of([free for free, _ in self.hyperparameters])

    def log_prior_gradient(self, point: Array) -> Array:
        """The gradient of `log_prior`. The priors are independent, so all entries move at once."""
        return (self._log_prior_terms(point + 1e-6) - self._log_prior_terms(point - 1e-6)) / 2e-6

    def named_values(self, values: Array) -> dict[str, Array]:
        """The flat values (..., n), by the names of the PyMC model's variables."""
        return {
            free.name: values[..., place if free.labels else place.start]
            for free, place in self.hyperparameters
        }

    def bind(self, values: Array) -> list[BoundTerm]:
        """Each term at these hyperparameters."""
        named = self.named_values(values)
        return [term.bind(named) for term in self.terms]

    def with_pivots(
        self, values: Array, tolerance: float | Array, max_rank: int, shares: Array | None = None
    ) -> Self:
        """Choose each term's pivots by a pivoted Cholesky factorisation, and place any knots.

        Parameters
        ----------
        values : array
            The hyperparameters: one vector, or several as rows.
        tolerance : float or array
            The share of the prior variance that a basis may leave out, for all terms or for each.
            With rows of `values`, it is relative to σ² in the first.
        max_rank : int
        shares : array or None
            A weight for each row of `values`. The pivots are then chosen for the weighted average
            of the kernels, which becomes each term's `reference`.

        Returns
        -------
        Problem
            A copy with those pivots.
        """
        terms, sites = [], self.basis_sites
        bound_terms = zip(*map(self.bind, np.atleast_2d(values)), strict=True)
        allowances = np.broadcast_to(tolerance, len(self.terms))
        for term, bound, allowed in zip(self.terms, bound_terms, allowances, strict=True):
            terms.append(term.with_pivots(bound, sites, allowed, max_rank, shares))
        placed = replace(self, terms=tuple(terms))
        if "sparsity" in vars(self):  # which is slow to find, and the same for any pivots
            vars(placed)["sparsity"] = self.sparsity
        return placed

    def shuffled_rows(self) -> Array:
        """The rows' positions in a random order that is fixed, whatever order they came in."""
        return shuffled_rows(0, self.family.schema.columns.categories, *self.data.row_values)

    def subsample(self, rows: int) -> Self:
        """At most this many observations, and always the same ones: a MAP has no seed."""
        if rows >= len(self.data):
            return self
        order = self.shuffled_rows()  # evenly spaced ones could fall in step with a pattern
        local = [part for term in self.terms for part in term.sparse if part.columns]
        if local:
            order = _in_patches(local[0].coordinates(self.data.x), order, rows)
        elif self.group_count > FEW_GROUPS:  # lone rows would say little about how groups differ
            groups = pd.Series(pd.factorize(max(self.memberships, key=np.max)[order])[0])
            order = order[np.lexsort((groups, groups.groupby(groups).cumcount() // GROUP_ROWS))]
        terms = tuple(term.unplaced() for term in self.terms)
        return replace(self, data=self.data.take(order[:rows]), terms=terms)

    @cached_property
    def memberships(self) -> list[Array]:
        """The rows' groups, for each `Group` among the kernels."""
        groups = [group for term in self.terms for group in groups_in(term.kernel)]
        return [memberships(group, self.sites[: len(self.data)]) for group in groups]

    @property
    def group_count(self) -> int:
        """The most groups that any `Group` kernel has, or 0 if there is none."""
        return max((int(each.max()) + 1 for each in self.memberships), default=0)

    def fixed_at(self, values: Array) -> Self:
        """A copy with its hyperparameters fixed at these values."""
        terms, named = [], self.named_values(values)
        for bound in self.bind(values):
            term, level = bound.term, bound.term.latent.level
            level = level and (level[0], named.get(level[0], level[1]))
            kernel = term.kernel and bound.kernel
            latent = replace(term.latent, level=level)
            terms.append(replace(term, latent=latent, kernel=kernel, sigma=bound.sigma))
        return replace(self, terms=tuple(terms))

    def basis_errors(self, values: Array) -> Array:
        """For each term, the share of the prior variance that its basis leaves out at these values.

        It is 0 for a term whose cap on the rank is part of the model.
        """
        return np.array(
            [
                bound.basis.error(self.basis_sites, bound.term.reference)
                if bound.term.rank and not bound.term.most_rank
                else 0.0
                for bound in self.bind(values)
            ]
        )

    def basis_error(self, values: Array) -> float:
        """The largest of `basis_errors`."""
        return float(self.basis_errors(values).max())

    def theta_at(self, sites: Array, values: Array, weights: Array) -> Latents:
        """θ at any sites for one set of weights, a few thousand sites at a time."""
        chunks = np.array_split(sites, len(sites) // 4096 + 1)
        return [
            bound.prior_mean
            + np.vstack(
                [
                    whole_design(bound, x) @ block.T
                    for x in ([sites] if bound.term.latent.shared else chunks)
                ]
            )
            for bound, block in zip(self.bind(values), self.split(weights), strict=True)
        ]

    # The weights

    @cached_property
    def weight_places(self) -> list[tuple[slice, tuple[int, int]]]:
        """Each term's part of the flat weights, and that part's shape."""
        ends = np.cumsum([0, *(term.shape[0] * term.shape[1] for term in self.terms)]).tolist()
        return [(slice(*ends[i : i + 2]), term.shape) for i, term in enumerate(self.terms)]

    @cached_property
    def precision(self) -> Array:
        """The weights' prior precision: 1, or 0 for a flat intercept."""
        precision = np.ones(self.weight_places[-1][0].stop)
        for term, block in zip(self.terms, self.split(precision), strict=True):
            block[:, term.size :] = not term.flat_intercept
        return precision

    def knots_and_dense(self, terms: int | None = None) -> tuple[Array, Array]:
        """The positions of the first terms' weights that belong to knots, and of their others."""
        at_knots = np.concatenate(
            [np.tile(np.arange(t.shape[1]) < t.knots, t.shape[0]) for t in self.terms[:terms]]
        )
        return np.flatnonzero(at_knots), np.flatnonzero(~at_knots)

    def split(self, weights: Array) -> list[Array]:
        """Views of each term's weights, with shape (..., width, columns)."""
        leading = weights.shape[:-1]
        return [
            weights[..., place].reshape(*leading, *shape) for place, shape in self.weight_places
        ]

    # The same numbers as the PyMC model's named variables

    @cached_property
    def coords(self) -> Coords:
        """The labels along each dimension of the model's variables."""
        coords: Coords = {"obs": np.arange(len(self.data))} | self.family.theta_coords(self.data)
        coords.setdefault(self.data.site_dim, np.arange(len(self.sites)))
        coords |= {
            free.dims[0]: list(free.labels) for free, _ in self.hyperparameters if free.labels
        }
        for term in self.terms:
            coords |= term.latent.coords
            if term.size:
                coords[f"basis{term.suffix}"] = np.arange(term.size)
        return coords

    @cached_property
    def dims(self) -> dict[str, tuple[str, ...]]:
        """The free variables, with their dimensions."""
        dims = {free.name: free.dims for free, _ in self.hyperparameters}
        for term in self.terms:
            if term.intercept:
                dims[term.intercept_name] = tuple(term.latent.coords)
            if term.size:
                dims[term.weights_name] = (*term.latent.coords, f"basis{term.suffix}")
        return dims

    def named_weights(self, weights: Array) -> dict[str, Array]:
        """The flat weights (..., n) by name, with each intercept in the units of θ."""
        named = {}
        for term, block in zip(self.terms, self.split(weights), strict=True):
            block = block if term.latent.coords else block[..., 0, :]
            if term.intercept:
                intercept = term.latent.intercept_mean + term.intercept_unit * block[..., -1]
                named[term.intercept_name] = intercept
            if term.size:
                named[term.weights_name] = block[..., : term.size]
        return named

    def variables(self, named: Mapping[str, Array], leading: tuple[str, ...] = ()) -> xr.Dataset:
        """Free variables of the PyMC model, on their named dimensions."""
        return xr.Dataset(
            {
                name: labelled(v, (*leading, *self.dims[name]), self.coords)
                for name, v in named.items()
            }
        )

    def flat_values(self, named: xr.Dataset | Mapping[str, Array], count: int) -> Array:
        """The inverse of `named_values`, for `count` draws."""
        parts = [
            np.reshape(np.asarray(named[free.name]), (count, -1))
            for free, _ in self.hyperparameters
        ]
        return np.hstack([np.empty((count, 0)), *parts])

    def flat_weights(self, named: xr.Dataset | Mapping[str, Array], count: int) -> Array:
        """The inverse of `named_weights`, for `count` draws."""
        weights = np.empty((count, len(self.precision)))
        for term, block in zip(self.terms, self.split(weights), strict=True):
            if term.intercept:
                intercept = np.asarray(named[term.intercept_name]).reshape(count, -1)
                block[..., -1] = (intercept - term.latent.intercept_mean) / term.intercept_unit
            if term.size:
                block[..., : term.size] = np.asarray(named[term.weights_name]).reshape(
                    count, -1, term.size
                )
        return weights


def _in_patches(points: Array, shuffled: Array, rows: int) -> Array:
    """An order of the rows whose first `rows` are mostly whole patches, and else scattered.

    A random subsample would lose the short distances, and patches alone the long ones.
    """
    along = shuffled[KDTree(points[shuffled]).indices]
    length = int(_IN_PATCHES * rows / _PATCHES)
    starts = ((np.arange(_PATCHES) + 0.5) * len(along) / _PATCHES - length / 2).astype(int)
    return pd.unique(np.append(along[np.add.outer(starts, np.arange(length))], shuffled))
