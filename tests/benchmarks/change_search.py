"""False changes, power, coverage, real series and speed of the search, with ruptures beside it.

    python -m tests.benchmarks.change_search DATA_FOLDER [--parts quiet tcpd] [--runs 200]

DATA_FOLDER holds `tcpd/`, the Turing Change Point Dataset as CSV files with `annotations.json`, and
`nyc_taxi.csv` from the Numenta Anomaly Benchmark. Times are CPU seconds.
"""

import argparse
import multiprocessing
import resource
import sys
import time
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import ruptures

import bayes_kfam as bk
from tests.benchmarks import change_tcpd
from tests.benchmarks.change_scenarios import BACKGROUNDS, CHANGES, QUIET, SEASONS, steps

#: As their publishers mark them.
TAXI_EVENTS = {
    "marathon": "2014-11-01 19:00",
    "Thanksgiving": "2014-11-27 15:30",
    "Christmas": "2014-12-25 15:00",
    "New Year": "2015-01-01 01:00",
    "snow storm": "2015-01-27 00:00",
}


def kernel_search(series, penalty=None):
    values = np.asarray(series, dtype=float).reshape(len(series), -1)
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    search = ruptures.KernelCPD(kernel="rbf", min_size=5).fit(values)
    return search.predict(pen=penalty or ruptures_penalty())[:-1]


@cache
def ruptures_penalty():
    """The lowest on a grid with at most 5% false alarms on 300 independent normal rows."""
    noise = np.random.default_rng(0).normal(size=(300, 300))
    return next(
        penalty
        for penalty in np.arange(2.5, 8, 0.25)
        if np.mean([bool(kernel_search(series, penalty)) for series in noise]) <= 0.05
    )


def chosen(cases, options):
    """Each case has its own stream, so that one can be run again alone."""
    for name, case in cases.items():
        if not options.cases or any(word in name for word in options.cases):
            yield name, case, np.random.default_rng([options.seed, zlib.crc32(name.encode())])


def false_changes(options, rows, noise, cases):
    for name, draw, rng in chosen(cases, options):
        ours, theirs = [], []
        for _ in range(options.runs):
            series = draw(rng, rows)
            series = series + noise * rng.normal(size=rows) if name in BACKGROUNDS else series
            ours.append(bk.detect_changes(series, random_seed=rng).changed)
            theirs.append(bool(kernel_search(series)))
        print(f"  {name:28}{np.mean(ours):7.1%}   ruptures {np.mean(theirs):6.1%}", flush=True)


def quiet(options):
    """No change in 300 rows: the share of searches that report any"""
    false_changes(options, 300, 1, QUIET | BACKGROUNDS)


def long(options):
    """No change in 900 rows"""
    false_changes(options, 900, 1, QUIET | BACKGROUNDS)


def clean(options):
    """No change in 300 rows, with a tenth of the noise"""
    false_changes(options, 300, 0.1, BACKGROUNDS)


def seasons(options):
    """No change in 600 rows, with seasons that are not sines"""
    false_changes(options, 600, 0, {name: draw for name, (_, draw) in SEASONS.items()})


def power(options):
    """One change in 200 rows, at a row from 60 to 140, found within 10 rows"""
    for name, (kind, draw), rng in chosen(CHANGES, options):
        runs = []
        for _ in range(options.runs):
            at = rng.integers(60, 141)
            series = draw(rng, 200, at)
            found = bk.detect_changes(series, random_seed=rng).to_frame()
            run = {"found": False, "with its kind": False, "covered": np.nan, "extra": False}
            if len(found):
                nearest = found.loc[(found.location - at).abs().idxmin()]
                run["found"], run["extra"] = abs(nearest.location - at) <= 10, len(found) > 1
                run["with its kind"] = run["found"] and nearest.kind == kind
                run["covered"] = nearest.location_low <= at <= nearest.location_high
            runs.append(
                run | {"ruptures": any(abs(row - at) <= 10 for row in kernel_search(series))}
            )
        shares = pd.DataFrame(runs, dtype=float).mean()
        print(
            f"  {name:28}", *(f"{key} {share:6.1%} " for key, share in shares.items()), flush=True
        )


def tcpd(options):
    """The Turing Change Point Dataset. A few close calls turn on the seed, so five are averaged"""
    scores = {}
    for path in sorted(options.folder.glob("tcpd/*.csv")):
        values, marks = change_tcpd.read(options.folder, path.stem)
        ours = [bk.detect_changes(values, random_seed=options.seed + i).locations for i in range(5)]
        print(f"  {path.stem}:", *ours)
        scores[path.stem] = {}
        for method, runs in (
            ("default", ours),
            ("ruptures", [kernel_search(values)]),
            ("none", [[]]),
        ):
            scores[path.stem]["F1", method] = np.mean(
                [change_tcpd.f1(marks, each) for each in runs]
            )
            covers = [change_tcpd.covering(marks, each, len(values)) for each in runs]
            scores[path.stem]["covering", method] = np.mean(covers)
    table = pd.DataFrame(scores).T
    table.loc["mean"] = table.mean()
    print(table.round(3).to_string())


def taxi(options):
    """New York's taxi passengers. An event is bound by a change on each side, within 2 days"""
    series = pd.read_csv(options.folder / "nyc_taxi.csv", index_col=0, parse_dates=True)
    started = time.process_time()
    changes = bk.detect_changes(series, random_seed=options.seed)
    print(
        f"  {time.process_time() - started:.0f} s; {len(changes.labels)} changes; {changes.seasons}"
    )
    labels, margin = pd.DatetimeIndex(changes.labels), pd.Timedelta(days=2)
    for event, text in TAXI_EVENTS.items():
        mark = pd.Timestamp(text)
        before = labels[(mark - margin <= labels) & (labels <= mark)]
        after = labels[(mark < labels) & (labels <= mark + margin)]
        print(f"  {event}: {f'{before[-1]} to {after[0]}' if len(before) and len(after) else 'no'}")


def timed_search(rows, seed):
    bk.detect_changes(
        steps(40, [20], [0, 9]) + np.cos(np.arange(40) ** 2)
    )  # loads what is compiled
    rng = np.random.default_rng(seed)
    truth = ((np.arange(1, 21) / 21 + rng.uniform(-0.015, 0.015, 20)) * rows).astype(int)
    levels = np.cumsum(rng.choice([-1, 1], 21) * rng.uniform(0.5, 2, 21))
    series, started = rng.normal(steps(rows, truth, levels)), time.process_time()
    found = bk.detect_changes(series, random_seed=seed).locations
    seconds, peak = (
        time.process_time() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    near = sum(any(abs(row - true) <= 50 for row in found) for true in truth)
    gigabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
    return (
        f"  {rows:,} rows: {seconds:.1f} s, {gigabytes:.2f} GB; "
        f"{len(found)} reported, {near} of 20 within 50 rows"
    )


def speed(options):
    """Twenty steps. Each search has a new process, so that the peak memory is its own"""
    for rows in options.rows:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(timed_search, rows, options.seed).result(), flush=True)


# A new process inherits its parent's peak memory, so speed comes first.
PARTS = {part.__name__: part for part in (speed, quiet, long, clean, seasons, power, tcpd, taxi)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cases", nargs="+", help="only simulations with one of these in the name")
    parser.add_argument("--runs", type=int, default=200, help="of each simulation")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[100_000, 1_000_000], help="for speed"
    )
    parser.add_argument("--seed", type=int, default=2026)
    options = parser.parse_args()
    for part, file in ("tcpd", "tcpd/annotations.json"), ("taxi", "nyc_taxi.csv"):
        if part in options.parts and not (options.folder / file).is_file():
            parser.error(f"{options.folder} has no {file}")
    warnings.simplefilter("ignore", UserWarning)
    for name in options.parts:
        print(PARTS[name].__doc__, flush=True)
        PARTS[name](options)
