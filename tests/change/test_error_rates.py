"""The stated error rates, by simulation. `tests.rates` sets the runs and the bounds."""

import itertools

import numpy as np
import pandas as pd
import pytest

import bayes_kfam as bk
from tests.benchmarks.change_scenarios import QUIET, STREAMS, mixed_table, season_on_a_trend, steps
from tests.rates import assert_mean_rate, assert_rate

pytestmark = pytest.mark.calibration


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("statistic", "noise"),
    [
        ("evidence", "normal"),
        ("evidence", "AR(1) 0.8"),
        pytest.param("glr", "normal", marks=pytest.mark.slow),
        pytest.param("glr", "AR(1) 0.5", marks=pytest.mark.slow),
        pytest.param("novelty", "normal", marks=pytest.mark.slow),
        pytest.param("novelty", "AR(1) 0.5", marks=pytest.mark.slow),
    ],
)
def test_false_alarms_of_the_test(statistic, noise, rng):
    # The one-class statistics refit for each permutation, and 19 give a level of exactly 5%.
    options = {"method": "map", "permutations": None if statistic == "evidence" else 19}

    def false_alarm():
        windows = np.split(QUIET[noise](rng, 100), 2)
        test = bk.change_test(*windows, statistic=statistic, random_seed=rng, **options)
        assert test.p_value > 0
        return test.changed

    assert_rate(false_alarm, 0.05)


@pytest.mark.parametrize(
    "draw", [QUIET["GARCH(0.2, 0.7)"], season_on_a_trend], ids=["GARCH", "season"]
)
def test_false_alarms_under_volatility_or_a_season_on_a_trend(draw, rng):
    def false_alarm():
        windows = np.split(draw(rng, 100), 2)
        return bk.change_test(*windows, method="map", random_seed=rng).changed

    assert_rate(false_alarm, 0.05)


def test_columns_named_wrongly_beside_one_that_changed(rng):
    def wrong():
        before, after = (mixed_table(rng, 30)[["score", "region", "visits"]] for _ in range(2))
        after["visits"] += 2
        test = bk.change_test(before, after, method="map", missing="keep", random_seed=rng)
        return set(test.changed_columns) - {"visits"}

    assert_rate(wrong, 0.05)


@pytest.mark.filterwarnings("ignore:The overlap check")
def test_a_target_whose_input_alone_shifts(rng):
    def tested():
        before, after = (
            pd.DataFrame({"x": x, "y": rng.poisson(np.exp(1.5 + np.tanh(x)))})
            for x in rng.normal([[0], [1]], size=(2, 40))
        )
        options = {"family": "poisson", "method": "laplace", "random_seed": rng}
        test = bk.change_test(before, after, target="y", **options)
        low, high = test.summary().loc["effect", ["low", "high"]]
        return test.changed, not low <= 0 <= high

    changed, missed = itertools.tee(tested() for _ in itertools.count())
    assert_rate(lambda: next(changed)[0], 0.05)
    assert_rate(lambda: next(missed)[1], 0.1)


@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
def test_the_glr_posterior_is_as_wide_as_the_statistic_varies(rng):
    def tested(**options):
        windows = rng.normal(0, [[[1]], [[2]]], (2, 40, 2))
        return bk.change_test(*windows, statistic="glr", random_seed=rng, **options)

    sd = np.std([tested(method="map", permutations=19).statistic for _ in range(60)])
    brief = {"draws": 200, "chains": 1, "permutations": 99}
    widths = [tested(**brief).summary().at["log_glr", "sd"] for _ in range(3)]
    assert 2 / 3 < np.mean(widths) / sd < 3 / 2


@pytest.mark.parametrize("noise", ["normal", "AR(1) 0.5"])
def test_false_changes_of_the_search(noise, rng):
    assert_rate(lambda: bk.detect_changes(QUIET[noise](rng, 150), random_seed=rng).changed, 0.05)


def test_false_changes_of_the_search_with_gaps(rng):
    def changed():
        series = np.where(rng.random(150) < 0.25, np.nan, QUIET["AR(1) 0.5"](rng, 150))
        return bk.detect_changes(series, missing="keep", random_seed=rng).changed

    assert_rate(changed, 0.05)


def test_slow_noise_in_a_long_series_is_no_change(rng):
    def changed():
        return bk.detect_changes(QUIET["AR(1) 0.95"](rng, 900), random_seed=rng).changed

    assert np.mean([changed() for _ in range(60)]) < 0.1


def test_the_interval_covers_the_position(rng):
    def missed():
        """Finding no change counts as a miss."""
        at = rng.integers(50, 100)
        series = steps(150, [at], [0, 1.5]) + rng.normal(size=150)
        found = bk.detect_changes(series, random_seed=rng).to_frame()
        return not ((found.location_low <= at) & (at <= found.location_high)).any()

    assert_rate(missed, 0.1)


@pytest.mark.parametrize(
    "noise", ["normal", "Poisson counts", "AR(1) 0.5", "slow AR under noise", "a season on a trend"]
)
def test_false_alarms_of_the_monitor(noise, rng):
    def alarms_per_row():
        reference, stream = np.split(STREAMS[noise][1](rng, 11_000), [1000])
        return len(bk.Monitor(reference, run_length=1000, random_seed=rng).update(stream)) / 10_000

    assert_mean_rate([alarms_per_row() for _ in range(40)], 1 / 1000)
