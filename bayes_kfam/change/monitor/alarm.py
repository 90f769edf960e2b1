"""What a monitor returns."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.dependence import filtered
from bayes_kfam.change.ratio import default_rank
from bayes_kfam.change.signals import Signals
from bayes_kfam.change.two_windows.mixture import Findings, permute_mixture
from bayes_kfam.change.two_windows.permutation import Shuffling, count_permutations
from bayes_kfam.change.two_windows.reading import ChosenWindows, Windows
from bayes_kfam.change.two_windows.serial import Serial

_COMPARED = 2000  # rows of the reference
_LASTING = 0.1  # the chance that a false alarm is taken for a lasting change


@dataclass(frozen=True, eq=False)
class Evidence:
    """The rows behind an alarm. The first of `since` is the one before the others.

    `carry` and `remaining` describe each column's dependence, and `certain` marks any column that
    raised the alarm with values of a new kind.
    """

    signals: Signals
    reference: Array
    since: Array
    carry: Array
    remaining: Array
    certain: Array
    alpha: float
    seed: int

    def changed_columns(self) -> list[str]:
        if len(self.signals.names) == 1:
            return list(self.signals.names)
        # The other half allows for a column whose noise raised the alarm before the change did.
        level = self.alpha / 2
        p_values = self._permuted(level, None).p_values * ~self.certain
        return [self.signals.names[j] for j in np.argsort(p_values) if p_values[j] <= level]

    def shows_change(self) -> bool:
        """A fair test, for rows that had no part in raising the alarm."""
        rank = default_rank(len(self.signals.names))
        p_value = self._permuted(_LASTING, rank).calibration.p_value
        return bool(self.certain.any()) or p_value <= _LASTING

    def _permuted(self, level: float, max_rank: int | None) -> Findings:
        before, after = (
            filtered(self.signals.scale(rows), self.carry)[1 - len(rows) :]
            for rows in (self.reference[-_COMPARED:], self.since)
        )
        values, later = np.vstack([before, after]), np.arange(-len(before), len(after)) >= 0
        windows = Windows(self.signals.fitted_to(values), values, later)
        ones = np.ones(len(self.carry))
        serial = Serial(0 * ones, self.remaining, ones, ones > 0, ones < 0)
        shuffling = Shuffling(count_permutations(None, level), self.seed, None, False)
        return permute_mixture(windows, serial, shuffling, max_rank)


@dataclass(frozen=True)
class Alarm(ChosenWindows):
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
    _evidence: Evidence = field(compare=False, repr=False)

    @property
    def before(self) -> pd.DataFrame:
        """The monitor's reference."""
        return self._evidence.signals.frame(self._evidence.reference)

    @property
    def after(self) -> pd.DataFrame:
        """The rows since the onset: at least the last 5 that were fed, and at most 1,000."""
        return self._evidence.signals.frame(self._evidence.since[1:])

    @cached_property
    def columns(self) -> list[str]:
        """Those that changed, the clearest first; none if only their relation did.

        Where the stream has changed, the chance of naming any other column is at most the
        monitor's `alpha`. A false alarm looks like a true one, and usually names a column too.
        """
        return self._evidence.changed_columns()
