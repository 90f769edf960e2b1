"""Responses of which some are only lower bounds, in a PyMC model."""

from typing import TYPE_CHECKING, cast

import numpy as np

from bayes_kfam._util.arrays import Tensor
from bayes_kfam.data.observations import Data
from bayes_kfam.families.base import Family, row_data

if TYPE_CHECKING:
    import pymc as pm

#: The `pm.Data` with each row's bound, which is infinite unless the row is censored.
CENSORED_AT = "censored_at"


def observe_censored(
    family: Family, data: Data, distribution: "type[pm.Distribution]", *parameters: Tensor
) -> Tensor:
    """Add y with this distribution to the current model, censored at the rows that are."""
    import pymc as pm

    y, kind = family.observed_data(data), cast(Tensor, distribution)
    if data.censored is None:
        return kind("y", *parameters, observed=y, dims="obs")
    bounds = row_data(CENSORED_AT, np.where(data.censored, y.get_value(), np.inf))
    return pm.Censored("y", kind.dist(*parameters), None, bounds, observed=y, dims="obs")
