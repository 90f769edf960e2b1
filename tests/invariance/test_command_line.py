"""The command on a file gives the numbers that Python gives on the same table."""

import functools
import json

import numpy as np
import pandas as pd
import pytest

import bayes_kfam as bk
from bayes_kfam.cli import main

pytestmark = pytest.mark.long
#: Each way to save a table: the file's name, and the function that writes it.
FORMS = {
    "plain.csv": lambda rows, path: rows.to_csv(path, index=False),
    "european.csv": lambda rows, path: rows.to_csv(
        path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y"
    ),
    "newest_first.csv": lambda rows, path: rows[::-1].to_csv(path, index=False),
    "book.xlsx": lambda rows, path: rows.to_excel(path, index=False),
    "table.parquet": lambda rows, path: rows.to_parquet(path),
}


@functools.cache
def table():
    """Days with a load, a shift, a count of faults, and a heat that steps up at row 70."""
    rng = np.random.default_rng(0)
    load, shift = rng.uniform(1, 9, 100).round(3), rng.choice(["day", "night"], 100)
    heat = rng.normal(20 + load / 4 + 6 * (np.arange(100) >= 70)).round(3)
    faults = rng.poisson(load / 4 * np.where(shift == "day", 1, 2))
    days = pd.date_range("2024-01-01", periods=100)
    return pd.DataFrame({"day": days, "load": load, "shift": shift, "heat": heat, "faults": faults})


@pytest.fixture(params=FORMS)
def saved(request, tmp_path, monkeypatch):
    """Saves rows in one of the forms, and gives the file's name."""
    monkeypatch.chdir(tmp_path)

    def saved(rows, prefix=""):
        FORMS[request.param](rows, prefix + request.param)
        return prefix + request.param

    return saved


@pytest.fixture
def printed(capsys):
    def printed(*words, status=0):
        assert main([*words, "--seed", "0", "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return printed


@functools.cache
def predictions():
    X = table()[["load", "shift"]]
    fit = bk.KernelModel("negative_binomial").fit(X, table()["faults"], method="map")
    return np.column_stack([fit.predict(X), fit.interval(X, prob=0.9)])


def test_fit_and_predict(saved):
    options = "--target", "faults", "--columns", "load", "shift", "--method", "map"
    assert main(["fit", saved(table()), *options, "--save", "fit.nc"]) == 0
    table().to_csv("new.csv", index=False)
    assert main(["predict", "fit.nc", "new.csv", "--output", "out.csv"]) == 0
    found = pd.read_csv("out.csv")[["prediction", "lower_90", "upper_90"]]
    np.testing.assert_allclose(found, predictions(), rtol=1e-4)


def test_predict_with_a_fit_from_python_whose_levels_are_not_text(saved):
    rows = table()[:40]
    X = pd.DataFrame({"line": np.resize([2.0, 1.0, 3.5], 40), "on": rows["shift"] == "day"})
    y = rows["heat"] + 3 * (X["line"] == 2) + 2 * X["on"]
    fit = bk.KernelModel("normal").fit(X.astype("category"), y, method="map")
    fit.save("fit.nc")
    assert main(["predict", "fit.nc", saved(X.assign(row=X.index)), "--output", "out.csv"]) == 0
    found = pd.read_csv("out.csv", sep=None, engine="python").sort_values("row")["prediction"]
    expected = fit.predict(X.astype("category"))
    np.testing.assert_allclose(found.astype(str).str.replace(",", ".").astype(float), expected)


@functools.cache
def change_test():
    rows = table().set_index("day")
    return bk.change_test(rows[:70], rows[70:], method="map", random_seed=0).to_dict()


def test_the_test_of_one_moment(saved, printed):
    found = printed("change", saved(table()), "--at", "2024-03-11", "--method", "map")
    assert found["changed"] and found["changed_columns"][0] == "heat"
    for name in "p_value", "statistic", "log_bayes_factor", "size", "rows", "changed_columns":
        assert found[name] == change_test()[name]


@functools.cache
def changes():
    return bk.detect_changes(table()[40:].set_index("day")[["heat"]], random_seed=0).to_dict()


def test_the_search(saved, printed):
    found = printed("change", saved(table()[40:]), "--columns", "heat")
    assert found["locations"] == [30]
    for name in "p_value", "changes":
        assert found[name] == changes()[name]


@functools.cache
def alarms():
    rows = table().set_index("day")[["heat", "shift"]]
    monitor = bk.Monitor(rows[:60], run_length=50, random_seed=0)
    return [(a.position, a.onset, a.columns) for a in monitor.update(rows[60:])], monitor


def test_the_monitor(saved, printed):
    start = "--reference", saved(table()[:60], "normal_"), "--run-length", "50"
    words = "monitor", saved(table()), "--state", "state.nc", "--columns", "heat", "shift"
    found, (expected, monitor) = printed(*words, *start, status=3), alarms()
    assert [(a["position"], a["onset"], a["columns"]) for a in found["alarms"]] == expected
    assert (found["threshold"], found["score"]) == (monitor.threshold, monitor.score)
