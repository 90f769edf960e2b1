"""A linear regression of the mean, as a rival to a fit with a log link.

It is a step of quasi-likelihood (Wedderburn 1974): least squares, weighted by the fit's variances,
with a covariance that is scaled by Pearson's χ² a row. The two fits are compared by the χ² of their
leave-one-out errors.
"""

from dataclasses import replace
from typing import cast

import numpy as np

from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import RowCurvature
from bayes_kfam.inference.mode import Mode
from bayes_kfam.inference.search.misfit import row_leverages
from bayes_kfam.kernels.log_of_linear import LogOfLinear, Regressors

#: The share of a fit's χ² under which a linear mean is tried. The evidence does not charge in full
#: for that mean's coefficients, so it must first predict much better.
_SHARE = 0.5
#: The least χ² a row. At zero, a mean of 0 would have no log.
_LEAST_DISPERSION = 1e-4
#: The rows that each coefficient needs, and the most coefficients.
_ROWS_EACH, _MOST_COEFFICIENTS = 3, 200
#: The singular value, beside the largest, under which regressors count as collinear.
_COLLINEAR = 1e-7


def may_have_linear_mean(problem: Problem) -> bool:
    """Whether θ alone sets the log of each y's mean, and a linear regression has rows enough."""
    family, data = problem.family, problem.data
    if not family.has_log_link or any(term.kernel for term in problem.terms[1:]):
        return False
    coefficients = family.schema.columns.categories.clip(1).sum()
    few = coefficients <= min(len(data) / _ROWS_EACH, _MOST_COEFFICIENTS)
    return bool(few) and data.censored is None and not problem.is_sparse


def better_linear_mean(fitted: Objective, mode: Mode) -> LogOfLinear | None:
    """The kernel of the regression, if it predicts far better than the fit at this mode."""
    family, data = fitted.problem.family, fitted.problem.data
    means = family.expectation(mode.theta, data)
    rates = np.exp(mode.theta[0] - family.offset(data))[:, 0]  # the means at a unit exposure
    information = cast(RowCurvature, family.curvature(mode.theta, replace(data, y=means)))
    y, precision = data.y * rates / means, information.blocks[:, 0, 0] / rates**2

    regressors = Regressors.of(data.x, family.schema.columns.categories)
    design = regressors.design(data.x)
    _, sizes, axes = np.linalg.svd(design * np.sqrt(precision)[:, None], full_matrices=False)
    kept = sizes > _COLLINEAR * sizes[0]
    root = axes[kept].T / sizes[kept]
    whitened = design @ root
    coefficients = root @ ((precision * y) @ whitened)

    leverages = precision * np.vecdot(whitened, whitened) / data.copies
    counted = precision * (leverages < 0.999)  # nothing predicts the only row of a level
    linear = (y - design @ coefficients) / (1 - leverages).clip(1e-9)
    own = (y - rates) / (1 - row_leverages(fitted, mode)[1][:, 0]).clip(1e-9)
    if not (pearson := counted @ linear**2) < _SHARE * counted @ own**2:
        return None
    dispersion = max(pearson / data.total(np.ones(len(data))), _LEAST_DISPERSION)
    return LogOfLinear(regressors, coefficients, np.sqrt(dispersion) * root, data.x)
