"""What a monitor returns."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import pandas as pd

from bayes_kfam._util.arrays import Array


@dataclass(frozen=True)
class Alarm:
    """Evidence that the stream has left its reference. `change_test(alarm)` gives a posterior.

    Attributes
    ----------
    position : int
        The row that raised the alarm, counted from 0 over all the rows fed to the monitor.
    onset : int
        The estimated first row of the change, counted in the same way.
    score : float
        The CUSUM's value. It is infinite for a new value in a column that never varied.
    label
        The row's index label if it came in a pandas object, and otherwise its position.
    """

    position: int
    onset: int
    score: float
    label: Hashable = field(compare=False)
    _names: tuple[str, ...] = field(compare=False, repr=False)
    _before: Array = field(compare=False, repr=False)
    _after: Array = field(compare=False, repr=False)

    @property
    def before(self) -> pd.DataFrame:
        """The monitor's reference."""
        return pd.DataFrame(self._before, columns=list(self._names), copy=True)

    @property
    def after(self) -> pd.DataFrame:
        """The rows since the onset: at least the last 5 that were fed, and at most 1,000."""
        return pd.DataFrame(self._after, columns=list(self._names), copy=True)
