"""What every family promises: its NumPy solvers and its PyMC model are one and the same model."""

import warnings
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr

import bayes_kfam as bk
from bayes_kfam.core.objective import Objective
from bayes_kfam.families.base import Family
from bayes_kfam.families.markov_field.family import RelaxedField
from bayes_kfam.families.protocols import Likelihood
from bayes_kfam.inference.varying_noise import has_varying_noise
from tests.contract.cases import CASES

pytestmark = pytest.mark.filterwarnings("error")
INTERPRETED = pytensor.compile.Mode(linker="py", optimizer="fast_compile")


@cache
def fitted(name, method="map"):
    model, X, y = CASES[name]()
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "The (R-hat|ESS) check")  # the chains are short
        warnings.filterwarnings("ignore", "The single mode check")  # and the rows are few
        if model.max_rank:
            warnings.filterwarnings("ignore", "The basis check")
        return model.fit(X, y, method=method, draws=60, tune=60, chains=2, random_seed=1)


@pytest.fixture(params=CASES)
def name(request):
    return request.param


def optimum(fit):
    problem, point = fit._problem, fit.idata["point_estimate"].to_dataset()
    return problem, problem.flat_values(point, 1)[0], problem.flat_weights(point, 1)[0]


def nearby(problem, values, weights, rng, size=0.3):
    """Other hyperparameters and weights, inside the family's domain."""
    for scale in size * 0.5 ** np.arange(30):
        point = problem.unconstrain(values) + scale * rng.normal(size=len(values))
        moved = weights + scale * rng.normal(size=len(weights))
        with np.errstate(all="ignore"):
            if np.isfinite(Objective.at(problem, problem.constrain(point)).evaluate(moved)[0]):
                return point, moved
    raise AssertionError("No valid point near the MAP.")


def as_pymc_point(model, problem, point, weights):
    named = problem.named_values(point) | problem.named_weights(weights)
    return {model.rvs_to_values[model[key]].name: np.asarray(v) for key, v in named.items()}


def test_every_family_has_a_case():
    exported = [getattr(bk.families, each) for each in bk.families.__all__]
    families = {cls for cls in exported if issubclass(cls, Family) and hasattr(cls, "name")}
    assert families <= {type(case()[0].family) for case in CASES.values()}


def test_the_moments_are_the_derivatives_of_g(name):
    """The gradient is T(y) − E[T] and minus the Hessian is Cov[T], by PyTensor's derivatives."""
    problem, values, weights = optimum(fitted(name))
    family, data, rng = problem.family, problem.data, np.random.default_rng(0)
    point, weights = nearby(problem, values, weights, rng)
    theta = Objective.at(problem, problem.constrain(point)).theta(weights)
    direction = [rng.normal(size=part.shape) for part in theta]

    symbols = [pt.tensor(shape=part.shape) for part in theta]
    with pm.Model(coords=problem.coords | family.schema.observed(data)[2]) as model:
        family.observe(symbols, data)
    gradient = pt.grad(model.logp(), symbols)
    slope = sum((g * v).sum() for g, v in zip(gradient, direction, strict=True))
    # PyTensor cannot differentiate a bound's inner minimum twice; differences test that elsewhere.
    twice = family.is_smooth and not isinstance(family, RelaxedField)
    second = pt.grad(slope, symbols, disconnected_inputs="ignore") if twice else []
    expected = pytensor.function(symbols, [*gradient, *second], mode=INTERPRETED)(*theta)

    actual = family.value_and_gradient(theta, data)[1]
    if twice:
        actual = [*actual, *(-part for part in family.hessian(theta, data).apply(direction))]
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-8)


def test_the_information_matrix_is_the_curvature_in_the_weights(name):
    problem, values, weights = optimum(fitted(name))
    objective = Objective.at(problem, values)
    curvature = problem.family.curvature(objective.theta(weights), problem.data)
    assert np.linalg.eigvalsh(objective.information(curvature)).min() > 0
    if getattr(curvature, "clipped", False):  # its matrix leaves out the negative part on purpose
        curvature = objective.hessian(objective.theta(weights))
    matrix = objective.information(curvature)
    vector = np.random.default_rng(0).normal(size=len(weights))
    product = problem.precision * vector + objective.pull(curvature.apply(objective.push(vector)))
    np.testing.assert_allclose(matrix @ vector, product, rtol=1e-8, atol=1e-8)


def test_the_objective_is_the_log_density_of_the_pymc_model(name):
    fit = fitted(name)
    problem, values, weights = optimum(fit)
    model, rng = fit.build(), np.random.default_rng(1)
    logp = model.compile_logp(mode=INTERPRETED)
    ours, theirs = [], []
    for _ in range(5):
        point, moved = nearby(problem, values, weights, rng)
        objective = Objective.at(problem, problem.constrain(point))
        ours.append(objective.evaluate(moved)[0] + problem.log_prior(point))
        theirs.append(logp(as_pymc_point(model, problem, point, moved)))
    assert np.ptp(ours) > 1e-3
    assert np.ptp(np.subtract(ours, theirs)) < 1e-5


def test_the_map_is_the_optimum_of_the_pymc_model(name):
    fit = fitted(name)
    assert fit.converged
    problem, values, weights = optimum(fit)
    model, rng = fit.build(), np.random.default_rng(2)
    logp = model.compile_logp(mode=INTERPRETED)

    def at(moved):
        return logp(as_pymc_point(model, problem, problem.unconstrain(values), moved))

    # At steps this small, a slope of 1e-3 would show as a gain on one side.
    steps = 1e-4 * rng.normal(size=(10, len(weights)))
    if has_varying_noise(problem):  # whose weights maximise the evidence: see test_varying_noise
        steps[:, problem.weight_places[1][0]] = 0
    for step in steps:
        assert max(at(weights + step), at(weights - step)) <= at(weights) + 1e-8


@pytest.mark.parametrize("method", ["map", "laplace", "mcmc"])
def test_a_saved_fit_round_trips(name, method, tmp_path):
    if method == "laplace" and not fitted(name)._problem.family.is_smooth:
        with pytest.raises(ValueError, match="not a likelihood"):
            fitted(name, method)
        return
    fit, X = fitted(name, method), CASES[name]()[1]
    fit.save(tmp_path / "fit.nc")
    loaded = bk.load(tmp_path / "fit.nc")
    assert type(loaded) is type(fit)
    assert (loaded.method, loaded.checks) == (fit.method, fit.checks)
    xr.testing.assert_equal(loaded.idata, fit.idata)
    prediction = fit.predict(X[:5])
    assert np.isfinite(prediction).all()
    assert ("draw" in prediction.dims) == (method != "map")
    xr.testing.assert_allclose(loaded.predict(X[:5]), prediction, rtol=1e-10, atol=1e-12)


def test_the_draws_belong_to_the_pymc_model(name):
    fit = fitted(name, "mcmc")
    problem, model = fit._problem, fit.build()
    posterior = fit.idata["posterior"].to_dataset().isel(chain=[0], draw=slice(0, 60, 12))
    values, weights = problem.flat_values(posterior, 5), problem.flat_weights(posterior, 5)
    logp = model.compile_logp(mode=INTERPRETED)
    theirs = [
        logp(as_pymc_point(model, problem, problem.unconstrain(v), w))
        for v, w in zip(values, weights, strict=True)
    ]
    assert np.ptp(fit.idata["sample_stats"]["lp"][0, ::12].to_numpy() - theirs) < 1e-4
    assert not any("_dim_" in str(dim) for node in fit.idata.subtree for dim in node.dims)


def test_loo_has_one_term_for_each_observation_or_says_why_not(name):
    fit = fitted(name, "mcmc")
    assert len(az.summary(fit.idata, var_names="theta", kind="stats")) > 0
    if isinstance(fit._problem.family, Likelihood):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Estimated shape parameter")  # of the few draws
            assert az.loo(fit.idata, pointwise=True).elpd_i.size == len(CASES[name]()[1])
    else:
        assert "generalised" in fit.idata["posterior"].attrs["kind"]
        assert "log_likelihood" not in fit.idata.children
        with pytest.raises(ValueError, match="unnormalised"):
            fit.loo()
