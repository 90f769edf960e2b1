"""The log of a linear mean, which a default fit with a log link gains where effects add up."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_kfam as bk
from bayes_kfam.kernels.base import kernel_diagonal, kernel_matrix
from bayes_kfam.kernels.log_of_linear import LogOfLinear, Regressors

pytestmark = pytest.mark.filterwarnings("ignore:The single mode check")

GAINED = "a mean in which the columns' effects add up"
AS_IT_IS = Regressors((np.empty(0),), (np.zeros(1),))


def bills(seed, rows):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.lognormal(0, 1.2, (rows, 5)), columns=list("abcde"))
    X["plan"] = rng.choice(["flat", "basic"], rows)
    truth = (X[list("abcde")] @ [1, 2, 3, 0.5, 1] + 4 * (X["plan"] == "flat")).to_numpy()
    return X, rng.gamma(2500, truth / 2500), truth


def test_the_kernel_holds_the_moments_of_the_log_of_a_linear_function():
    sites, rng = np.linspace(0, 3, 7)[:, None], np.random.default_rng(0)
    coefficients, root = np.array([2.0, 3.0]), np.array([[0.04, 0.0], [0.03, 0.05]])
    logs = np.log((coefficients + rng.normal(size=(200_000, 2)) @ root.T) @ [[1] * 7, sites[:, 0]])
    kernel, centred = (
        LogOfLinear(AS_IT_IS, coefficients, root, sites),
        logs.mean(axis=0) - logs.mean(),
    )
    gram = kernel_matrix(kernel, sites, sites)
    np.testing.assert_allclose(gram, np.outer(centred, centred) / 2 + np.cov(logs.T), atol=2e-3)
    across = np.linalg.svd(np.column_stack([centred, np.ones(7)]))[0][:, 2]
    assert across @ gram @ across == pytest.approx((logs @ across).var(), rel=0.05)
    np.testing.assert_allclose(kernel_diagonal(kernel, sites), gram.diagonal())


def test_where_the_linear_function_falls_below_zero_the_mean_is_that_of_its_positive_part():
    sites = np.linspace(-8, 8, 17)[:, None]
    kernel = LogOfLinear(AS_IT_IS, np.array([0.0, 1.0]), np.array([[1.0], [0.0]]), sites)
    expected = np.log(stats.truncnorm(-sites, np.inf, sites).mean()[:, 0])
    np.testing.assert_allclose(kernel.moments(sites)[0], expected - expected.mean(), atol=0.2)


def test_noisy_bills_are_predicted_and_covered():
    errors, covered = [], []
    for seed in range(3):
        X, y, truth = bills(seed, 620)
        fit = bk.KernelModel("gamma").fit(X[:120], y[:120], method="laplace", random_seed=0)
        errors.append(np.log(fit.predict(X[120:], average=True).to_numpy() / truth[120:]).std())
        low, high = fit.interval(X[120:], prob=0.9).to_numpy().T
        covered.append(np.mean((low < y[120:]) & (y[120:] < high)))
    assert max(errors) < 0.01  # half of the noise
    assert np.mean(covered) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("seed", range(2))
def test_a_total_of_counts_with_zeros_follows_its_parts_beyond_their_range(family, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.negative_binomial(0.5, 0.05, (150, 3)), columns=list("abc"))
    fit = bk.KernelModel(family).fit(X, X.sum(axis=1), method="map")
    new = pd.DataFrame({"a": [1, 20, 400], "b": [0, 0, 30], "c": [0, 5, 0]})
    np.testing.assert_allclose(fit.predict(new).to_numpy().ravel(), new.sum(axis=1), rtol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_effects_that_multiply_leave_the_kernel_alone(seed):
    X, y, truth = bills(seed, 150)
    y = y / truth * X["a"] * np.sqrt(X["b"])
    assert GAINED not in str(bk.KernelModel("gamma").fit(X, y, method="map"))


@pytest.mark.filterwarnings("ignore:.*(new level|missing|had none)")
def test_an_offset_scales_the_sum_and_a_new_level_or_a_gap_widens_its_interval():
    X, y, truth = bills(0, 150)
    months = np.log(1.0 + np.arange(150) % 12)
    fit = bk.KernelModel("gamma").fit(
        X, y * np.exp(months), offset=months, missing="keep", method="laplace", random_seed=0
    )
    assert GAINED in str(fit)
    np.testing.assert_allclose(fit.predict(X, offset=0, average=True), truth, rtol=0.03)
    for unknown in (X[:20].assign(plan="new"), X[:20].assign(d=np.nan)):
        low, high = fit.interval(unknown, offset=0).to_numpy().T
        assert np.mean((low < truth[:20]) & (truth[:20] < high)) > 0.8
        assert (high < 10 * truth[:20]).all()
