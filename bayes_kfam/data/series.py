"""Rows in time order: missing values, and the order and text of their labels."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_kfam._util.arguments import choose
from bayes_kfam._util.arrays import Array
from bayes_kfam.data.tables import Table, TableLike, as_pandas_or_numpy, read_table, refuse_rows


def read_series(
    data: TableLike, name: str, *, min_rows: int, missing: str
) -> tuple[Table, Array, int]:
    """The complete rows, their positions in `data`, and its length."""
    drop = choose(missing, ("error", "drop"), "missing") == "drop"
    table = read_table(data, name, min_rows=min_rows, allow_nan=drop)
    _check_order(table.index, name)
    if table.kinds.count("number") == len(table.kinds) - 1:  # a lone time column orders them too
        times = table.values[:, [kind != "number" for kind in table.kinds]].ravel()
        earlier = np.append(False, np.diff(times) < 0)
        refuse_rows(earlier, f"The time column of {name}", "date(s) that are not sorted")
    kept = np.flatnonzero(~np.isnan(table.values).any(axis=1))
    if len(kept) < min_rows:
        raise ValueError(f"{name} has {len(kept)} complete rows, and the minimum is {min_rows}.")
    return replace(table, values=table.values[kept], index=table.index[kept]), kept, len(table)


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
    if index.inferred_type not in ("datetime64", "datetime", "date", "period", "timedelta64"):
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
