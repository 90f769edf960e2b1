"""A user's series as the columns that are searched, with their times."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.search.clock import Clock
from bayes_kfam.change.signals import Signals, data_check
from bayes_kfam.change.steps import MIN_SEGMENT
from bayes_kfam.checks import Check
from bayes_kfam.data.series import read_series
from bayes_kfam.data.tables import TableLike, as_pandas_or_numpy

MIN_ROWS = 2 * MIN_SEGMENT + 2
_MOST_LEVELS = 20


@dataclass(frozen=True, eq=False)
class Series:
    """The complete rows. `categories` maps the name of a 0/1 column to its source and level."""

    values: Array
    names: tuple[str, ...]
    categories: dict[str, tuple[str, str]]
    index: pd.Index
    positions: Array
    clock: Clock
    checks: list[Check]

    @classmethod
    def read(cls, data: TableLike, name: str, missing: str) -> "Series":
        data, categories, left_out = _encode_categories(data)
        table, positions, _ = read_series(data, name, min_rows=MIN_ROWS, missing=missing)
        signals, checks = Signals.learn(table)
        stamps, dates = table.index, np.flatnonzero(np.array(table.kinds) != "number")
        if len(dates) == 1 and np.array_equal(stamps, positions):
            stamps = pd.to_datetime(table.values[:, dates[0]], unit="s")
        clock, values = Clock.of(stamps, positions, name), table.values[:, signals.used]
        return cls(
            values, signals.names, categories, table.index, positions, clock, left_out + checks
        )


def _encode_categories(
    given: TableLike,
) -> tuple[TableLike, dict[str, tuple[str, str]], list[Check]]:
    """A 0/1 column for each common level of each categorical column."""
    data = as_pandas_or_numpy(given)
    try:
        frame = pd.DataFrame(data)
    except (ValueError, TypeError):
        return given, {}, []  # the table's reader says what is wrong
    if not any(_is_categorical(column) for _, column in frame.items()):
        return given, {}, []
    named = isinstance(data, pd.DataFrame | dict) or getattr(data, "name", None) is not None
    parts, categories, checks = [], {}, []
    for label, column in frame.items():
        name = str(label) if named else f"x{label}"
        if not _is_categorical(column):
            parts.append(column.rename(name))
            continue
        counts = (
            column.astype(object)
            .value_counts(sort=False)
            .sort_values(ascending=False, kind="stable")
        )
        if len(counts) > column.count() / 2:
            detail = f"'{name}' is text that seldom repeats, and was left out"
            checks.append(data_check("text column", False, detail))
            continue
        for level in counts.index[: 1 if len(counts) == 2 else _MOST_LEVELS]:
            flag = column.isin([level]).astype(float).where(column.notna().to_numpy())
            parts.append(flag.rename(f"{name} = {level}"))
            categories[f"{name} = {level}"] = name, str(level)
    return (pd.concat(parts, axis=1), categories, checks) if parts else (given, {}, [])


def _is_categorical(column: pd.Series) -> bool:
    """Text that is mostly numbers is a damaged column of numbers, which the reader refuses."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if pd.api.types.infer_dtype(column, skipna=True) != "string":
        return False
    return bool(pd.to_numeric(column.dropna(), errors="coerce").notna().mean() < 0.5)
