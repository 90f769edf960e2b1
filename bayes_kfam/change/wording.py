"""Sentences and figures that the test, the search and the monitor share."""

from collections.abc import Iterable

import numpy as np

from bayes_kfam._util.arrays import Array, spread
from bayes_kfam._util.text import figure
from bayes_kfam.checks import Check

INTERVAL = 0.9


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def from_to(first: float, second: float, moved: float = 0.0) -> str:
    """With enough digits to show that two large, close values `moved` that far."""
    ratio = max(abs(first), abs(second)) / moved if moved else 1.0
    digits = int(np.clip(3 + np.log10(max(ratio, 1.0)), 4, 15))
    return f"from {figure(first, digits)} to {figure(second, digits)}"


def checks_as_dicts(checks: Iterable[Check]) -> list[dict[str, str | bool]]:
    return [{"name": c.name, "passed": bool(c.passed), "detail": c.detail} for c in checks]


def caveats(checks: Iterable[Check]) -> list[str]:
    return [f"Warning ({check.name}): {check.detail}." for check in checks if not check.passed]


def dependence_note(inflation: float) -> list[str]:
    if inflation == 1:
        return []
    return [
        f"Neighbouring rows are related, so about {inflation:.1f} rows count as one independent "
        "row. The figures allow for that."
    ]


def describe_columns(values: Array) -> dict[str, Array]:
    return {"median": np.median(values, axis=0), "mean": values.mean(axis=0), "sd": spread(values)}


def largest_difference(before: Array, after: Array, names: tuple[str, ...]) -> str:
    """A sentence on the column whose mean and spread moved most."""
    first, second = describe_columns(before), describe_columns(after)
    pooled = np.hypot(first["sd"], second["sd"])
    moved = np.hypot(second["mean"] - first["mean"], np.sqrt(2) * (second["sd"] - first["sd"]))
    j = int(np.argmax(moved / np.where(pooled > 0, pooled, np.maximum(moved, 1e-300))))
    means = first["mean"][j], second["mean"][j]
    # Enough digits to show the difference between two large, close means.
    ratio = np.abs(means).max() / (moved[j] or 1.0)
    digits = int(np.clip(3 + np.log10(max(ratio, 1.0)), 4, 15))
    return (
        f"The mean of '{names[j]}' went from {means[0]:.{digits}g} to "
        f"{means[1]:.{digits}g}, and its standard deviation from {first['sd'][j]:.4g} to "
        f"{second['sd'][j]:.4g}."
    )
