"""What a monitor returns."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd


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
        The CUSUM's value, which passed the monitor's threshold.
    label
        The row's index label if it came in a pandas object, and otherwise its position.
    before, after : pandas.DataFrame
        The reference, and the rows since the onset (at least the last 5, at most the last 1,000).
    """

    position: int
    onset: int
    score: float
    label: Any = field(compare=False)
    before: pd.DataFrame = field(compare=False, repr=False)
    after: pd.DataFrame = field(compare=False, repr=False)
