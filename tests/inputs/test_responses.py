"""Awkward real responses, counts and densities."""

import numpy as np
import pytest

import bayes_kfam as bk
from tests.inputs.cases import REGRESSIONS, X, fit, plain_fit, response

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "error::bayes_kfam.ConvergenceWarning"
)
LINE = np.linspace(0, 1, 100)


@pytest.mark.parametrize("family", REGRESSIONS)
@pytest.mark.parametrize(("shift", "scale"), [(1e6, 1), (0, 1e-6), (-1e6, 1e4)])
def test_means_and_intervals_move_with_the_target(family, shift, scale):
    y = response(family)
    moved, plain = fit(family, X, shift + scale * y), plain_fit(family)
    for name in "predict", "interval":
        found = (getattr(moved, name)(X) - shift) / scale
        np.testing.assert_allclose(found, getattr(plain, name)(X), rtol=0, atol=1e-4 * y.std())


@pytest.mark.parametrize("family", ["normal", "natural_normal"])
@pytest.mark.parametrize("value", [0.0, 0.1, -3e7])
def test_a_constant_target_is_predicted_with_finite_spread(family, value):
    with pytest.warns(UserWarning, match="y is constant"):
        fitted = fit(family, X, np.full(len(X), value))
    np.testing.assert_allclose(fitted.predict(X + 0.5), value, rtol=1e-9, atol=1e-9)
    assert np.isfinite(fitted.interval(X + 0.5)).all()


def test_a_constant_target_has_no_conditional_density():
    with pytest.raises(ValueError, match=r"y is constant at 2.*`normal`"):
        fit("conditional_density", X, np.full(len(X), 2.0))


@pytest.mark.parametrize(
    "family",
    ["normal", "natural_normal", pytest.param("conditional_density", marks=pytest.mark.slow)],
)
def test_intervals_follow_noise_that_grows_twentyfold(family):
    rng = np.random.default_rng(0)

    def simulate(rows):
        x = rng.uniform(size=rows)
        return x, np.sin(4 * x) + 0.05 * 20**x * rng.normal(size=rows)

    fitted = bk.KernelModel(family).fit(*simulate(400), method="map")
    x, y = simulate(4000)
    low, high = fitted.interval(x, prob=0.9).to_numpy().T
    covered = (low <= y) & (y <= high)
    for quarter in x < 0.25, x > 0.75:
        assert 0.83 <= covered[quarter].mean() <= 0.97
    np.testing.assert_allclose(fitted.noise([0.2, 0.8]), 0.05 * 20 ** np.array([0.2, 0.8]), 0.3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["map", "laplace"])
def test_all_zero_counts_give_a_small_positive_rate(method):
    rate = fit("poisson", LINE, np.zeros(100), method).predict(LINE, average=True)
    assert ((rate > 0) & (rate < 0.1)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("swing", [0, 0.5])
def test_counts_near_a_billion(swing):
    rate = 1e9 * np.exp(swing * np.sin(5 * LINE))
    fitted = fit("poisson", LINE, np.random.default_rng(0).poisson(rate))
    np.testing.assert_allclose(fitted.predict(LINE), rate, rtol=0.01)


@pytest.mark.parametrize("bad", [-1, 2.5])
def test_a_negative_or_fractional_count_gives_its_row(bad):
    y = response("poisson").astype(float).mask(X.index.isin([6, 8]), bad)
    with pytest.raises(ValueError, match=r"negative or fractional.*row 6"):
        fit("poisson", X, y)
    with pytest.raises(ValueError, match=r"negative or fractional.*row 6"):
        plain_fit("poisson").log_density(X, y)


@pytest.mark.parametrize("bad", [0, -2])
def test_an_exposure_of_zero_or_less_gives_its_row(bad):
    exposure = np.where(X.index == 6, bad, 1)
    with pytest.raises(ValueError, match=r"exposure .* zero or less.*row 6"):
        fit("poisson", exposure=exposure)
    with pytest.raises(ValueError, match=r"exposure .* zero or less.*row 6"):
        plain_fit("poisson").predict(X, exposure=exposure)


def test_whole_floats_are_counts_and_exposure_multiplies_the_mean():
    fitted = fit("poisson", X, response("poisson").astype(float))
    np.testing.assert_allclose(fitted.predict(X, exposure=2), 2 * plain_fit("poisson").predict(X))


@pytest.mark.parametrize("family", ["density", "point_process"])
@pytest.mark.parametrize("factor", [1e-4, 1e5])
def test_rescaling_shifts_the_log_density_by_its_log_for_each_column(family, factor):
    found = fit(family, X * factor).log_density(X * factor)
    expected = plain_fit(family).log_density(X) - 2 * np.log(factor)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("factor", [1e-4, 1, 1e5])
def test_a_density_integrates_to_one(factor):
    rng = np.random.default_rng(0)
    fitted = bk.KernelModel("density").fit(factor * rng.gamma(2, size=150), method="map")
    grid = factor * np.linspace(-15, 25, 4001)
    assert np.trapezoid(fitted.predict(grid), grid) == pytest.approx(1, abs=0.01)
