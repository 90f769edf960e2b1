"""A `Problem` as the sampler sees it, with its likelihood evaluated in NumPy by its family."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import cast

import numpy as np
from scipy import linalg

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.sparsity import Design, SparseDesign
from bayes_kfam.families.curvature import Curvature, Latents, RowCurvature, weighted_gram
from bayes_kfam.inference.sampler.pivot_design import PivotDesign, PivotsFirst
from bayes_kfam.inference.sampler.roots import TermPrior
from bayes_kfam.inference.sampler.space import Draw, LatentPrior, Space, TaylorExpansion
from bayes_kfam.inference.search.starts import slots_of
from bayes_kfam.kernels.base import active_numbers

#: The weights from which the contrasts of three or more classes are approximated apart: the number
#: of sites, kept within this range. Their factorisations are far smaller, but z needs more steps.
_CONTRASTS_FROM = 300, 600
#: The most groups of contrasts. More follow classes that separate better, at a factorisation each.
_MOST_GROUPS = 3
#: The correlation from which one column may stand in for another. Below it, an exchange of their
#: length scales is seldom accepted.
_ALIKE = 0.8


class ProblemSpace(Space[Latents]):
    """The latents at the sites are θ = mean + A u. `linear` is the objective with the designs A."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.places = problem, problem.weight_places
        self.precision, self.is_lengthscale = problem.precision, problem.is_lengthscale
        self.has_separate_latents = problem.family.has_separate_latents
        designs: list[Design] = []
        for i, bound in enumerate(problem.bind(problem.prior_quantile(0.5))):
            term = bound.term
            rows = 1 if term.latent.shared else len(problem.sites)
            design = np.ones((rows, term.rank + term.intercept))
            if term.reference is not None:
                design[:, : term.rank] = term.interpolator(problem.sites)
            elif term.rank:
                bound.basis.features(problem.sites, out=design[:, : term.rank])
            loadings = problem.sparsity.loadings[i] if term.sparse else None
            designs.append(design if loadings is None else SparseDesign(loadings, design))
        self.linear = Objective(problem, designs, [])
        self.priors = [TermPrior(term) for term in problem.terms]
        self.priors[0].mean = self.priors[0].mean + problem.family.offset(problem.data)
        self.with_level = [i for i, prior in enumerate(self.priors) if prior.level_at is not None]
        self.own_values = problem.own_values
        #: The places of the free levels among the hyperparameters.
        self.level_places = np.array(
            [self.own_values[i].start + self.priors[i].level_at for i in self.with_level], dtype=int
        )
        #: The functions that are not mere constants, among those of all the terms.
        self.with_weights = np.flatnonzero(
            np.repeat([t.size for t in problem.terms], problem.widths)
        )
        wide = len(self.precision) > np.clip(len(problem.sites), *_CONTRASTS_FROM)
        if (
            has_many_classes(problem)
            and wide
            and self.has_independent_rows
            and not problem.is_sparse
        ):
            blocks, classes = cast(RowCurvature, self._curvature_at_zero).blocks, problem.widths[0]
            ignores_sum = abs(blocks.sum(axis=2)).max() < 1e-10 * abs(blocks).max()
            self.contrasts = linalg.helmert(classes) if ignores_sum else np.eye(classes)
            self.groups = [slice(0, len(self.contrasts))]

    def align_contrasts(self, draw: Draw) -> None:
        """Turn any contrasts to the eigenvectors of the total curvature at a draw, and group them.

        The data pin down a contrast between classes that overlap, but only bound one between
        classes that separate. No one curvature suits both.
        """
        if (contrasts := self.contrasts) is None:
            return
        curvature = cast(RowCurvature, self.linear.curvature(self.theta_of(draw)))
        axes = np.linalg.eigh(contrasts @ curvature.blocks.sum(axis=0) @ contrasts.T)[1]
        groups = np.array_split(np.arange(len(axes))[::-1], min(len(axes), _MOST_GROUPS))[::-1]
        self.contrasts = axes.T @ contrasts
        self.groups = [slice(group.min(), group.max() + 1) for group in groups]

    @cached_property
    def _curvature_at_zero(self) -> Curvature:
        means = [prior.mean for prior in self.priors]
        return self.linear.curvature(self.theta(np.zeros(len(self.precision)), means))

    @property
    def has_independent_rows(self) -> bool:
        """Whether the likelihood is a product over the sites, and every prior is normal."""
        return bool(self.precision.all()) and isinstance(self._curvature_at_zero, RowCurvature)

    @cached_property
    def pivot_design(self) -> PivotDesign:
        """The first term's dense design. A fixed kernel's holds features, and has no pivots."""
        term = self.problem.terms[0]
        pivots = term.pivots[:0] if term.reference is None else term.pivots
        return PivotDesign.of(pivots, self.problem.sites, self.linear.dense_designs[0])

    @cached_property
    def pivots_first(self) -> PivotsFirst:
        """The first term's dense design, for a kernel that changes with η."""
        pivots, design = self.problem.terms[0].pivots, self.linear.dense_designs[0]
        return PivotsFirst.of(pivots, self.problem.sites, design)

    @cached_property
    def correlated_lengthscales(self) -> Array:
        """The pairs (k, 2) of entries of η that are the length scales of two correlated columns."""
        pairs: list[Array] = []
        for slot in slots_of(self.problem):
            if slot.attribute == "lengthscale" and slot.free.size == len(slot.columns) > 1:
                x = active_numbers(slot.leaf, self.problem.basis_sites)
                with np.errstate(all="ignore"):  # a category counts as a constant, and gives NaN
                    correlations = np.corrcoef(x.T)
                pairs += [*slot.place.start + np.argwhere(np.triu(abs(correlations) > _ALIKE, 1))]
        return np.array(pairs)

    def prior(self, point: Array) -> LatentPrior:
        values, log_density = self.problem.constrained_with_prior(point)
        roots = [
            each.root(values[at]) for each, at in zip(self.priors, self.own_values, strict=True)
        ]
        levels = 2 * np.log(values[self.level_places])
        return LatentPrior(point, values, log_density, roots, self.means(levels), levels)

    def means(self, levels: Array) -> list[Array | float]:
        """Each term's prior mean of θ, given the free `levels` as a `LatentPrior` holds them."""
        means = [prior.mean for prior in self.priors]
        for term, level in zip(self.with_level, levels.tolist(), strict=True):
            means[term] = means[term] + level
        return means

    def draw(self, values: Array, weights: Array) -> Draw:
        """The draw with these hyperparameters and weights."""
        prior = self.prior(self.problem.unconstrain(values))
        return Draw.of(prior, self.values(prior, weights))

    def theta(self, u: Array, means: Sequence[Array | float]) -> Latents:
        """θ = mean + A u, with shape (sites, width) for each term.

        It is stored by columns, which makes a sum over a few classes three times as fast.
        """
        parts = zip(self.linear.designs, self.places, means, strict=True)
        return [
            np.add(design @ u[at].reshape(shape).T, mean, order="F")
            for design, (at, shape), mean in parts
        ]

    def theta_of(self, draw: Draw) -> Latents:
        """As `theta`, for a draw."""
        return self.theta(draw.u, self.means(draw.levels))

    def likelihood(self, prior: LatentPrior, u: Array) -> tuple[float, Latents]:
        return self.linear.likelihood(self.theta(u, prior.means))

    def gradient(self, slopes: Latents) -> Array:
        return self.linear.pull(slopes)

    def expansion(self, draws: Sequence[Draw], *, fisher: bool = False) -> TaylorExpansion:
        """Its `vectors` are the centre, the gradient there, and its fall per unit of each level."""
        linear, shares = self.linear, np.full(len(draws), 1 / len(draws))
        gradient: Latents = []

        def curvatures() -> Iterator[Curvature]:
            for draw in draws:
                theta = self.theta_of(draw)
                slopes = linear.likelihood(theta)[1]
                gradient[:] = map(np.add, gradient, slopes) if gradient else slopes
                yield linear.curvature(theta) if fisher else linear.hessian(theta)

        centre = np.mean([draw.u for draw in draws], axis=0)
        levels = np.mean([draw.levels for draw in draws], axis=0)
        theta, each = self.theta(centre, self.means(levels)), curvatures()
        curvature = linear.curvature(theta).averaged(each, shares)
        deque(each, 0)  # finish summing the gradient, in case `averaged` stopped early
        if isinstance(curvature, RowCurvature) and not self.problem.family.is_concave:
            curvature = curvature.semidefinite(self.with_weights)
        ones = (
            [np.full_like(part, i == j) for j, part in enumerate(theta)] for i in self.with_level
        )
        by_level = np.reshape([linear.pull(curvature.apply(v)) for v in ones], (-1, len(centre)))
        slope = linear.pull(gradient) / len(draws) + levels @ by_level
        return TaylorExpansion(np.vstack([centre, slope, by_level]), self.gram(curvature))

    def gram(self, curvature: Curvature) -> Array:
        """G = Aᵀ W A: whole, or else one for each of the `groups` of contrasts."""
        designs = self.linear.dense_designs
        if self.contrasts is None:
            return curvature.gram(designs, self.problem.widths)
        blocks, design = cast(RowCurvature, curvature).blocks, designs[0]
        along = np.einsum("cj,ijk,ck->ci", self.contrasts, blocks, self.contrasts).clip(0)
        means = (along[at].mean(axis=0) for at in self.groups)
        return np.array([weighted_gram(design, each, design) for each in means])

    def slope_and_curvature(
        self, expansion: TaylorExpansion, prior: LatentPrior
    ) -> tuple[Array, Array]:
        return expansion.vectors[1] - prior.levels @ expansion.vectors[2:], expansion.gram


def has_many_classes(problem: Problem) -> bool:
    """Whether there is a latent function for each of three or more classes."""
    return problem.family.schema.has_classes and len(problem.terms) == 1 and problem.widths[0] > 2
