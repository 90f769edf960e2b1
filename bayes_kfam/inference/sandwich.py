"""The factor by which the posterior of a pseudo-likelihood is too narrow.

A pseudo-likelihood multiplies conditional densities that are not independent, so the variance of
its score is not its curvature. Let H be the posterior precision of the weights, P their prior
precision and V the sum of the outer products of the rows' scores. Averaged over the prior, the
estimate's error has the sandwich covariance H⁻¹ (V + P) H⁻¹ (after Godambe 1960), where the
posterior has H⁻¹.
"""

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.linalg import cholesky, inverse
from bayes_kfam.core.objective import Objective
from bayes_kfam.families.curvature import Curvature, Latents, latent_functions, side_by_side


def intercept_widening(objective: Objective, curvature: Curvature, slopes: Latents) -> list[Array]:
    """The ratio of each intercept's sandwich sd to its posterior sd.

    Parameters
    ----------
    objective : Objective
    curvature : Curvature
        The log pseudo-likelihood's curvature in θ at the mode.
    slopes : Latents
        Each row's score in θ there, with shape (rows, width) for each term.

    Returns
    -------
    list[array]
        Of shape (width,) for each term. It is at least 1, since V understates the variance for a
        pair of labels that is never seen.
    """
    problem = objective.problem
    covariance = inverse(cholesky(objective.information(curvature)))
    designs, places = latent_functions(objective.dense_designs, problem.widths)
    last = [place.stop - 1 for place in places]
    columns = covariance[:, last]
    influence = np.zeros((len(problem.data), len(last)))
    for slope, design, place in zip(side_by_side(slopes).T, designs, places, strict=True):
        influence += slope[:, None] * (design @ columns[place])
    variances = problem.data.weighted(influence**2).sum(axis=0) + problem.precision @ columns**2
    factors = np.sqrt(variances / covariance[last, last]).clip(1)
    return np.split(factors, np.cumsum(problem.widths)[:-1])
