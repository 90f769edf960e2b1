"""Different models of the same data, ranked by LOO."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.arviz_notices import quiet_arviz
from bayes_kfam.results.fit import Fit, solution_of


def compare_models(fits: Mapping[str, Fit], **options: Any) -> pd.DataFrame:
    """`arviz.compare` on each fit's LOO, unrounded and best first.

    Log densities are in the data's units, so any families that model the same values compare.

    Parameters
    ----------
    fits : dict of name to Fit
        MCMC or Laplace fits to the same observations. Their columns and kernels may differ.
    **options
        For `arviz.compare`.
    """
    from arviz_stats import compare

    named = isinstance(fits, Mapping) and all(isinstance(fit, Fit) for fit in fits.values())
    if not named or len(fits) < 2:
        raise ValueError("compare_models needs a dict of two or more fits, by name.")
    (first, reference), *others = fits.items()
    for name, fit in others:
        if not same_observations(reference, fit):
            raise ValueError(
                f"{first!r} and {name!r} were fitted to different observations or row weights, so "
                "their LOO scores do not compare."
            )
    scores = {name: fit.loo(pointwise=True) for name, fit in fits.items()}
    with quiet_arviz():
        return compare(scores, **{"round_to": "none"} | options)


def same_observations(first: Fit, second: Fit) -> bool:
    def numbers(fit: Fit) -> list[Array]:
        data = solution_of(fit).problem.data
        weights = np.ones(len(data)) if data.weights is None else data.weights
        return [solution_of(fit).problem.family.schema.observed(data)[1], weights]

    return all(map(nearly_equal, numbers(first), numbers(second)))


def nearly_equal(first: Array, second: Array) -> bool:
    """Equal but for the rounding that standardising and undoing it leaves."""
    if np.shape(first) != np.shape(second):
        return False
    if not np.array_equal(np.isnan(first), np.isnan(second)):
        return False
    first, second = np.nan_to_num(first), np.nan_to_num(second)
    return bool(np.all(np.abs(first - second) <= 1e-12 * np.abs(first).max(axis=0)))
