"""The test of two windows, from the user's data to the result."""

import time
from dataclasses import replace

import numpy as np

from bayes_kfam._util.arguments import check_count, check_fraction, choose, read_seed
from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam._util.memory import require_memory
from bayes_kfam.change.dependence import Dependence, allow_for_dependence, trend_checks
from bayes_kfam.change.monitor.alarm import Alarm
from bayes_kfam.change.ratio import FitOptions, Ratio, default_rank, fit_ratio
from bayes_kfam.change.signals import Signals, data_check, soft_clip, standardise
from bayes_kfam.change.steps import MIN_SEGMENT
from bayes_kfam.change.two_windows.outcome import ChangeTest
from bayes_kfam.change.two_windows.permutation import Shuffling, calibrate_score, count_permutations
from bayes_kfam.change.two_windows.support import (
    MOST_ROWS,
    Supports,
    calibrate_support,
    fit_supports,
)
from bayes_kfam.checks import Check, warn_of_failures
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.series import read_series
from bayes_kfam.data.tables import TableLike
from bayes_kfam.inference.limits import METHODS

STATISTICS = ("evidence", "glr", "novelty")
_COARSE_BASIS = 0.25  # of the prior variance left out


def change_test(
    before: TableLike | Alarm,
    after: TableLike | None = None,
    *,
    statistic: str = "evidence",
    alpha: float = 0.05,
    method: str = "mcmc",
    dependence: str = "auto",
    missing: str = "error",
    permutations: int | None = None,
    max_rank: int | None = None,
    draws: int | None = None,
    chains: int = 4,
    n_jobs: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> ChangeTest:
    """Test whether two windows come from one distribution, and estimate how they differ.

    Choose the split without looking at the data. To find one, use `detect_changes`.

    Parameters
    ----------
    before, after : table or array, (rows, columns)
        At least 5 rows each, in time order. A monitor's alarm may stand for both.
    statistic : {"evidence", "glr", "novelty"}
        "evidence" sees any kind of change, and has a Bayes factor. The other two are Canu and
        Smola's: they mainly see data leaving the old support, and take at most 4,000 rows.
    alpha : float
        The chance of a false alarm.
    method : {"mcmc", "laplace", "map"}
        For the size of the change; "map" makes no draws. The p-value does not depend on it.
    dependence : {"auto", "none"}
        Estimate serial dependence and allow for it, or take the rows to be independent.
    missing : {"error", "drop"}
        What to do with rows that have a missing value.
    permutations : int, optional
        By default 999, or more where `alpha` is below 0.01.
    max_rank : int, optional
        The most features in the basis. By default 100 to 300, by the number of columns.
    draws, chains : int
        As in `KernelModel.fit`.
    n_jobs : int, optional
        Workers for the permutations and the chains. The result does not depend on it.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    ChangeTest

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> before, after = rng.normal(0, 1, 80), rng.normal(0, 3, 80)
    >>> change_test(before, after, method="map", random_seed=0).changed
    True
    """
    started = time.perf_counter()
    choose(statistic, STATISTICS, "statistic")
    if choose(method, METHODS, "method") == "laplace" and statistic != "evidence":
        raise ValueError(
            f"The {statistic} statistic rests on the one-class loss, which is not a likelihood and "
            "has no Laplace approximation. Use method='map' or 'mcmc'."
        )
    alpha, seed = check_fraction(alpha, "alpha"), read_seed(random_seed)
    shuffling = Shuffling(count_permutations(permutations, alpha), seed, n_jobs, progressbar)
    options: FitOptions = {
        "method": method,
        "draws": None if draws is None else check_count(draws, "draws", 4),
        "chains": check_count(chains, "chains"),
        "n_jobs": n_jobs,
        "random_seed": seed,
        "progressbar": progressbar,
    }
    signals, values, later, checks = _read_windows(before, after, missing)
    rank = default_rank(values.shape[1]) if max_rank is None else check_count(max_rank, "max_rank")
    _refuse_too_large(len(values), rank, statistic)

    scaled, bounds = signals.scale(values), np.array([0, later.argmax(), len(later)])
    serial, found = allow_for_dependence(scaled, signals.names, dependence, bounds)
    checks += [found, *trend_checks(scaled, signals.names, bounds, serial.carry)]
    model: Ratio | Supports
    if statistic == "evidence":
        rows, labels = _filtered(scaled, later, serial)
        calibration = calibrate_score(rows, labels, serial.remaining, shuffling, rank)
        model = fit_ratio(soft_clip(scaled), later, serial.inflation, rank, options)
        if calibration.p_value <= alpha and model.fit.basis_error > _COARSE_BASIS:
            detail = f"{model.settings['basis']}, so the size may be too small; raise `max_rank`"
            checks.append(data_check("basis", False, detail))
    else:
        kept = _thinned(bounds, serial.inflation)
        rows, labels = soft_clip(scaled[kept]), later[kept]
        calibration = calibrate_support(rows, labels, statistic, shuffling)
        model = fit_supports(rows, labels, statistic, rank, options)
        model.settings["rows used"] = f"{len(kept):,} of {len(later):,}"
    warn_of_failures([*checks, *model.checks])
    return ChangeTest(
        statistic_name=statistic,
        alpha=alpha,
        method=method,
        inflation=serial.inflation,
        checks=(*checks, *model.checks),
        random_seed=seed,
        seconds=time.perf_counter() - started,
        _calibration=calibration,
        _model=model,
        _signals=signals,
        _values=values,
        _later=later,
    )


def _read_windows(
    before: TableLike | Alarm, after: TableLike | None, missing: str
) -> tuple[Signals, Array, Array, list[Check]]:
    """The tested columns, their pooled rows, and which of those are in the later window."""
    notes = []
    if isinstance(before, Alarm) and after is None:
        after, before = before.after, before.before
        detail = "the monitor chose these rows for looking different, so the p-value is too small"
        notes.append(data_check("selection", False, f"{detail} and the size too large"))
    if isinstance(before, Alarm):
        raise ValueError("An alarm holds both windows, so pass it without `after`.")
    if after is None:
        raise ValueError("change_test needs two windows. To search a series, use detect_changes.")
    first, *_ = read_series(before, "before", min_rows=MIN_SEGMENT, missing=missing)
    second, *_ = read_series(after, "after", min_rows=MIN_SEGMENT, missing=missing)
    if len(first.names) == len(second.names) == 1:  # two series pair up whatever their names
        second = replace(second, named=False)
    pooled = np.vstack([first.values, Columns.unscaled(first).match(second, "after")])
    signals, checks = Signals.learn(replace(first, values=pooled))
    later = np.arange(len(pooled)) >= len(first)
    return signals, pooled[:, signals.used], later, notes + checks


def _refuse_too_large(rows: int, rank: int, statistic: str) -> None:
    if statistic != "evidence" and rows > MOST_ROWS:
        raise ValueError(
            f"The {statistic} statistic refits for every permutation and takes at most "
            f"{MOST_ROWS:,} rows, not {rows:,}. Use statistic='evidence'."
        )
    require_memory(
        8 * rows * min(rank, rows),
        f"Testing {rows:,} rows with up to {rank:,} features",
        "Lower `max_rank`, or test a subsample.",
    )


def _filtered(scaled: Array, later: Array, serial: Dependence) -> tuple[Array, Array]:
    """Each window is filtered alone, since the two need not be adjacent."""
    if not serial.carry.any():
        return soft_clip(scaled), later
    first, second = serial.filter(scaled[~later]), serial.filter(scaled[later])
    return standardise(np.vstack([first, second])), later[1:-1]


def _thinned(bounds: Array, inflation: float) -> Array:
    """Rows far enough apart to be nearly independent. The one-class loss cannot be tempered."""
    step = min(int(np.ceil(inflation)), np.diff(bounds).min() // 2)
    return np.r_[0 : bounds[1] : step, bounds[1] : bounds[2] : step]
