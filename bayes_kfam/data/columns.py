"""The training columns, and the map of new tables onto them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, is_constant, spread
from bayes_kfam.checks import warn
from bayes_kfam.data.tables import Table
from bayes_kfam.storage.registry import stored


@stored("columns")
@dataclass(frozen=True, eq=False)
class Columns:
    """The training columns: their names, and the map (value − centre) / scale to model units."""

    names: tuple[str, ...]
    named: bool
    kinds: tuple[str, ...]
    centre: Array
    scale: Array
    constant: Array

    @classmethod
    def learn(cls, table: Table, *, standardize: bool = True, detector: bool = False) -> "Columns":
        """A constant column is ignored, except by a `detector`, to which any new value is far."""
        values = table.values
        constant = is_constant(values)
        if constant.any() and len(table) > 1:
            names = quoted(np.array(table.names, dtype=object)[constant])
            warn(f"Constant column(s) {names}: the data says nothing about other values there.")
        if standardize:
            centre = np.where(constant, values[0], values.mean(axis=0))
            unseen = np.where(centre == 0, 1e-15, 1e-12 * np.abs(centre)) if detector else np.inf
            scale = np.where(constant, unseen, spread(values))
        else:
            centre = np.where(np.array(table.kinds) == "number", 0.0, values.min(axis=0))
            scale = np.ones(len(centre))
        return cls(table.names, table.named, table.kinds, centre, scale, constant)

    @classmethod
    def unscaled(cls, table: Table) -> "Columns":
        """For matching other tables to this one, and nothing more."""
        zeros = np.zeros(len(table.names))
        return cls(table.names, table.named, table.kinds, zeros, zeros + 1, zeros > 0)

    def match(self, table: Table, name: str = "X") -> Array:
        """The table's values in the training order: by name where both sides have names."""
        order = list(range(len(self.names)))
        if self.named and table.named:
            missing = [label for label in self.names if label not in table.names]
            added = [label for label in table.names if label not in self.names]
            if missing or added:
                raise ValueError(
                    f"The columns of {name} differ from those expected. "
                    f"Missing: {quoted(missing) or 'none'}. Unexpected: {quoted(added) or 'none'}."
                )
            order = [table.names.index(label) for label in self.names]
        elif len(table.names) != len(order):
            raise ValueError(
                f"{name} has {len(table.names)} column(s), but {len(order)} are expected: "
                f"{quoted(self.names)}."
            )
        for label, expected, position in zip(self.names, self.kinds, order, strict=True):
            if table.kinds[position] != expected:
                raise ValueError(
                    f"Column {label!r} of {name} holds {table.kinds[position]}s, but {expected}s "
                    "are expected."
                )
        return table.values[:, order]

    def encode(self, table: Table, name: str = "X") -> Array:
        return np.ascontiguousarray((self.match(table, name) - self.centre) / self.scale)

    def decode(self, x: Array) -> Array:
        """Back to the data's units, with times in seconds since 1970."""
        return self.centre + x * np.where(np.isinf(self.scale), 0.0, self.scale)

    def to_frame(self, x: Array) -> pd.DataFrame:
        """Rows in model units as the user would write them."""
        frame = pd.DataFrame(self.decode(x), columns=list(self.names))
        for label, kind in zip(self.names, self.kinds, strict=True):
            if kind != "number":
                ticks = np.round(frame[label].to_numpy() * 1e6).astype("datetime64[us]")
                frame[label] = pd.to_datetime(ticks, utc=kind == "zoned time")
        return frame
