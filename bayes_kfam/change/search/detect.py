"""The search of a series, from the user's data to the result."""

import time
from collections.abc import Hashable, Mapping
from functools import partial

import numpy as np
import pandas as pd
from narwhals.typing import IntoFrame

from bayes_kfam._util.arguments import check_fraction, choose, read_seed
from bayes_kfam._util.arrays import Seed
from bayes_kfam._util.memory import require_memory
from bayes_kfam._util.parallel import blas_threads, progress, run_tasks
from bayes_kfam.change.dependence import allow_for_dependence
from bayes_kfam.change.ratio import Grid, default_rank, grid_check
from bayes_kfam.change.search.background import remove_background
from bayes_kfam.change.search.changes import Change, Changes
from bayes_kfam.change.search.segmentation import Search, place_cuts
from bayes_kfam.change.signals import Signals, standardise
from bayes_kfam.change.steps import MIN_SEGMENT
from bayes_kfam.checks import warn, warn_of_failures
from bayes_kfam.data.series import read_series
from bayes_kfam.data.tables import TableLike, as_pandas_or_numpy

MIN_ROWS = 2 * MIN_SEGMENT + 2
_SIZE_DRAWS = 400


def detect_changes(
    series: TableLike,
    *,
    alpha: float = 0.05,
    dependence: str = "auto",
    missing: str = "error",
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Changes:
    """Find where the distribution of a series changes: nowhere, once or many times.

    Steady trends and seasons are taken out first, with a warning. Segments have at least 5 rows.

    Parameters
    ----------
    series : table or array, (rows, columns)
        At least 12 rows in time order. A pandas index labels the changes. Several columns are
        searched together.
    alpha : float
        The chance of reporting any false change, the search included.
    dependence : {"auto", "none"}
        Estimate serial dependence and allow for it, or take the rows to be independent.
    missing : {"error", "drop"}
        What to do with rows that have a missing value. Positions count dropped rows too.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    Changes

    Examples
    --------
    >>> series = np.random.default_rng(0).normal(np.repeat([0, 8], 60))
    >>> detect_changes(series, random_seed=0).locations
    [60]
    """
    with blas_threads(1):  # the products are too small to share out
        changes = _detect(series, alpha, dependence, missing, read_seed(random_seed), progressbar)
    warn_of_failures(changes.checks)
    return changes


def detect_each[Name: Hashable](
    many: Mapping[Name, TableLike] | IntoFrame,
    *,
    alpha: float = 0.05,
    dependence: str = "auto",
    missing: str = "error",
    n_jobs: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> dict[Name, Changes]:
    """`detect_changes` on each entry of a dict, or on each column of a frame, by name.

    `alpha` applies to each series: divide it by their number to bound any false change at all.
    `n_jobs` is as in joblib, and the results do not depend on it.
    """
    columns = as_pandas_or_numpy(many)
    if not isinstance(columns, Mapping | pd.DataFrame):
        raise ValueError(f"detect_each needs a dict or a DataFrame, not a {type(many).__name__}.")
    named = dict(columns.items())
    if len(named) < len(columns.keys()):
        raise ValueError("The columns' names must differ, since they name the results.")
    seeds = np.random.SeedSequence(read_seed(random_seed)).generate_state(len(named)).tolist()
    results = run_tasks(
        partial(_detect_named, alpha, dependence, missing),
        list(zip(named, named.values(), seeds, strict=True)),
        n_jobs=n_jobs,
        label="Series",
        progressbar=progressbar,
    )
    for name, changes in zip(named, results, strict=True):
        for check in changes.checks:
            if not check.passed:
                warn(f"In {name!r}, the {check.name} check failed: {check.detail}.")
    return dict(zip(named, results, strict=True))


def _detect_named(
    alpha: float, dependence: str, missing: str, task: tuple[Hashable, TableLike, int]
) -> Changes:
    name, series, seed = task
    return _detect(series, alpha, dependence, missing, seed, False, f"series {name!r}")


def _detect(
    series: TableLike,
    alpha: float,
    dependence: str,
    missing: str,
    seed: int,
    progressbar: bool,
    name: str = "series",
) -> Changes:
    started = time.perf_counter()
    alpha = check_fraction(alpha, "alpha")
    choose(dependence, ("auto", "none"), "dependence")
    table, positions, _ = read_series(series, name, min_rows=MIN_ROWS, missing=missing)
    signals, checks = Signals.learn(table)
    values = table.values[:, signals.used]
    require_memory(
        len(values) * (200 if values.shape[1] == 1 else 700),
        f"Searching {len(values):,} rows",
        "Average the rows in blocks, or search the series in parts.",
    )
    rng = np.random.default_rng(seed)
    x, notes = remove_background(
        signals.scale(values), positions, signals.names, rng, dependent=dependence == "auto"
    )
    serial, found = allow_for_dependence(x, signals.names, dependence)
    filtered = serial.filter(x)
    p_value, p_values = Search(filtered, serial.remaining, alpha, rng).run(progressbar)
    lost = len(x) - len(filtered)
    cuts, posteriors, score = place_cuts(filtered, sorted(p_values), serial.remaining)

    edges, changes, converged = [0, *(lost + cut for cut in cuts), len(x)], [], True
    for number, first_cut in enumerate(progress(sorted(p_values), "Sizing", progressbar)):
        start, cut, stop = edges[number : number + 3]
        rows, later = standardise(x[start:stop]), np.arange(start, stop) >= cut
        grid = Grid.fit(rows, later, serial.inflation, default_rank(x.shape[1]))
        converged &= grid.converged
        first_row, posterior = posteriors[number]
        kl = grid.kl_draws(later, _SIZE_DRAWS, rng)
        changes.append(
            Change(cut, p_values[first_cut], lost + first_row, posterior, grid.log_bayes_factor, kl)
        )
    return Changes(
        p_value=p_value,
        alpha=alpha,
        inflation=serial.inflation,
        checks=(*checks, *notes, found, *([grid_check(converged)] if changes else [])),
        random_seed=seed,
        seconds=time.perf_counter() - started,
        _changes=tuple(changes),
        _names=signals.names,
        _values=values,
        _positions=positions,
        _index=table.index,
        _score=np.append(np.full(lost, np.nan), score),
    )
