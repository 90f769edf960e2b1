"""A file's columns as numbers, dates or labels. What is ambiguous is refused, never guessed."""

from argparse import Namespace
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import spread_indices
from bayes_kfam.checks import warn
from bayes_kfam.cli.cells import as_dates, as_numbers, date_formats, is_missing
from bayes_kfam.cli.sheet import read_cells


class CsvTable:
    """Every series that it gives is indexed by line number."""

    def __init__(self, arguments: Namespace) -> None:
        self.path = arguments.file
        self.cells, self.separator, self._unnamed = read_cells(
            self.path, arguments.encoding, arguments.separator, arguments.header_line
        )
        self._values: dict[str, pd.Series | None] = {}
        self._headless = arguments.header_line == 0
        self._decimal: str | None = arguments.decimal
        self._date_format: str | None = arguments.date_format

    def text(self, name: str) -> pd.Series:
        if name not in self.cells:
            raise ValueError(f"{self.path} has no column {name!r}. It has {quoted(self.cells)}.")
        return self.cells[name]

    def is_unnamed(self, name: str) -> bool:
        return name in self._unnamed

    def choose(self, names: Sequence[str] | None, taken: Sequence[str | None]) -> list[str]:
        """The columns asked for with --columns, or else all named ones that have no other use."""
        if names is not None:
            names = [
                part
                for name in names
                for part in ([name] if name in self.cells else name.split(","))
            ]
            for name in names:
                if name in taken or names.count(name) > 1:
                    raise ValueError(f"Column {name!r} is given twice.")
            return names
        free = [name for name in self.cells if name not in taken]
        # Unnamed columns are nearly always row numbers written by pandas or R.
        unnamed = [name for name in free if self.is_unnamed(name) and not self._headless]
        if unnamed:
            warn(f"Left out, having no name: {quoted(unnamed)}. List it in --columns to use it.")
        if len(free) == len(unnamed):
            raise ValueError(f"{self.path} has no columns to use besides {quoted(self.cells)}.")
        return [name for name in free if name not in unnamed]

    def frame(self, names: Sequence[str], remedy: str, missing_remedy: str | None) -> pd.DataFrame:
        """Columns of numbers or dates. With no `missing_remedy`, values may be missing."""
        columns = {}
        for name in names:
            values = self.values(name)
            if values is None:
                self.refuse(name, ~is_missing(self.text(name)), f"is not a number. {remedy}")
            elif values.isna().all():
                raise ValueError(f"Column {name!r} of {self.path} has no values.")
            elif missing_remedy is not None:
                self.refuse(name, values.isna(), f"is a missing value. {missing_remedy}")
            columns[name] = values
        return pd.DataFrame(columns)

    def values(self, name: str) -> pd.Series | None:
        """Numbers or dates, or None for text. A few stray cells among many values are an error."""
        if name not in self._values:
            self._values[name] = self._read(name)
        return self._values[name]

    def _read(self, name: str) -> pd.Series | None:
        cells = self.text(name)
        given = cells[~is_missing(cells)]
        readers = [("number", self._as_numbers), ("date", self._as_dates)]
        # Dates such as 20240131 are numbers too, so a format that was given goes first.
        for kind, read in reversed(readers) if self._date_format and len(given) else readers:
            readings = read(given)
            most = max((reading.count() for reading in readings.values()), default=-1)
            if most >= len(given) / 2:
                best = {key: each for key, each in readings.items() if each.count() == most}
                return self._settle(name, kind, best).reindex(cells.index)
        return None

    def _as_numbers(self, cells: pd.Series) -> dict[str, pd.Series]:
        return {mark: as_numbers(cells, mark) for mark in self._decimal or ".,"}

    def _as_dates(self, cells: pd.Series) -> dict[str, pd.Series]:
        examples = cells.iloc[spread_indices(len(cells), 3)]
        guesses = sorted({each for example in examples for each in date_formats(example)})
        formats = [self._date_format] if self._date_format else guesses
        return {each: as_dates(cells, each) for each in formats}

    def _settle(self, name: str, kind: str, readings: dict[str, pd.Series]) -> pd.Series:
        first, *others = readings.values()
        hint = " If a title stands above the header, set --header-line."
        stray = first.isna() | first.isin([np.inf, -np.inf]) if kind == "number" else first.isna()
        self.refuse(name, stray, f"is not a {kind} like the rest.{hint * bool(stray[:1].any())}")
        differs = next((first != other for other in others if not first.equals(other)), None)
        if differs is None:
            return first
        if kind == "date":
            options = " or ".join(f"--date-format '{each}'" for each in readings)
            self.refuse(name, differs, f"could be day first or month first. Pass {options}.")
        plain = self.separator == "," and not self.text(name).str.contains(",").any()
        mark = self.decimal or ("." if plain else None)
        if mark is None:
            self.refuse(
                name,
                differs,
                "could have a decimal mark or a thousands mark. Pass --decimal . or --decimal , "
                "to name the decimal mark.",
            )
        return readings[mark or "."]

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark, if it was given or the file's columns of numbers agree on it."""
        if self._decimal:
            return self._decimal
        shown = set()
        for _, cells in self.cells.items():
            given = cells[~is_missing(cells)]
            fitting = [mark for mark in ".," if as_numbers(given, mark).notna().all()]
            shown |= set(fitting) if len(fitting) == 1 else set()
        return shown.pop() if len(shown) == 1 else None

    def labels(self, name: str) -> pd.Series:
        """Classes as typed, so that "NA" and "01" stay themselves."""
        cells = self.text(name)
        self.refuse(name, cells == "", "is a missing label. Fill in or remove that row.")
        classes = pd.Series(cells.unique())
        if is_missing(classes).any():
            found = quoted(classes[is_missing(classes)])
            warn(f"{found} in column {name!r} is read as a class, not as a missing label.")
        numbers = as_numbers(classes, ".").fillna(as_numbers(classes, ","))
        if numbers.count() > 2 and (numbers % 1 > 0).any():
            raise ValueError(f"Column {name!r} looks continuous, but this family needs classes.")
        alike = classes.str.lower().where(numbers.isna(), numbers.astype(str)).duplicated(False)
        if alike.any():
            warn(f"{quoted(classes[alike])} in column {name!r} are read as different classes.")
        return cells.astype(int) if classes.str.fullmatch("0|-?[1-9][0-9]{0,17}").all() else cells

    def refuse(self, name: str, bad: pd.Series, fault: str) -> None:
        if bad.any():
            line, more = bad.idxmax(), f" (the first of {bad.sum()})" * bool(bad.sum() > 1)
            raise ValueError(
                f"In column {name!r} of {self.path}, {self.cells.at[line, name][:40]!r} at line "
                f"{line}{more} {fault}"
            )
