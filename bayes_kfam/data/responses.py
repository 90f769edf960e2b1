"""The kinds of response: how y is checked, and held for a likelihood."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, Tensor, is_constant, spread
from bayes_kfam.checks import warn
from bayes_kfam.data.tables import TableLike, read_column, read_labels, refuse_rows
from bayes_kfam.storage.registry import stored


@stored("numbers")
@dataclass(frozen=True, eq=False)
class Numbers:
    """Held as (y − shift) / unit, whose standard deviation is `spread` where that matters."""

    name: str
    shift: float = 0.0
    unit: float = 1.0
    spread: float = 1.0

    @classmethod
    def learn(cls, name: str, y: TableLike, rows: int, standardize: bool) -> Self:
        return cls(name)

    def encode(self, y: TableLike, rows: int) -> Array:
        return (read_column(y, "y", rows) - self.shift) / self.unit

    def decode(self, y: Tensor) -> Tensor:
        return self.shift + self.unit * y


@stored("measurements")
class Measurements(Numbers):
    """Numbers with no natural origin or unit, which may be standardised."""

    @classmethod
    def learn(cls, name: str, y: TableLike, rows: int, standardize: bool) -> Self:
        values = read_column(y, "y", rows)
        sd = float(spread(values))
        if is_constant(values):
            warn(f"y is constant at {values[0]:g}: the data says nothing about its spread.")
            sd = 1e-6 * max(abs(values[0]), 1.0)
        return cls(name, float(values.mean()), sd) if standardize else cls(name, spread=sd)


@stored("robust_measurements")
class RobustMeasurements(Measurements):
    """Centred and scaled by their quartiles, which outliers do not move."""

    @classmethod
    def learn(cls, name: str, y: TableLike, rows: int, standardize: bool) -> Self:
        low, middle, high = np.quantile(read_column(y, "y", rows), [0.25, 0.5, 0.75]).tolist()
        if low == high:
            return super().learn(name, y, rows, standardize)
        sd = (high - low) / 1.35
        return cls(name, middle, sd) if standardize else cls(name, spread=sd)


@stored("amounts")
class Amounts(Numbers):
    def encode(self, y: TableLike, rows: int) -> Array:
        amounts = read_column(y, "y", rows)
        refuse_rows(amounts <= 0, "y", "value(s) of zero or less, which this family cannot produce")
        return amounts


@stored("counts")
class Counts(Numbers):
    def encode(self, y: TableLike, rows: int) -> Array:
        counts = read_column(y, "y", rows)
        bad = (counts < 0) | (counts != counts.round())
        refuse_rows(bad, "y", "negative or fractional count(s)")
        return counts

    def decode(self, y: Array) -> Array:
        return y.astype("int64")


@stored("labels")
@dataclass(frozen=True, eq=False)
class Labels:
    """Held, and shown to ArviZ, as positions in the sorted `classes`."""

    name: str
    classes: Array

    @classmethod
    def learn(cls, name: str, y: TableLike, rows: int, standardize: bool) -> Self:
        classes, counts = np.unique(read_labels(y, "y", rows), return_counts=True)
        if len(classes) == 1:
            only = classes.tolist()[0]
            raise ValueError(f"y has only one class, {only!r}. At least two are needed.")
        if classes.dtype.kind == "f" and len(classes) > 2 and (classes != classes.round()).any():
            raise ValueError("y looks continuous, but this family needs class labels.")
        if (counts == 1).any():
            warn(f"Class(es) {quoted(classes[counts == 1].tolist())} have only one member.")
        return cls(name, classes)

    def encode(self, y: TableLike, rows: int) -> Array:
        labels, classes = read_labels(y, "y", rows).tolist(), self.classes.tolist()
        code_of = {label: code for code, label in enumerate(classes)}
        codes = np.array([code_of.get(label, -1) for label in labels])
        if (codes < 0).any():
            row = int(np.argmax(codes < 0))
            raise ValueError(
                f"y has the label {labels[row]!r} at row {row}, which is not among the training "
                f"classes {quoted(classes)}."
            )
        return codes

    def decode(self, y: Array) -> Array:
        return y


type Response = Numbers | Labels
