"""The check that counts vary no more about a fit than their family allows."""

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.text import figure
from bayes_kfam.checks import Check
from bayes_kfam.families.base import Family, FittedMode

#: The multiple of the family's variance that passes. Intervals are then too narrow by its root.
_TOLERATED = 1.3
#: Rows up to which a family with row noise is fitted as a rival, which doubles the time of a fit.
_REFITTED_ROWS = 3000
#: The log evidence by which that rival must win. Less would warn of the right family too.
_DECISIVE = 4.0


def overdispersion_check(family: Family, fitted: FittedMode, variance: Array, remedy: str) -> Check:
    """Pearson's χ² over its degrees of freedom, given each row's `variance` under the fit.

    A wiggly θ may have absorbed the excess, so it is compared with `family.with_row_noise` too.
    """
    data, used = fitted.data, fitted.effective_parameters()
    rows, mean = data.total(np.ones(len(data))), family.expectation(fitted.theta, data)
    squares = (data.y - mean) ** 2 / (variance + 0.05)  # one event at a tiny mean says little
    ratio = data.total(squares) / max(rows - used, 1)
    error = np.sqrt(data.total(2 + 1 / (variance + 0.2))) / max(rows - used, 1)
    failed, times = ratio > max(_TOLERATED, 1 + 3.5 * error), figure(ratio, 2)
    kind = family.name.replace("poisson", "Poisson")
    detail = f"the counts vary {times} times as much about the fit as {kind} counts would"
    rival = family.with_row_noise(data)
    if rival and not failed and used > rows / 10 and 15 <= rows <= _REFITTED_ROWS:
        gain = fitted.evidence_gain(rival)
        if failed := gain > _DECISIVE:
            detail = f"the fit chases scatter, which overdispersion explains {gain:.0f} nats better"
    if failed:
        detail += f", so its intervals are wrong; {remedy}"
    return Check("overdispersion", not failed, detail, convergence=False)
