"""Any continuous PreliZ distribution on positive values is a prior, in NumPy and in PyMC."""

import numpy as np
import preliz as pz
import pymc as pm
import pytensor
import pytest
from scipy import integrate, stats
from sklearn.gaussian_process.kernels import Matern

import bayes_kfam as bk
from bayes_kfam.kernels.hyperparameters import Hyperparameter
from bayes_kfam.kernels.priors import PenalisedLogNormal, rescaled
from bayes_kfam.model import problem_of
from tests.contract.test_contract import INTERPRETED

PRIORS = [
    pz.Beta(2, 3),
    pz.Beta(mu=0.4, sigma=0.1),
    pz.BetaScaled(2, 3, 0.5, 4),
    pz.ChiSquared(3),
    pz.Exponential(2),
    pz.Exponential(scale=2),
    pz.Gamma(2, 3),
    pz.Gamma(mu=2, sigma=1),
    pz.HalfCauchy(2),
    pz.HalfNormal(2),
    pz.HalfNormal(tau=2),
    pz.HalfStudentT(4, 2),
    pz.HalfStudentT(4, lam=2),
    pz.InverseGamma(3, 2),
    pz.Kumaraswamy(2, 3),
    pz.LogitNormal(0.3, 1),
    pz.LogLogistic(1, 3),
    pz.LogNormal(0.3, 0.7),
    pz.Pareto(3, 0.5),
    pz.Rice(2, 1),
    pz.Triangular(0.5, 1, 3),
    pz.TruncatedNormal(1, 2, 0.2, np.inf),
    pz.Uniform(0.5, 3),
    pz.Wald(1, 3),
    pz.Wald(mu=2, phi=3),
    pz.Weibull(2, 3),
    pz.BetaPrime(3, 4),
    pz.Frechet(3, 2),
    pz.Truncated(pz.Laplace(1, 2), 0.1, 5),
    pz.Mixture([pz.Gamma(2, 3), pz.LogLogistic(4, 5)], [0.3, 0.7]),
    PenalisedLogNormal(0.5, 1.5, 0.8),
    PenalisedLogNormal(0.0, 0.75, limit=2.0),
]


@pytest.fixture
def uncompiled(monkeypatch):
    """PreliZ runs its formulas in Python. It would compile each, for longer than the tests take."""
    monkeypatch.setitem(pytensor.compile.mode.predefined_modes, "NUMBA", INTERPRETED)


@pytest.mark.parametrize("prior", PRIORS, ids=lambda prior: type(prior).__name__)
def test_pymc_and_the_solvers_see_the_same_prior(prior, request):
    # These stay compiled, as PreliZ keeps its functions and other tests run chains with them.
    if not isinstance(prior, pz.Gamma | pz.LogNormal | pz.Uniform):
        request.getfixturevalue("uncompiled")
    free = Hyperparameter("scale", prior)
    with pm.Model() as model:
        free.to_pymc()
    logp, (name,) = model.compile_logp(mode=INTERPRETED), model.initial_point()
    for q in (0.01, 0.4, 0.99):
        point = free.unconstrain(free.quantile(q))
        assert logp({name: point[0]}) == pytest.approx(free.log_density(point)[0], abs=1e-4)
    x = np.linspace(0, 1, 20)
    assert bk.KernelModel("poisson", sigma=prior).fit(x, (5 * x).round(), method="map").converged


@pytest.mark.usefixtures("uncompiled")
def test_a_prior_that_pymc_lacks_can_be_drawn_from_for_each_column():
    prior = pz.LogLogistic(np.array([1.0, 10.0]), 3)
    with pm.Model(coords={"scale_column": ["a", "b"]}) as model:
        draws = pm.draw(
            Hyperparameter("scale", prior, ("a", "b")).to_pymc(), 400, 0, mode=INTERPRETED
        )
    np.testing.assert_allclose(np.median(draws, axis=0), [1, 10], rtol=0.15)
    assert np.isfinite(model.compile_dlogp(mode=INTERPRETED)(model.initial_point())).all()


@pytest.mark.filterwarnings("error::numba.NumbaWarning", "error:Numba will use object mode")
@pytest.mark.parametrize("labels", [None, ("a", "b")])
def test_a_default_prior_is_drawn_from_by_compiled_code(labels):
    prior = PenalisedLogNormal(0.5, 1.5, 0.8, limit=6.0)
    with pm.Model(coords={"scale_column": ["a", "b"]}):
        draws = pm.draw(Hyperparameter("scale", prior, labels).to_pymc(), 2000, random_seed=0)
    assert draws.shape[1:] == ((2,) if labels else ())
    for q in (0.02, 0.5, 0.9):
        assert stats.binomtest(int((draws < prior.ppf(q)).sum()), draws.size, q).pvalue > 1e-3


@pytest.mark.parametrize(
    ("median", "penalty", "limit"), [(1, 0.5, np.inf), (8, 4, np.inf), (1, 0, 2), (2, 1, 5)]
)
def test_the_penalised_log_normal_is_a_density_with_its_own_quantiles(median, penalty, limit):
    prior = PenalisedLogNormal(np.log(median), 1.5, penalty, limit)
    assert rescaled(prior, 3.0).ppf(0.9) == pytest.approx(3 * prior.ppf(0.9))

    def density(x):
        return stats.lognorm(1.5, scale=median).pdf(x) * np.exp(-penalty / x - (x / limit) ** 4)

    total = integrate.quad(density, 0, np.inf)[0]
    for q in (1e-4, 0.3, 0.99):
        x = prior.ppf(q)
        assert integrate.quad(density, 0, x)[0] / total == pytest.approx(q, rel=1e-3)
        assert np.exp(prior.logpdf(x)) == pytest.approx(density(x) / total, rel=1e-6)


@pytest.mark.parametrize("family", ["bernoulli", "student_t", "normal"])
def test_the_samplers_short_cut_gives_the_default_priors(family):
    rng = np.random.default_rng(0)
    problem = problem_of(bk.KernelModel(family), rng.normal(size=(20, 3)), np.arange(20) % 2)
    point = rng.normal(size=len(problem.is_lengthscale))
    values, log_density = problem.constrained_with_prior(point)
    np.testing.assert_allclose(values, problem.constrain(point))
    assert log_density == pytest.approx(problem.log_prior(point))
    slopes = problem.unconstrained_slopes(point)[1]
    np.testing.assert_allclose(slopes, problem.log_prior_gradient(point), atol=1e-6)


@pytest.mark.parametrize("columns", [4, 9])
def test_a_tables_default_prior_seldom_makes_theta_white_noise(columns):
    """Such a θ can stand in for the noise, and chains that wander there are slow to come back."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, columns))
    problem = problem_of(bk.KernelModel("normal"), x, rng.normal(size=120))
    (prior,) = (f.prior for f, _ in problem.hyperparameters if f.name == "lengthscale_mean")
    nearest = [
        (Matern(lengths, nu=2.5)(x) - np.eye(120)).max(axis=1).mean()
        for lengths in prior.ppf(rng.random((1000, columns)))
    ]
    assert np.mean(np.array(nearest) < 0.3) < 0.005
