"""The Gaussian approximation to a likelihood of classes, which holds where they separate.

Labels that θ classifies well only bound it from one side. Its posterior is then a truncated prior,
whose size s grows with the prior's sd, and u / s has much the same posterior at every η. So the
`Expansions` are fitted to u / s, and give G / s² and b / s for u. With v the kernel's mean
variance at the pivots, or σ² if the kernel is fixed,

    s ∝ (c² + v)^(κ / 2),

where c is a θ that makes a label likely. κ is fitted to the draws: it is 0 if the data pin θ down,
and 1 if they only bound it.

The mean curvature W overstates how closely a bound confines θ. The precision that matches θ's
variance, as in expectation propagation, is minus the slope of the regression of the log
likelihood's gradient on θ. By Stein's lemma the two agree for a normal posterior. Each site takes
their geometric mean, up to W, since short steps feel the first and long ones the second.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeGuard, cast

import numpy as np

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.families.curvature import RowCurvature
from bayes_kfam.inference.sampler.blocks import Block, Quadratic, QuadraticSlopes
from bayes_kfam.inference.sampler.expansions import MOST_ALONE, Cells, Expansions
from bayes_kfam.inference.sampler.leading import LeadingBlock
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.roots import DiagonalRoot, KernelRoot
from bayes_kfam.inference.sampler.space import Draw, LatentPrior, Space, TaylorExpansion
from bayes_kfam.kernels.gram import packed

#: c, in log odds.
_LIKELY = 2.0
#: θ's prior sd from which labels count as separating. Metropolis steps are up to twice as quick
#: as the joint move for some tables above it, but far slower for others.
_SEPARATING = 2.0
#: The κ of chains that have hardly moved, and the variance of log √(c² + v) at which their draws
#: count as much as that guess.
_GUESS, _GUESS_WEIGHT = 0.5, 0.01


def may_separate(space: Space) -> TypeGuard[ProblemSpace]:
    """Whether the model is a dense one of independent labels."""
    return (
        isinstance(space, ProblemSpace)
        and space.problem.family.schema.has_classes
        and space.problem.family.is_smooth
        and len(space.places) == 1
        and space.problem.terms[0].rank > 0
        and space.has_independent_rows
        and not space.problem.is_sparse
    )


def separates(prior: LatentPrior) -> bool:
    """Whether θ's prior at this η is so wide that many labels only bound it."""
    return _prior_variance(prior) > _SEPARATING**2


@dataclass(frozen=True, eq=False)
class ScaledExpansions:
    """The expansions in u / s, and the `exponent` κ. s is 1 where c² + v has its `usual` value."""

    unscaled: Expansions
    exponent: float
    usual: float

    @property
    def space(self) -> ProblemSpace:
        """The model."""
        return cast(ProblemSpace, self.unscaled.space)

    @property
    def block(self) -> Block:
        """All of u."""
        return self.unscaled.block

    @classmethod
    def fitted(cls, space: ProblemSpace, draws: Sequence[Draw], in_cells: bool) -> Self:
        """Averaged over draws. With one draw, a mode, it is Laplace's expansion there."""
        draws = [draws[i] for i in spread_indices(len(draws), MOST_ALONE)]
        logs = np.log([_prior_square(space, space.prior(draw.point)) for draw in draws]) / 2
        usual, logs = math.exp(2 * logs.mean()), logs - logs.mean()
        if len(draws) == 1:
            return cls(Expansions.fitted(space, draws), _GUESS, usual)
        sizes = np.array([_log_size(space, draw.u) for draw in draws])
        exponent = (np.mean(logs * sizes) + _GUESS * _GUESS_WEIGHT) / (logs.var() + _GUESS_WEIGHT)
        exponent = float(np.clip(exponent, 0, 1))
        scales = np.exp(exponent * logs)
        return cls(_fitted_unscaled(space, draws, scales, in_cells), exponent, usual)

    def restricted(self, block: LeadingBlock) -> Self:
        """With the curvature in these leading pivots alone."""
        return replace(self, unscaled=self.unscaled.restricted(block))

    def at(self, prior: LatentPrior, noise: Array) -> Quadratic:
        """G and b at the prior's η."""
        square, unscaled = _prior_square(self.space, prior), self.unscaled.at(prior, noise)
        scale = (square / self.usual) ** (self.exponent / 2)
        gram, linear = unscaled.gram / scale**2, unscaled.linear / scale

        def pullback(by_grams: Sequence[Array], by_linear: Array) -> QuadraticSlopes:
            by_log = sum(map(_trace_of_product, by_grams, gram.reshape(-1, *gram.shape[-2:])))
            by_log -= np.vdot(linear, by_linear)
            return QuadraticSlopes(by_variance=by_log * self.exponent / 2 / square)

        return Quadratic(gram, linear, pullback, scale)


def _trace_of_product(lower: Array, symmetric: Array) -> float:
    """tr(H G), from the lower triangle of H."""
    return 2 * packed(lower) @ packed(symmetric) - lower.diagonal() @ symmetric.diagonal()


def _likely(space: ProblemSpace) -> float:
    return _LIKELY / space.problem.family.link_scale


def _log_size(space: ProblemSpace, u: Array) -> float:
    """The mean of log √(c² + θ²), without θ's mean over several classes, which no label bounds."""
    theta = space.theta(u, [0.0])[0]
    if theta.shape[1] > 1:
        theta -= theta.mean(axis=1, keepdims=True)
    return np.log(_likely(space) ** 2 + theta**2).mean() / 2


def _prior_variance(prior: LatentPrior) -> float:
    """v."""
    return cast(DiagonalRoot | KernelRoot, prior.roots[0]).mean_variance


def _prior_square(space: ProblemSpace, prior: LatentPrior) -> float:
    """c² + v."""
    return _likely(space) ** 2 + _prior_variance(prior)


class _Moments(NamedTuple):
    """Means over draws, for the log likelihood as a function of θ / s."""

    #: Of u / s.
    centre: Array
    #: At each site, the gradient g and the curvature W.
    slopes: Array
    curvature: Array
    #: At each site, −tr Cov(g, θ / s), and what that would be for a normal: tr W Var(θ / s).
    fall: Array
    normal_fall: Array

    @classmethod
    def of(cls, space: ProblemSpace, draws: Sequence[Draw], scales: Array) -> Self:
        """From draws, and the s of each."""
        centre = np.mean([draw.u / s for draw, s in zip(draws, scales, strict=True)], axis=0)
        middle, sums = space.theta(centre, [0.0])[0], [np.zeros(())] * 4
        for draw, scale in zip(draws, scales, strict=True):
            theta = space.theta_of(draw)
            slopes = scale * space.linear.likelihood(theta)[1][0]
            curvature = scale**2 * cast(RowCurvature, space.linear.curvature(theta)).blocks
            gap = (theta[0] - space.priors[0].mean) / scale - middle
            terms = slopes, curvature, -np.vecdot(slopes, gap), gap[:, :, None] * gap[:, None]
            sums = [total + term for total, term in zip(sums, terms, strict=True)]
        slopes, curvature, fall, variance = (total / len(draws) for total in sums)
        return cls(centre, slopes, curvature, fall, np.sum(curvature * variance, axis=(1, 2)))

    def expansion(self, space: ProblemSpace) -> TaylorExpansion:
        """About the centre, with each W scaled to the geometric mean of the two precisions."""
        shares = np.sqrt(_ratio(self.fall, self.normal_fall))
        vectors = np.array([self.centre, space.gradient([self.slopes])])
        return TaylorExpansion(
            vectors, space.gram(RowCurvature(shares[:, None, None] * self.curvature))
        )


def _ratio(fall: Array, normal_fall: Array) -> Array:
    """1 where the posterior is normal or the draws do not differ, and near 0 at a sharp bound."""
    rounding = 1e-12  # in a fall, which has no unit
    return np.clip((fall + rounding) / (normal_fall + rounding), 0, 1)


def _fitted_unscaled(
    space: ProblemSpace, draws: Sequence[Draw], scales: Array, in_cells: bool
) -> Expansions:
    """The expansions in u / s.

    The sharper the bounds, the fewer draws reach them, and the more the cells differ by chance. So
    each is shrunk towards the mean of all, the more the further the posterior is from normal.
    """
    u = np.array([draw.u for draw in draws]) / scales[:, None]
    cells = Cells.of(np.array([draw.point for draw in draws]), u, in_cells)
    each = [_Moments.of(space, [draws[i] for i in own], scales[own]) for own in cells.members]
    counts = [len(own) for own in cells.members]
    pooled = _Moments(
        *(np.average(part, axis=0, weights=counts) for part in zip(*each, strict=True))
    )
    trust = _ratio(pooled.fall.sum(), pooled.normal_fall.sum())
    shrunk = (
        _Moments(*(trust * a + (1 - trust) * b for a, b in zip(own, pooled, strict=True)))
        for own in each
    )
    expansions = [own.expansion(space) for own in shrunk]
    return Expansions(space, Block.of(space, [0]), expansions, cells.direction, cells.knots)
