"""The Gaussian approximation for a family with a noise latent, as pseudo-observations.

Site i has a target tᵢ and a precision pᵢ. With θ = A u less its prior mean, the log likelihood is
about

    −Σᵢ pᵢ (θᵢ − tᵢ)² / 2 = constant + bᵀ u − uᵀ G u / 2,    G = Aᵀ diag(p) A,    b = Aᵀ (p t),

with A the first term's design, of shape (sites, rank + intercept). t and p are the working
responses and weights of iteratively reweighted least squares, averaged over draws. Each precision
is scaled by a function of the second latent v, the log noise variance or dispersion. For normal
errors that is exact, so the mean is in effect integrated out. For Student's, a target's distance
from its response is in proportion to the noise's scale, and so vanishes with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeGuard, cast

import numpy as np

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.families.curvature import Curvature, Latents, RowCurvature, weighted_gram
from bayes_kfam.inference.sampler.blocks import Block, Quadratic, QuadraticSlopes
from bayes_kfam.inference.sampler.expansions import MOST_AVERAGED, Expansions
from bayes_kfam.inference.sampler.leading import LeadingBlock
from bayes_kfam.inference.sampler.pivot_design import PivotDesign
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.roots import TriangularRoot
from bayes_kfam.inference.sampler.space import Draw, LatentPrior, Space, TaylorExpansion

#: G is formed anew for each value of the noise if there are at most this many rows for each pivot,
#: or if rows × rank² is at most the second. That costs a matrix product at every step, and lets the
#: noise mix faster.
_ROWS_PER_PIVOT, _CHEAP_GRAM = 3, 5e6
#: The least precision of a site, as a share of its Fisher information. An outlier's own is
#: negative. A higher floor ties θ to outliers, and a lower one lets it drift from all the sites.
_LEAST_SHARE = 0.1
#: The most of a censored row's variance that follows the noise. Such a row only bounds θ, however
#: small the noise, so its precision must stay finite.
_CENSORED_SHARE = 0.5


def can_follow_noise(space: Space) -> TypeGuard[ProblemSpace]:
    """Whether the family has a noise latent, and G is cheap enough to form for each value of it.

    Where it is not, there are many rows, which leave the noise little room to vary.
    """
    if not isinstance(space, ProblemSpace):
        return False
    problem = space.problem
    rows, (width, size) = len(problem.sites), problem.terms[0].shape
    return (
        len(problem.terms) > 1
        and width == 1
        and not problem.family.schema.has_classes  # whose constants are cutpoints
        and all(term.latent.level for term in problem.terms[1:])
        and not any(term.shape[1] for term in problem.terms[2:])
        and (rows <= _ROWS_PER_PIVOT * size or rows * size**2 <= _CHEAP_GRAM or problem.is_sparse)
        and space.has_independent_rows
    )


class NoiseScaling(NamedTuple):
    """The factor 1 / (1 − share + share · exp(slopes (v − centre))) on each site's precision."""

    slopes: Array
    centre: Array
    #: The share of the pseudo-observation's variance that depends on v, at the centre.
    share: Array

    @classmethod
    @np.errstate(all="ignore")
    def about(cls, space: ProblemSpace, theta: Latents) -> Self:
        """From the Fisher information at this θ, and with v one unit to either side."""
        below, typical, above = (
            _diagonal(space.linear.curvature([theta[0], theta[1] + step, *theta[2:]]), 0)
            for step in (-1, 0, 1)
        )
        growth = (typical / above - 1) / (1 - typical / below)
        slopes, share = np.log(growth), (typical / above - 1) / (growth - 1)
        share = np.where(space.problem.data.is_exact, share, share.clip(max=_CENSORED_SHARE))
        usable = np.isfinite(slopes) & np.isfinite(share)
        return cls(
            np.where(usable, slopes, 0), theta[1][:, 0], np.where(usable, share, 0).clip(0, 1)
        )

    @classmethod
    def over_variance(cls) -> Self:
        """The factor exp(−v), which divides by the noise variance."""
        return cls(slopes=np.ones(1), centre=np.zeros(1), share=np.ones(1))

    def at(self, noise: Array) -> tuple[Array, Array]:
        """The factor at v (sites,), and the derivative of its log in v."""
        varying = self.share * np.exp(self.slopes * (noise - self.centre))
        scale = 1 / (1 - self.share + varying)
        return scale, -self.slopes * varying * scale


@dataclass(frozen=True, eq=False)
class PseudoObservations:
    """The first term's targets and precisions, each of shape (sites,).

    Where the precisions are scaled by s, the targets are `targets` + `shifts` / √s.
    """

    space: ProblemSpace
    block: Block
    targets: Array
    shifts: Array
    precisions: Array
    scaling: NoiseScaling

    @classmethod
    def fitted(cls, space: ProblemSpace, draws: Sequence[Draw]) -> Self:
        """Averaged over draws."""
        linear, thetas = space.linear, _thetas(space, draws)
        centre = [np.mean(each, axis=0) for each in zip(*thetas, strict=True)]
        scaling, mean = NoiseScaling.about(space, centre), space.priors[0].mean
        scales = np.array([scaling.at(theta[1][:, 0])[0] for theta in thetas])
        fisher, observed = (
            np.mean([_diagonal(curvature(theta), 0) for theta in thetas] / scales, axis=0)
            for curvature in (linear.curvature, linear.hessian)
        )
        precisions = np.maximum(observed, _LEAST_SHARE * fisher).clip(1e-100)

        def working_response(theta: Latents) -> Array:
            scale, slope = scaling.at(theta[1][:, 0])[0], linear.likelihood(theta)[1][0][:, 0]
            return (theta[0] - mean)[:, 0] + slope / (precisions * scale)

        responses = np.array([working_response(theta) for theta in thetas])
        targets, shifts = responses.mean(axis=0), np.zeros(len(precisions))
        if space.problem.family.latent_is_mean:
            data = space.problem.data
            targets = np.where(data.is_exact, data.y - np.ravel(mean), targets)
            shifts = np.mean((responses - targets) * np.sqrt(scales), axis=0)
        return cls(space, Block.of(space, [0]), targets, shifts, precisions, scaling)

    @property
    def is_exact(self) -> bool:
        """Whether they are the likelihood itself."""
        return self.space.problem.family.is_normal(self.space.problem.data)

    def scaled(self, prior: LatentPrior, noise: Array) -> tuple[Array, Array]:
        """The precisions given the noise latent's part of u, and their logs' derivatives in v."""
        scale, slopes = self.scaling.at(self.space.linear.dense_designs[1] @ noise + prior.means[1])
        return self.precisions * scale, slopes

    def shifts_at(self, precisions: Array) -> Array:
        """What is added to the `targets` at these scaled precisions."""
        return self.shifts * np.sqrt(self.precisions / precisions)

    def leverages(self, prior: LatentPrior) -> Array:
        """The share of each site's target that its own fitted value follows."""
        design = self.space.linear.dense_designs[0]
        gram = self.space.pivot_design.gram(self.precisions)
        root = TriangularRoot.of_precision(self.space.prior_precision(prior, 0) + gram)
        return self.precisions * (root.pull(design) ** 2).sum(axis=1)

    @property
    def curvature_design(self) -> PivotDesign:
        """The design from which G is formed."""
        return self.space.pivot_design

    def at(self, prior: LatentPrior, noise: Array) -> Quadratic:
        """G and b, given the noise latent's part of u."""
        design, split = self.space.linear.dense_designs[0], self.curvature_design
        precisions, by_log_scale = self.scaled(prior, noise)
        gram, shifts = split.gram(precisions), self.shifts_at(precisions)

        def pullback(by_grams: Sequence[Array], by_linear: Array) -> QuadraticSlopes:
            by_precisions = design @ by_linear[0] * (self.targets + shifts / 2)
            by_precisions -= split.variances(by_grams[0]) / 2
            return QuadraticSlopes(by_noise=by_precisions * precisions * by_log_scale)

        return Quadratic(gram, (precisions * (self.targets + shifts))[None] @ design, pullback)

    def restricted(self, block: LeadingBlock, centre: Array) -> "LeadingPseudoObservations":
        """With the curvature in these leading pivots alone, and the same slope at this u."""
        design, term = self.space.linear.dense_designs[0], self.space.problem.terms[0]
        reduced, centre = block.reduced(design), centre[block.span]
        return LeadingPseudoObservations(
            self.space,
            block,
            self.targets - design @ centre,
            self.shifts,
            self.precisions,
            self.scaling,
            design=reduced,
            split=PivotDesign.of(term.pivots[: block.count], self.space.problem.sites, reduced),
            fitted_values=reduced @ centre[block.columns],
        )


@dataclass(frozen=True, eq=False)
class LeadingPseudoObservations(PseudoObservations):
    """Pseudo-observations whose curvature is G₁ = A₁ᵀ diag(p) A₁, with A₁ = A B as in `leading.py`.

    About a centre c with the leading values c₁, b = Aᵀ (p (t − A c)) + G₁ c₁. So here the `targets`
    hold t − A c.
    """

    block: LeadingBlock
    #: A₁, whole and `split`, and A₁ c₁.
    design: Array
    split: PivotDesign
    fitted_values: Array

    @property
    def curvature_design(self) -> PivotDesign:
        return self.split

    def at(self, prior: LatentPrior, noise: Array) -> Quadratic:
        """That for the targets t − A c, with G₁ c₁ added to b."""
        quadratic, at = super().at(prior, noise), self.block.columns
        precisions, by_log_scale = self.scaled(prior, noise)
        quadratic.linear[0, at] += (weighted := precisions * self.fitted_values) @ self.design

        def pullback(by_grams: Sequence[Array], by_linear: Array) -> QuadraticSlopes:
            added = self.design @ by_linear[0, at] * weighted * by_log_scale
            return QuadraticSlopes(
                by_noise=quadratic.pullback(by_grams, by_linear).by_noise + added
            )

        return quadratic._replace(pullback=pullback)


def noise_expansion(first: PseudoObservations, draws: Sequence[Draw]) -> Expansions | None:
    """The approximation in the noise latent's own weights, or None if it has none.

    It is to stand for the likelihood with the first latent integrated out. So a row with leverage h
    keeps (1 − h)² of its information on the noise, as in restricted maximum likelihood.
    """
    space, thetas = first.space, _thetas(first.space, draws)
    linear, block = space.linear, Block.of(space, [1])
    if not block.functions:
        return None
    noise_design = linear.dense_designs[1]
    leverages = first.leverages(space.prior(point := np.mean([d.point for d in draws], axis=0)))
    kept = (1 - leverages) ** 2
    precisions = kept * np.mean([_diagonal(linear.curvature(t), 1) for t in thetas], axis=0)

    vectors = np.zeros((2 + len(space.with_level), len(space.precision)))
    slope = np.mean([linear.likelihood(theta)[1][1][:, 0] for theta in thetas], axis=0)
    if len(draws) == 1:  # at a mode, the residuals lack the first latent's own variance
        slope -= leverages * first.scaling.at(thetas[0][1][:, 0])[1] / 2
    vectors[0] = np.mean([draw.u for draw in _some(draws)], axis=0)
    vectors[1, block.span] = slope @ noise_design
    if 1 in space.with_level:  # the gradient falls as the level rises
        vectors[2, block.span] = precisions @ noise_design
        vectors[1] += np.mean([draw.levels[0] for draw in _some(draws)]) * vectors[2]
    expansion = TaylorExpansion(vectors, weighted_gram(noise_design, precisions, noise_design))
    return Expansions(space, block, [expansion], 0 * point, [0.0])


def _some(draws: Sequence[Draw]) -> list[Draw]:
    return [draws[i] for i in spread_indices(len(draws), MOST_AVERAGED)]


def _thetas(space: ProblemSpace, draws: Sequence[Draw]) -> list[Latents]:
    return [space.theta_of(draw) for draw in _some(draws)]


def _diagonal(curvature: Curvature, latent: int) -> Array:
    return cast(RowCurvature, curvature).blocks[:, latent, latent]
