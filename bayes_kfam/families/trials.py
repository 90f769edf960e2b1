"""What the families of successes out of trials share."""

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.data.observations import Data
from bayes_kfam.data.tables import refuse_rows
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.kernels.priors import LogNormal


def trials_of(data: Data) -> Array:
    """Each row's number of trials, which is 1 if none were given."""
    return np.ones(len(data)) if data.trials is None else data.trials


def checked_trials(data: Data) -> Data:
    """The data, unless its trials are fractional or fewer than its successes."""
    refuse_rows(trials_of(data) % 1 > 0, "trials", "fractional value(s)")
    if data.y is not None:
        remedy = "Pass `trials`." if data.trials is None else ""
        refuse_rows(data.y > trials_of(data), "y", "count(s) above the number of trials", remedy)
    return data


def half_log_odds() -> LatentFunction:
    """The latent θ, which is half the log odds of a success."""
    return LatentFunction(sigma=LogNormal(0.0, 1.0), intercept_sd=1.25)
