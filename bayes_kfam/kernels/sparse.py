"""Summands of a kernel that get a sparse precision, where a low-rank basis would be too coarse.

Such a summand is a product of constants, and at least one of: `Group` kernels, and a radial kernel
on up to three columns of numbers. It may have a `Linear` factor too. It has one latent value at
each *knot*, which is a distinct place and group among the sites. Groups are independent, and within
one, the knots follow Vecchia's approximation.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.sparse import by_rows
from bayes_kfam.data.weights import distinct_rows
from bayes_kfam.kernels.base import Constant, Kernel, factors_of, mixed_columns, positions_of
from bayes_kfam.kernels.dot_product import Linear
from bayes_kfam.kernels.groups import Group
from bayes_kfam.kernels.mixed import MixedColumns
from bayes_kfam.kernels.neighbours import (
    APART,
    coarse_to_fine,
    either_side,
    nearest,
    nearest_earlier,
    without_repeats,
)
from bayes_kfam.kernels.stationary import RBF, Laplacian, Matern32, Matern52, Radial
from bayes_kfam.kernels.vecchia import Conditionals, Neighbourhoods
from bayes_kfam.storage.registry import stored

#: A knot's neighbours in one, two and three columns. A smoother kernel needs more for the same
#: accuracy. More cost time and memory, as their square.
_NEIGHBOURS: dict[type, tuple[int, int, int]] = {
    Laplacian: (2, 8, 12),
    Matern32: (6, 8, 12),
    Matern52: (8, 12, 18),
    RBF: (14, 20, 30),
}
MOST_COLUMNS = 3
#: A new place also has neighbours among the first knots, whose number falls by this factor at each
#: of so many levels. They reach across a wide gap, where the nearest all lie on one side.
_COARSER, _LEVELS = 8, 3


def radial_factor(summand: Kernel) -> Radial | None:
    """The summand's radial kernel, if it has one."""
    return next((each for each in factors_of(summand) if isinstance(each, Radial)), None)


def _variance(summand: Kernel) -> float:
    return math.prod(each.variance for each in factors_of(summand) if isinstance(each, Constant))


@stored("sparse_part")
@dataclass(frozen=True, eq=False)
class SparsePart:
    """One process with a sparse precision. It has no knots until it is `placed`.

    Attributes
    ----------
    summand
        Its position among the kernel's summands.
    columns, mixed
        The positions of the radial kernel's columns, and any transforms of them.
    groups
        The positions of the columns that name its groups.
    slope
        The position of a column that multiplies it, from a `Linear` factor.
    knots : (k, columns + groups)
        Their coordinates, from coarse to fine.
    neighbours : (k, m)
        Each knot's, among the earlier ones.
    units
        Each coordinate's unit in the search for neighbours.
    """

    summand: int
    columns: tuple[int, ...]
    mixed: MixedColumns | None
    groups: tuple[int, ...]
    slope: int | None
    knots: Array = field(default_factory=lambda: np.empty((0, 0)))
    neighbours: Array = field(default_factory=lambda: np.empty((0, 0), np.int32))
    units: Array = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, number: int, summand: Kernel, x: Array) -> list[Self]:
        """One part, or one for each slope; none if the summand on these sites has no such form."""
        factors, width = factors_of(summand), x.shape[1]
        radial, linear, groups = (
            [each for each in factors if type(each) in kinds]
            for kinds in (_NEIGHBOURS, [Linear], [Group])
        )
        known = sum(type(each) in (*_NEIGHBOURS, Linear, Group, Constant) for each in factors)
        if known < len(factors) or len(radial) > 1 or len(linear) > 1 or not (radial or groups):
            return []
        for leaf in radial + linear:
            mixed = mixed_columns(leaf)
            if np.isnan(x[:, positions_of(leaf, width)]).any() or (
                mixed and mixed.categories.any()
            ):
                return []
        columns, slopes, named = (
            tuple(i for leaf in leaves for i in positions_of(leaf, width))
            for leaves in (radial, linear, groups)
        )
        mixed = mixed_columns(radial[0]) if radial else None
        parts = [cls(number, columns, mixed, named, slope) for slope in slopes or [None]]
        return parts if len(columns) <= MOST_COLUMNS else []

    def coordinates(self, x: Array) -> Array:
        """The place and then the group of each row."""
        numbers = x[:, list(self.columns)]
        numbers = self.mixed.numbers(numbers) if self.mixed else np.nan_to_num(numbers)
        return np.hstack([numbers, np.nan_to_num(x[:, list(self.groups)], nan=-APART)])

    def multipliers(self, x: Array) -> Array:
        """What the process is multiplied by at each row."""
        return np.ones(len(x)) if self.slope is None else np.nan_to_num(x[:, self.slope])

    def count_knots(self, x: Array) -> int:
        """How many knots these sites would give."""
        return len(distinct_rows(self.coordinates(x))[0])

    def placed(self, summand: Kernel, x: Array) -> Self:
        """With a knot at each distinct site, and its neighbours by this summand's metric."""
        points, radial = self.coordinates(x), radial_factor(summand)
        points, units = points[distinct_rows(points)[0]], np.full(points.shape[1], APART**-2)
        count = 0
        if radial:
            lengths = np.broadcast_to(radial.lengthscale, len(self.columns))
            units[: len(lengths)] = lengths / lengths.min() * (np.ptp(points[:, 0]) or 1.0)
            count = _NEIGHBOURS[type(radial)][len(lengths) - 1]
        points = points[coarse_to_fine(points / units)]
        neighbours = self.earlier_neighbours(points / units, count)
        return replace(self, knots=points, neighbours=neighbours, units=units)

    def earlier_neighbours(self, points: Array, count: int) -> Array:
        """For each of these coordinates, about its `count` nearest among those before it."""
        return (either_side if len(self.columns) == 1 else nearest_earlier)(points, count)

    def unplaced(self) -> Self:
        """Without its knots, for other sites."""
        return type(self)(self.summand, self.columns, self.mixed, self.groups, self.slope)

    @cached_property
    def neighbourhoods(self) -> Neighbourhoods:
        """Those of the knots."""
        members = np.column_stack([self.neighbours, np.arange(len(self.knots), dtype=np.int32)])
        return Neighbourhoods(self.knots[:, : len(self.columns)], members)

    @cached_property
    def _trees(self) -> list[KDTree]:
        sizes = [-(-len(self.knots) // _COARSER**level) for level in range(_LEVELS + 1)]
        return [KDTree(self.knots[:size] / self.units, balanced_tree=False) for size in sizes]

    def nearest_knots(self, points: Array) -> Array:
        """The knot nearest to each of these coordinates, or −1 in a new group."""
        return nearest(self._trees[0], points / self.units, 1)[:, 0]

    def surrounding_knots(self, points: Array) -> Array:
        """The knots on which a prediction at these coordinates rests."""
        if not (count := self.neighbours.shape[1]):
            return np.empty((len(points), 0), np.int32)
        counts = [max(count * len(self.columns), 8), *[2 + 2 * len(self.columns)] * _LEVELS]
        pairs = zip(self._trees, counts, strict=True)
        return without_repeats(np.hstack([nearest(t, points / self.units, c) for t, c in pairs]))


def conditionals(near: Neighbourhoods, summand: Kernel, sigma: float) -> Conditionals:
    """These neighbourhoods' conditional distributions, under σ² times this summand."""
    variance = sigma**2 * _variance(summand)
    return Conditionals(near, near.covariances(variance, radial_factor(summand)))


class Kriging:
    """A part at any rows, given its values at the knots. What it holds serves all hyperparameters.

    With `snap`, a row takes the value of the nearest knot, as it does in the likelihood.
    """

    def __init__(self, part: SparsePart, x: Array, snap: bool = False) -> None:
        self.part, self._multipliers, points = part, part.multipliers(x), part.coordinates(x)
        knots = part.nearest_knots(points)
        if not snap:
            knots[(part.knots[knots] != points).any(axis=1)] = -1
        self._at_knots = by_rows(knots[:, None], self._multipliers[:, None], len(part.knots))
        #: The distinct coordinates that are no knots, and each row's among them or else −1.
        self.new_places, self.which = points[:0], np.full(len(x), -1)
        if (others := knots < 0).any():
            first, self.which[others] = distinct_rows(points[others])
            self.new_places = points[others][first]
            self._surrounding = part.surrounding_knots(self.new_places)
            self._neighbourhoods = self._after_knots(self.new_places, self._surrounding)

    def _after_knots(self, new: Array, neighbours: Array) -> Neighbourhoods:
        """The neighbourhoods of new points, which are numbered after the knots."""
        part = self.part
        own = len(part.knots) + np.arange(len(new), dtype=np.int32)
        points = np.vstack([part.knots, new])[:, : len(part.columns)]
        return Neighbourhoods(points, np.column_stack([neighbours, own]))

    def moments(self, summand: Kernel, sigma: float) -> tuple[sparse.csr_array, Array]:
        """The matrix (rows, knots) that gives its mean, and its sd with the sign of any slope."""
        if not len(self.new_places):
            return self._at_knots, np.zeros(len(self.which))
        given = conditionals(self._neighbourhoods, summand, sigma)
        spread = by_rows(self.which[:, None], self._multipliers[:, None], len(self.new_places))
        means = spread @ given.regression[:, : len(self.part.knots)]
        return self._at_knots + means, spread @ given.sds

    @cached_property
    def _in_sequence(self) -> tuple[Array, Neighbourhoods]:
        """The new places in an order, with their surrounding knots and nearest earlier places."""
        part, knots = self.part, len(self.part.knots)
        order = coarse_to_fine(self.new_places / part.units)
        earlier = part.earlier_neighbours(
            self.new_places[order] / part.units, part.neighbours.shape[1]
        )
        neighbours = np.hstack(
            [self._surrounding[order], np.where(earlier < 0, -1, earlier + knots)]
        )
        return order, self._after_knots(self.new_places[order], neighbours)

    def correlated_normals(self, summand: Kernel, normals: Array) -> Array:
        """From independent standard normals (new places, c), ones with the errors' correlation."""
        order, neighbourhoods = self._in_sequence
        given = conditionals(neighbourhoods, summand, 1.0)
        errors = np.empty((len(order), normals.shape[1]))
        errors[order] = given.simulate(normals)
        return errors / conditionals(self._neighbourhoods, summand, 1.0).sds[:, None]
