"""A user's two windows as one table of the columns that are tested."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_kfam._util.arguments import choose
from bayes_kfam._util.arrays import Array
from bayes_kfam.change.signals import Signals, as_stored, data_check, with_new_levels
from bayes_kfam.change.steps import MIN_SEGMENT
from bayes_kfam.checks import Check
from bayes_kfam.data.categories import settle_columns
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.series import read_mixed_series, usable_rows
from bayes_kfam.data.tables import LABELLED, Table, TableLike


class ChosenWindows(ABC):
    """Two windows that were picked for looking different, as a monitor's alarm picks them."""

    @property
    @abstractmethod
    def before(self) -> pd.DataFrame: ...

    @property
    @abstractmethod
    def after(self) -> pd.DataFrame: ...


@dataclass(frozen=True, eq=False)
class Windows:
    """The rows of the earlier window and then of the `later` one."""

    signals: Signals
    values: Array
    later: Array

    @cached_property
    def bounds(self) -> Array:
        return np.array([0, self.later.argmax(), len(self.later)])


def read_windows(
    before: TableLike | ChosenWindows, after: TableLike | None, missing: str, target: str | None
) -> tuple[Windows, list[Check]]:
    if isinstance(before, ChosenWindows):
        if after is not None:
            raise ValueError("An alarm holds both windows, so pass it without `after`.")
        missing = "keep" if missing == "error" else missing  # any gaps are those that it kept
        windows, checks = read_windows(before.before, before.after, missing, target)
        detail = "the monitor chose these rows for looking different, so the p-value is too small"
        return windows, [
            data_check("selection", False, f"{detail} and the size too large"),
            *checks,
        ]
    if after is None:
        raise ValueError("change_test needs two windows. To search a series, use detect_changes.")
    first = read_mixed_series(before, "before", min_rows=MIN_SEGMENT)
    table = _pooled(first, read_mixed_series(after, "after", min_rows=MIN_SEGMENT))
    if target is not None:
        choose(target, table.names, "target")
    earlier, later = (
        part[usable_rows(replace(table, values=part), name, min_rows=MIN_SEGMENT, missing=missing)]
        for name, part in zip(
            ("before", "after"), np.split(table.values, [len(first)]), strict=True
        )
    )
    for a, b in zip(earlier.T, later.T, strict=True):
        a[:], b[:] = as_stored(a, b), as_stored(b, a)
    values = np.vstack([earlier, later])
    signals, checks = Signals.learn(replace(table, values=values))
    flags = np.arange(len(values)) >= len(earlier)
    return Windows(signals, values[:, signals.used], flags), checks


def _pooled(first: Table, second: Table) -> Table:
    """Text is judged in both windows together, and their levels are shared."""
    if len(first.names) == len(second.names) == 1:  # two series pair up whatever their names
        second = replace(second, named=False)
    theirs = dict(zip(second.names, second.kinds, strict=True))
    kinds = tuple(  # a column with no values has no kind of its own
        "category" if theirs.get(name) in LABELLED and np.isnan(column).all() else kind
        for name, kind, column in zip(first.names, first.kinds, first.values.T, strict=True)
    )
    columns = with_new_levels(replace(Columns.unscaled(first), kinds=kinds), second)
    values = np.vstack([first.values, columns.match(second, "after")])
    return settle_columns(replace(first, values=values, kinds=kinds, levels=columns.levels), ())
