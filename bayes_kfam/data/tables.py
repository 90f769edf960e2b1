"""The one place where users' data is checked, named and scaled."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy import sparse

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import warn
from bayes_kfam.storage.registry import stored

_NUMBER_TYPES = {"floating", "integer", "mixed-integer-float", "boolean", "decimal", "empty"}

#: What users may pass as rows or as a column.
type TableLike = pd.DataFrame | pd.Series | ArrayLike


@stored("table")
@dataclass(frozen=True, eq=False)
class Table:
    """Checked data as floats, with times in seconds since 1970.

    `named` is false where the column names were made up. Each of `kinds` is "number", "time" or
    "zoned time".
    """

    values: Array
    names: tuple[str, ...]
    named: bool
    kinds: tuple[str, ...]
    index: pd.Index

    def __len__(self) -> int:
        return len(self.values)


def read_table(data: Any, name: str = "X", *, min_rows: int = 1, allow_nan: bool = False) -> Table:
    """Check a frame, series, array or list. One dimension is read as one column."""
    frame, named = _as_frame(data, name)
    if len(frame) < min_rows:
        raise ValueError(f"{name} has {len(frame)} rows, and the minimum is {min_rows}.")
    if frame.shape[1] == 0:
        raise ValueError(f"{name} has no columns.")
    names = tuple(str(label) if named else f"x{label}" for label in frame.columns)
    if len(set(names)) < len(names):
        repeated = sorted({label for label in names if names.count(label) > 1})
        raise ValueError(f"{name} has more than one column named {quoted(repeated)}.")
    values, kinds = np.empty(frame.shape), []
    for position, (_, column) in enumerate(frame.items()):
        where = f"Column {names[position]!r} of {name}" if named or len(names) > 1 else name
        values[:, position], kind = _as_numbers(column, where)
        kinds.append(kind)
        bad = np.isinf(values[:, position]) if allow_nan else ~np.isfinite(values[:, position])
        fault = (
            "missing or infinite value(s) (NaN or inf)" if kind == "number" else "missing time(s)"
        )
        refuse_rows(bad, where, fault)
    return Table(values, names, named, tuple(kinds), frame.index)


def _as_frame(data: Any, name: str) -> tuple[pd.DataFrame, bool]:
    if sparse.issparse(data):
        raise ValueError(f"{name} is sparse. Pass a dense array, such as {name}.toarray().")
    if isinstance(data, xr.DataArray):
        data = data.to_pandas()
    if isinstance(data, pd.Series | pd.Index):
        return pd.Series(data).to_frame(), data.name is not None
    if isinstance(data, pd.DataFrame):
        return data, True
    if isinstance(data, dict) or hasattr(data, "columns"):
        return pd.DataFrame({label: data[label] for label in getattr(data, "columns", data)}), True
    if isinstance(data, pd.api.extensions.ExtensionArray):
        return pd.DataFrame({0: data}), False
    try:
        dimensions = np.ndim(data)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length.") from error
    if dimensions not in (1, 2):
        raise ValueError(
            f"{name} must be a column or a table of rows and columns, but it has {dimensions} "
            "dimensions."
        )
    return pd.DataFrame(data if isinstance(data, list | tuple) else np.asanyarray(data)), False


def _as_numbers(column: pd.Series, where: str) -> tuple[Array, str]:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy(), "number"
    content = pd.api.types.infer_dtype(column, skipna=True)
    if content in _NUMBER_TYPES:
        return column.to_numpy(dtype=float, na_value=np.nan), "number"
    if content in ("timedelta", "timedelta64"):
        return pd.to_timedelta(column).dt.total_seconds().to_numpy(), "number"
    if content in ("datetime", "datetime64", "date", "period"):
        if content == "period":
            column = pd.Series(pd.PeriodIndex(column).to_timestamp())
        zoned = any(getattr(time, "tzinfo", None) for time in column.dropna().iloc[:1])
        epoch = pd.Timestamp(0, unit="s", tz="UTC")
        seconds = (pd.to_datetime(column, utc=True) - epoch) / np.timedelta64(1, "s")
        return seconds.to_numpy(), "zoned time" if zoned else "time"
    if content == "complex":
        raise ValueError(f"{where} holds complex numbers. Complex data not supported.")
    example = next((item for item in column if not isinstance(item, Real)), column.iloc[0])
    raise ValueError(
        f"{where} holds text or categories, such as {example!r}. Convert it to numbers or dates, "
        "or give it a one-hot encoding (pandas.get_dummies)."
    )


def refuse_rows(bad: Array, where: str, fault: str) -> None:
    if bad.any():
        raise ValueError(f"{where} has {bad.sum()} {fault}, first at row {bad.argmax()}.")


def read_column(data: Any, name: str, rows: int) -> Array:
    """One finite number for each of `rows` rows."""
    table = read_table(_required(data, name), name)
    _check_one_column(table.values.shape, name, rows)
    if table.kinds[0] != "number":
        raise ValueError(f"{name} holds times. Convert it to numbers.")
    return table.values[:, 0]


def read_positive(data: Any, name: str, rows: int) -> Array:
    """A positive number for each row; one number serves for all."""
    values = read_column(np.full(rows, data) if np.ndim(data) == 0 else data, name, rows)
    refuse_rows(values <= 0, name, "value(s) of zero or less")
    return values


def read_labels(data: Any, name: str, rows: int) -> Array:
    """One class label for each row, in the labels' own type."""
    frame, _ = _as_frame(_required(data, name), name)
    _check_one_column(frame.shape, name, rows)
    column = frame.iloc[:, 0]
    missing = column.isna() | column.astype(object).isin([np.inf, -np.inf])
    refuse_rows(missing.to_numpy(), name, "missing or infinite label(s) (NaN or inf)")
    labels = column.tolist()
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError(f"{name} mixes text labels with others. Give them all one type.")
    array = np.array(labels)
    return array.astype(str) if array.dtype == object else array


def _required(data: Any, name: str) -> Any:
    if data is None:
        raise ValueError(f"This family needs {name}, but none was given.")
    return data


def _check_one_column(shape: tuple[int, ...], name: str, rows: int) -> None:
    if shape[0] != rows:
        raise ValueError(f"{name} has {shape[0]} rows, but X has {rows}.")
    if shape[1] != 1:
        raise ValueError(f"{name} must be one column, but it has {shape[1]}.")


def check_same_order(X: Any, column: Any, name: str) -> None:
    """Rows are paired by position, so the same index in another order is surely a slip."""
    if not all(isinstance(data, pd.DataFrame | pd.Series) for data in (X, column)):
        return
    if len(X) == len(column) and not X.index.equals(column.index):
        renumbered = any(data.index.equals(pd.RangeIndex(len(X))) for data in (X, column))
        if X.index.isin(column.index).all():
            remedy = f"Align them, or pass {name}.to_numpy() to pair rows by position."
            message = f"X and {name} have the same index in different orders. {remedy}"
            if not renumbered:
                raise ValueError(message)
            warn(message)
