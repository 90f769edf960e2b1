"""Trends, seasons and wandering, which a search would otherwise report as rows of changes.

Each is taken out of a column only where it explains the column better than steps do.
"""

from dataclasses import dataclass, replace

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.dependence import estimate_filter, uniform_scores
from bayes_kfam.change.search.seasons import find_season
from bayes_kfam.change.search.spectra import Regression, Spectra, fit_jumps
from bayes_kfam.change.signals import data_check
from bayes_kfam.change.steps import fit_steps, mostly_tied, outline
from bayes_kfam.checks import Check

_MOST_SEASONS = 3
_REMOVED = "which was taken out before the search"


@dataclass(frozen=True, eq=False)
class _Setting:
    """`times` count dropped rows too, which would otherwise shift a season's phase."""

    times: Array
    stationary: Spectra
    drifting: Spectra
    rng: np.random.Generator


@dataclass(frozen=True, eq=False)
class _Account:
    """One explanation of a column. `pattern` is the part that repeats or lies on a line."""

    trend: str
    fit: Regression
    cost: float
    pattern: Array
    periods: tuple[float, ...] = ()


def remove_background(
    x: Array, positions: Array, names: tuple[str, ...], rng: np.random.Generator, *, dependent: bool
) -> tuple[Array, list[Check]]:
    """Scaled columns less their background, with a failed check for each part that was found.

    Unless rows may be `dependent`, a drift is reported and left in.
    """
    setting = _Setting(
        positions - positions[0], Spectra.stationary(len(x)), Spectra.drifting(len(x)), rng
    )
    columns, checks = [], []
    for name, column in zip(names, x.T, strict=True):
        if mostly_tied(column):
            rest, notes = column, _notes_on_tied(column, setting)
        else:
            rest, notes = _without_background(column, setting, dependent)
        columns.append(np.round(rest, 9))  # so that equal values stay tied
        checks += [data_check(kind, False, f"'{name}' {note}") for kind, note in notes.items()]
    return np.column_stack(columns), checks


def _without_background(
    column: Array, setting: _Setting, dependent: bool
) -> tuple[Array, dict[str, str]]:
    account = _explain_with_seasons(outline(column), setting)
    rest, notes = _less(column, account.pattern, setting), {}
    if account.periods:
        periods = " and ".join(f"{period:.3g}" for period in account.periods)
        notes["season"] = f"repeats every {periods} rows, {_REMOVED}"
    if account.trend == "line":
        direction = "upward" if account.fit.coefficients[0] > 0 else "downward"
        notes["trend"] = f"has a steady {direction} trend, {_REMOVED}"
    drifts = account.trend == "drift"
    if drifts and not dependent:
        notes["trend"] = 'drifts, and dependence="none" will report that as a row of changes'
    elif drifts and not account.fit.mostly_drift:
        rest = _less(column, account.pattern + account.fit.drift(), setting)
        notes["trend"] = (
            f"drifts or follows a curved trend, {_REMOVED}, and with it any small steps or bends"
        )
    elif drifts or (dependent and estimate_filter(rest[:, None])[1][0] == 1):
        rest = _movements(column - account.pattern, setting)
        notes["trend"] = (
            "wanders or follows a trend, so the search was for changes in its row-to-row "
            "movements (their slope or spread), and a lone jump does not count"
        )
    if "trend" in notes and _spread_follows_level(column):
        notes["trend"] += "; its spread grows with its level, so try its logarithm"
    return rest, notes


def _less(column: Array, background: Array, setting: _Setting) -> Array:
    """Counts and rounded values are blurred, or their grid would slide with the background."""
    values = np.unique(column.round(9))
    if background.any() and 1 < len(values) < len(column) / 2:
        column = column + np.median(np.diff(values)) * setting.rng.uniform(-0.5, 0.5, len(column))
    return column - background


def _notes_on_tied(column: Array, setting: _Setting) -> dict[str, str]:
    """Nothing is taken out: that would split each tied value by time, which is itself a change."""
    column, n = outline(column), len(column)
    none, cuts = np.empty(0, int), fit_steps(column).bounds()[1:-1]
    plain = Regression.fit(column, np.empty((n, 0)), cuts, setting.stationary)
    smooth = Regression.fit(column, np.empty((n, 0)), none, setting.stationary)
    designs = [("trend", "has a steady trend", setting.times[:, None] / n, np.log(n))]
    if season := find_season(smooth.whitened(), column, setting.times):
        designs.append(("season", f"repeats every {season[0]:.3g} rows", season[1], 3 * np.log(n)))
    return {
        kind: f"{text}, which may come out as changes; add the rows up in blocks"
        for kind, text, design, penalty in designs
        if Regression.fit(column, design, none, setting.stationary).cost + penalty < plain.cost
    }


def _spread_follows_level(column: Array) -> bool:
    level, bend = uniform_scores(column[1:-1]), uniform_scores(np.abs(np.diff(column, 2)).round(9))
    return bool(12 * np.mean((level - 0.5) * (bend - 0.5)) > max(0.3, 4 / np.sqrt(len(column))))


def _movements(column: Array, setting: _Setting) -> Array:
    moves = np.diff(column)
    moves = np.append(moves[0], moves)
    account = _explain_with_seasons(outline(moves), setting)
    smooth = account.trend == "drift" and not account.fit.mostly_drift
    return _less(moves, account.pattern + (account.fit.drift() if smooth else 0), setting)


def _explain(column: Array, waves: Array, setting: _Setting) -> _Account:
    """The best of steps alone, steps on a line and steps on a drift, each beside the `waves`."""
    n = len(column)
    none = np.empty(0, int)
    rest = column
    if waves.size:
        rest = column - waves @ Regression.fit(column, waves, none, setting.drifting).coefficients
    jumps = fit_jumps(rest, setting.drifting).cuts
    sloped = np.column_stack([setting.times / setting.times[-1], waves])
    # A trend is penalised above one step, which a faint trend is therefore reported as.
    accounts = []
    for trend, design, penalty in ("none", waves, 0.0), ("line", sloped, np.log(n) + 8):
        first = Regression.fit(column, design, jumps, setting.stationary)
        cuts = fit_steps(column - design @ first.coefficients).bounds()[1:-1]
        second = first
        if not np.array_equal(cuts, jumps):
            second = Regression.fit(column, design, cuts, setting.stationary)
        fit = min(first, second, key=lambda each: each.cost)
        accounts.append(_Account(trend, fit, fit.cost + penalty, design @ fit.coefficients))
    fit = Regression.fit(column, waves, jumps, setting.drifting)
    # Many steps can mimic any drift, so each one makes the drift a little cheaper.
    penalty = np.log(n) + 7 - min(len(accounts[0].fit.cuts), 8)
    drift = _Account("drift", fit, fit.cost + penalty, waves @ fit.coefficients)
    best, line = min(*accounts, drift, key=lambda account: account.cost), accounts[1]
    straight = best is drift and line.fit.cost < drift.fit.cost + 4
    return replace(line, cost=drift.cost) if straight else best


def _explain_with_seasons(column: Array, setting: _Setting) -> _Account:
    n = len(column)
    waves = np.empty((n, 0))
    best = _explain(column, waves, setting)
    for _ in range(_MOST_SEASONS):
        # Steps can hide a season from the spectrum, and fitted steps can swallow one.
        views = [best.fit]
        if len(best.fit.cuts):
            views.append(Regression.fit(column, waves, np.empty(0, int), setting.drifting))
        options = []
        for view in views:
            if season := find_season(view.whitened(), view.residual, setting.times):
                more = np.hstack([waves, season[1]])
                account = _explain(column, more, setting)
                periods = (*best.periods, season[0])
                cost = account.cost + 3 * np.log(n) * len(periods)  # the penalty of the periods
                options.append((replace(account, cost=cost, periods=periods), more))
        if not options or min(account.cost for account, _ in options) >= best.cost:
            break
        best, waves = min(options, key=lambda option: option[0].cost)
    return best
