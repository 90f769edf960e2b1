import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_kfam as bk
from bayes_kfam.cli import main

SAVE = ("--method", "map", "--save", "fit.nc")


@pytest.fixture
def data(run):
    """The contents of data.csv."""
    rng = np.random.default_rng(0)
    x, hours = rng.uniform(-2, 2, 50), rng.uniform(1, 3, 50)
    frame = pd.DataFrame(
        {
            "x": x,
            "hours": hours,
            "level": np.sin(x) + rng.normal(0, 0.3, 50),
            "count": rng.poisson(hours * np.exp(x)),
            "on": (x > 0).astype(int),
            "region": np.array(["EU", "NA", "01"])[np.digitize(x, [-0.7, 0.7])],
        }
    )
    frame.to_csv("data.csv", index=False)
    return frame


def table(text, **options):
    return pd.read_csv(io.StringIO(text), keep_default_na=False, **options)


@pytest.mark.parametrize(
    ("family", "target", "column"),
    [
        ("bernoulli", "on", "probability_1"),
        ("categorical", "region", "probability_NA"),
        ("hinge", "on", "probability_1"),
        ("normal", "level", "prediction"),
        ("natural_normal", "level", "prediction"),
        ("conditional_density", "level", "prediction"),
        ("poisson", "count", "prediction"),
        ("hurdle_negative_binomial", "count", "prediction"),
        ("density", None, "density"),
        ("point_process", None, "intensity"),
        ("one_class", None, "novel"),
    ],
)
def test_each_family_predicts_as_the_library_does(data, succeeds, family, target, column):
    options = [] if target is None else ["--target", target]
    succeeds("fit", "data.csv", "--family", family, "--columns", "x", *options, *SAVE)
    found = table(succeeds("predict", "fit.nc", "data.csv").out)
    fit = bk.KernelModel(family).fit(data[["x"]], target and data[target], method="map")
    expected = fit.predict(data[["x"]]).to_numpy()
    expected = expected[:, -1] if expected.ndim == 2 else expected
    np.testing.assert_allclose(found[column], 1 - expected if column == "novel" else expected, 1e-6)
    assert found["region"].tolist() == data["region"].tolist()


@pytest.mark.parametrize(
    ("target", "family"), [("on", "bernoulli"), ("region", "categorical"), ("level", "normal")]
)
def test_the_target_chooses_the_family(data, succeeds, target, family):
    outcome = succeeds("fit", "data.csv", "--target", target, "--columns", "x", *SAVE)
    assert outcome.out.startswith(f"The {family} model was fitted to 50 observations")


def test_censoring_an_offset_and_an_order_reach_the_fit(data, succeeds):
    options = "--target", "hours", "--columns", "x", "--censored", "on", "--offset", "level"
    succeeds("fit", "data.csv", *options, *SAVE)
    found = table(succeeds("predict", "fit.nc", "data.csv", "--offset", "level").out)
    rows = {"censored": data["on"] == 1, "offset": data["level"]}
    fit = bk.KernelModel("weibull").fit(data[["x"]], data["hours"], **rows, method="map")
    expected = fit.predict(data[["x"]], offset=data["level"])
    np.testing.assert_allclose(found["prediction"], expected, 1e-4)
    order = "EU", "NA", "01"
    succeeds("fit", "data.csv", "--target", "region", "--columns", "x", "--order", *order, *SAVE)
    assert tuple(bk.load("fit.nc").classes_) == order


def whole_numbers(kind, x, rng):
    return {
        "few events": rng.poisson(np.exp(x - 1)),
        "many events": rng.poisson(np.exp(4 + x / 2)),
        "clustered events": rng.negative_binomial(4, 4 / (4 + np.exp(5 + x / 2))),
        "heights": rng.normal(170 + 8 * x, 4).round(),
        "ratings": rng.normal(3 + x / 2, 0.7).round().clip(1, 5),
        "prices": 100 * rng.lognormal(5 + x / 2, 0.2).round(),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["few events", "many events", "clustered events", "heights", "ratings", "prices"]
)
def test_counts_get_a_count_family_and_whole_measurements_do_not(succeeds, kind):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 100)
    pd.DataFrame({"x": x, "y": whole_numbers(kind, x, rng)}).to_csv("a.csv", index=False)
    families = ["negative_binomial", "normal"]
    chosen, other = families if kind.endswith("events") else families[::-1]
    outcome = succeeds("fit", "a.csv", "--target", "y", "--method", "map")
    assert outcome.out.startswith(f"The {chosen} model")
    assert f"Pass --family {other}" in outcome.err


def test_an_exposure_chooses_a_count_family(data, succeeds):
    options = "--target", "on", "--columns", "x", "--exposure", "hours", "--method", "map"
    assert succeeds("fit", "data.csv", *options).out.startswith("The negative_binomial model")


def test_a_posterior_with_its_report_and_intervals(data, succeeds):
    options = "--target", "level", "--columns", "x", "--method", "laplace", "--seed", 1
    succeeds("fit", "data.csv", *options, "--save", "fit.nc", "--report", "fit.html")
    assert "Kernel model: normal" in Path("fit.html").read_text(encoding="utf-8")
    assert bk.load("fit.nc").random_seed == 1
    data.iloc[:, ::-1].to_csv("new.csv", index=False, sep=";", decimal=",")
    assert succeeds("predict", "fit.nc", "new.csv", "--output", "out.csv").out == ""
    found = table(Path("out.csv").read_text(), sep=";", decimal=",")
    assert 0.8 <= found["level"].between(found["lower_90"], found["upper_90"]).mean() < 1


def test_exposure_scales_the_counts(data, succeeds):
    options = "--target", "count", "--family", "poisson", "--columns", "x", "--exposure", "hours"
    succeeds("fit", "data.csv", *options, *SAVE)
    rates = succeeds("predict", "fit.nc", "data.csv")
    assert rates.err.count("so it is 1. Pass --exposure.") == 1
    counts = table(succeeds("predict", "fit.nc", "data.csv", "--exposure", "hours").out)
    np.testing.assert_allclose(counts["prediction"], table(rates.out)["prediction"] * data["hours"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--target"),
        (["--family", "normal"], "needs --target"),
        (["--family", "density", "--target", "on"], "takes no --target"),
        (["--family", "logistic"], "bernoulli"),
        (["--target", "On"], "no column 'On'"),
        (["--target", "on"], "column 'region' of data.csv"),
        (["--target", "on", "--columns", "x", "on"], "'on' is given twice"),
        (["--target", "level", "--family", "categorical", "--columns", "x"], "looks continuous"),
        (["--target", "level", "--family", "poisson", "--columns", "x"], "fractional"),
    ],
)
def test_a_doubtful_fit_is_refused(data, fails, options, message):
    assert message in fails("fit", "data.csv", *options)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("n.d.", "'n.d.' at line 9 is not a number"), ("NA", "'NA' at line 9 is a missing value")],
)
def test_a_stray_cell_does_not_turn_numbers_into_classes(data, fails, cell, message):
    data.assign(on=data["on"].astype(str).mask(data.index == 7, cell)).to_csv("b.csv", index=False)
    assert message in fails("fit", "b.csv", "--target", "on", "--columns", "x")


def test_predict_refuses_what_it_cannot_use(data, succeeds, fails):
    succeeds("fit", "data.csv", "--target", "on", "--columns", "x", *SAVE)
    data.drop(columns="x").to_csv("other.csv", index=False)
    assert "no column 'x'" in fails("predict", "fit.nc", "other.csv")
    assert "not a netCDF file" in fails("predict", "data.csv", "fit.nc")
    for path in "fit.nc", "data.csv":
        assert "would overwrite" in fails("predict", "fit.nc", "data.csv", "--output", path)
    succeeds("predict", "fit.nc", "data.csv", "--output", "out.csv")
    assert "already has the column(s) 'prediction'" in fails("predict", "fit.nc", "out.csv")
    bk.change_test(data["x"][:25], data["x"][25:], method="map").save("test.nc")
    assert "does not hold a fit" in fails("predict", "test.nc", "data.csv")


def test_a_mixed_table_is_fitted_explained_and_predicted(tmp_path, capsys):
    rng, paths = np.random.default_rng(0), [str(tmp_path / n) for n in ("a.csv", "a.nc", "b.csv")]
    frame = pd.DataFrame({"dose": rng.uniform(0, 3, 80), "care": rng.choice(["None", "full"], 80)})
    frame["n"] = rng.integers(5, 20, 80)
    frame["cured"] = rng.binomial(frame["n"], np.where(frame["care"] == "full", 0.8, 0.2))
    frame.loc[3, "dose"], frame.loc[5, "care"] = np.nan, None
    frame.to_csv(paths[0], index=False)
    command = ["fit", paths[0], "--target", "cured", "--trials", "n", "--method", "laplace"]
    assert main(command) != 0
    assert "--missing keep" in capsys.readouterr().err
    assert main([*command, "--missing", "keep", "--seed", "0", "--save", paths[1]]) == 0
    assert "The prediction along care" in capsys.readouterr().out
    assert main(["predict", paths[1], paths[0], "--trials", "n", "--output", paths[2]]) == 0
    X, fit = frame[["dose", "care"]], bk.load(paths[1])
    assert fit.importance().index[0] == "care"
    expected = fit.predict(X, trials=frame["n"], average=True)
    np.testing.assert_allclose(pd.read_csv(paths[2])["prediction"], expected)
