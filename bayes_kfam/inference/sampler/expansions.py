"""Second-order expansions of the log likelihood, as a function of the hyperparameters η.

About a point c, where the log likelihood has gradient g and minus the Hessian G, it is
bᵀ u − uᵀ G u / 2 with b = g + G c, up to a constant. The best expansion changes with η, as the
curvature does with θ. So several are fitted along the direction of η in which u changes most, and
interpolated linearly. The joint move has a single one, which is cheaper and has no kinks.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.inference.sampler.blocks import Block, Quadratic, QuadraticSlopes
from bayes_kfam.inference.sampler.leading import LeadingBlock
from bayes_kfam.inference.sampler.space import Draw, LatentPrior, Space, TaylorExpansion

#: Draws averaged in one of several expansions, and in a single one. More make it smoother, and each
#: costs a curvature.
MOST_AVERAGED, MOST_ALONE = 150, 600
#: The quantiles at which draws are split into cells with one expansion each, by the least number of
#: distinct draws. More cells follow η more closely, with fewer draws in each.
_CELLS = {0: (), 120: (0.25, 0.75), 400: (0.1, 0.35, 0.65, 0.9)}


class Cells(NamedTuple):
    """Draws in groups along a `direction` in η: each group's indices, and its mean place."""

    direction: Array
    members: list[Array]
    knots: list[float]

    @classmethod
    def of(cls, points: Array, u: Array, several: bool) -> Self:
        """For draws (n, η) and (n, u): one, or `several` along the direction that u follows."""
        if not several:
            return cls(0 * points[0], [spread_indices(len(points), MOST_ALONE)], [0.0])
        along = points @ (direction := _predictive_direction(points, u))
        edges = _CELLS[max(least for least in _CELLS if least <= len(np.unique(along)))]
        order = np.argsort(along, kind="stable")
        members = np.split(order, [int(edge * len(order)) for edge in edges])
        members = [own[spread_indices(len(own), MOST_AVERAGED)] for own in members]
        return cls(direction, members, [along[own].mean() for own in members])


@dataclass(frozen=True, eq=False)
class Expansions:
    """A block's expansions, at rising `knots` along a `direction` in η."""

    space: Space
    block: Block
    expansions: list[TaylorExpansion]
    direction: Array
    knots: list[float]
    #: Of the likelihood that they approximate.
    power: float = 1.0

    @classmethod
    def fitted(cls, space: Space, draws: Sequence[Draw], in_cells: bool = False) -> Self:
        """For all of u, averaged over draws. With one draw, a mode, it is Laplace's expansion."""
        block = Block.of(space, range(len(space.places)))
        if len(draws) == 1:
            return cls(space, block, [space.expansion(draws, fisher=True)], 0 * draws[0].point, [0])
        points, u = np.array([draw.point for draw in draws]), np.array([draw.u for draw in draws])
        cells = Cells.of(points, u, in_cells)
        expansions = [space.expansion([draws[i] for i in own]) for own in cells.members]
        return cls(space, block, expansions, cells.direction, cells.knots)

    def restricted(self, block: LeadingBlock) -> Self:
        """With the curvature in these leading pivots alone. Each keeps its own centre."""
        reduced = [
            replace(each, gram=block.reduced(block.reduced(each.gram).mT).mT)
            for each in self.expansions
        ]
        return replace(self, block=block, expansions=reduced)

    def tempered(self, power: float) -> Self:
        """The approximation to the likelihood raised to this power."""
        return replace(self, power=power)

    @property
    def centre(self) -> Array:
        """The u about which the first is made."""
        return self.expansions[0].vectors[0]

    @cached_property
    def _rates(self) -> list[TaylorExpansion]:
        """The change in the expansion for each unit along the direction, between two knots."""
        return [
            TaylorExpansion((b.vectors - a.vectors) / gap, (b.gram - a.gram) / gap)
            for (a, b), gap in zip(pairwise(self.expansions), np.diff(self.knots), strict=True)
        ]

    def at(self, prior: LatentPrior, noise: Array) -> Quadratic:
        """G and b at the prior's η. Beyond the outer knots they are those of the nearer one."""
        along, block = prior.point @ self.direction, self.block
        after = bisect(self.knots, along)
        here = self.expansions[max(after - 1, 0)]
        if 0 < after < len(self.knots):
            rate, distance = self._rates[after - 1], along - self.knots[after - 1]
            gram = distance * rate.gram
            gram += here.gram
            here = TaylorExpansion(here.vectors + distance * rate.vectors, gram)
        slope, gram = self.space.slope_and_curvature(here, prior)
        if self.power != 1:
            slope, gram = self.power * slope, self.power * gram
        centre = block.rows(here.vectors[0])

        def pullback(by_grams: Sequence[Array], by_linear: Array) -> QuadraticSlopes:
            assert len(self.knots) == 1, "only a single expansion has a gradient"
            return QuadraticSlopes(by_levels=-here.vectors[2:, block.span] @ block.flat(by_linear))

        return Quadratic(gram.mT, block.rows(slope) + block.times(centre, gram), pullback)


def _predictive_direction(points: Array, u: Array) -> Array:
    """The combination of the hyperparameters that best predicts the standardised u."""
    if not points.size:
        return np.zeros(0)
    centred = points - points.mean(axis=0)
    root = np.linalg.cholesky(centred.T @ centred + 1e-12 * np.eye(points.shape[1]))
    u = u - u.mean(axis=0)
    cross = np.linalg.solve(root, centred.T @ (u / (u.std(axis=0) + 1e-300)))
    return np.linalg.solve(root.T, np.linalg.eigh(cross @ cross.T)[1][:, -1])
