"""Find the pairs of rows that give θ two modes under Student's errors.

Where two rows have nearly the same columns and very different responses, θ may follow either, and
the other is then an outlier. No path leads from one such mode to the other, so `scale_mixture.py`
exchanges the two rows' roles. Draws from either mode show such a pair: θ at the outlier moves with
θ at the other row, and is about as uncertain as that one response would leave it.
"""

from collections.abc import Sequence

import numpy as np

from bayes_kfam._util.arrays import spread_indices
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.space import Draw

#: The error, in units of its scale, from which a row is an outlier. Paths cross any shorter gap.
_OUTLYING = 8.0
#: The least share of the draws in which a row counts as an outlier, or as none. It is most of those
#: of one chain in four.
_LEAST_SHARE = 0.2
#: The least correlation of θ at the two rows, and its least variance over the errors' squared
#: scale. Lower values admit pairs at which other rows hold θ too, so that no exchange succeeds.
_TIED, _LOOSE = 0.7, 0.7
#: The most draws and outliers that are looked at. They bound the work for a long table.
_MOST_DRAWS, _MOST_OUTLIERS = 200, 100


def find_rival_rows(space: ProblemSpace, draws: Sequence[Draw]) -> set[tuple[int, int]]:
    """The pairs that these draws show, each with its lower row first."""
    thetas = [space.theta_of(draws[i]) for i in spread_indices(len(draws), _MOST_DRAWS)]
    mean, log_variance = (np.array([theta[term][:, 0] for theta in thetas]) for term in (0, 1))
    scale = np.sqrt(np.exp(log_variance) + space.problem.family.noise_floor)
    errors = (space.problem.data.y - mean) / scale
    shares = np.mean(abs(errors) > _OUTLYING, axis=0)
    outliers = np.flatnonzero(shares >= _LEAST_SHARE)[:_MOST_OUTLIERS]

    sds = mean.std(axis=0)
    standard = (mean - mean.mean(axis=0)) / sds
    correlations = standard[:, outliers].T @ standard / len(mean)
    correlations[np.arange(len(outliers)), outliers] = 0
    may_hold = (1 - shares >= _LEAST_SHARE) & (sds**2 >= _LOOSE * np.mean(scale**2))
    correlations[:, ~may_hold] = 0
    tied = correlations.max(axis=1) >= _TIED
    pairs = np.sort([outliers[tied], correlations[tied].argmax(axis=1)], axis=0)
    return set(zip(*pairs.tolist(), strict=True))
