"""The search of a series, on simulated changes whose places are known."""

import json

import numpy as np
import pandas as pd
import pytest

import bayes_kfam as bk
from bayes_kfam.change import detect_each
from bayes_kfam.change.search.segmentation import shortest_interval
from bayes_kfam.change.search.spectra import Regression, Spectra
from bayes_kfam.datasets import load_nile
from tests.benchmarks.change_scenarios import BACKGROUNDS, QUIET, arma, steps


def search(series, **options):
    return bk.detect_changes(series, **{"random_seed": 0} | options)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test_the_nile_changes_in_1899(tmp_path):
    changes = search(load_nile())
    assert (changes.locations, changes.labels) == ([28], [1899])
    row = changes.to_frame().iloc[0]
    assert 1894 <= row.label_low <= 1899 <= row.label_high <= 1903
    assert row.p_value < 0.001 and 0 < row.size_low < row["size"] < row.size_high
    posterior = changes.position_posterior()
    assert (
        posterior.sum() == pytest.approx(1) and posterior.idxmax() == changes.score.idxmax() == 1899
    )
    assert posterior.loc[row.label_low : row.label_high].sum() >= 0.9
    assert changes.segments()["volume mean"].round().tolist() == [1098, 850]
    changes.save(tmp_path / "changes.nc")
    loaded = bk.load(tmp_path / "changes.nc")
    assert json.loads(json.dumps(loaded.to_dict(), allow_nan=False)) == changes.to_dict()
    assert "At 1899 (row 28)" in bk.report(loaded, tmp_path / "nile.html").read_text()


def test_no_change_gives_empty_tables_and_a_page(tmp_path):
    changes = search(noise(150))
    assert changes.locations == [] and not changes.changed and changes.p_value > changes.alpha
    assert changes.to_frame().empty and len(changes.segments()) == 1
    assert "No change was found" in bk.report(changes, tmp_path / "none.html").read_text()
    with pytest.raises(ValueError, match="no change 0"):
        changes.position_posterior()


AT = [100, 220, 300]


@pytest.mark.parametrize(
    "series",
    [
        steps(400, AT, [0, 3, 0, 3]) + noise(400),
        steps(400, AT, [0, 3, 6, 9]) + noise(400),
        steps(400, AT, [1, 6, 1, 6]) * noise(400),
        steps(400, AT, [0, 5, 0, -5]) + arma(np.random.default_rng(0), 400, [0.5]),
        np.convolve(steps(403, np.add(AT, 2), [0, 15, 0, 15]), np.ones(4) / 4, "valid")
        + arma(np.random.default_rng(0), 400, [0.8]),
        np.outer(steps(400, AT, [0, 4, 0, 4]), [0, 1, 0]) + noise(400, 3),
    ],
    ids=["alternating", "stairs", "spread", "dependent", "gradual", "one of three columns"],
)
def test_many_changes(series):
    changes = search(series, alpha=0.01)
    assert changes.locations == pytest.approx(AT, abs=6)
    assert changes.p_value <= 0.01 and changes.to_frame().p_value.max() <= 0.01


def test_a_change_in_correlation_alone():
    x = noise(400, 2)
    x[200:] = x[200:] @ [[1, 0.95], [0, np.sqrt(1 - 0.95**2)]]
    assert search(x).locations == pytest.approx([200], abs=10)


def test_the_size_is_the_divergence_between_the_segments():
    row = search(steps(3000, [1400], [0, 1]) + noise(3000)).to_frame().iloc[0]
    assert row["size"] == pytest.approx(0.5, abs=0.1) and row.size_high - row.size_low < 0.2


@pytest.mark.parametrize("name", BACKGROUNDS)
def test_a_background_is_named_and_is_no_row_of_changes(name):
    rng = np.random.default_rng(1)
    with pytest.warns(UserWarning, match="trend|repeats") as caught:
        found = [search(BACKGROUNDS[name](rng, 400) + rng.normal(size=400)) for _ in range(12)]
    # At a false-alarm rate of 5%, three or more of twelve would come once in fifty times.
    assert len(caught) >= 9 and sum(changes.changed for changes in found) <= 2


@pytest.mark.parametrize("name", ["steady trend", "curved trend", "two seasons and a trend"])
def test_a_step_is_found_on_a_background_with_rows_missing(name):
    series = BACKGROUNDS[name](None, 400) + steps(400, [170], [0, 5]) + noise(400)
    series[np.random.default_rng(2).choice(400, 25)] = np.nan
    with pytest.warns(UserWarning, match="taken out"):
        assert search(series, missing="drop", alpha=0.01).locations == pytest.approx([170], abs=2)


@pytest.mark.filterwarnings("ignore:The trend check")
def test_tied_values_do_not_turn_a_trend_or_their_runs_into_changes():
    rng = np.random.default_rng(4)
    rounded = [np.round(rng.normal(np.linspace(0, 6, 300))) for _ in range(8)]
    runs = [QUIET["two-state Markov chain"](rng, 300) for _ in range(8)]
    assert sum(search(series).changed for series in rounded + runs) <= 3


def test_a_wandering_series_changes_its_slope():
    with pytest.warns(UserWarning, match="wanders"):
        changes = search(np.cumsum(steps(300, [180], [1, -1]) + noise(300)))
    assert changes.locations == pytest.approx([180], abs=4)


def test_ignoring_dependence_or_a_drift_warns():
    with pytest.warns(UserWarning, match=r"autocorrelation 0\.[3-6]"):
        search(arma(np.random.default_rng(0), 300, [0.5]), dependence="none")
    with pytest.warns(UserWarning, match="row of changes"):
        search(BACKGROUNDS["curved trend"](None, 300) + noise(300), dependence="none")


@pytest.mark.filterwarnings("ignore:The (trend|season) check")
@pytest.mark.parametrize("name", list(QUIET)[:5])
@pytest.mark.parametrize(
    ("runs", "most"), [(20, 0.2), pytest.param(500, 0.07, marks=pytest.mark.slow)]
)
def test_false_changes(name, runs, most):
    rng = np.random.default_rng(3)
    found = [search(QUIET[name](rng, 300), random_seed=rng) for _ in range(runs)]
    assert np.mean([changes.changed for changes in found]) <= most
    assert all(0 < each.p_value <= 1 and each.changed == (each.p_value <= 0.05) for each in found)


@pytest.mark.filterwarnings("ignore:The (trend|season) check")
def test_the_p_value_agrees_with_the_verdict_when_every_cut_is_pruned():
    """At so large an `alpha`, many first scans pass and their cuts are then not confirmed."""
    rng = np.random.default_rng(0)
    for _ in range(60):
        changes = search(rng.normal(size=100), alpha=0.4, random_seed=rng)
        assert changes.changed == (changes.p_value <= 0.4)


def test_many_series_give_the_same_for_any_number_of_workers():
    frame = pd.DataFrame(noise(120, 3), columns=["flat", "step", "trend"])
    frame["step"] += steps(120, [70], [0, 6])
    frame["trend"] += np.arange(120) / 10
    with pytest.warns(UserWarning, match="In 'trend'"):
        alone, shared = (detect_each(frame, n_jobs=jobs, random_seed=0) for jobs in (1, 2))
    assert alone["step"].locations == [70]
    for name in frame:
        assert alone[name].p_value == shared[name].p_value
        pd.testing.assert_frame_equal(alone[name].to_frame(), shared[name].to_frame())
    with pytest.raises(ValueError, match="series 'short' has 3 rows"):
        detect_each({"short": [1, 2, 4]})


@pytest.mark.parametrize("seed", range(10))
def test_the_interval_is_the_shortest_that_holds_the_mass(seed):
    p = np.random.default_rng(seed).dirichlet(np.full(25, 0.3))
    low, high = shortest_interval(p, 0.9)
    mode = p.argmax()
    widths = [b - a for a in range(mode + 1) for b in range(mode, 25) if p[a : b + 1].sum() >= 0.9]
    assert p[low : high + 1].sum() >= 0.9 and high - low == min(widths)


def test_the_fast_regression_matches_dense_least_squares_on_differences():
    """Under a random walk, generalised least squares is ordinary least squares on differences."""
    column, design, cuts = noise(60).cumsum(), noise(60, 2, seed=1), np.array([11, 40])
    walk = Spectra(60, rho=np.zeros(1), corner=np.array([1e6]), order=np.ones(1))
    dense = np.column_stack([design, np.arange(60)[:, None] >= cuts])
    expected = np.linalg.lstsq(np.diff(dense, axis=0), np.diff(column))[0]
    fit = Regression.fit(column, design, cuts, walk)
    np.testing.assert_allclose(fit.residual, column - dense @ expected, atol=1e-6)
