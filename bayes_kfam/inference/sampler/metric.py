"""The joint move's mass matrix, as a linear map x = centre + B q from a nearly standard normal q.

x holds the hyperparameters η, unskewed as in `skew.py`, and the whitened latents z; see `joint.py`.
With S the covariance of draws of x, and T that of the log density's gradients at them, the inverse
mass matrix M = B Bᵀ solves M T M = S. For a normal posterior that is exact from few draws, and
nutpie adapts likewise. M is diagonal, but for a dense block of η and the entries of z for each
latent's first pivots and its intercept, which carry its broad shape.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.skew import Skew
from bayes_kfam.inference.sampler.whitening import GaussianApproximation

#: Entries of each function's z in the dense block. More follow η better, and need more draws.
_BROADEST = 6
#: The weight, in draws, with which z's scale is shrunk towards 1. More is steadier, and adapts more
#: slowly.
_BORROWED = 40


@dataclass(frozen=True, eq=False)
class Metric:
    """x = centre + scale · (q, with `root` applied to its `dense` entries).

    The root is lower triangular, and the main block's z comes last. So moving that part of q
    changes nothing else in x, and needs no new factorisation.
    """

    centre: Array
    scale: Array
    dense: Array
    root: Array
    skew: Skew
    #: How many of the first coordinates are hyperparameters, and how many are slow.
    outer: int
    slow: int

    @classmethod
    def first(cls, approximation: GaussianApproximation, point: Array, covariance: Array) -> Self:
        """With this centre and covariance for η, and the identity for z."""
        parts = [approximation.noise, None if approximation.is_exact else approximation.main]
        size, dense = len(point) + approximation.score_count, [np.arange(len(point))]
        for block in (part.block for part in parts if part):
            places = size + np.arange(np.prod(block.shape)).reshape(block.shape)
            for own in (places[:, columns] for _, columns in block.functions):
                dense.append(np.union1d(own[:, :_BROADEST], own[:, -1]))
            size += places.size
        root = np.eye(sum(map(len, dense)), order="F")
        root[: len(point), : len(point)] = np.linalg.cholesky(covariance)
        slow = len(point) + approximation.score_count
        slow += approximation.noise.block.shape[1] if approximation.noise else 0
        centre = np.pad(point, (0, size - len(point)))
        skew = Skew.none(len(point))
        return cls(centre, np.ones(size), np.concatenate(dense), root, skew, len(point), slow)

    def refitted(self, x: Array, gradients: Array) -> Self:
        """The geometric mean of the points' covariance and the inverse of their gradients'.

        The points (n, x) and their gradients are given in η itself, not unskewed.
        """
        outer = self.outer
        skew = Skew.fitted(x[:, :outer], gradients[:, :outer])
        x = np.hstack([y := skew.unskewed(x[:, :outer]), x[:, outer:]])
        gradients = np.hstack([skew.pull(y, gradients[:, :outer]), gradients[:, outer:]])
        centre, dense = x.mean(axis=0), self.dense
        x, gradients = x - centre, gradients - gradients.mean(axis=0)
        borrowed = _BORROWED * (np.arange(len(centre)) >= outer) + 1e-9
        scale = (((x**2).sum(axis=0) + borrowed) / ((gradients**2).sum(axis=0) + borrowed)) ** 0.25
        spread, stiffness = (
            each.T @ each + 2 * len(dense) * np.eye(len(dense))
            for each in ((x / scale)[:, dense], (gradients * scale)[:, dense])
        )
        ratios, axes = linalg.eigh(stiffness @ spread @ stiffness, stiffness)
        root = np.asfortranarray(np.linalg.cholesky(axes * ratios**0.5 @ axes.T))
        return replace(self, centre=centre, scale=scale, root=root, skew=skew)

    def with_centred_z(self, approximation: GaussianApproximation) -> Self:
        """For a new approximation, which has taken up any offset in z."""
        kept = np.arange(len(self.centre)) < self.outer + approximation.score_count
        return replace(self, centre=self.centre * kept)

    def with_scores(self, means: Array, sds: Array) -> Self:
        """For `collapsed.py`: without the main z, and with scores of these sizes after η."""
        outer, slow, dense = self.outer, self.slow, self.dense[self.dense < self.slow]
        return replace(
            self,
            centre=np.insert(self.centre[:slow], outer, means),
            scale=np.insert(self.scale[:slow], outer, sds),
            dense=np.where(dense < outer, dense, dense + len(means)),
            root=np.asfortranarray(self.root[: len(dense), : len(dense)]),
            slow=slow + len(means),
        )

    def sd(self, hyperparameter: int) -> float:
        """The scale of one entry of η."""
        return self.scale[hyperparameter] * float(np.linalg.norm(self.root[hyperparameter]))

    def colour(self, q: Array) -> Array:
        """x, from q."""
        x = q.copy()
        x[self.dense] = self.root @ q[self.dense]
        return self.centre + self.scale * x

    def whiten(self, x: Array) -> Array:
        """q, from x."""
        q = (x - self.centre) / self.scale
        q[self.dense] = linalg.blas.dtrsv(self.root, q[self.dense], lower=1)
        return q

    def pull(self, gradient: Array) -> Array:
        """A gradient in x as one in q."""
        gradient = gradient * self.scale
        gradient[self.dense] = gradient[self.dense] @ self.root
        return gradient
