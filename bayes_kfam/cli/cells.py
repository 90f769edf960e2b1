"""Text cells as numbers or dates. Each function gives NaN or NaT where a cell does not fit."""

import re
import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")

_TRUTH = {"true": "1", "false": "0"}


def is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(MISSING)


def as_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """With `decimal` as the decimal mark. Any other mark must separate thousands exactly."""
    marks = f"[{',' if decimal == '.' else '.'}' \u00a0\u202f’]"
    point = re.escape(decimal)
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{marks}[0-9]{{3}})+)"
    pattern = rf"[-+]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:e[-+]?[0-9]+)?"
    text = cells.str.lower().replace(_TRUTH).str.replace("−", "-")
    text = text.where(text.str.fullmatch(pattern))
    return text.str.replace(marks, "", regex=True).str.replace(decimal, ".").astype(float)


def date_formats(example: str) -> list[str]:
    """The formats that a column with this cell may have: two if it could be day or month first."""
    if re.match(r"[0-9]{4}-[0-9]{2}", example):
        return ["ISO8601"]
    year_first = re.match(r"[0-9]{4}", example)
    with warnings.catch_warnings(action="ignore"):  # pandas warns of the order that it cannot use
        guesses = {
            guess_datetime_format(example, dayfirst=first and not year_first)
            for first in (True, False)
        }
    return sorted(guess for guess in guesses if guess and "%Y" in guess and guess != "%Y")


def as_dates(cells: pd.Series, date_format: str) -> pd.Series:
    """Times with an offset come back in UTC, since the offset may change along the column."""
    zoned = cells.str.contains(r":[0-9.]+ ?(?:Z|UTC|[-+][0-9:]{2,5})$")
    dates = pd.to_datetime(cells, format=date_format, errors="coerce", utc=True)
    return dates.where(zoned) if zoned.any() else dates.dt.tz_localize(None)
