"""Student's errors with a scale that varies, which a default fit gains where the rows show it."""

from dataclasses import replace

import numpy as np
import preliz as pz
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import bayes_kfam as bk
from bayes_kfam._util.parallel import progress
from bayes_kfam.inference.search.evidence import Evidence
from bayes_kfam.results.fit import solution_of

pytestmark = pytest.mark.filterwarnings("ignore:The single mode check")

GAINED = "a noise whose scale varies"


def widening(seed, rows):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, rows)
    scale = 0.1 * np.exp(x / 4)
    return x, np.sin(x) + scale * rng.standard_t(3, rows), scale


@pytest.fixture(scope="module")
def fit():
    x, y, _ = widening(0, 120)
    fitted = bk.KernelModel("student_t").fit(x, y, method="laplace", draws=20, random_seed=0)
    assert GAINED in str(fitted)
    return fitted


def test_intervals_cover_in_the_quiet_rows_and_in_the_noisy_ones():
    covered = []
    for seed in range(4):
        x, y, _ = widening(seed, 1200)
        fit = bk.KernelModel("student_t").fit(x[:200], y[:200], method="laplace", random_seed=0)
        x, y = x[200:], y[200:]
        low, high = fit.interval(x, prob=0.8).to_numpy().T
        inside = (low < y) & (y < high)
        covered.append([inside[x < 3].mean(), inside[x > 7].mean()])
    # A constant scale covers 98% and 55%.
    assert np.mean(covered, axis=0) == pytest.approx([0.8, 0.8], abs=0.07)


@pytest.mark.parametrize("seed", range(4))
def test_outliers_alone_leave_the_scale_constant(seed):
    x, y, scale = widening(seed, 200)
    y = np.sin(x) + 0.3 * (y - np.sin(x)) / scale
    assert GAINED not in str(bk.KernelModel("student_t").fit(x, y, method="map"))


@pytest.mark.parametrize(
    "model",
    [
        bk.KernelModel(bk.families.StudentT(noise=pz.LogNormal(-1, 1))),
        bk.KernelModel("student_t", kernel=bk.kernels.RBF()),
    ],
)
def test_a_users_noise_or_kernel_keeps_the_scale_constant(model):
    assert np.ptp(model.fit(*widening(0, 120)[:2], method="map").noise([1.0, 9.0]).to_numpy()) == 0


def test_a_scale_that_varies_is_no_way_under_the_least_noise():
    """Where most rows tie, the likelihood grows without bound as the scale falls."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (200, 2))
    y = np.where(rng.random(200) < x[:, 0] / 20, rng.lognormal(3, 1.5, 200), 0)
    fit = bk.KernelModel("student_t").fit(x, y, method="laplace", random_seed=0)
    low, high = fit.interval(x, prob=0.5).to_numpy().T
    assert np.median(high - low) > 2 * stats.norm.ppf(0.75) * 1e-3 * y.std()


def test_the_derivatives_are_those_of_scipys_density(fit):
    problem, rng = solution_of(fit).problem, np.random.default_rng(0)
    family, data = problem.family, problem.data
    theta = [rng.normal(centre, 2, (len(data), 1)) for centre in (0, -5)]
    theta.append(np.full((len(data), 1), 2.5))

    def density(*steps):
        moved = [part + step for part, step in zip(theta, sum(steps), strict=True)]
        nu, mean, scale = family.parameters(moved, data)
        return stats.t(nu, mean, scale).logpdf(family.response.decode(data.y))

    h = 1e-4 * np.eye(3)
    slopes = [(density(a) - density(-a)) / 2e-4 for a in h]
    second = [
        [density(a, b) - density(a, -b) - density(-a, b) + density(-a, -b) for a in h] for b in h
    ]
    value, gradient = family.value_and_gradient(theta, data)
    assert value == pytest.approx(density(np.zeros(3)).sum())
    np.testing.assert_allclose(np.hstack(gradient).T, slopes, rtol=1e-4, atol=1e-5)
    hessian = family.hessian(theta, data).blocks.T
    np.testing.assert_allclose(hessian, np.divide(second, -4e-8), rtol=1e-3, atol=1e-4)


def test_the_gradient_of_the_evidence_is_its_slope(fit):
    problem = solution_of(fit).problem
    problem = replace(problem, family=problem.family.surrogate_for_search())
    evidence = Evidence(problem, 1e-9, 200, progress(None, "", False))
    point = problem.unconstrain(problem.prior_quantile(0.45))
    gradient = evidence.evaluate(point, np.eye(len(point))).gradient
    for slope, step in zip(gradient, 1e-3 * np.eye(len(point)), strict=True):
        ends = [evidence.value(point + s, nearby=True) for s in (step, -step)]
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-3, rel=0.01, abs=0.01)


def test_the_pymc_model_scores_the_rows_as_the_fit_does(fit):
    posterior = fit.idata["posterior"].to_dataset().drop_vars("theta")
    held = fit.idata["point_estimate"].to_dataset()[list(fit.hyperparameters)]
    held = held.expand_dims(chain=posterior["chain"], draw=posterior["draw"])
    idata = xr.DataTree.from_dict({"posterior": posterior.merge(held)})
    scores = pm.compute_log_likelihood(idata, model=fit.build(), progressbar=False)
    np.testing.assert_allclose(scores["log_likelihood"]["y"], fit.log_likelihood(), atol=0.02)


@pytest.mark.filterwarnings("ignore:.*taken as relative weights")
def test_a_weight_of_two_is_a_repeated_row_and_an_offset_is_added():
    x, y, _ = widening(1, 120)
    weights, model = 1 + (np.arange(120) % 4 == 0), bk.KernelModel("student_t")
    rows = np.repeat(np.arange(120), weights)
    weighted = model.fit(x, y + 1, weights=weights, offset=np.ones(120), method="map")
    repeated = model.fit(x[rows], y[rows], method="map")
    assert GAINED in str(weighted)
    np.testing.assert_allclose(weighted.interval(x, offset=0), repeated.interval(x), atol=0.05)
