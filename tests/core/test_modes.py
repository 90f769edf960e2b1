"""The search for hyperparameters, against differences and against an exact grid."""

import os
import signal
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import preliz as pz
import pytest
from scipy import optimize, special
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.linear_model import LinearRegression
from threadpoolctl import threadpool_info, threadpool_limits

import bayes_kfam as bk
from bayes_kfam._util.parallel import progress
from bayes_kfam.families.protocols import Likelihood
from bayes_kfam.inference import chains, pipeline, time_estimate
from bayes_kfam.inference.search.evidence import Evidence
from bayes_kfam.inference.search.residuals import strongest_structure
from bayes_kfam.model import problem_of
from tests.contract.cases import CASES

CONSTANT_NOISE = bk.families.Normal(constant_noise=True)


def has_evidence(name):
    return isinstance(CASES[name]()[0].family, Likelihood) and "graphical" not in name


@pytest.mark.parametrize("name", list(filter(has_evidence, CASES)))
def test_the_gradient_of_the_evidence_is_its_slope(name):
    model, X, y = CASES[name]()
    if name == "mixed_table":
        X = X.mask(np.random.default_rng(0).random(X.shape) < 0.1)
    problem = problem_of(model, X, y, "keep" if name == "mixed_table" else "error")
    evidence = Evidence(problem, 1e-9, 200, progress(None, "", False))
    point = problem.unconstrain(problem.prior_quantile(0.45))
    gradient = evidence.evaluate(point, np.eye(len(point))).gradient
    for slope, step in zip(gradient, 1e-3 * np.eye(len(point)), strict=True):
        ends = [evidence.value(point + s, nearby=True) for s in (step, -step)]
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-3, rel=0.01, abs=0.003)


def two_scales(seed, fine):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, 60)
    return x, np.sin(x) + fine * np.sin(8 * x) + 0.2 * rng.normal(size=60)


def mass_of_short_lengths(x, y, cut):
    """Under the default priors, by the exact marginal likelihood on a grid."""
    problem = problem_of(bk.KernelModel(CONSTANT_NOISE), x, y)
    axes = [np.geomspace(0.03, 10, 70), np.geomspace(0.1, 10, 30), np.geomspace(0.05, 1, 40)]
    priors = [
        free.prior.logpdf(a) + np.log(a)
        for (free, _), a in zip(problem.hyperparameters, axes, strict=True)
    ]
    sigma, noise = np.meshgrid(axes[1], axes[2] / y.std(), indexing="ij")
    logs = []
    for length in axes[0]:
        values, vectors = np.linalg.eigh(sk.RBF(length)(problem.data.x))
        variance = sigma[..., None] ** 2 * values + noise[..., None] ** 2
        a, b = problem.data.y @ vectors, vectors.sum(axis=0)  # the intercept adds rank one
        lift = 1 + (b**2 / variance).sum(-1)
        quadratic = (a**2 / variance).sum(-1) - (a * b / variance).sum(-1) ** 2 / lift
        total = -(quadratic + np.log(variance).sum(-1) + np.log(lift)) / 2
        logs.append(special.logsumexp(total + priors[1][:, None] + priors[2]))
    return special.softmax(logs + priors[0])[axes[0] < cut].sum()


@pytest.mark.parametrize("seed", range(6))
def test_the_point_estimate_takes_the_mode_with_the_mass(seed):
    x, y = two_scales(seed, 0.35)
    mass = mass_of_short_lengths(x, y, 0.35)
    with warnings.catch_warnings(action="ignore"):
        fit = bk.KernelModel(CONSTANT_NOISE).fit(x, y, method="map")
    rival = any(check.name == "single mode" for check in fit.checks)
    if abs(mass - 0.5) > 0.1:
        assert (fit.hyperparameters["lengthscale_mean"] < 0.35) == (mass > 0.5)
    assert rival if abs(mass - 0.5) < 0.25 else (not rival or abs(mass - 0.5) < 0.42)


@pytest.mark.long
def test_close_rivals_are_named_by_a_point_estimate_and_both_visited_by_mcmc():
    fine = optimize.brentq(
        lambda f: mass_of_short_lengths(*two_scales(0, f), 0.35) - 0.5, 0.1, 0.5, xtol=0.005
    )
    (x, y), model = two_scales(0, fine), bk.KernelModel(CONSTANT_NOISE)
    with pytest.warns(UserWarning, match="a rival fit"):
        model.fit(x, y, method="map")
    short = model.fit(x, y, random_seed=0, chains=2).idata["posterior"]["lengthscale_mean"] < 0.35
    assert short.mean("draw").to_numpy() == pytest.approx(
        mass_of_short_lengths(x, y, 0.35), abs=0.1
    )


@pytest.mark.parametrize(
    ("cycles", "kernel"), [(15, None), (11.3, bk.kernels.Periodic(pz.Uniform(0.06, 0.12)))]
)
def test_a_fast_oscillation_and_a_free_period_are_found(cycles, kernel):
    x = np.linspace(0, 1, 200)
    truth = np.sin(2 * np.pi * cycles * x)
    y = np.random.default_rng(3).normal(truth, 0.15)
    fit = bk.KernelModel(CONSTANT_NOISE, kernel=kernel).fit(x, y, method="map")
    assert np.std(fit.predict(x).to_numpy() - truth) < 0.1


@pytest.mark.long
def test_precise_data_gets_the_noise_of_the_exact_gp_though_the_first_basis_is_capped():
    rng = np.random.default_rng(2)
    X, kernel = (
        rng.uniform(size=(600, 2)),
        1.0 * sk.Matern(nu=1.5) + sk.WhiteKernel(4e-6, (1e-9, 1)),
    )
    y = np.linalg.cholesky(kernel(X)) @ rng.normal(size=600)
    exact = GaussianProcessRegressor(kernel).fit(X, y).kernel_.k2.noise_level ** 0.5
    fit = bk.KernelModel(CONSTANT_NOISE, kernel=bk.kernels.Matern32()).fit(X, y, method="map")
    assert fit.summary().iloc[:, 0]["noise"] == pytest.approx(exact, rel=0.2)


FINE = {
    "wave": lambda X: np.sin(7 * X[:, 3]),
    "chequers": lambda X: np.sin(3 * X[:, 1]) * np.sin(3 * X[:, 4]),
}


@pytest.mark.parametrize("family", ["bernoulli", "normal"])
@pytest.mark.parametrize("shape", FINE)
def test_fine_structure_in_a_few_columns_of_a_table_is_found(family, shape):
    rng = np.random.default_rng(0)
    X, new = rng.uniform(-1.7, 1.7, (2, 260, 6))
    y = rng.normal(FINE[shape](X), 0.25)
    fit = bk.KernelModel(family).fit(X, y > 0 if family == "bernoulli" else y, method="map")
    latent = fit.theta(new).to_numpy().reshape(len(new), -1)[:, 0]
    assert np.corrcoef(latent, FINE[shape](new))[0, 1] > 0.8


def test_plain_noise_seldom_shows_fine_structure():
    rng = np.random.default_rng(0)
    found = [
        strongest_structure(rng.normal(size=(150, 5)), rng.standard_t(2, (150, 1)), range(5))
        for _ in range(100)
    ]
    assert sum(each.p_value < 0.2 for each in found) < 20


def test_laplace_expects_as_many_rare_events_as_were_seen():
    X = np.random.default_rng(5).normal(size=(1500, 2))
    y = ((X + 1.2) ** 2).sum(axis=1).argsort().argsort() < 12
    fit = bk.KernelModel("bernoulli").fit(X, y, method="laplace", random_seed=0)
    assert fit.predict(X, average=True)[:, 1].sum() == pytest.approx(12, abs=3)


def test_a_long_fit_says_so_and_names_a_quicker_method(monkeypatch):
    monkeypatch.setattr(time_estimate, "_LONG", 0.0)
    model, X, y = CASES["bernoulli"]()
    with pytest.warns(UserWarning) as caught:
        model.fit(X, y, draws=10, tune=10, chains=1)
    assert any("more minute. method='laplace'" in str(each.message) for each in caught)


@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
@pytest.mark.parametrize("lasting", [1, 2])
def test_a_slow_spell_in_the_warm_up_does_not_inflate_the_forecast(monkeypatch, lasting):
    """On a clock that counts iterations, the longest forecast is the work that is really left."""
    done, forecasts, segment = [], [], chains._segment

    def counted(sampler, count, tuning, state):
        done.append(count * state.thinning)
        return segment(sampler, count, tuning, state)

    def thinning(correlation, used, *aim):
        return 3 if aim == chains._IN_WARM_UP else lasting

    monkeypatch.setattr(chains, "_segment", counted)
    monkeypatch.setattr(chains, "time", SimpleNamespace(perf_counter=lambda: sum(done)))
    monkeypatch.setattr(chains, "thinning_needed", thinning)
    monkeypatch.setattr(
        time_estimate.TimeEstimate, "expect", lambda _, left: forecasts.append(sum(done) + left)
    )
    model, X, y = CASES["bernoulli"]()
    model.fit(X, y, draws=200, tune=100, chains=1, random_seed=0)
    assert max(forecasts) == pytest.approx(sum(done))


def test_an_interrupt_is_not_swallowed():
    model, X, y = CASES["bernoulli"]()
    timer = threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT))
    with warnings.catch_warnings(action="ignore"), pytest.raises(KeyboardInterrupt):
        timer.start()
        model.fit(X, y, draws=100_000, chains=1)


def test_a_small_fit_keeps_to_one_blas_thread_and_then_frees_the_rest(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def noted(*arguments, **options):
        seen.append(threads())
        return solve_point(*arguments, **options)

    seen, solve_point, x = [], pipeline.solve_point, np.linspace(0, 1, 30)
    monkeypatch.setattr(pipeline, "solve_point", noted)
    with threadpool_limits(2, user_api="blas"):
        before = threads()
        bk.KernelModel("poisson").fit(x, (5 * x).round(), method="map")
        assert threads() == before
    assert seen == [{1}]


@pytest.mark.filterwarnings("ignore:The single mode check")
@pytest.mark.parametrize("seed", [6, 7])
def test_a_number_that_stands_for_small_groups_gets_their_effects(seed):
    """In these tables the residuals of the linear fit show the groups too faintly for a start."""
    rng, firm = np.random.default_rng(seed), np.arange(120) % 40
    X = np.column_stack([rng.normal(size=(120, 3)), firm])
    mean = X[:, 0] + 0.8 * rng.normal(size=40)[firm]
    y = mean + rng.normal(size=120)
    fit = bk.KernelModel(CONSTANT_NOISE).fit(X, y, method="map")
    ours, linear = fit.predict(X).to_numpy(), LinearRegression().fit(X, y).predict(X)
    assert np.std(ours - mean) < 0.8 * np.std(linear - mean)
