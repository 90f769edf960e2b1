"""A default fit finds what its residuals show, and a user's kernel is told what it misses."""

from dataclasses import replace

import numpy as np
import pandas as pd
import preliz as pz
import pytest
from scipy import optimize, stats
from scipy.signal import lfilter
from sklearn.gaussian_process import kernels as sk

import bayes_kfam as bk
from bayes_kfam._util.parallel import progress
from bayes_kfam.families.beta_binomial import BetaBinomial
from bayes_kfam.inference.search.evidence import Evidence
from bayes_kfam.inference.search.residuals import strongest_structure
from bayes_kfam.model import problem_of

pytestmark = pytest.mark.filterwarnings("error")


def rmse(fit, X, truth):
    return np.sqrt(np.mean((fit.predict(X, average=True).to_numpy() - truth) ** 2))


def test_the_test_of_structure_keeps_its_level_under_unequal_noise_and_has_power():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(200):
        x = rng.uniform(size=(200, 3))
        noise = np.exp(2 * x[:, :1]) * rng.standard_t(4, (200, 1))
        p_values.append(strongest_structure(x, noise, range(3)).p_value)
    assert np.mean(np.less(p_values, 0.05)) <= 0.08
    found = strongest_structure(x, np.sin(30 * x[:, 1:2]) + rng.normal(0, 0.5, (200, 1)), range(3))
    assert found.columns == (1,) and found.p_value < 1e-6


def test_a_ripple_is_not_taken_for_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 300)
    truth = x + 0.4 * np.sin(9 * x)
    fit = bk.KernelModel("normal").fit(x, truth + rng.normal(0, 0.1, 300), method="map")
    assert rmse(fit, x, truth) < 0.06


def test_a_long_series_gains_a_local_term_and_a_users_kernel_is_told_of_one():
    rng, x = np.random.default_rng(0), pd.DataFrame({"day": np.arange(2000)})
    truth = lfilter([1], [1, -0.9], rng.normal(0, 0.4, 2000))
    y, family = truth + rng.normal(0, 0.3, 2000), bk.families.Normal(constant_noise=True)
    fit = bk.KernelModel(family).fit(x, y, method="map")
    assert "local term in day" in str(fit)
    assert rmse(fit, x, truth) < 0.25  # the Kalman smoother's is 0.237
    with pytest.warns(bk.CheckWarning, match=r"add a term such as Matern32\(columns='day'\)"):
        own = bk.KernelModel(family, kernel=bk.kernels.Linear()).fit(x, y, method="map")
    assert "local term" not in str(own)


@pytest.mark.parametrize("seed", range(4))
def test_a_short_random_walk_is_filled_in_as_well_as_by_straight_lines(seed):
    """Straight lines are the best guess between two points of a random walk."""
    rng, x = np.random.default_rng(seed), np.arange(160.0)
    y, new = np.cumsum(rng.normal(0.3, 1, 160)), rng.random(160) < 0.25
    family = bk.families.Normal(constant_noise=True)
    fit = bk.KernelModel(family).fit(x[~new], y[~new], method="map")
    best = np.sqrt(np.mean((np.interp(x[new], x[~new], y[~new]) - y[new]) ** 2))
    assert "local term" in str(fit)
    assert rmse(fit, x[new], y[new]) < 1.1 * best


def test_smooth_data_gains_nothing():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, 800)
    fit = bk.KernelModel("poisson").fit(x, rng.poisson(np.exp(1 + np.sin(x))), method="map")
    assert set(fit.hyperparameters) == {"lengthscale", "sigma"}


def test_scattered_successes_gain_row_noise_and_intervals_that_cover():
    rng = np.random.default_rng(0)
    x, trials = rng.uniform(size=900), np.full(900, 50)
    y = rng.binomial(trials, rng.beta(2 + 4 * x, 6 - 4 * x))
    model = bk.KernelModel("binomial")
    fit = model.fit(x[:300], y[:300], trials=50, method="laplace", draws=50, random_seed=0)
    low, high = fit.interval(x[300:], trials=50).to_numpy().T
    assert "noise in each row" in str(fit)
    assert 0.87 < np.mean((low <= y[300:]) & (y[300:] <= high)) < 0.96


def test_the_noise_maximises_the_likelihood_with_the_mean_integrated_out():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (25, 1))
    y = rng.normal(np.sin(2 * x[:, 0]), 0.3 * np.exp(x[:, 0] / 2))
    settings = {"sigma": 1.0, "intercept": False, "standardize": False}
    model = bk.KernelModel(bk.families.Normal(noise=0.3), kernel=bk.kernels.RBF(0.5), **settings)
    fit = model.fit(x, y, method="map")
    root = fit.hyperparameters.get("sigma_log_variance", 1.0) * np.linalg.cholesky(
        sk.RBF(0.5)(x) + 1e-9 * np.eye(25)
    )

    def loss(weights):
        gram = sk.RBF(0.5)(x) + np.diag(0.09 * np.exp(root @ weights))
        return (y @ np.linalg.solve(gram, y) + np.linalg.slogdet(gram)[1] + weights @ weights) / 2

    best = optimize.minimize(loss, np.zeros(25)).x
    np.testing.assert_allclose(fit.noise(x), 0.3 * np.exp(root @ best / 2), rtol=0.01)


@pytest.mark.parametrize(("trials", "error"), [(1, 1e-9), (30, 1e-9), (5000, 0.002)])
def test_the_beta_binomial_distribution_function_is_scipys(trials, error):
    rng = np.random.default_rng(0)
    y, shapes = rng.integers(-1, trials + 2, 50), np.exp(rng.uniform(-1, 6, (2, 50)))
    expected = stats.betabinom.cdf(y, trials, *shapes)
    np.testing.assert_allclose(BetaBinomial().cdf(y, trials, *shapes), expected, atol=error)


@pytest.mark.filterwarnings("ignore:The single mode check")
def test_ties_from_rounding_leave_a_quiet_stretch_its_small_noise():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 150)
    y = np.rint(rng.normal(0, np.exp(3.5 * (2 * x - 0.7).clip(0, 1))))
    assert np.mean(y == 0) > 0.1
    assert 0.6 < bk.KernelModel("normal").fit(x, y, method="map").noise([0.15]).item() < 1.6


@pytest.mark.filterwarnings("ignore:The single mode check")
@pytest.mark.parametrize("seed", [5, 6])
def test_wild_rows_in_precise_data_leave_new_rows_intervals_within_the_range_of_y(seed):
    X = np.random.default_rng(seed).uniform(1, 3, size=(160, 2))
    y = np.round(300 * X.prod(axis=1))
    y[:2] += 1500
    fit = bk.KernelModel("normal").fit(X[:80], y[:80], method="laplace", random_seed=0)
    low, high = fit.interval(X[80:], prob=0.9).to_numpy().T
    assert fit.converged
    assert (high - low).max() < np.ptp(y)
    assert np.mean((low < y[80:]) & (y[80:] < high)) > 0.85


@pytest.mark.parametrize("seed", range(4))
def test_a_tiny_noise_among_many_outliers_reaches_the_curve(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, 120)
    y = np.sin(x) + rng.normal(0, np.where(rng.random(120) < 0.2, 3.0, 0.001))
    family = bk.families.StudentT(noise=0.001, degrees_of_freedom=2.5)
    model = bk.KernelModel(family, kernel=bk.kernels.RBF(1.0), sigma=1.0, standardize=False)
    errors = model.fit(x, y, method="map").predict(x).to_numpy() - np.sin(x)
    assert np.median(np.abs(errors)) < 0.001


def test_whole_numbers_that_repeat_exactly_keep_the_noise_of_their_rounding():
    rng, x = np.random.default_rng(0), np.arange(40.0).repeat(3)
    y = np.rint(3 * x + (x > 20) * rng.normal(0, 20, len(x)))
    fit = bk.KernelModel("normal").fit(x, y, method="map")
    assert fit.noise([5.0, 30.0]).to_numpy() == pytest.approx([12**-0.5, 20], rel=0.35)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["normal", "student_t", "negative_binomial"])
def test_doses_over_many_decades_get_a_curved_scale(family, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"dose": 10 ** rng.uniform(-2, 3, 260), "batch": rng.uniform(size=260)})
    truth = 200 + 800 * X["dose"] / (X["dose"] + 1)
    y = np.round(truth + rng.normal(0, 30, 260))
    fit = bk.KernelModel(family).fit(X[:160], y[:160], method="map")
    assert "dose on an asinh scale" in str(fit)
    assert rmse(fit, X[160:], truth[160:]) < 20  # two thirds of the noise


@pytest.mark.parametrize("seed", range(3))
def test_steep_slopes_do_not_widen_the_interval_for_a_new_level(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"before": rng.normal(0, 100, 120), "site": rng.choice(list("abcdefgh"), 120)})
    X["after"] = X["before"] + (change := rng.normal(size=120))
    family = bk.families.Normal(constant_noise=True)
    y = change + rng.normal(0, 0.1, 120)
    fit = bk.KernelModel(family).fit(X, y, method="laplace", random_seed=0)
    with pytest.warns(UserWarning, match="new level"):
        low, high = fit.interval(X[:5].assign(site="new"), prob=0.9).to_numpy().T
    assert (low < change[:5]).all() and (change[:5] < high).all()
    assert (high - low).max() < 1  # the noise alone gives 0.33, and no site has an effect


@pytest.mark.parametrize("ratio", [30, 300, 3000])
@pytest.mark.parametrize("family", ["normal", "poisson", "bernoulli"])
def test_a_small_difference_between_two_columns_is_found(family, ratio):
    rng = np.random.default_rng(ratio)
    X = pd.DataFrame({"before": rng.normal(0, ratio, 400), "idle": rng.normal(size=400)})
    X["after"] = X["before"] + (change := rng.normal(size=400))
    y = {
        "normal": change + rng.normal(0, 0.3, 400),
        "poisson": rng.poisson(np.exp(1 + change)),
        "bernoulli": rng.logistic(size=400) < 4 * change,
    }[family]
    fit = bk.KernelModel(family).fit(X[:300], y[:300], method="map")
    assert (
        stats.spearmanr(
            fit.theta(X[300:]).to_numpy().reshape(100, -1)[:, 0], change[300:]
        ).statistic
        > 0.95
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_trend_in_one_column_of_many_is_not_left_to_the_linear_term(seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (70, 11))
    y = 5 * np.exp(X[:, 0] / 5) + rng.normal(0, 0.02, 70)
    family = bk.families.Normal(constant_noise=True)
    default, without = (
        bk.KernelModel(family, kernel=kernel).fit(X, y, method="map")
        for kernel in (None, bk.kernels.Matern52(pz.LogNormal(1.9, 1.5), per_column=True))
    )
    # The prior keeps the slopes from vanishing. The optimum with steep ones is some 30 lower.
    assert default.log_evidence > without.log_evidence - 12


@pytest.mark.parametrize("freedom", [2.2, 4.0, 30.0])
def test_the_search_has_students_exact_evidence_for_rows_that_the_mean_fits_freely(freedom):
    x, y = np.arange(10.0), np.random.default_rng(0).normal(size=10)
    family = bk.families.StudentT(noise=1e-4, degrees_of_freedom=freedom)
    settings = {"sigma": 1.0, "intercept": False, "standardize": False}
    problem = problem_of(bk.KernelModel(family, kernel=bk.kernels.RBF(0.01), **settings), x, y)
    problem = replace(problem, family=problem.family.surrogate_for_search())
    evidence = Evidence(problem, 1e-11, 100, progress(None, "", False))
    assert evidence.value(np.empty(0)) == pytest.approx(stats.norm.logpdf(y).sum(), abs=0.01)
