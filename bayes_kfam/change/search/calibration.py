"""P-values by counting simulated statistics. None is smaller than the count supports."""

from collections.abc import Callable

import numpy as np

from bayes_kfam._util.parallel import progress

_ENOUGH = 10  # simulations that reach the statistic, after which more would add little
_LEAST = 199


class Calibration:
    """Besag and Clifford's (1991) sequential test of `observed`, which is given `share` of `alpha`.

    The p-values are divided by that share, so that they compare with `alpha` itself.
    """

    def __init__(
        self,
        observed: float,
        simulate: Callable[[], float],
        alpha: float,
        share: float,
        progressbar: bool,
    ) -> None:
        self._share, self._observed, self._null = share, observed, []
        self.alpha, reached = alpha, 0
        most = max(_LEAST, int(np.ceil(3 / (alpha * share))) - 1)
        for _ in progress(range(most), "Calibrating", progressbar):
            self._null.append(simulate())
            reached += self._null[-1] >= observed - 1e-4
            if reached >= max(_ENOUGH, alpha * share * (most + 1)):
                break
        self.p_value = self.p_value_of(observed)

    def p_value_of(self, statistic: float) -> float:
        """For one of the changes, which is never more certain than that there is any."""
        reached = np.count_nonzero(np.array(self._null) >= min(statistic, self._observed) - 1e-4)
        return min(1.0, float((reached + 1) / (len(self._null) + 1) / self._share))
