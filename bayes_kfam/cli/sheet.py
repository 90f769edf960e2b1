"""A CSV file as a table of text cells, indexed by line number."""

import csv
import io
import re
import unicodedata
from pathlib import Path

import pandas as pd

from bayes_kfam._util.arguments import quoted
from bayes_kfam.checks import warn

type Lines = dict[int, list[str]]

# A number, a date or a time, however it is punctuated.
_VALUE = re.compile(r"[-+−.]?[0-9][-+0-9.,:/'’\seETZ]*")
_SUMMARY = re.compile(r"(grand )?totals?:?|sum|mean|average", re.IGNORECASE)


def read_cells(
    path: Path, encoding: str, separator: str | None, header_line: int | None
) -> tuple[pd.DataFrame, str, list[str]]:
    """The cells under the header, the separator, and the names made up for unnamed columns."""
    text = _read_text(path, encoding)
    if separator is None:
        # A tie goes against the comma, which may be a decimal mark.
        start = text.split("\n", 200)[:200]
        counts = {mark: sum(mark in line for line in start) for mark in "\t;|,"}
        separator = max(counts, key=counts.__getitem__) if any(counts.values()) else ","
    lines = _split(text, separator, path)
    if not lines:
        raise ValueError(f"{path} is empty.")
    if header_line is None:
        header_line = _find_header(lines, path)
    elif header_line and header_line not in lines:
        raise ValueError(f"Line {header_line} of {path} is blank or past its end.")
    rows = {line: row for line, row in lines.items() if line > header_line}
    if not rows:
        raise ValueError(f"{path} has no rows under its header.")
    header = lines[header_line] if header_line else [""] * len(next(iter(rows.values())))
    _check_widths(rows, header, path)
    frame = pd.DataFrame([row[: len(header)] for row in rows.values()], list(rows), dtype=str)
    unnamed = {i: f"column{i + 1}" for i, name in enumerate(header) if not name}
    frame = frame.drop(columns=[i for i in unnamed if not any(frame[i])])
    frame.columns = [unnamed.get(i, header[i]) for i in frame.columns]
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()].unique()
        raise ValueError(f"{path} has more than one column named {quoted(repeated)}.")
    last = frame.iloc[:, 0].iloc[-1]
    if _SUMMARY.fullmatch(last) and (frame.iloc[:, 0] == last).sum() == 1:
        raise ValueError(f"Line {max(rows)} of {path} is a summary row ({last!r}). Remove it.")
    if len(header) == 1 and (blank := max(rows) - min(rows) + 1 - len(rows)):
        warn(f"{blank} blank line(s) among the values of {path} are not counted as rows.")
    return frame, separator, list(unnamed.values())


def _read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except LookupError as error:
        raise ValueError(f"Unknown --encoding {encoding!r}.") from error
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as CSV in UTF-8, or name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16."
        )
    return unicodedata.normalize("NFC", text)  # accents as a keyboard types them


def _split(text: str, separator: str, path: Path) -> Lines:
    typed = io.StringIO(text).readlines()
    # Strict, or an unclosed quote would swallow the rows after it.
    reader = csv.reader(typed, delimiter=separator, skipinitialspace=True, strict=True)
    lines, line = {}, 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) or typed[line - 1].strip() == '""':  # pandas's lone missing value
                lines[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"Line {line} of {path} has an unclosed or misplaced quote: {error}."
        ) from error
    return lines


def _find_header(lines: Lines, path: Path) -> int:
    """The first line that is not a title, which fills only its first cell."""
    wide = sum(any(row[1:]) for row in lines.values()) > len(lines) / 2
    line = next(line for line, row in lines.items() if any(row[1:]) or not wide)
    value = next((cell for cell in lines[line] if _VALUE.fullmatch(cell)), None)
    if value is not None:
        hint = ", or --separator ';' for one column with decimal commas" * (line > min(lines))
        raise ValueError(
            f"Line {line} of {path} holds the value {value!r} where the column names should be. "
            f"Pass --header-line with the line of the names, or with 0 if there are none{hint}."
        )
    return line


def _check_widths(rows: Lines, header: list[str], path: Path) -> None:
    """Empty cells at the end may come or go, but a filled one must have a place in the header."""
    named = max((i + 1 for i, name in enumerate(header) if name), default=len(header))
    for line, row in rows.items():
        if len(row) < named or any(row[len(header) :]):
            raise ValueError(
                f"Line {line} of {path} has {len(row)} cell(s), but the header has {len(header)}: "
                f"{quoted(header[:5])}{', …' * (len(header) > 5)}. Mend that line, or set "
                "--header-line or --separator."
            )
        row += [""] * (len(header) - len(row))
