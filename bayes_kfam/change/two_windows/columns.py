"""Which columns changed, by how much, and what happened to each in its own units."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from bayes_kfam._util.arrays import Array, spread, spread_indices
from bayes_kfam.change.dependence import normal_scores
from bayes_kfam.change.two_windows.cells import CellFit, Cells
from bayes_kfam.change.two_windows.mixture import permute_mixture
from bayes_kfam.change.two_windows.permutation import Shuffling
from bayes_kfam.change.two_windows.reading import Windows
from bayes_kfam.change.two_windows.serial import Serial
from bayes_kfam.change.wording import from_to, percent
from bayes_kfam.data.tables import Levels

_NOTABLE = 2.5  # standard errors
_RELATED_ROWS = 5000  # of each window


def fit_columns(windows: Windows, serial: Serial, seed: int | None) -> list[CellFit]:
    """With a `seed`, their sizes have intervals."""
    rng = None if seed is None else np.random.default_rng(seed)
    parts = zip(windows.values.T, windows.signals.coded, serial.inflation, strict=True)
    return [Cells.of(x, coded).fit(windows.later, inflation, rng) for x, coded, inflation in parts]


def column_table(windows: Windows, p_values: Array, fits: list[CellFit]) -> pd.DataFrame:
    """The clearest change first. "low" is the lower end of the size's interval."""
    signals = windows.signals
    words = [
        describe_change(column, windows.later, signals.levels(j))
        for j, column in enumerate(windows.values.T)
    ]
    table = pd.DataFrame(
        {
            "p_value": p_values,
            "size": [fit.kl for fit in fits],
            "change": words,
            "low": [fit.kl_low for fit in fits],
        },
        pd.Index(signals.names, name="column"),
    )
    return table.sort_values(["p_value", "size"], ascending=[True, False])


def compare_columns(windows: Windows, dependence: str, shuffling: Shuffling) -> pd.DataFrame:
    """The table by itself, with no test of the whole."""
    serial, _ = Serial.of(windows, dependence)
    p_values = permute_mixture(windows, serial, shuffling, None).p_values
    return column_table(windows, p_values, fit_columns(windows, serial, None))


def describe_change(column: Array, later: Array, levels: Levels) -> str:
    if levels:
        return _describe_levels(np.nan_to_num(column, nan=len(levels)).astype(int), later, levels)
    gaps, phrases = np.isnan(column), []
    before, after = column[~later & ~gaps], column[later & ~gaps]
    shares = gaps[~later].mean(), gaps[later].mean()
    compared = min(len(before), len(after)) > 0
    if gaps.any() and (not compared or _standard_scores(*shares, later) > _NOTABLE):
        phrases.append(_share("missing values", *shares))
    if compared:
        phrases.append(_describe_numbers(before, after))
    return ", and ".join(phrases)


def _describe_numbers(before: Array, after: Array) -> str:
    means, sds = (before.mean(), after.mean()), (float(spread(before)), float(spread(after)))
    if means[0] == means[1] and not any(sds):
        return f"it stayed at {means[0]:.6g}"
    moved = np.hypot(means[1] - means[0], sds[1] - sds[0])
    text = f"the mean went {from_to(*means, moved)}, and the standard deviation {from_to(*sds)}"
    # Where the moments hide the change, the quartiles may show it.
    first, second = (np.quantile(part, [0.25, 0.5, 0.75]) for part in (before, after))
    shifts = np.abs(second - first)
    if shifts.max() > max(2 * moved, 0.3 * max(sds)):
        at = shifts.argmax()
        name = ("lower quartile", "median", "upper quartile")[at]
        text += f"; the {name} went {from_to(first[at], second[at], shifts[at])}"
    return text


def _describe_levels(codes: Array, later: Array, levels: Levels) -> str:
    labels = [*(f"'{level}'" for level in levels), "missing values"]
    first, second = (
        np.bincount(codes[rows], minlength=len(labels)) / rows.sum() for rows in (~later, later)
    )
    scores = _standard_scores(first, second, later)
    ranked = np.lexsort((first - second, -scores.round(9)))[: 1 if len(labels) <= 3 else 3]
    return "; ".join(
        f"the new level {labels[i]} makes up {percent(second[i])} of the later rows"
        if not first[i] and second[i] and i < len(levels)
        else _share(labels[i], first[i], second[i])
        for i in ranked
        if i == ranked[0] or scores[i] > _NOTABLE
    )


def _share(what: str, first: float, second: float) -> str:
    return f"the share of {what} went from {percent(first)} to {percent(second)}"


def _standard_scores(first: Array, second: Array, later: Array) -> Array:
    """Of the difference between two shares."""
    share = later.mean()
    both = (1 - share) * first + share * second
    variance = both * (1 - both) / (share * (1 - share) * len(later))
    return np.abs(second - first) / np.sqrt(np.maximum(variance, 1e-300))


def changed_relation(windows: Windows, alpha: float, inflation: float) -> str | None:
    """The pair of columns whose correlation moved most, if that is beyond chance."""
    signals, correlations, variance = windows.signals, [], 0.0
    for window in ~windows.later, windows.later:
        values = windows.values[window]
        x = signals.encode(values[spread_indices(len(values), _RELATED_ROWS)])
        scores = np.column_stack([normal_scores(column, np.array([0, len(x)])) for column in x.T])
        scores /= np.linalg.norm(scores, axis=0) + 1e-9
        correlations.append(scores.T @ scores)
        variance += inflation / max(len(x) - 3, 1)
    pairs = signals.sources[:, None] < signals.sources
    first, second = correlations
    moved = np.abs(np.arctanh(0.999 * second) - np.arctanh(0.999 * first)) * pairs
    if not pairs.any() or moved.max() < -ndtri(alpha / (2 * pairs.sum())) * np.sqrt(variance):
        return None
    at = np.unravel_index(moved.argmax(), moved.shape)
    i, j = signals.sources[list(at)]
    text = f"'{signals.names[i]}' and '{signals.names[j]}'"
    if signals.plain[[i, j]].all():
        text += f", whose rank correlation went from {first[at]:.2f} to {second[at]:.2f}"
    return text
