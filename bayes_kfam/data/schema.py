"""What a model learns of its training data's form, and the encoding of any data in that form."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayes_kfam._util.arrays import Array, Coords
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.observations import Data, SequenceData
from bayes_kfam.data.responses import Labels, Response
from bayes_kfam.data.sequences import as_sequences, read_paths, read_sequences
from bayes_kfam.data.tables import (
    Table,
    TableLike,
    as_pandas_or_numpy,
    check_same_order,
    read_positive,
    read_table,
)
from bayes_kfam.storage.registry import stored

type RowValues = TableLike | None


@dataclass(frozen=True)
class Reader:
    """What a family takes: a kind of response or none, and per-row arguments such as weights.

    `columns` replaces the usual scaling of X.
    """

    response: type[Response] | None
    row_arguments: tuple[str, ...] = ("weights",)
    sequences: bool = False
    columns: Callable[[Table, bool], Columns] | None = None

    def learn(self, family: str, X: TableLike, y: RowValues, standardize: bool) -> "Schema":
        name = getattr(y, "name", None)
        name = "y" if name is None or name == "" else str(name)
        _check_response(family, self.response is not None, y)
        table, y, _ = _read(X, y, self.sequences, min_rows=2)
        if self.columns:
            columns = self.columns(table, standardize)
        else:
            columns = Columns.learn(table, standardize=standardize, detector=y is None)
        response = None
        if self.response and y is not None:
            response = self.response.learn(name, y, len(table), standardize)
        return Schema(family, columns, response, self.row_arguments, self.sequences)


@stored("schema")
@dataclass(frozen=True, eq=False)
class Schema:
    """The training data's columns and response. `family` names the model in messages."""

    family: str
    columns: Columns
    response: Response | None
    row_arguments: tuple[str, ...]
    sequences: bool

    @property
    def conditional(self) -> bool:
        return self.response is not None

    @property
    def response_name(self) -> str:
        return self.response.name if self.response else "x"

    @property
    def has_classes(self) -> bool:
        return isinstance(self.response, Labels)

    @property
    def classes(self) -> Array:
        assert isinstance(self.response, Labels)
        return self.response.classes

    @property
    def class_coords(self) -> Coords:
        return {"class": self.classes} if self.has_classes else {}

    def check_response(self, y: RowValues) -> None:
        _check_response(self.family, self.conditional, y)

    def encode(self, X: TableLike, y: RowValues = None, **rows: RowValues) -> Data:
        table, joined, lengths = _read(X, y, self.sequences)
        given = {name: value for name, value in rows.items() if value is not None}
        for name, value in ({"y": y} | given).items():
            check_same_order(X, value, name)
        count, fields = len(table if lengths is None else lengths), {}
        for name, value in given.items():
            if name not in self.row_arguments:
                raise ValueError(f"The {self.family} family takes no {name}.")
            if self.sequences and np.shape(as_pandas_or_numpy(value))[:1] not in ((), (count,)):
                raise ValueError(f"{name} needs one number for each of the {count} sequences.")
            fields[name] = read_positive(value, name, count)
        x = self.columns.encode(table)
        if self.response and joined is not None:
            fields["y"] = self.response.encode(joined, len(table))
        if lengths is None:
            return Data(x, **fields)
        return SequenceData(x, **fields, lengths=lengths, longest=int(lengths.max()))

    def observed(self, data: Data) -> tuple[str, Array, Coords]:
        """The observed variable's name, its values, and its dimensions after "obs"."""
        if isinstance(data, SequenceData):
            padded = data.layout.padded(data.y, data.longest, -1)
            return "y", padded, {"position": np.arange(data.longest)}
        if self.response:
            return "y", self.response.decode(data.y), {}
        return "x", self.columns.decode(data.x), {"column": list(self.columns.names)}

    def constants(self, data: Data) -> dict[str, Array]:
        """What the model conditions on, by name, with one entry or row for each observation."""
        given = {"row_weight": data.weights, "exposure": data.exposure}
        if isinstance(data, SequenceData):
            given = {"length": data.lengths} | given
        elif self.conditional:
            given = {"x": self.columns.decode(data.x)} | given
        return {name: values for name, values in given.items() if values is not None}


def _read(
    X: TableLike, y: RowValues, sequences: bool, min_rows: int = 1
) -> tuple[Table, RowValues, Array | None]:
    """The rows and y, with any sequences laid end to end, and those sequences' lengths."""
    if not sequences:
        return read_table(X, min_rows=min_rows), y, None
    listed = as_sequences(X, "X")
    table, lengths = read_sequences(listed)
    return table, None if y is None else read_paths(y, listed, lengths), lengths


def _check_response(family: str, needed: bool, y: RowValues) -> None:
    if needed and y is None:
        raise ValueError(f"The {family} family needs a response y.")
    if not needed and y is not None:
        raise ValueError(f"The {family} family models X alone, and takes no y.")
