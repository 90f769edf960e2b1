"""The latents as fixed matrices times values u, whose prior alone depends on the hyperparameters.

u holds a latent's values at its pivots, or its scaled weights if its kernel is fixed, and then its
intercept. It is laid out as the weights are.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.terms import BoundTerm
from bayes_kfam.families.curvature import Latents


class _DiagonalRoot:
    """u = root · w, for blocks of shape (width, columns)."""

    def __init__(self, root: Array) -> None:
        self.root = self.diagonal = root

    def colour(self, weights: Array) -> Array:
        return weights * self.root

    def whiten(self, u: Array) -> Array:
        return u / self.root

    pull = whiten

    def precision(self) -> Array:
        return np.diag(self.root**-2.0)


class _TriangularRoot:
    def __init__(self, root: Array) -> None:
        self.root, self.diagonal = root, root.diagonal()

    def colour(self, weights: Array) -> Array:
        return weights @ self.root.T

    def whiten(self, u: Array, transposed: int = 0) -> Array:
        if len(u) == 1:
            return blas.dtrsv(self.root, u[0], lower=1, trans=transposed)
        return blas.dtrsm(1.0, self.root, u.T, lower=1, trans_a=transposed).T

    def pull(self, gradient: Array) -> Array:
        """A gradient in w as one in u."""
        return self.whiten(gradient, 1)

    def precision(self) -> Array:
        """Its lower triangle."""
        return lapack.dpotri(self.root, lower=1)[0]


@dataclass(slots=True)
class LatentPrior:
    """The prior of u at one value of the unconstrained hyperparameters."""

    point: Array
    values: Array
    log_density: float  # of the hyperparameters
    roots: list[_DiagonalRoot | _TriangularRoot]
    means: list[Array | float]
    levels: Array  # the part of each mean that depends on the hyperparameters


class Space:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.places = problem, problem.weight_places
        designs = []
        for bound in problem.bind(problem.prior_quantile(0.5)):
            term = bound.term
            design = np.ones((1 if term.latent.shared else len(problem.sites), term.shape[1]))
            if term.reference is not None:
                design[:, : term.rank] = term.interpolator(problem.sites)
            elif term.rank:
                bound.basis.features(problem.sites, out=design[:, : term.rank])
            designs.append(design)
        self.linear = Objective(problem, designs, [])
        self.with_level = [i for i, term in enumerate(problem.terms) if term.latent.level]

    def prior(self, point: Array) -> LatentPrior:
        values, log_density = self.problem.constrained_with_prior(point)
        bound = self.problem.bind(values)
        levels = np.array([bound[i].offset for i in self.with_level])
        means = [each.prior_mean for each in bound]
        return LatentPrior(point, values, log_density, list(map(_root, bound)), means, levels)

    def theta(self, u: Array, means: Sequence[Array | float]) -> Latents:
        parts = zip(self.linear.designs, self.places, means, strict=True)
        return [design @ u[at].reshape(shape).T + mean for design, (at, shape), mean in parts]

    def each(self, functions: Iterable[Callable[[Array], Array]], vector: Array) -> Array:
        """Each term's function, on its block of the vector."""
        parts = zip(functions, self.places, strict=True)
        results = [function(vector[at].reshape(shape)).ravel() for function, (at, shape) in parts]
        return results[0] if len(results) == 1 else np.concatenate(results)

    def weights(self, prior: LatentPrior, u: Array) -> Array:
        return self.each([root.whiten for root in prior.roots], u)

    def values(self, prior: LatentPrior, weights: Array) -> Array:
        return self.each([root.colour for root in prior.roots], weights)

    def precisions(self, prior: LatentPrior) -> list[Array]:
        """The lower triangle of each term's prior precision, for one of its functions."""
        matrices = [root.precision() for root in prior.roots]
        for matrix, term in zip(matrices, self.problem.terms, strict=True):
            if term.flat_intercept:
                matrix[-1, -1] = 1e-8  # not zero, so that any stand-in gives a proper Gaussian
        return matrices

    def log_volume(self, prior: LatentPrior) -> float:
        """Of the map from u to the weights."""
        pairs = zip(prior.roots, self.places, strict=True)
        return -sum(shape[0] * np.log(root.diagonal).sum() for root, (_, shape) in pairs)


def _root(bound: BoundTerm) -> _DiagonalRoot | _TriangularRoot:
    term = bound.term
    rank, size = term.rank, term.shape[1]
    if term.reference is None:
        return _DiagonalRoot(np.where(np.arange(size) < rank, bound.sigma, term.intercept_unit))
    root = np.zeros((size, size), order="F")
    np.multiply(bound.basis.factor, bound.sigma, out=root[:rank, :rank])
    root[rank:, rank:] = term.intercept_unit
    return _TriangularRoot(root)
