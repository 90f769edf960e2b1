"""Slopes against a direct maximum likelihood, and sds between groups against a mixed model."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.differentiate import hessian
from scipy.special import expit

import bayes_kfam as bk
from bayes_kfam.kernels import RBF, Group, Linear, Matern32, Periodic

pytestmark = pytest.mark.filterwarnings("error")
LAPLACE = {"method": "laplace", "draws": 250, "random_seed": 0}
ROWS = 400


def patients(rng):
    X = pd.DataFrame({"age": rng.normal(50, 10, ROWS), "sex": rng.choice(["f", "m"], ROWS)})
    return X, np.column_stack([(X["age"] - 50) / 10, X["sex"] == "m"])


def ordinal(link, a, b):
    cuts = np.array([-np.inf, -1, a, a + np.exp(b), np.inf])
    return np.diff(expit(cuts - link[:, None]))


#: Each is a distribution of y, given the link and the log of a further parameter.
LAWS = {
    "bernoulli": lambda link, _: stats.bernoulli(expit(link)),
    "poisson": lambda link, _: stats.poisson(np.exp(link)),
    "beta": lambda link, s: stats.beta(np.exp(s) * expit(link), np.exp(s) * expit(-link)),
    "weibull": lambda link, s: stats.weibull_min(np.exp(s), scale=np.exp(link)),
    "gamma": lambda link, s: stats.gamma(np.exp(s), scale=np.exp(link - s)),
    "normal": lambda link, s: stats.norm(link, np.exp(s)),
}


def assert_maximum_likelihood(table, loss, size):
    """Where `loss` takes an intercept, the two slopes and anything further."""
    best = optimize.minimize(loss, np.zeros(size)).x
    curvature = hessian(
        lambda at: np.apply_along_axis(loss, 0, at), best, initial_step=0.01, order=2, maxiter=1
    ).ddf
    slopes, errors = (v[1:3] / [10, 1] for v in (best, np.diag(np.linalg.inv(curvature)) ** 0.5))
    assert (np.abs(table["mean"] - slopes) < 0.3 * errors).all()
    np.testing.assert_allclose(table["sd"], errors, rtol=0.15)


def linear_fit(family, X, y, **rows):
    return bk.KernelModel(family, kernel=Linear(), sigma=10.0).fit(X, y, **rows, **LAPLACE)


@pytest.mark.parametrize("family", LAWS)
def test_slopes_with_an_offset_or_censoring_are_the_maximum_likelihoods(family):
    rng = np.random.default_rng(0)
    (X, design), law = patients(rng), LAWS[family]
    offset, censored = rng.normal(0, 0.3, ROWS), np.zeros(ROWS, bool)
    y, rows = law(design @ [0.4, -0.7] + offset, 0.8).rvs(random_state=rng), {"offset": offset}
    if family in ("weibull", "gamma", "normal"):
        limits = rng.uniform(0.2, 3, ROWS)
        y, censored = np.minimum(y, limits), y > limits
        rows["censored"] = censored

    def loss(at):
        given = law(at[0] + design @ at[1:3] + offset, at[-1])
        own = given.logpdf(y) if hasattr(given, "pdf") else given.logpmf(y)
        return -np.where(censored, given.logsf(y), own).sum()

    model = bk.families.Normal(constant_noise=True) if family == "normal" else family
    table = linear_fit(model, X, y, **rows).coefficients()
    assert list(table.index) == ["age", "sex[m]"]
    assert_maximum_likelihood(table, loss, 3 if family in ("bernoulli", "poisson") else 4)


def test_ordinal_slopes_are_the_proportional_odds_models():
    rng = np.random.default_rng(0)
    X, design = patients(rng)
    y = rng.multinomial(1, ordinal(design @ [0.4, -0.7], 0, 0)).argmax(axis=1)

    def loss(at):
        return -np.log(ordinal(at[0] + design @ at[1:3], *at[3:])[np.arange(ROWS), y]).sum()

    assert_maximum_likelihood(linear_fit("ordinal", X, y).coefficients(), loss, 5)


@pytest.mark.parametrize("family", ["hurdle_gamma", "hurdle_negative_binomial"])
def test_a_hurdles_two_parts_are_a_logistic_and_a_truncated_regression(family):
    rng = np.random.default_rng(0)
    X, design = patients(rng)

    def amounts(link, s):
        counts = stats.nbinom(np.exp(s), expit(s - link))
        return LAWS["gamma"](link, s) if family == "hurdle_gamma" else counts

    y = amounts(1.5 + design @ [0.4, -0.7], 1).rvs(random_state=rng)
    y = y * (rng.random(ROWS) < expit(1 - design[:, 0]))

    def of_amounts(at):
        law = amounts(at[0] + design[y > 0] @ at[1:3], at[3])
        return -((law.logpdf if hasattr(law, "pdf") else law.logpmf)(y[y > 0]) - law.logsf(0)).sum()

    def of_zeros(at):
        return -stats.bernoulli.logpmf(y > 0, expit(at[0] + design @ at[1:])).sum()

    fit = linear_fit(family, X, y)
    assert_maximum_likelihood(fit.coefficients().filter(like="amount", axis=0), of_amounts, 4)
    assert_maximum_likelihood(fit.coefficients().filter(like="nonzero", axis=0), of_zeros, 3)
    low, high = fit.interval(X).to_numpy().T
    assert low.min() == 0 and np.mean((low <= y) & (y <= high)) > 0.88


def test_the_sd_between_groups_is_that_of_the_analysis_of_variance():
    rng = np.random.default_rng(0)
    y = 500 + rng.normal(0, 30, (40, 1)) + rng.normal(0, 20, (40, 5))
    expected = np.sqrt(y.mean(axis=1).var(ddof=1) - y.var(axis=1, ddof=1).mean() / 5)
    model = bk.KernelModel(bk.families.Normal(constant_noise=True), kernel=Group())
    fit = model.fit({"plate": np.arange(200) // 5}, y.ravel(), method="map")
    assert fit.coefficients().at["sd(plate)", "mean"] == pytest.approx(expected, rel=0.05)


def test_terms_are_the_trend_and_the_season_and_sum_to_the_prediction_beyond_the_data():
    X = pd.DataFrame({"month": np.arange(120.0)})
    trend, season = X["month"] / 5, np.sin(X["month"] * np.pi / 6)
    y = 300 + trend + season + np.random.default_rng(0).normal(0, 0.2, 120)
    family = bk.families.Normal(constant_noise=True)
    fit = bk.KernelModel(family, kernel=Linear() + Periodic(12)).fit(X[:96], y[:96], **LAPLACE)
    terms = fit.terms(X)
    np.testing.assert_allclose(terms.to_dataarray().sum("variable"), fit.predict(X), atol=1e-6)
    for name, truth in ("Linear(month)", trend), ("Periodic(month)", season):
        assert np.std(terms[name].mean(["chain", "draw"]).to_numpy() - truth) < 0.12
    assert [ax.get_title() for ax in fit.plot_terms(X)] == ["Linear(month)", "Periodic(month)"]


def test_an_effect_on_two_columns_is_the_mean_prediction_as_a_rate():
    rng = np.random.default_rng(0)
    X, design = patients(rng)
    X["idle"], exposure = rng.normal(size=ROWS), rng.uniform(1, 9, ROWS)
    y = rng.poisson(exposure * np.exp(0.3 * design.prod(axis=1)))
    model = bk.KernelModel("poisson", kernel=RBF(3.0), sigma=1.0)
    fit = model.fit(X, y, exposure=exposure, method="map")
    effect = fit.effect(["age", "sex"], at={"age": [40, 60]}, exposure=100)
    expected = fit.predict(X.assign(age=60, sex="m"), exposure=100).mean()
    assert effect.sel(age=60, sex="m").item() == pytest.approx(expected.item(), rel=1e-3)
    assert len(fit.plot_effect(["age", "sex"]).lines) == 2
    assert fit.plot_effect(["age", "idle"]).collections


def test_coordinates_in_the_same_units_may_be_rotated():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, [10, 2], (60, 2))
    y, turn = np.sin(X.sum(axis=1)) + rng.normal(0, 0.2, 60), np.array([[0.6, 0.8], [-0.8, 0.6]])
    family = bk.families.Normal(constant_noise=True)
    model = bk.KernelModel(family, kernel=Matern32(same_units=True))
    first, second = (model.fit(x, y, method="map").predict(x[:9] / 2) for x in (X, X @ turn))
    np.testing.assert_allclose(first, second, atol=0.01)


@pytest.mark.parametrize(
    ("family", "y", "other"),
    [
        ("gamma", [0, 1.5, 2.5, 0], "hurdle_gamma"),
        ("poisson", [0, 1.5, 2.5, 0], "hurdle_gamma"),
        ("binomial", [0.1, 0.5, 0.7, 0.2], "beta"),
        ("beta", [-1.0, 0.5, 2.5, 0.2], "normal"),
    ],
)
def test_a_response_that_a_family_cannot_take_names_one_that_can(family, y, other):
    trials = {"trials": 1} if family == "binomial" else {}
    with pytest.raises(ValueError, match=other):
        bk.KernelModel(family).fit([1, 2, 3, 4], y, **trials, method="map")
