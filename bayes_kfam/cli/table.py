"""A file's columns as numbers, dates or labels. What is ambiguous is refused, never guessed."""

from argparse import Namespace
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_kfam._util.arguments import quoted
from bayes_kfam.checks import warn
from bayes_kfam.cli.cells import as_dates, as_numbers, date_formats, is_missing
from bayes_kfam.cli.sheet import find_separator, read_cells, read_text


class CsvTable:
    """Every series that it gives is indexed by line number."""

    def __init__(self, arguments: Namespace) -> None:
        self.path = arguments.file
        text = read_text(self.path, arguments.encoding)
        self.separator: str = arguments.separator or find_separator(text)
        cells = read_cells(text, self.separator, arguments.header_line, self.path)
        self.unnamed = [f"column{name}" for name in cells if isinstance(name, int)]
        self.cells = cells.rename(columns=lambda n: f"column{n}" if isinstance(n, int) else n)
        if len(repeated := self.cells.columns[self.cells.columns.duplicated()].unique()):
            raise ValueError(f"{self.path} has more than one column named {quoted(repeated)}.")
        self._known: dict[str, pd.Series | None] = {}
        self._markers = pd.Series(arguments.missing_marker, dtype=str).str.strip()
        self._headless = arguments.header_line == 0
        self._decimal: str | None = arguments.decimal
        self._date_format: str | None = arguments.date_format

    def text(self, name: str) -> pd.Series:
        """With each --missing-marker made an empty cell."""
        if name not in self.cells:
            raise ValueError(f"{self.path} has no column {name!r}. It has {quoted(self.cells)}.")
        cells = self.cells[name]
        marked = cells.isin(self._markers)
        if len(codes := as_numbers(self._markers, ".").dropna()):  # -999 is also -999.0 and -999,0
            marked |= as_numbers(cells.str.replace(r"[.,]0{1,2}$", "", regex=True), ".").isin(codes)
        return cells.mask(marked, "")

    def values(self, name: str) -> pd.Series | None:
        """Numbers or dates, or None for text. A few stray cells among many values are an error."""
        if name not in self._known:
            self._known[name] = self._values(name)
        return self._known[name]

    def add(self, name: str, values: pd.Series) -> None:
        self.cells[name], self._known[name] = values.astype(str).fillna(""), values

    def choose(self, names: Sequence[str] | None, taken: Sequence[str | None]) -> list[str]:
        """The columns asked for with --columns, or else all named ones that have no other use."""
        if names is not None:
            names = [
                n for text in names for n in ([text] if text in self.cells else text.split(","))
            ]
            for name in names:
                if name in taken or names.count(name) > 1:
                    raise ValueError(f"Column {name!r} is given twice.")
            return names
        free = [name for name in self.cells if name not in taken]
        # Unnamed columns are nearly always row numbers written by pandas or R.
        unnamed = [name for name in free if name in self.unnamed and not self._headless]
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

    def _values(self, name: str) -> pd.Series | None:
        cells = self.text(name)
        given = cells[~is_missing(cells)]
        # Dates such as 20240131 are numbers too, so a format that was given goes first.
        for kind in ("date", "number") if self._date_format and len(given) else ("number", "date"):
            if kind == "number":
                readings = pd.DataFrame({m: as_numbers(given, m) for m in self._decimal or ".,"})
            else:
                forms = [self._date_format] if self._date_format else date_formats(given)
                readings = pd.DataFrame({form: as_dates(given, form) for form in forms})
            if (counts := readings.count()).max() >= len(given) / 2:
                best = readings.loc[:, counts == counts.max()]
                return self._settle(name, kind, best).reindex(cells.index).rename(name)
        return None

    def _settle(self, name: str, kind: str, readings: pd.DataFrame) -> pd.Series:
        """The one reading among those that fit the column equally well."""
        first = readings.iloc[:, 0]
        hint = " If a title stands above the header, set --header-line."
        stray = first.isna() | first.isin([np.inf, -np.inf]) if kind == "number" else first.isna()
        hint = hint * bool(stray[:1].any()) + " If it means a missing value, see --missing-marker."
        self.refuse(name, stray, f"is not a {kind} like the rest.{hint}")
        differs = readings.ne(first, axis=0).any(axis=1)
        if not differs.any():
            return first
        if kind == "date":
            options = " or ".join(f"--date-format '{form}'" for form in readings)
            self.refuse(name, differs, f"could be day first or month first. Pass {options}.")
        if not self.decimal and (self.separator != "," or self.text(name).str.contains(",").any()):
            remedy = "Pass --decimal . or --decimal , to name the decimal mark."
            self.refuse(name, differs, f"could have a decimal mark or a thousands mark. {remedy}")
        return readings[self.decimal or "."]

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark, if it was given or the file's columns of numbers agree on it."""
        columns = [cells[~is_missing(cells)] for cells in map(self.text, self.cells)]
        fitting = [[m for m in ".," if as_numbers(cells, m).notna().all()] for cells in columns]
        shown = {marks[0] for marks in fitting if len(marks) == 1}
        return self._decimal or (shown.pop() if len(shown) == 1 else None)

    def labels(self, name: str, rows: pd.Series | slice = slice(None)) -> pd.Series:
        """Classes as typed, so that "NA" and "01" stay themselves."""
        cells = self.text(name)[rows]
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
