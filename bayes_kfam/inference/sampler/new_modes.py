"""Detect a mode of the hyperparameters η that the search missed, from the chains' draws.

A short length scale in one column, say, may explain what is otherwise noise. An approximation that
is fitted to both explanations suits neither, and the chains then pass between them too seldom. So
the draws are split in two at some value of one entry of η, and judged by Ashman's separation

    D = |mean₁ − mean₂| / √((variance₁ + variance₂) / 2).

A normal distribution has a D of 2.7 if cut in halves, and more if cut in a tail. If some cut far
exceeds the normal's for the same shares, each side becomes a mode, with its own proposals,
approximation and any metric. Sides that lie far apart are linked mainly by jumps at the same z.
Those mostly fail for labels that need the joint move, which are therefore never split.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.chain import Sampler
from bayes_kfam.inference.sampler.metric import Metric
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.separation import may_separate
from bayes_kfam.inference.sampler.space import Draw

#: The multiple of a normal distribution's D that makes two modes. A uniform one reaches 1.3.
_APART = 1.5
#: The fewest draws to judge by, and the fewest distinct ones on each side. Fewer could be chains
#: that have yet to meet.
_FEWEST, _FEWEST_EACH = 400, 30
#: The least share of them on each side. Less would take the end of a long tail for a mode.
_LEAST_SHARE = 0.03
#: The most modes with an approximation each. Each new one costs a warm-up.
_MOST_MODES = 4


def far_side(points: Array) -> Array | None:
    """Which of the draws (n, η) lie above the best cut, or None if it does not part two modes."""
    values = np.sort(np.unique(points, axis=0), axis=0)
    least = max(_FEWEST_EACH, int(_LEAST_SHARE * len(values)))
    if len(values) < 2 * least or not values.size:
        return None
    cuts = np.arange(least, len(values) - least + 1)
    normal = special.ndtri((np.arange(len(values)) + 0.5) / len(values))[:, None]
    ratios = _separations(values - values.mean(axis=0), cuts) / _separations(normal, cuts)
    cut, entry = np.unravel_index(ratios.argmax(), ratios.shape)
    if ratios[cut, entry] < _APART:
        return None
    return points[:, entry] >= values[cuts[cut], entry]


def _separations(values: Array, cuts: Array) -> Array:
    """D for each column of sorted values, with each of these numbers of rows below the cut."""
    low, low_variance = _leading_moments(values, cuts)
    high, high_variance = _leading_moments(values[::-1], len(values) - cuts)
    return (high - low) / np.sqrt((low_variance + high_variance) / 2 + 1e-12)


def _leading_moments(values: Array, counts: Array) -> tuple[Array, Array]:
    """The mean and the variance of the first few rows, for each of these counts."""
    mean, square = (np.cumsum(values**k, axis=0)[counts - 1] / counts[:, None] for k in (1, 2))
    return mean, square - mean**2


def with_new_mode(sampler: Sampler, draws: Sequence[Draw]) -> Sampler | None:
    """The sampler with one more mode, if the draws show one. It then needs a warm-up."""
    if len(draws) < _FEWEST or len(sampler.approximations) >= _MOST_MODES:
        return None
    if sampler.metrics and may_separate(sampler.space):
        return None
    points = np.array([draw.point for draw in draws])
    modes = sampler.modes_of(points)
    for mode in np.unique(modes):
        if (above := far_side(points[modes == mode])) is not None:
            own = list(itertools.compress(draws, modes == mode))
            sides = [list(itertools.compress(own, side)) for side in (~above, above)]
            return _split(sampler, mode, sides, len(draws))
    return None


def _split(sampler: Sampler, mode: int, sides: Sequence[Sequence[Draw]], total: int) -> Sampler:
    """The first of the two `sides` takes the place of this mode, and the second comes last."""

    def placed[T](old: Sequence[T], first: T, second: T) -> list[T]:
        return [*old[:mode], first, *old[mode + 1 :], second]

    points = [np.array([draw.point for draw in side]) for side in sides]
    centres, each = [p.mean(axis=0) for p in points], [np.atleast_2d(np.cov(p.T)) for p in points]
    # The lesser side may hold few effective draws, so it borrows some of the other's spread.
    covariances = [own + np.diag(own.diagonal()) / 100 for own in each]
    covariances[np.argmin([len(side) for side in sides])] += np.diag(np.add(*each).diagonal()) / 4
    old, count = sampler.mixture, len(sampler.approximations)
    kept = (old.modes != mode) & (count > 1)
    mixture = StudentMixture(
        np.append(old.weights[kept], [len(side) / total for side in sides]),
        np.concatenate([old.centres[kept], centres]),
        np.concatenate([old.covariances[kept], covariances]),
        np.append(old.modes[kept], [mode, count]),
    )
    fitted = [sampler.approximations[mode].refitted(side) for side in sides]
    metrics = sampler.metrics and placed(
        sampler.metrics, *map(Metric.first, fitted, centres, covariances)
    )
    approximations = placed(sampler.approximations, *fitted)
    return replace(
        sampler, mixture=mixture, approximations=approximations, metrics=metrics, surrogate=None
    )


def with_added_mode(sampler: Sampler, start: Draw, covariance: Array, share: float) -> Sampler:
    """The sampler with a mode at this start, which has this share of the mass.

    The second chain begins there.
    """
    old, count = sampler.mixture, len(sampler.approximations)
    mixture = StudentMixture(
        np.append((1 - share) * old.weights, share),
        np.vstack([old.centres, start.point]),
        np.concatenate([old.covariances, [covariance]]),
        np.append(old.modes * (count > 1), count),
    )
    fitted = sampler.approximations[0].refitted([start])
    metric = Metric.first(fitted, start.point, covariance / 2)
    return replace(
        sampler,
        starts=[sampler.starts[0], start, *sampler.starts[1:]],
        mixture=mixture,
        approximations=[*sampler.approximations, fitted],
        metrics=sampler.metrics and [*sampler.metrics, metric],
    )
