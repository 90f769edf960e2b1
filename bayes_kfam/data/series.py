"""Rows in time order: missing values, and the order and text of their labels."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_kfam._util.arguments import choose
from bayes_kfam._util.arrays import Array
from bayes_kfam.data.schema import MISSING
from bayes_kfam.data.tables import Table, TableLike, as_pandas_or_numpy, read_table, refuse_rows

_DATES = ("datetime64", "datetime", "date", "period", "timedelta64")


def read_series(
    data: TableLike, name: str, *, min_rows: int, missing: str
) -> tuple[Table, Array, int]:
    """The complete rows, their positions in `data`, and its length."""
    drop = choose(missing, ("error", "drop"), "missing") == "drop"
    table = read_table(data, name, min_rows=min_rows, allow_nan=drop)
    _check_times(table, name)
    kept = np.flatnonzero(~np.isnan(table.values).any(axis=1))
    if len(kept) < min_rows:
        raise ValueError(f"{name} has {len(kept)} complete rows, and the minimum is {min_rows}.")
    return replace(table, values=table.values[kept], index=table.index[kept]), kept, len(table)


def read_mixed_series(data: TableLike, name: str, *, min_rows: int) -> Table:
    """With its text and its gaps, which `usable_rows` deals with once the columns are settled."""
    table = read_table(data, name, min_rows=min_rows, allow_nan=True, text=True)
    _check_times(table, name)
    return table


def usable_rows(table: Table, name: str, *, min_rows: int, missing: str) -> Array:
    """The positions of the rows that `missing=` leaves."""
    gaps = np.isnan(table.values)
    gaps[:, [j for j, kind in enumerate(table.kinds) if kind == "identifier"]] = False
    if choose(missing, MISSING, "missing") == "error":
        remedy = "Pass missing='keep' to use such rows, or missing='drop' to leave them out."
        for j in np.flatnonzero(gaps.any(axis=0)):
            where = f"Column {table.names[j]!r} of {name}"
            refuse_rows(gaps[:, j], where, "missing value(s) (NaN)", remedy)
    kept = np.flatnonzero(~gaps.any(axis=1) | (missing == "keep"))
    if len(kept) < min_rows:
        raise ValueError(f"{name} has {len(kept)} complete rows, and the minimum is {min_rows}.")
    return kept


def times_of(table: Table) -> Array:
    """Seconds since 1970, from an index of dates or a lone time column. Empty with neither."""
    if table.index.inferred_type in _DATES and len(table):
        return read_table(table.index.rename("index")).values[:, 0]
    times = _time_column(table)
    return times[~np.isnan(times)]


def _time_column(table: Table) -> Array:
    timed = ["time" in kind for kind in table.kinds]
    return table.values[:, timed].ravel() if sum(timed) == 1 else np.empty(0)


def _check_times(table: Table, name: str) -> None:
    _check_order(table.index, name)
    earlier = np.append(False, np.diff(_time_column(table)) < 0)
    refuse_rows(earlier, f"The time column of {name}", "date(s) that are not sorted")


def as_batch(given: TableLike, names: tuple[str, ...]) -> TableLike:
    """Rows with these columns. One row may be a number, a flat list, a dict or a row of a frame."""
    rows = as_pandas_or_numpy(given)
    if isinstance(rows, dict) and all(np.ndim(value) == 0 for value in rows.values()):
        return {name: [value] for name, value in rows.items()}
    if isinstance(rows, pd.Series):
        if len(names) > 1 and rows is not given:  # no index of its own to name the columns
            return as_batch(rows.tolist(), names)
        is_row = len(names) > 1 or [str(label) for label in rows.index[:2]] == list(names)
        return rows.to_frame().T.infer_objects() if is_row and len(rows) else rows
    if rows is None or np.isscalar(rows) or getattr(rows, "ndim", 1) == 0:
        return [rows]
    if isinstance(rows, list | tuple | np.ndarray) and len(rows):
        if isinstance(rows[0], dict):
            return pd.DataFrame(rows).to_dict("list")
        if len(names) > 1 and np.ndim(rows[0]) == 0:
            return [list(rows)]
    return rows


def _check_order(index: pd.Index, name: str) -> None:
    if index.inferred_type not in _DATES:
        return
    refuse_rows(index.isna(), f"The index of {name}", "missing time(s)")
    if not index.is_monotonic_increasing:
        row = int(np.argmax(index[1:] < index[:-1])) + 1
        raise ValueError(
            f"The dates of {name} are not sorted: row {row} ({label_text(index[row])}) is earlier "
            f"than the row before it. Sort the rows by date."
        )


def label_text(label: object) -> str:
    if isinstance(label, pd.Timestamp) and label == label.normalize():
        return label.date().isoformat()
    return str(label)


def json_label(label: object) -> int | float | str:
    """A number stays a number, and any other label becomes text."""
    label = label.item() if isinstance(label, np.number) else label
    return label if isinstance(label, int | float) and np.isfinite(label) else label_text(label)
