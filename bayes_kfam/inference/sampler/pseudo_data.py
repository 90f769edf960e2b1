"""A term's Gaussian stand-in as pseudo-observations at the sites, for the joint moves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from scipy import linalg
from scipy.linalg import blas

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import Latents, RowCurvature
from bayes_kfam.inference.gaussian import cholesky
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.space import LatentPrior, Visit

_MOST_AVERAGED = 200
_FEWEST_FOR_A_SLOPE = 30
_ROWS_PER_PIVOT, _CHEAP_GRAM = 3, 5e6


class Fading(NamedTuple):
    """Where classes separate, θ grows with σ and the precisions fall as its square.

    Their log changes by `slopes` for each unit of η away from the `centre`.
    """

    slopes: Array
    centre: Array


class Following(NamedTuple):
    """Each site's variance has a part that is exponential in the second latent, as noise is."""

    slopes: Array
    centre: Array
    #: That part's share of the variance at the centre.
    share: Array

    def at(self, second: Array) -> tuple[Array, Array]:
        """The factor on the precisions, and the derivative of its log."""
        varying = self.share * np.exp(self.slopes * (second[:, 0] - self.centre))
        scale = 1 / (1 - self.share + varying)
        return scale, -self.slopes * varying * scale


@dataclass(frozen=True, eq=False)
class PseudoData:
    """`targets` has a row for each contrast, and all rows share the sites' `precisions`."""

    #: With its columns reversed, as the factorisation wants them.
    design: Array
    #: Orthonormal rows: the combinations of the term's functions that the likelihood sees.
    contrasts: Array
    precisions: Array
    targets: Array
    #: The prior mean from which the targets are measured.
    mean: Array | float
    fading: Fading | None
    following: Following | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.contrasts), self.design.shape[1]

    @cached_property
    def gram(self) -> Array:
        return self.gram_at(self.precisions)

    def gram_at(self, precisions: Array) -> Array:
        """Its lower triangle."""
        return blas.dsyrk(1.0, self.design.T * np.sqrt(precisions), lower=1)


def follows_noise(problem: Problem) -> bool:
    """Whether it pays to form G for each value of the second latent. Many rows pin that down."""
    rows, size = len(problem.sites), problem.terms[0].shape[1]
    cheap = rows <= _ROWS_PER_PIVOT * size or rows * size**2 <= _CHEAP_GRAM
    return len(problem.terms) > 1 and cheap


def fit_pseudo_data(space: ProblemSpace, visits: Sequence[Visit]) -> list[PseudoData | None]:
    """For each term that has weights, the mean of its expansions at these draws."""
    visits = [visits[i] for i in spread_indices(len(visits), _MOST_AVERAGED)]
    draws = [space.theta(visit.u, visit.means) for visit in visits]
    points = np.array([visit.point for visit in visits])
    middle = space.prior(points.mean(axis=0))
    first = _fitted(space, 0, draws, points, middle, 1.0)
    # What the first latent can absorb says nothing about the others.
    factor = cholesky(first.gram.T + space.precisions(middle)[0][::-1, ::-1])
    variances = (blas.dtrsm(1.0, factor, first.design.T, lower=1) ** 2).sum(axis=0)
    share = (1 - first.precisions * variances) ** 2
    return [first] + [
        _fitted(space, i, draws, points, middle, share) if term.shape[1] else None
        for i, term in enumerate(space.problem.terms[1:], 1)
    ]


def _fitted(
    space: ProblemSpace,
    term: int,
    draws: list[Latents],
    points: Array,
    middle: LatentPrior,
    share: Array | float,
) -> PseudoData:
    linear, widths, design = space.linear, space.problem.widths, space.linear.designs[term]
    own = slice(sum(widths[:term]), sum(widths[: term + 1]))

    def blocks(theta: Latents) -> Array:
        return cast(RowCurvature, linear.curvature(theta)).blocks[:, own, own]

    centre = [np.mean(each, axis=0) for each in zip(*draws, strict=True)]
    typical = blocks(centre)
    ignores_sum = len(widths) == 1 and abs(typical.sum(axis=2)).max() < 1e-10 * abs(typical).max()
    contrasts = linalg.helmert(widths[term]) if ignores_sum else np.eye(widths[term])
    scales, fading, following = np.ones((len(draws), 1)), None, None
    if term == 0 and follows_noise(space.problem):
        sides = (blocks([centre[0], centre[1] + step, *centre[2:]]) for step in (-1, 1))
        following = _following(centre[1][:, 0], *((typical / side)[:, 0, 0] for side in sides))
        scales = np.array([following.at(theta[1])[0] for theta in draws])
    elif len(widths) == 1 and space.priors[0].sigma_at is not None:
        fading = _fading(points, [(theta[0] - middle.means[0]) @ contrasts.T for theta in draws])
        scales = np.exp((points - fading.centre) @ fading.slopes)[:, None]
    curvatures = np.array([np.einsum("ijj->i", blocks(theta)) for theta in draws]).clip(0)
    precisions = (share * (curvatures / scales).mean(axis=0) / len(contrasts)).clip(1e-100)
    targets = np.zeros_like(centre[term].T)
    for theta, scale in zip(draws, scales, strict=True):
        step = linear.likelihood(theta)[1][term].T / (precisions * scale)
        targets += ((theta[term] - middle.means[term]).T + step) * (scale**0.5 if fading else 1)
    design, targets = np.ascontiguousarray(design[:, ::-1]), contrasts @ targets / len(draws)
    return PseudoData(design, contrasts, precisions, targets, middle.means[term], fading, following)


@np.errstate(all="ignore")
def _following(centre: Array, below: Array, above: Array) -> Following:
    """From the variances one unit to either side, as multiples of that at the centre."""
    growth = (above - 1) / (1 - below)
    slopes, share = np.log(growth), (above - 1) / (growth - 1)
    usable = np.isfinite(slopes) & np.isfinite(share)
    return Following(np.where(usable, slopes, 0), centre, np.where(usable, share, 0).clip(0, 1))


def _fading(points: Array, latents: list[Array]) -> Fading:
    """By a ridge regression of the latent's log size on η."""
    centre = points.mean(axis=0)
    if len(np.unique(points, axis=0)) < _FEWEST_FOR_A_SLOPE:
        return Fading(0 * centre, centre)
    gaps, sizes = points - centre, np.log([np.abs(each).mean() for each in latents])
    scatter = gaps.T @ gaps * (1 + 0.1 * np.eye(len(centre)))
    return Fading(-2 * np.linalg.solve(scatter, gaps.T @ sizes), centre)
