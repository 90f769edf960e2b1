"""The families whose g is an integral, against data from known distributions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import PoissonRegressor

import bayes_kfam as bk
from tests.own import WaitingTime

pytestmark = pytest.mark.filterwarnings("error")


def laplace(family, X, y=None, **settings):
    return bk.KernelModel(family, **settings).fit(X, y, method="laplace", random_seed=0)


def two_modes(rng, size):
    return rng.normal(rng.choice([-2, 2], size), 0.6)


def two_modes_cdf(x):
    return (stats.norm.cdf(x, -2, 0.6) + stats.norm.cdf(x, 2, 0.6)) / 2


def test_a_density_is_normalised_in_every_draw_and_samples_from_itself():
    x, grid = two_modes(np.random.default_rng(0), 400), np.linspace(-14, 14, 2001)
    fit = laplace("density", x)
    np.testing.assert_allclose(np.trapezoid(fit.predict(grid), grid), 1, atol=0.01)
    cdf = fit.predict(grid, average=True).to_numpy().cumsum() * (grid[1] - grid[0])
    assert np.abs(cdf - two_modes_cdf(grid)).max() < 0.06
    points = fit.sample(20, random_seed=0).to_numpy().ravel()
    assert stats.kstest(points, lambda at: np.interp(at, grid, cdf)).statistic < 0.02


@pytest.mark.parametrize("columns", [2, 3])
def test_a_density_of_correlated_columns_integrates_to_one(columns):
    truth = stats.multivariate_normal(np.zeros(columns), 0.8 + 0.2 * np.eye(columns), seed=0)
    model = bk.KernelModel("density", kernel=bk.kernels.RBF(2.0), sigma=6.0)
    fit, fresh = model.fit(truth.rvs(300), method="map"), truth.rvs(5000)
    log_ratio = fit.log_density(fresh).to_numpy() - truth.logpdf(fresh)
    assert np.exp(log_ratio).mean() == pytest.approx(1, abs=0.03)
    assert -0.08 < log_ratio.mean() < 0


def test_too_few_nodes_are_reported():
    x = two_modes(np.random.default_rng(0), 200)
    model = bk.KernelModel(bk.families.Density(nodes=16), kernel=bk.kernels.RBF(0.15), sigma=5.0)
    with pytest.warns(UserWarning, match="not normalised well enough"):
        assert model.fit(x, method="map").normaliser_error > 0.02


@pytest.mark.long
def test_a_conditional_density_finds_two_branches():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 1, 150)
    y = rng.choice([-1, 1], 150) * (1 + x) + rng.normal(0, 0.3, 150)
    fit = laplace("conditional_density", x, y)
    grid = np.linspace(-8, 8, 801)
    density = fit.density([0.2, 0.8], grid, average=True)
    np.testing.assert_allclose(np.trapezoid(density, grid), 1, atol=0.01)
    for sign in (-1, 1):
        modes = density.where(sign * density["y"] > 0).idxmax("y")
        np.testing.assert_allclose(modes, sign * np.array([1.2, 1.8]), atol=0.25)
    assert (density.sel(y=0, method="nearest") < 0.2 * density.max("y")).all()


def test_expected_counts_follow_a_known_intensity():
    rng = np.random.default_rng(2)
    times = 100 * np.sqrt(rng.uniform(size=600))  # the intensity rises in a straight line
    fit = laplace(bk.families.PointProcess((0, 100)), times)
    total = fit.expected_count()
    assert total.mean() == pytest.approx(600, rel=0.01)
    assert total.std() == pytest.approx(600**0.5, rel=0.15)
    parts = [fit.expected_count(window) for window in [(0, 50), (50, 100)]]
    np.testing.assert_allclose(sum(parts), total, rtol=1e-3)
    assert parts[0].mean() == pytest.approx(150, abs=35)
    np.testing.assert_allclose(fit.predict([40, 80], average=True), [4.8, 9.6], rtol=0.25)
    with pytest.raises(ValueError, match="outside"):
        fit.expected_count((90, 110))


def test_laplace_does_not_overstate_the_count_of_clustered_events():
    rng = np.random.default_rng(3)
    events = (np.repeat(rng.uniform(0, 1, (8, 2)), 10, 0) + rng.normal(0, 0.03, (80, 2))) % 1
    family = bk.families.PointProcess([(0, 1), (0, 1)])
    fit = laplace(family, events, kernel=bk.kernels.RBF(0.3), sigma=2.0)
    assert fit.expected_count().mean() == pytest.approx(80, rel=0.05)


def test_a_log_linear_intensity_is_poisson_regression_on_its_cells():
    rng = np.random.default_rng(4)
    centres = np.arange(8) + 0.5
    grid = pd.DataFrame({"x": np.repeat(centres, 8), "y": np.tile(centres, 8)})
    grid["height"] = rng.normal(size=64)
    counts = rng.poisson(np.exp(1.5 * grid["height"]))
    events = grid[["x", "y"]].loc[grid.index.repeat(counts)]
    family = bk.families.PointProcess([(0, 8), (0, 8)], covariates=grid, nodes=64)
    kernel = bk.kernels.Linear(columns="height")
    model = bk.KernelModel(family, kernel=kernel, sigma=1.0, intercept=False, standardize=False)
    with pytest.warns(bk.CheckWarning, match="residuals"):  # the model has no intercept
        fit = model.fit(events + rng.uniform(-0.45, 0.45, events.shape), method="map")
    base = np.full(64, counts.mean())
    peer = PoissonRegressor(alpha=1 / base.sum(), fit_intercept=False, tol=1e-12)
    peer.fit(grid[["height"]], counts / base, sample_weight=base)
    expected = base * peer.predict(grid[["height"]])
    np.testing.assert_allclose(fit.predict(grid[["x", "y"]]), expected, rtol=1e-4)


def test_events_outside_the_window_are_refused():
    with pytest.raises(ValueError, match=r"1 event.* outside the window, first at row 2"):
        laplace(bk.families.PointProcess((0, 1)), [0.1, 0.5, 1.5])


@pytest.mark.filterwarnings("ignore:.*domain:UserWarning")
@pytest.mark.parametrize("method", ["map", "laplace", "mcmc"])
def test_a_family_of_ones_own_gets_every_method(method):
    rng = np.random.default_rng(5)
    x = rng.uniform(0, 1, 400)
    fit = bk.KernelModel(WaitingTime()).fit(
        x, rng.exponential(1 / (1 + 2 * x)), method=method, random_seed=0
    )
    assert fit.converged
    np.testing.assert_allclose(fit.predict([0.25, 0.75], average=True), [1 / 1.5, 0.4], rtol=0.2)
    with pytest.raises(ValueError, match="cannot produce"):
        fit.log_density([0.5], [-1.0])
