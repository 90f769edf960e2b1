"""Groups, effects and importance, against closed forms and predictions averaged by hand."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_kfam as bk
from bayes_kfam.kernels import RBF, Group, Linear
from bayes_kfam.results.strata import Strata

pytestmark = pytest.mark.filterwarnings("error")
DRAWS = ["chain", "draw"]
LAPLACE = {"method": "laplace", "random_seed": 0}


def trial(rows=150, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"dose": rng.uniform(0, 10, rows), "arm": rng.choice(["a", "b"], rows)})
    X["idle"], X["flag"] = rng.normal(size=rows), rng.random(rows) < 0.5
    return X, 3 * X["dose"] + 4 * (X["arm"] == "b") + rng.normal(0, 1, rows)


@pytest.fixture(scope="module")
def fit():
    return bk.KernelModel("normal").fit(*trial(), method="laplace", random_seed=0)


def test_effects_recover_the_truth_under_the_columns_own_labels(fit):
    by_dose, by_arm = fit.effect("dose", at=[2, 3]), fit.effect("arm")
    assert by_dose.dims == ("chain", "draw", "dose")
    contrasts = {
        3: by_dose.sel(dose=3) - by_dose.sel(dose=2),
        4: by_arm.sel(arm="b") - by_arm.sel(arm="a"),
    }
    for truth, contrast in contrasts.items():
        assert abs(contrast.mean() - truth) < 3 * contrast.std() < 0.6
    assert fit.effect("flag")["flag"].to_numpy().tolist() == [False, True]
    assert fit.effect("dose").sizes["dose"] == 20
    assert [label.get_text() for label in fit.plot_effect("arm").get_xticklabels()] == ["a", "b"]


def test_importance_is_the_spread_that_each_column_causes(fit):
    table = fit.importance()
    assert list(table.columns) == ["mean", "low", "high"]
    assert list(table.index[:2]) == ["dose", "arm"]
    np.testing.assert_allclose(table["mean"][:2], [3 * trial()[0]["dose"].std(), 2], rtol=0.12)
    assert table["high"][2:].max() < 0.4


@pytest.mark.parametrize("family", ["normal", "poisson", "bernoulli"])
def test_an_effect_has_the_mean_and_sd_of_joint_predictions(family):
    X, y = trial(40)
    y = {"normal": y, "poisson": (y / 5).round().clip(0), "bernoulli": y > 15}[family]
    model = bk.KernelModel(family, kernel=RBF(0.8), sigma=0.7)
    fit, at = model.fit(X, y, method="laplace", draws=2000, random_seed=0), [3, 4, 30]
    moved = fit.predict(pd.concat([X.assign(dose=v) for v in at], ignore_index=True), joint=True)
    expected = moved.to_numpy().reshape(8000, 3, 40, -1).mean(axis=2)[..., -1]
    ours = fit.effect("dose", at=at).to_numpy().reshape(8000, 3, -1)[..., -1]
    for a, b in (ours, expected), (np.diff(ours), np.diff(expected)):
        np.testing.assert_allclose(a.mean(axis=0), b.mean(axis=0), atol=0.1 * b.std(axis=0).max())
        np.testing.assert_allclose(a.std(axis=0), b.std(axis=0), rtol=0.15)


@pytest.mark.parametrize("family", ["categorical", "markov_field"])
def test_an_effect_on_a_subsample_gives_the_probabilities_of_all_rows(family, monkeypatch):
    X, y = trial(600)
    y = np.digitize(y, [10, 25]) if family == "categorical" else np.c_[y > 25, X["idle"] > 1]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The residuals check")  # the fixed kernel is too smooth
        fit = bk.KernelModel(family, kernel=RBF(2.0), sigma=1.0).fit(X, y, method="map")
    expected = fit.predict(X.assign(arm="b")).mean("obs")
    monkeypatch.setattr("bayes_kfam.results.effects._affordable_rows", lambda *_: 300)
    np.testing.assert_allclose(fit.effect("arm").sel(arm="b"), expected, atol=0.008)


def test_a_summary_is_in_the_units_of_the_data(fit):
    X, y = trial()
    other = bk.KernelModel("normal").fit(X.assign(dose=1000 * X["dose"]), 10 * y, method="map")
    ratios = other.summary()["map"] / fit.summary()["map"]
    expected = {
        "lengthscale of dose": 1000,
        "lengthscale of idle": 1,
        "sd of Matern52(dose, arm, idle, flag)": 10,
        "noise": 10,
    }
    np.testing.assert_allclose(ratios[list(expected)], list(expected.values()), rtol=0.05)
    assert fit.hyperparameters["lengthscale_mean"].shape == (4,)
    assert "pareto_k" in fit.summary() and "r_hat" not in fit.summary(kind="all")


def panel(groups, size, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"day": np.tile(np.arange(size) - (size - 1) / 2, groups)})
    X["who"] = np.repeat(300 + np.arange(groups), size)
    level, slope = rng.normal([[0], [2]], [[3], [0.5]], (2, groups)).repeat(size, axis=1)
    return X, level + slope * X["day"] + rng.normal(size=len(X))


def test_pooled_intercepts_are_shrunken_group_means():
    X, y = panel(8, 4)
    family, settings = bk.families.Normal(constant_noise=True, noise=3.0), {"standardize": False}
    model = bk.KernelModel(
        family, kernel=Group(columns="who"), sigma=2.0, intercept=False, **settings
    )
    fit = model.fit(X, y, method="laplace", draws=2000, random_seed=0)
    expected = y.groupby(X["who"]).transform("mean") * 4 / (4 + 9 / 4)
    np.testing.assert_allclose(fit.predict(X, average=True), expected, atol=1e-5)
    with pytest.warns(UserWarning, match="new level"):
        assert fit.predict(X[:1].assign(who=7)).std() == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("groups", [25, 130])
def test_pooled_slopes_have_the_mixed_models_mean_and_standard_error(groups):
    """In a balanced design those are the mean of the groups' own slopes, and its standard error."""
    X, y = panel(groups, 6)
    slopes = np.polyfit(X["day"][:6], y.to_numpy().reshape(groups, 6).T, 1)[0]
    day, who = Linear(columns="day"), Group(columns="who")
    model = bk.KernelModel("normal", kernel=day + who + day * who)
    fit = model.fit(X, y, method="laplace", random_seed=0)
    contrast = fit.effect("day", at=[0, 1]).diff("day")
    assert contrast.mean() == pytest.approx(slopes.mean(), abs=0.03)
    assert contrast.std() == pytest.approx(stats.sem(slopes), rel=0.15)


def test_the_importance_of_a_flag_between_groups_is_half_its_contrast_with_the_same_interval():
    X, y = panel(30, 4)
    X["treated"] = X["who"] % 2 == 0
    kernel = Linear(columns=["day", "treated"]) + Group(columns="who")
    fit = bk.KernelModel("normal", kernel=kernel).fit(X, y + 5 * X["treated"], **LAPLACE)
    half = abs(fit.effect("treated").diff("treated")) / 2
    expected = [half.mean(), *np.quantile(half, [0.05, 0.95])]
    np.testing.assert_allclose(fit.importance().loc["treated"], expected, atol=0.4 * half.std())


@pytest.mark.parametrize("seed", range(2))
def test_a_rare_flag_keeps_its_importance_when_rows_are_sampled(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"flag": rng.permutation(5000) < 5, "x": rng.normal(size=5000)})
    y = 60 * X["flag"] + X["x"] / 2 + rng.normal(0, 0.3, 5000)
    model = bk.KernelModel(bk.families.Normal(constant_noise=True), kernel=Linear())
    importance = model.fit(X, y, **LAPLACE).importance()["mean"]
    np.testing.assert_allclose(importance, [60 * X["flag"].std(), 0.5], rtol=0.05)


def test_an_effects_interval_holds_the_average_over_all_of_many_uneven_rows():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"g": rng.choice(["a", "b"], 20_000), "x": rng.normal(size=20_000)})
    days = rng.lognormal(0, 2.5, 20_000)
    y = rng.poisson(days * np.exp(0.2 * X["x"] - 2 * (X["g"] == "b")))
    fit = bk.KernelModel("poisson", kernel=Linear(), sigma=1.0).fit(X, y, exposure=days, **LAPLACE)
    whole = [fit.predict(X.assign(g=g), exposure=days, average=True).mean() for g in "ab"]
    low, high = fit.effect("g").quantile([0.05, 0.95], DRAWS)
    assert ((low < whole) & (whole < high) & (high < 1.05 * low)).all()


@pytest.mark.parametrize("seed", range(3))
def test_one_row_from_each_stratum_averages_without_bias(seed):
    rng = np.random.default_rng(seed)
    guess, weights = rng.standard_t(2, 500), rng.lognormal(0, 2, 500)
    values, strata = guess + rng.normal(size=500), Strata.along(guess, weights, 40)
    totals = values[strata.sample(rng, 4000)] @ strata.totals
    assert len(strata) <= 41
    assert totals.mean() == pytest.approx(values @ weights, abs=4 * stats.sem(totals))
