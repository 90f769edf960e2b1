"""P-values by counting simulated statistics. None is smaller than the count supports."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayes_kfam._util.parallel import progress

_ENOUGH = 8  # simulations that reach the statistic, after which more would add little


class Budget(NamedTuple):
    """A stage is given `share` of `alpha`."""

    alpha: float
    share: float
    progressbar: bool


class Calibration:
    """Besag and Clifford's sequential test of `observed`, with `least` simulations if it is rare.

    The p-values are divided by the stage's share, so that they compare with `alpha` itself.
    """

    def __init__(
        self, observed: float, simulate: Callable[[], float], budget: Budget, *, least: int
    ) -> None:
        self.alpha, self._share, self._observed = budget.alpha, budget.share, observed
        level, null, reached = budget.alpha * budget.share, [], 0
        most = max(least, int(np.ceil(3 / level)))
        for _ in progress(range(most if _least_p(observed) < 1 else 0), "Calibrating", budget.progressbar):
            null.append(simulate())
            reached += null[-1] >= observed - 1e-4
            if reached >= max(_ENOUGH, level * (most + 1)):
                break
        self._null = np.array(null)
        self.p_value = self.p_value_of(observed)

    def p_value_of(self, statistic: float) -> float:
        """For one of the changes, which is never more certain than that there is any."""
        statistic = min(statistic, self._observed)
        counted = (np.count_nonzero(self._null >= statistic - 1e-4) + 1) / (len(self._null) + 1)
        return float(min(1.0, max(counted / self._share, _least_p(statistic))))


def _least_p(log_bayes_factor: float) -> float:
    """A Bayes factor that favours no change is not significant, however rare simulation finds it."""
    return float(np.exp(min(-log_bayes_factor, 10)) / 40)
