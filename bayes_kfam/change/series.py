"""Rows in time order: missing values, dates, columns that only tell the time, and scaling."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_kfam.arrays import Array
from bayes_kfam.checks import Check
from bayes_kfam.inputs import (
    Columns,
    Table,
    choose,
    is_constant,
    quoted,
    read_table,
    refuse_rows,
    spread,
)
from bayes_kfam.storage import stored


def read_series(data: Any, name: str, *, min_rows: int, missing: str) -> tuple[Table, Array, int]:
    """The complete rows, their positions in `data`, and its length."""
    drop = choose(missing, ("error", "drop"), "missing") == "drop"
    table = read_table(data, name, min_rows=min_rows, allow_nan=drop)
    _check_order(table.index, name)
    if (
        table.kinds.count("number") == len(table.kinds) - 1
    ):  # a lone column of times orders them too
        times = table.values[:, [kind != "number" for kind in table.kinds]].ravel()
        earlier = np.append(False, np.diff(times) < 0)
        refuse_rows(earlier, f"The time column of {name}", "date(s) that are not sorted")
    kept = np.flatnonzero(~np.isnan(table.values).any(axis=1))
    if len(kept) < min_rows:
        raise ValueError(f"{name} has {len(kept)} complete rows, and the minimum is {min_rows}.")
    return replace(table, values=table.values[kept], index=table.index[kept]), kept, len(table)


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


def label_text(label: Any) -> str:
    if isinstance(label, pd.Timestamp) and label == label.normalize():
        return label.date().isoformat()
    return str(label)


def json_label(label: Any) -> Any:
    """A number stays a number, and any other label becomes text."""
    label = label.item() if isinstance(label, np.number) else label
    return label if isinstance(label, int | float) and np.isfinite(label) else label_text(label)


def data_check(name: str, passed: bool, detail: str) -> Check:
    return Check(name, passed, detail, convergence=False)


@stored("signals")
@dataclass(frozen=True, eq=False)
class Signals:
    """The user's columns, of which those at `used` are tested."""

    columns: Columns
    used: Array

    @classmethod
    def learn(cls, table: Table, *, keep_constant: bool = False) -> tuple["Signals", list[Check]]:
        """Leave out columns that tell the time or never vary, unless nothing else is left."""
        names = np.array(table.names, dtype=object)
        clocks = np.array(table.kinds) != "number"
        if clocks.all():
            raise ValueError(f"There is nothing to test: {quoted(names)} holds only times.")
        counters = np.array([_counts_time(column) for column in table.values.T])
        if not (clocks | counters).all():
            clocks |= counters
        constant = is_constant(table.values) & ~clocks
        checks = []
        if clocks.any():
            detail = f"{_listed(names[clocks])} only tells the time and was left out"
            checks.append(data_check("time column", False, f"{detail}; make it the index"))
        if constant.any():
            detail = f"{_listed(names[constant])} never varies"
            checks.append(data_check("constant column", False, detail))
        unused = clocks if keep_constant or (clocks | constant).all() else clocks | constant
        centre, scale = robust_scaling(table.values)
        columns = Columns(table.names, table.named, table.kinds, centre, scale, constant)
        return cls(columns, np.flatnonzero(~unused)), checks

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.columns.names[position] for position in self.used)

    def select(self, table: Table, name: str) -> Array:
        """The tested columns, in the data's units. The others may be absent."""
        if table.named and set(table.names) == set(self.names) and set(table.kinds) == {"number"}:
            return table.values[:, [table.names.index(label) for label in self.names]]
        return self.columns.match(table, name)[:, self.used]

    def scale(self, values: Array) -> Array:
        """Selected values in model units, capped where squares would overflow."""
        centre, scale = self.columns.centre[self.used], self.columns.scale[self.used]
        return np.clip((values - centre) / scale, -1e100, 1e100)


def _listed(names: Array) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _counts_time(column: Array) -> bool:
    """Whether it only goes one way, mostly by the same amount."""
    steps = np.diff(column)
    usual = np.median(steps)
    same = np.abs(steps - usual) <= 1e-3 * abs(usual)
    return bool((np.sign(steps) * usual > 0).all() and same.mean() > 0.5)


def robust_scaling(values: Array) -> tuple[Array, Array]:
    """Medians, and standard deviations that a spike cannot inflate; infinite where constant."""
    centre = np.median(values, axis=0)
    scale = np.full(len(centre), np.inf)
    for j in np.flatnonzero(~is_constant(values)):
        deviations = values[:, j] - centre[j]
        limit = 2 * np.quantile(np.abs(deviations[deviations != 0]), 0.9, method="lower")
        scale[j] = spread(np.clip(deviations, -limit, limit)[:, None])[0]
    return centre, scale


def tame(x: Array) -> Array:
    """Compress scaled values beyond ±4. The map is one-to-one, so density ratios are unchanged."""
    inside = np.clip(x, -4, 4)
    return inside + np.sign(x) * np.log1p(np.abs(x - inside))


def standardise(values: Array) -> Array:
    """What a kernel should see."""
    centre, scale = robust_scaling(values)
    return tame((values - centre) / scale)
