"""The kinds of response, which check y and convert it for a likelihood.

Each has three methods. `learn` takes its settings from the training y. `encode` checks any y and
gives it in model units, and `decode` gives those values as ArviZ is to hold them.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, Tensor, is_constant, spread
from bayes_kfam.checks import warn
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.tables import (
    Table,
    TableLike,
    as_frame,
    label_order,
    read_column,
    read_labels,
    read_table,
    refuse_rows,
)
from bayes_kfam.data.weights import expanded
from bayes_kfam.storage.registry import stored

#: The most ordered classes. Each has a hyperparameter.
_MOST_RANKS = 30


@stored("numbers")
@dataclass(frozen=True, eq=False)
class Numbers:
    """A numeric response, held as (y − shift) / unit.

    `spread` is its standard deviation in those units, for a family that scales its priors by that.
    """

    name: str
    shift: float = 0.0
    unit: float = 1.0
    spread: float = 1.0

    @classmethod
    def learn(
        cls, name: str, y: TableLike, rows: int, standardize: bool, weights: Array | None
    ) -> Self:
        return cls(name)

    def encode(self, y: TableLike, rows: int) -> Array:
        return (read_column(y, "y", rows) - self.shift) / self.unit

    def decode(self, y: Tensor) -> Tensor:
        return self.shift + self.unit * y


@stored("measurements")
class Measurements(Numbers):
    """Numbers with no natural origin or unit, which may be standardised."""

    @classmethod
    def learn(
        cls, name: str, y: TableLike, rows: int, standardize: bool, weights: Array | None
    ) -> Self:
        values = read_column(y, "y", rows)
        sd = float(spread(values, weights))
        if is_constant(values):
            warn(f"y is constant at {values[0]:g}: the data says nothing about its spread.")
            sd = 1e-6 * max(abs(values[0]), 1.0)
        mean = float(np.average(values, weights=weights))
        return cls(name, mean, sd) if standardize else cls(name, spread=sd)


@stored("robust_measurements")
class RobustMeasurements(Measurements):
    """Measurements that are centred and scaled by their quartiles, which outliers do not move."""

    @classmethod
    def learn(
        cls, name: str, y: TableLike, rows: int, standardize: bool, weights: Array | None
    ) -> Self:
        values = expanded(read_column(y, "y", rows), weights)
        low, middle, high = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
        if low == high:
            return super().learn(name, y, rows, standardize, weights)
        sd = (high - low) / 1.35
        return cls(name, middle, sd) if standardize else cls(name, spread=sd)


@stored("amounts")
class Amounts(Numbers):
    """Positive numbers, which keep their units."""

    def encode(self, y: TableLike, rows: int) -> Array:
        amounts = read_column(y, "y", rows)
        fault = "value(s) of zero or less, which this family cannot produce"
        refuse_rows(amounts <= 0, "y", fault, _family_for(amounts))
        return amounts


@stored("amounts_with_zeros")
class AmountsWithZeros(Numbers):
    """Numbers from zero up, which keep their units."""

    def encode(self, y: TableLike, rows: int) -> Array:
        amounts = read_column(y, "y", rows)
        refuse_rows(amounts < 0, "y", "negative value(s)", _family_for(amounts))
        return amounts


@stored("proportions")
class Proportions(Numbers):
    """Numbers strictly between 0 and 1."""

    def encode(self, y: TableLike, rows: int) -> Array:
        shares = read_column(y, "y", rows)
        remedy = _family_for(shares)
        if np.isin(shares, [0, 1]).all():
            remedy = "Use the bernoulli family."
        elif shares.min() >= 0 and shares.max() == 1:
            remedy = "Use the binomial family, with the successes as y and their `trials`."
        elif shares.min() > 0 and shares.max() < 100:
            remedy = f"Divide percentages by 100. {remedy}"
        fault = "value(s) that are not strictly between 0 and 1"
        refuse_rows((shares <= 0) | (shares >= 1), "y", fault, remedy)
        return shares


def _family_for(y: Array) -> str:
    """A sentence that names a family which can take these numbers."""
    if y.min() < 0:
        return "Use the normal family for numbers of any sign."
    if (y == y.round()).all():
        return "Use the negative_binomial family for counts."
    if y.min() == 0:
        return "Use the hurdle_gamma family for amounts with zeros."
    if y.max() < 1:
        return "Use the beta family for proportions."
    return "Use the gamma family for positive amounts."


@stored("counts")
class Counts(Numbers):
    """Whole numbers from zero up."""

    def encode(self, y: TableLike, rows: int) -> Array:
        counts = read_column(y, "y", rows)
        bad = (counts < 0) | (counts != counts.round())
        refuse_rows(bad, "y", "negative or fractional count(s)", _family_for(counts))
        return counts

    def decode(self, y: Array) -> Array:
        return y.astype("int64")


@stored("labels")
@dataclass(frozen=True, eq=False)
class Labels:
    """Class labels, held as positions in `classes`, which are sorted or in their declared order.

    ArviZ gets those positions too.
    """

    name: str
    classes: Array

    @classmethod
    def learn(
        cls, name: str, y: TableLike, rows: int, standardize: bool, weights: Array | None
    ) -> Self:
        classes, codes = np.unique(read_labels(y, "y", rows), return_inverse=True)
        counts = np.bincount(codes, None if weights is None else np.ceil(weights))
        if (declared := label_order(y, "y")) is not None:
            order = np.argsort(
                pd.Index(read_labels(declared, "y", len(declared))).get_indexer(classes)
            )
            classes, counts = classes[order], counts[order]
        if len(classes) == 1:
            only = classes.tolist()[0]
            raise ValueError(f"y has only one class, {only!r}. At least two are needed.")
        if classes.dtype.kind == "f" and len(classes) > 2 and (classes != classes.round()).any():
            raise ValueError(
                f"y looks continuous, but this family needs class labels. {_family_for(classes)}"
            )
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


@stored("ranks")
class Ranks(Labels):
    """Labels whose order means something, and so must be known."""

    @classmethod
    def learn(
        cls, name: str, y: TableLike, rows: int, standardize: bool, weights: Array | None
    ) -> Self:
        learned = super().learn(name, y, rows, standardize, weights)
        classes = learned.classes.tolist()
        if label_order(y, "y") is None and isinstance(classes[0], str):
            raise ValueError(
                f"The labels of y, {quoted(classes[:10])}, have no order. Make y an ordered "
                "categorical, or use the categorical family."
            )
        if len(classes) > _MOST_RANKS:
            raise ValueError(
                f"y has {len(classes)} classes, and the limit is {_MOST_RANKS}. Merge some, or use "
                "the normal family."
            )
        return learned


@stored("path_labels")
class PathLabels(Labels):
    """Labels along sequences, where a missing one is held as −1."""

    @classmethod
    def learn(
        cls, name: str, y: TableLike, rows: int, standardize: bool, weights: Array | None
    ) -> Self:
        known = pd.Series(y).dropna()
        if not len(known):
            raise ValueError("y has no labels: every position is missing.")
        return super().learn(name, known, len(known), standardize, None)

    def encode(self, y: TableLike, rows: int) -> Array:
        unlabelled = pd.isna(labels := np.asarray(y, dtype=object))
        codes = super().encode(np.where(unlabelled, self.classes.astype(object)[:1], labels), rows)
        return np.where(unlabelled, -1, codes)


@stored("label_sets")
@dataclass(frozen=True, eq=False)
class LabelSets:
    """Several yes/no labels for each row, held as 0 and 1."""

    name: str
    labels: Columns

    @classmethod
    def learn(
        cls, name: str, y: TableLike, rows: int, standardize: bool, weights: Array | None
    ) -> Self:
        table = _read_label_sets(y, rows)
        if len(table.names) < 2:
            raise ValueError(
                "y needs one column for each of two or more labels. For one label, use the "
                "bernoulli family."
            )
        if (constant := is_constant(table.values)).any():
            names = quoted(np.array(table.names, dtype=object)[constant])
            warn(f"Label(s) {names} are the same in every row, so little is learned of them.")
        return cls("y", Columns.unscaled(table))

    def encode(self, y: TableLike, rows: int) -> Array:
        return self.labels.match(_read_label_sets(y, rows), "y").astype(int)

    def decode(self, y: Array) -> Array:
        return y


def _read_label_sets(y: TableLike, rows: int) -> Table:
    """A table of 0 and 1 with so many rows, or an error that names the label and the row."""
    frame, named = as_frame(y, "y")
    if len(frame) != rows:
        raise ValueError(f"y has {len(frame)} rows, but X has {rows}.")
    frame = frame if named else frame.add_prefix("y")
    for name, column in frame.items():
        where = f"Label {name!r}"
        refuse_rows(column.isna().to_numpy(), where, "missing value(s)")
        odd = ~column.astype(object).isin([0, 1]).to_numpy()
        if odd.any():
            fault = f"value(s) that are not binary, such as {column[odd].tolist()[0]!r}"
            remedy = "Labels must be 0 and 1, or False and True. For text, pass Y == 'yes'."
            refuse_rows(odd, where, fault, remedy)
    return replace(read_table(frame.astype(float), "y"), named=named)


type Response = Numbers | Labels | LabelSets
