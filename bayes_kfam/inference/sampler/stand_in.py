"""The Gaussian that stands in for the likelihood, as a function of the hyperparameters.

The best one changes with them: where classes separate, θ grows with σ and the curvature fades. So
several are fitted, along the direction in which the draws change most, and blended.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.inference.sampler.factors import ClassFactor, DenseFactor
from bayes_kfam.inference.sampler.space import Anchor, LatentPrior, Space, Visit

_MOST_AVERAGED = 150
_CELLS = {0: (), 120: (0.25, 0.75), 400: (0.1, 0.35, 0.65, 0.9)}  # their edges, by draws


@dataclass(frozen=True, eq=False)
class StandIn:
    """Anchors at rising `knots` along a `direction` in the hyperparameters."""

    anchors: list[Anchor]
    direction: Array
    knots: list[float]

    @classmethod
    def at_mode(cls, space: Space, visit: Visit) -> Self:
        return cls([space.anchor([visit], fisher=True)], 0 * visit.point, [0.0])

    @classmethod
    def fitted(cls, space: Space, visits: Sequence[Visit]) -> Self:
        points = np.array([visit.point for visit in visits])
        direction = _telling_direction(points, np.array([visit.u for visit in visits]))
        along = points @ direction
        edges = _CELLS[max(least for least in _CELLS if least <= len(np.unique(along)))]
        order = np.argsort(along, kind="stable")
        cells = np.split(order, [int(edge * len(order)) for edge in edges])
        cells = [cell[spread_indices(len(cell), _MOST_AVERAGED)] for cell in cells]
        anchors = [space.anchor([visits[i] for i in cell]) for cell in cells]
        return cls(anchors, direction, [along[cell].mean() for cell in cells])

    def posterior(
        self, space: Space, prior: LatentPrior
    ) -> tuple[Array, DenseFactor | ClassFactor]:
        """The mean and the factor of u, were this the likelihood."""
        along, knots = prior.point @ self.direction, self.knots
        after = bisect(knots, along)
        anchor = self.anchors[max(after - 1, 0)]
        vectors, gram = anchor.vectors, anchor.gram
        if 0 < after < len(knots):
            share = (along - knots[after - 1]) / (knots[after] - knots[after - 1])
            vectors = vectors + share * (self.anchors[after].vectors - vectors)
            gram = self.anchors[after].gram - gram
            gram *= share
            gram += anchor.gram
        slope, gram = space.expansion(Anchor(vectors, gram), prior)
        precisions = space.precisions(prior)
        factor = (
            ClassFactor(gram, precisions[0])
            if gram.ndim == 3
            else DenseFactor(gram, precisions, [shape[0] for _, shape in space.places])
        )
        slope = slope + factor.gram_times(vectors[0])
        return factor.colour(factor.pull(slope)), factor


def _telling_direction(points: Array, u: Array) -> Array:
    """The combination of the hyperparameters that best predicts the standardised u."""
    if not points.size:
        return np.zeros(0)
    centred = points - points.mean(axis=0)
    root = np.linalg.cholesky(centred.T @ centred + 1e-12 * np.eye(points.shape[1]))
    u = u - u.mean(axis=0)
    cross = np.linalg.solve(root, centred.T @ (u / (u.std(axis=0) + 1e-300)))
    return np.linalg.solve(root.T, np.linalg.eigh(cross @ cross.T)[1][:, -1])
