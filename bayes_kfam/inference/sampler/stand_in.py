"""The Gaussian that stands in for the likelihood, as a function of the hyperparameters.

The best one changes with them: where classes separate, θ grows with σ and the curvature fades. So
several are fitted, along the direction in which the draws change most, and blended.
"""

from bisect import bisect
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import Curvature, Latents, RowCurvature, weighted_gram
from bayes_kfam.families.protocols import NotConcave
from bayes_kfam.inference.sampler.factors import ClassFactor, DenseFactor
from bayes_kfam.inference.sampler.space import LatentPrior, Space

_CLASS_WEIGHTS = 300  # from which `ClassFactor` is the quicker
_MOST_AVERAGED = 150
_CELLS = {0: (), 120: (0.25, 0.75), 400: (0.1, 0.35, 0.65, 0.9)}  # their edges, by draws


@dataclass(frozen=True, eq=False)
class Anchor:
    """A quadratic in u about a centre.

    The rows of `vectors` are the centre, the slope there, and what each level takes from that.
    """

    vectors: Array
    gram: Array

    @classmethod
    def of(cls, space: Space, draws: Sequence["Visit"], *, fisher: bool = False) -> Self:
        """The mean of the expansions at these draws, which suits a skewed posterior."""
        linear, shares = space.linear, np.full(len(draws), 1 / len(draws))
        gradient: Latents = []

        def curvatures() -> Iterator[Curvature]:
            for draw in draws:
                theta = space.theta(draw.u, draw.means)
                slopes = linear.likelihood(theta)[1]
                gradient[:] = map(np.add, gradient, slopes) if gradient else slopes
                yield linear.curvature(theta) if fisher else linear.hessian(theta)

        centre = np.mean([draw.u for draw in draws], axis=0)
        means = [np.mean(each, axis=0) for each in zip(*(d.means for d in draws), strict=True)]
        theta, each = space.theta(centre, means), curvatures()
        curvature = linear.curvature(theta).averaged(each, shares)
        deque(each, 0)  # a curvature need not read them all, and the gradient does
        if isinstance(curvature, RowCurvature) and isinstance(space.problem.family, NotConcave):
            values, axes = np.linalg.eigh(curvature.blocks)
            curvature = RowCurvature(axes * values.clip(0)[:, None] @ axes.mT)
        ones = (
            [np.full_like(part, i == j) for j, part in enumerate(theta)] for i in space.with_level
        )
        by_level = np.reshape([linear.pull(curvature.apply(v)) for v in ones], (-1, len(centre)))
        slope = linear.pull(gradient) / len(draws)
        slope += np.mean([draw.levels for draw in draws], axis=0) @ by_level
        return cls(np.vstack([centre, slope, by_level]), _gram(space, curvature))


class Visit(NamedTuple):
    """A state of a chain, without its large matrices."""

    point: Array
    u: Array
    means: list[Array | float]
    levels: Array


def has_many_classes(problem: Problem) -> bool:
    """One latent function for each of several classes, whose common part changes nothing."""
    return problem.family.schema.has_classes and len(problem.terms) == 1 and problem.widths[0] > 2


def _gram(space: Space, curvature: Curvature) -> Array:
    problem, designs = space.problem, space.linear.designs
    by_class = has_many_classes(problem) and len(problem.precision) >= _CLASS_WEIGHTS
    if not (by_class and isinstance(curvature, RowCurvature)):
        return curvature.gram(designs, problem.widths)
    # Each row's block as diag(q) − q qᵀ / Σq, with the same diagonal. Off it, that is −a aᵀ.
    diagonal = np.einsum("ijj->ij", curvature.blocks).clip(1e-12)
    a = np.sqrt(diagonal)
    for _ in range(12):
        a = np.sqrt(a * diagonal / (a.sum(axis=1, keepdims=True) - a))
    return np.array([weighted_gram(designs[0], q, designs[0]) for q in a.T * a.sum(axis=1)])


@dataclass(frozen=True, eq=False)
class StandIn:
    """Anchors at rising `knots` along a `direction` in the hyperparameters."""

    anchors: list[Anchor]
    direction: Array
    knots: list[float]

    @classmethod
    def at_mode(cls, space: Space, visit: Visit) -> Self:
        return cls([Anchor.of(space, [visit], fisher=True)], 0 * visit.point, [0.0])

    @classmethod
    def fitted(cls, space: Space, visits: Sequence[Visit]) -> Self:
        points = np.array([visit.point for visit in visits])
        direction = _telling_direction(points, np.array([visit.u for visit in visits]))
        along = points @ direction
        edges = _CELLS[max(least for least in _CELLS if least <= len(np.unique(along)))]
        order = np.argsort(along, kind="stable")
        cells = np.split(order, [int(edge * len(order)) for edge in edges])
        cells = [cell[spread_indices(len(cell), _MOST_AVERAGED)] for cell in cells]
        anchors = [Anchor.of(space, [visits[i] for i in cell]) for cell in cells]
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
        precisions = space.precisions(prior)
        factor = (
            ClassFactor(gram, precisions[0])
            if gram.ndim == 3
            else DenseFactor(gram, precisions, space.problem.widths)
        )
        slope = vectors[1] - prior.levels @ vectors[2:] + factor.gram_times(vectors[0])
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
