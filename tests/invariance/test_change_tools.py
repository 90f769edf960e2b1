"""Equivalent inputs give the same results from the change test, the search and the monitor.

Every entry of `INPUTS` is crossed with every entry of `TOOLS`, and with each output that `OUTPUTS`
lists for that tool's kind of result. A new input, tool or output joins by one line there.
"""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bayes_kfam as bk
from bayes_kfam.change import Changes, ChangeTest, detect_each

pytestmark = pytest.mark.long
REFERENCE, AT, ROWS = 55, 70, 130
#: Names that sort in the opposite order.
RENAMED = {"day": "z", "evening": "m", "night": "b", "weekend": "a", "01": "second", "02": "first"}


@functools.cache
def table():
    """Columns of each kind. At row `AT` the load and the output rise, and a new shift appears."""
    rng, later = np.random.default_rng(0), np.arange(ROWS) >= AT
    load = rng.normal(2 * later)
    usual = rng.choice(["day", "evening", "night"], ROWS)
    shift = np.where(later & (rng.random(ROWS) < 0.4), "weekend", usual)
    return pd.DataFrame(
        {
            "load": load,
            "heat": np.where(rng.random(ROWS) < 0.15, np.nan, rng.normal(size=ROWS)),
            "shift": shift,
            "line": rng.choice(["01", "02"], ROWS),
            "grade": pd.Categorical.from_codes(rng.integers(2, size=ROWS), ["low", "high"], True),
            "output": rng.normal((usual == "day") + 2 * later, 0.5),
        }
    )


@dataclass(frozen=True)
class Input:
    """One way to give a tool the same data. `unit` is the factor on the numbers in `convert`."""

    convert: Callable = lambda rows: rows
    unit: float = 1.0
    shuffled: bool = False
    saved: bool = False
    n_jobs: int = 1
    batch: int = ROWS

    def rows(self, start=0, stop=ROWS, columns=None):
        rows = table()[start:stop][columns or list(table())].reset_index(drop=True)
        return self.convert(rows.sample(frac=1, random_state=0) if self.shuffled else rows)

    def kept(self, result):
        if not self.saved:
            return result
        with tempfile.TemporaryDirectory() as folder:
            result.save(path := Path(folder) / "result.nc")
            return bk.load(path)


def numbers(change):
    return lambda rows: rows.assign(**change(rows.select_dtypes(float)))


def labels(change):
    return lambda rows: rows.assign(
        **{name: change(rows[name]) for name in rows.select_dtypes("str")}
    )


def in_polars(rows):
    order = {"grade": pl.Enum(["low", "high"])} if "grade" in rows else {}
    return pl.from_pandas(rows).cast(order)


INPUTS = {
    "columns in reverse": Input(lambda rows: rows.iloc[:, ::-1]),
    "levels in reverse": Input(labels(lambda s: pd.Categorical(s, sorted(set(s), reverse=True)))),
    "levels renamed": Input(labels(lambda s: s.map(RENAMED))),
    "other units": Input(numbers(lambda x: 1000 * x - 5e4), unit=1000),
    "polars": Input(in_polars),
    "Arrow": Input(lambda rows: pa.Table.from_pandas(rows, preserve_index=False)),
    "a save": Input(saved=True, batch=60),
    "two workers": Input(n_jobs=2),
    "new rows one by one": Input(batch=1),
    "rows shuffled": Input(shuffled=True),
}

SEEDED = {"missing": "keep", "random_seed": 0}


def two_windows(given, columns=None, **options):
    windows = given.rows(0, AT, columns), given.rows(AT, ROWS, columns)
    options = {"method": "map", "dependence": "none", "n_jobs": given.n_jobs} | options
    return given.kept(bk.change_test(*windows, **SEEDED, **options))


def search(given):
    return given.kept(bk.detect_changes(given.rows(columns=["load", "heat", "shift"]), **SEEDED))


def search_each(given):
    many = {"first": given.rows(0, 20, ["line"]), "whole": given.rows(columns=["load"])}
    return given.kept(detect_each(many, n_jobs=given.n_jobs, **SEEDED)["whole"])


class Watched(NamedTuple):
    monitor: bk.Monitor
    alarms: list


def watch(given, **options):
    monitor, alarms = bk.Monitor(given.rows(0, REFERENCE), run_length=100, **SEEDED, **options), []
    for start in range(REFERENCE, ROWS, given.batch):
        monitor = given.kept(monitor)
        alarms += monitor.update(given.rows(start, start + given.batch))
    return Watched(monitor, alarms)


TOOLS = {
    "change_test": two_windows,
    "change_test by Laplace": functools.partial(
        two_windows, method="laplace", dependence="auto", draws=100
    ),
    "change_test by glr": functools.partial(
        two_windows, statistic="glr", columns=["load", "shift"], permutations=199
    ),
    "change_test of a target": functools.partial(
        two_windows, columns=["heat", "line", "output"], target="output", max_rank=20
    ),
    "detect_changes": search,
    "detect_each": search_each,
    "Monitor": watch,
    "Monitor that relearns": functools.partial(watch, relearn=True),
}


def summary(test, given):
    sizes = test.summary()
    sizes.loc[sizes.index == "effect"] /= given.unit
    return sizes


def log_ratio(test, given):
    """At the first rows, which come in batches too."""
    given, columns = Input(given.convert, batch=given.batch), list(test.before)
    parts = [given.rows(a, min(a + given.batch, 4), columns) for a in range(0, 4, given.batch)]
    ratios = [test.log_ratio(rows) for rows in parts]
    return np.concatenate([each.mean([d for d in each.dims if d != "obs"]) for each in ratios])


OUTPUTS = {
    ChangeTest: {
        "verdict": lambda test, _: (test.changed, sorted(test.changed_columns)),
        "p-value": lambda test, _: test.p_value,
        "statistic": lambda test, _: [test.statistic, test.log_bayes_factor or 0, test.inflation],
        "threshold": lambda test, _: test.threshold,
        "columns' p-values": lambda test, _: test.columns()["p_value"].sort_index(),
        "columns' sizes": lambda test, _: test.columns()["size"].sort_index(),
        "summary": summary,
        "log ratio": log_ratio,
    },
    Changes: {
        "verdict": lambda found, _: (found.locations, found.to_frame()["column"].tolist()),
        "p-value": lambda found, _: [found.p_value, *found.to_frame()["p_value"]],
        "position": lambda found, _: found.position_posterior(),
        "score": lambda found, _: found.score,
        "sizes": lambda found, _: found.to_frame()[["size", "size_low", "size_high"]],
        "segments": lambda found, given: found.segments()["load sd"] / given.unit,
    },
    Watched: {
        "verdict": lambda run, _: tuple((a.position, a.onset) for a in run.alarms),
        "columns": lambda run, _: tuple(sorted(run.alarms[-1].columns)),
        "threshold": lambda run, _: run.monitor.threshold,
        "history": lambda run, _: run.monitor.history()["score"],
    },
}


@functools.cache
def outputs(tool, given):
    with joblib.parallel_config("threading"):  # other tests start processes, which takes seconds
        result = TOOLS[tool](given)
    return {name: read(result, given) for name, read in OUTPUTS[type(result)].items()}


#: Pairs that are not compared: the input, the tools' names or their beginnings, and the reason.
EXEMPT = [
    ("rows shuffled", ("detect_", "Monitor"), "the order of the rows is what they look into"),
    ("rows shuffled", ("change_test by Laplace",), "dependence='auto' reads the order as time"),
    ("two workers", ("detect_changes", "Monitor"), "they take no n_jobs"),
    ("new rows one by one", ("detect_",), "their results take no new rows"),
]
#: The same seed's permutations fall on other rows, so these agree only within Monte Carlo error.
#: Each tolerance is about three standard errors of a difference, at 199 permutations.
MONTE_CARLO = {("rows shuffled", "columns' p-values"): 0.15, ("rows shuffled", "threshold"): 0.8}
PAIRS = [
    (tool, name)
    for tool in TOOLS
    for name in INPUTS
    if not any(name == exempt and tool.startswith(tools) for exempt, tools, _ in EXEMPT)
]


@pytest.mark.parametrize("tool", TOOLS)
def test_each_tool_finds_a_change(tool):
    """Or the comparisons below would be of empty results."""
    verdict = outputs(tool, Input())["verdict"]
    assert verdict and all(verdict)


@pytest.mark.parametrize(("tool", "name"), PAIRS)
def test_an_equivalent_input_gives_the_same_outputs(tool, name):
    found = outputs(tool, INPUTS[name])
    for output, expected in outputs(tool, Input()).items():
        if isinstance(expected, tuple):
            assert found[output] == expected, output
        else:
            tolerance = MONTE_CARLO.get((name, output), 1e-6)
            np.testing.assert_allclose(found[output], expected, 1e-4, tolerance, err_msg=output)


@pytest.mark.parametrize("name", ["columns in reverse", "levels renamed"])
def test_categories_with_more_combinations_than_the_basis_holds(name):
    """Which rows make the basis, and which levels get indicators, then matter."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers([3, 4, 30], size=(300, 3)), columns=[*"abc"]).map(
        "n{:02}".format
    )
    other = (
        rows.iloc[:, ::-1] if name == "columns in reverse" else rows.map(lambda s: "n" + s[:0:-1])
    )
    options = {"method": "map", "dependence": "none", "max_rank": 15} | SEEDED
    first, second = (bk.change_test(t[:150], t[150:], **options) for t in (rows, other))
    assert second.statistic == pytest.approx(first.statistic)
    assert second.log_bayes_factor == pytest.approx(first.log_bayes_factor)
