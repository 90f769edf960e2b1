"""The predictive density of a number where the plain average over draws of θ fails.

That average is p(y) ≈ Σₛ p(y | θₛ) / S. Few draws carry it where y lies in the tail, or where the
likelihood is far narrower than θ's posterior, as for large counts or little noise. Its log is then
too low by any amount. At such rows the first latent's posterior is taken as normal, with the mean
and variance of its draws, and is integrated out.
"""

from collections.abc import Callable

import numpy as np
from scipy import special, stats

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.families.curvature import Latents

#: The plain average serves from this many effective draws, or from this share of all the draws.
#: With fewer than the first, its relative error is above a seventh.
_FEWEST_EFFECTIVE, _LEAST_SHARE = 50, 0.2
#: Nodes, in posterior sds: about the mean, and on each side of the likelihood's peak.
_EVEN, _FROM_PEAK = np.linspace(-40, 40, 321), np.geomspace(1e-6, 10, 160)
#: The draws of the other latents, such as a dispersion, that the quadrature is averaged over.
_OTHER_DRAWS = 8


def averaged_or_integrated(log_terms: Array, integrated: Callable[[Array], Array]) -> Array:
    """log p(y) for each row, from the log p(y | θ) with shape (draws, rows).

    At the rows where few draws carry their average, it is `integrated(rows)` instead.
    """
    logs = special.logsumexp(log_terms, axis=0) - np.log(len(log_terms))
    with np.errstate(invalid="ignore"):  # an impossible y gives NaN, and is left as it is
        effective = 1 / (special.softmax(log_terms, axis=0) ** 2).sum(axis=0)
    rows = np.flatnonzero(effective < min(_FEWEST_EFFECTIVE, _LEAST_SHARE * len(log_terms)))
    if len(rows):
        logs[rows] = integrated(rows)
    return logs


def by_quadrature(log_probability: Callable[[Latents], Array], theta: Latents) -> Array:
    """log p(y) for each row, by the trapezoid rule in the first latent.

    Parameters
    ----------
    log_probability : Callable[[Latents], array]
        log p(y | θ), with shape (draws, rows). It must have one peak in the first latent.
    theta : Latents
        Draws (draws, rows, 1) of each latent.

    Returns
    -------
    array (rows,)
    """
    mean, sd = theta[0][..., 0].mean(axis=0), theta[0][..., 0].std(axis=0)
    others_vary = any(np.ptp(part, axis=0).any() for part in theta[1:])
    draws = spread_indices(len(theta[0]), _OTHER_DRAWS if others_vary else 1)

    def at(z: Array, draw: int) -> Array:
        with np.errstate(all="ignore"):
            logs = log_probability([(mean + sd * z)[..., None], *(p[[draw]] for p in theta[1:])])
        return np.where(np.isnan(logs), -np.inf, logs)

    peak = np.zeros(len(mean))
    for reach in _EVEN[-1] / 20.0 ** np.arange(5):  # a grid search, ever finer
        grid = np.linspace(-reach, reach, 41)
        peak += grid[at(peak + grid[:, None], draws[0]).argmax(axis=0)]
    around = peak + np.append(-_FROM_PEAK, _FROM_PEAK)[:, None]
    z = np.sort(np.vstack([around, np.tile(_EVEN[:, None], len(mean))]), axis=0)
    weights, log_prior = np.gradient(z, axis=0), stats.norm.logpdf(z)
    each = [special.logsumexp(at(z, draw) + log_prior, axis=0, b=weights) for draw in draws]
    return special.logsumexp(each, axis=0) - np.log(len(each))
