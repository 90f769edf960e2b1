"""The form of a model's training data, and the encoding of any data in that form.

A family declares what it takes in a `Reader`, and a model gives its options in a `Reading`. From
those and the training data comes a `Schema`, which is saved with the fit and encodes all new rows.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bayes_kfam._util.arguments import choose
from bayes_kfam._util.arrays import Array, Coords
from bayes_kfam.checks import warn
from bayes_kfam.data.categories import settle_columns, without_unused_levels
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.observations import Data, SequenceData
from bayes_kfam.data.responses import Labels, Measurements, Response
from bayes_kfam.data.sequences import as_sequences, read_paths, read_sequences
from bayes_kfam.data.tables import (
    Table,
    TableLike,
    as_frame,
    as_pandas_or_numpy,
    check_same_order,
    read_column,
    read_positive,
    read_table,
    refuse_rows,
)
from bayes_kfam.data.weights import are_whole
from bayes_kfam.storage.registry import stored

type RowValues = TableLike | None

MISSING = ("error", "drop", "keep")
_TAKEN_BY = {"censored": "The weibull, gamma and normal families do."}
_REMEDY = "Pass missing='keep' to use such rows, or missing='drop' to leave them out."


@dataclass(frozen=True)
class Reading:
    """A model's options for reading its training data.

    `groups` maps the columns' names to the positions of those that a `Group` kernel uses.
    """

    standardize: bool = True
    missing: str = "error"
    groups: Callable[[tuple[str, ...]], Collection[int]] = lambda names: ()
    #: Whether a family may model a column on an asinh scale.
    warp: bool = True


@dataclass(frozen=True)
class Reader:
    """The form of the data that a family takes.

    Attributes
    ----------
    response
        The kind of y, or None if the family models X alone.
    row_arguments
        The arguments that may come with each row, such as "weights" and "exposure".
    sequences
        Whether X and y are lists of sequences.
    columns
        A function that learns the columns, in place of the usual scaling.
    mixed
        Whether X may have categories and missing values.
    """

    response: type[Response] | None
    row_arguments: tuple[str, ...] = ("weights",)
    sequences: bool = False
    columns: Callable[[Table, bool, Array | None], Columns] | None = None
    mixed: bool = True

    def learn(
        self,
        family: str,
        X: TableLike,
        y: RowValues,
        reading: Reading,
        rows: Mapping[str, RowValues],
    ) -> tuple["Schema", Data]:
        """The schema of some training data, and that data in model units.

        `family` is the name for messages, and `rows` holds the per-row arguments by name.
        """
        name, missing = getattr(y, "name", None), choose(reading.missing, MISSING, "missing")
        name = "y" if name is None or name == "" else str(name)
        _check_response(family, self.response is not None, y)
        if (missing == "keep" and not self.mixed) or (missing != "error" and self.sequences):
            remedy = "Fill them in." if self.sequences else "Use missing='drop'."
            raise ValueError(f"The {family} family has no model of missing values. {remedy}")
        given = _checked(X, {"y": y, **rows})
        table, given, lengths = _read(X, given, self.sequences, 2, self.mixed)
        kept = np.ones(len(table), bool)
        if lengths is None:
            table = settle_columns(table, reading.groups(table.names), _copies(given, len(table)))
            if missing == "drop":
                table, given, kept = _complete_rows(table, given)
            _refuse_gaps(table, missing, _REMEDY if self.mixed else "Pass missing='drop'.")
        weights = None
        if "weights" in given and "weights" in self.row_arguments:
            weights = _read_row_values(given["weights"], "weights", len(table), lengths)
            weights = weights if lengths is None else weights.repeat(lengths)
        if self.columns:
            columns = self.columns(table, reading.standardize, weights)
        else:
            columns = Columns.learn(
                table, standardize=reading.standardize, detector=y is None, weights=weights
            )
        response = None
        if self.response:
            values = given["y"]
            if "offset" in given and issubclass(self.response, Measurements):  # θ has the rest
                offset = _read_row_values(given["offset"], "offset", len(table), lengths)
                values = read_column(values, "y", len(table)) - offset
            response = self.response.learn(name, values, len(table), reading.standardize, weights)
        dropped = np.flatnonzero(~kept).tolist()
        settings = self.row_arguments, self.sequences, missing, len(dropped), tuple(dropped)
        schema = Schema(family, columns, response, *settings)
        data = schema.assemble(columns.encode(table), given, lengths)
        if data.censored is not None and data.censored.all():
            raise ValueError(
                "Every row is censored, so nothing bounds y from above. `censored` is true where y "
                "is only a lower bound."
            )
        return schema, data


@stored("schema")
@dataclass(frozen=True, eq=False)
class Schema:
    """The training data's columns and response. `family` names the model in messages."""

    family: str
    columns: Columns
    response: Response | None
    row_arguments: tuple[str, ...]
    sequences: bool
    missing: str = "error"
    #: How many training rows were left out for their missing values.
    dropped: int = 0
    #: Their positions in X, which the files of version 0.1 do not hold.
    dropped_rows: tuple[int, ...] = ()

    @property
    def conditional(self) -> bool:
        """Whether the model is of y given X, and not of X alone."""
        return self.response is not None

    @property
    def response_name(self) -> str:
        """The name of what is modelled."""
        return self.response.name if self.response else "x"

    @property
    def has_classes(self) -> bool:
        """Whether the response is a class."""
        return isinstance(self.response, Labels)

    @property
    def classes(self) -> Array:
        """The class labels, in the order of their codes."""
        assert isinstance(self.response, Labels)
        return self.response.classes

    @property
    def class_coords(self) -> Coords:
        """The dimension of the classes with its labels, if there is one."""
        return {"class": self.classes} if self.has_classes else {}

    def check_response(self, y: RowValues) -> None:
        """Refuse a y that is absent where it is needed, or given where it is not."""
        _check_response(self.family, self.conditional, y)

    def encode(self, X: TableLike, y: RowValues = None, **rows: RowValues) -> Data:
        """New rows in model units. Missing values are treated as they were in training."""
        table, given, lengths = _read(X, _checked(X, {"y": y, **rows}), self.sequences)
        x = self.columns.encode(table)
        gaps = np.isnan(x)
        if not gaps.any():
            return self.assemble(x, given, lengths)
        if self.missing == "keep":  # a missing level that training never saw is a new one
            return self.assemble(
                np.where(gaps & (self.columns.categories > 0), -0.5, x), given, None
            )
        matched = replace(table, values=x, names=self.columns.names, kinds=self.columns.kinds)
        _refuse_gaps(matched, self.missing, "Fill them in, or fit with missing='keep'.")
        warn(
            f"{gaps.any(axis=1).sum()} row(s) of X have missing values, and the fit dropped such "
            "rows, so their results are missing too. Fit with missing='keep' to predict them."
        )
        return replace(self.assemble(np.nan_to_num(x), given, None), incomplete=gaps.any(axis=1))

    def complete(self, X: TableLike) -> Array:
        """Whether each new row has a value in every column that the model uses."""
        return ~np.isnan(self.columns.encode(_read(X, {}, self.sequences)[0])).any(axis=1)

    def assemble(self, x: Array, given: Mapping[str, TableLike], lengths: Array | None) -> Data:
        """The data, from encoded inputs and from y and the per-row arguments as they were given."""
        fields: dict[str, Array] = {}
        for name, value in given.items():
            if name == "y":
                fields |= {"y": self.response.encode(value, len(x))} if self.response else {}
                continue
            if name not in self.row_arguments:
                raise ValueError(
                    f"The {self.family} family takes no {name}. {_TAKEN_BY.get(name, '')}".strip()
                )
            fields[name] = _read_row_values(value, name, len(x), lengths)
        if "censored" in fields and not fields["censored"].any():
            del fields["censored"]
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
        given = {"row_weight": data.weights, "exposure": data.exposure, "trials": data.trials}
        given |= {
            "offset": data.offset,
            "censored": None if data.censored is None else 1 * data.censored,
        }
        if isinstance(data, SequenceData):
            given = {"length": data.lengths} | given
        elif self.conditional:
            given = {"x": self.columns.decode(data.x)} | given
        return {name: values for name, values in given.items() if values is not None}


type _Given = dict[str, TableLike]


def _checked(X: TableLike, named: Mapping[str, RowValues]) -> _Given:
    """The arguments that are not None, once their indexes are known to pair up with those of X."""
    given = {name: value for name, value in named.items() if value is not None}
    check_same_order({"X": X} | given)
    return given


def _read(
    X: TableLike, given: _Given, sequences: bool, min_rows: int = 1, text: bool = True
) -> tuple[Table, _Given, Array | None]:
    """The rows and y, with any sequences laid end to end, and those sequences' lengths."""
    if not sequences:
        return read_table(X, min_rows=min_rows, allow_nan=True, text=text), given, None
    listed = as_sequences(X, "X")
    table, lengths = read_sequences(listed)
    if "y" in given:
        given = given | {"y": read_paths(given["y"], listed, lengths)}
    return table, given, lengths


def _read_row_values(value: TableLike, name: str, rows: int, lengths: Array | None) -> Array:
    """A per-row argument for each row or, given their `lengths`, for each sequence."""
    if name in ("offset", "censored"):
        given = as_pandas_or_numpy(value)
        values = read_column(np.full(rows, given) if np.ndim(given) == 0 else given, name, rows)
        if name == "offset":
            return values
        remedy = "It is true where y is only a lower bound, as from `status == 'alive'`."
        refuse_rows(
            (values != 0) & (values != 1), name, "value(s) other than true and false", remedy
        )
        return values > 0
    if lengths is None:
        return read_positive(value, name, rows)
    if np.shape(as_pandas_or_numpy(value))[:1] not in ((), lengths.shape):
        raise ValueError(f"{name} needs one number for each of the {len(lengths)} sequences.")
    return read_positive(value, name, len(lengths))


def _copies(given: _Given, rows: int) -> Array | None:
    """The weights, if they are counts. A faulty one is reported later, or its row is dropped."""
    if "weights" not in given or np.shape(as_pandas_or_numpy(given["weights"]))[:1] != (rows,):
        return None
    weights = np.fmax(read_table(given["weights"], "weights", allow_nan=True).values[:, 0], 0)
    return weights if are_whole(weights) else None


def _gaps(table: Table) -> Array:
    """Which cells are missing, in the columns that the model uses."""
    return np.isnan(table.values) & (np.array(table.kinds) != "identifier")


def _refuse_gaps(table: Table, missing: str, remedy: str) -> None:
    if missing != "error":
        return
    for name, kind, gaps in zip(table.names, table.kinds, _gaps(table).T, strict=True):
        where = f"Column {name!r} of X" if table.named or len(table.names) > 1 else "X"
        fault = "missing time(s)" if "time" in kind else "missing or infinite value(s) (NaN)"
        fault = "missing or blank value(s)" if kind == "category" else fault
        refuse_rows(gaps, where, fault, remedy)


def _complete_rows(table: Table, given: _Given) -> tuple[Table, _Given, Array]:
    """The table and the arguments in the rows with no missing value, and a mask of those."""
    frames = {
        name: as_frame(value, name)[0]
        for name, value in given.items()
        if np.ndim(as_pandas_or_numpy(value))
    }
    kept = ~_gaps(table).any(axis=1)
    for name, frame in frames.items():
        if len(frame) != len(table):
            raise ValueError(f"{name} has {len(frame)} rows, but X has {len(table)}.")
        kept &= frame.notna().all(axis=1).to_numpy()
    if kept.sum() < 2:
        raise ValueError(f"Only {kept.sum()} of the {len(kept)} rows have no missing value.")
    table = without_unused_levels(
        replace(table, values=table.values[kept], index=table.index[kept])
    )
    return table, given | {name: frame[kept] for name, frame in frames.items()}, kept


def _check_response(family: str, needed: bool, y: RowValues) -> None:
    if needed and y is None:
        raise ValueError(f"The {family} family needs a response y.")
    if not needed and y is not None:
        raise ValueError(f"The {family} family models X alone, and takes no y.")
