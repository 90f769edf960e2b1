"""Terms with a sparse precision, against the exact Gaussian process."""

import numpy as np
import pandas as pd
import preliz as pz
import pymc as pm
import pytest
from scipy import optimize
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import bayes_kfam as bk
from bayes_kfam.core import additions
from bayes_kfam.kernels import RBF, Group, Laplacian, Linear, Matern32
from tests.core.test_samplers import assert_has_mean

pytestmark = pytest.mark.filterwarnings("error")
NOISE = bk.families.Normal(constant_noise=True, noise=0.3)
AS_GIVEN = {"intercept": False, "standardize": False}
LAPLACE = {"method": "laplace", "draws": 1000, "random_seed": 0}


@pytest.fixture(autouse=True)
def sparse_from_few_rows(monkeypatch):
    monkeypatch.setattr(additions, "LOCAL_FROM", (40, 40, 40))


def drawn(kernel, rows, columns=1):
    """Places, of which a tenth are repeats, and a draw of the process there with noise."""
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (rows, columns))
    X[: rows // 10] = X[-rows // 10 :]
    return X, np.linalg.cholesky(kernel(X) + 0.09 * np.eye(rows)) @ rng.normal(size=rows)


def assert_same_process(fit, new, mean, covariance, error):
    assert fit._problem.is_sparse
    np.testing.assert_allclose(fit.predict(new, average=True), mean, atol=error)
    sds = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(fit.predict(new).std(["chain", "draw"]), sds, rtol=0.06)
    together = fit.predict(new, joint=True).to_numpy().reshape(-1, len(new))
    np.testing.assert_allclose(np.corrcoef(together.T), covariance / np.outer(sds, sds), atol=0.1)


#: The Laplacian kernel in one column is Markov, so that its sparse precision is exact.
@pytest.mark.parametrize(
    ("ours", "theirs", "columns", "error"),
    [
        (Laplacian(0.7), sk.Matern(0.7, nu=0.5), 1, 1e-5),
        (Matern32(0.3), sk.Matern(0.3, nu=1.5), 1, 0.02),
        (Matern32(1.0), sk.Matern(1.0, nu=1.5), 2, 0.05),
        (Laplacian(0.7) + RBF(3.0), sk.Matern(0.7, nu=0.5) + sk.RBF(3.0), 1, 1e-3),
    ],
)
def test_regression_is_the_exact_process_at_new_places_and_after_a_save(
    ours, theirs, columns, error, tmp_path
):
    X, y = drawn(theirs, 200, columns)
    new = np.vstack([X[:1], *(np.full((1, columns), at) for at in (5.0, 5.02, 10.3, 10.5, 30))])
    peer = GaussianProcessRegressor(theirs, alpha=0.09, optimizer=None).fit(X, y)
    fit = bk.KernelModel(NOISE, kernel=ours, sigma=1.0, **AS_GIVEN).fit(X, y, **LAPLACE)
    assert fit.log_evidence == pytest.approx(peer.log_marginal_likelihood_value_, abs=20 * error)
    fit.save(tmp_path / "fit.nc")
    assert_same_process(
        bk.load(tmp_path / "fit.nc"), new, *peer.predict(new, return_cov=True), error
    )


def test_classification_is_scikit_learns_laplace_approximation():
    X, y = drawn(sk.Matern(0.7, nu=0.5), 150)
    model = bk.KernelModel("bernoulli", kernel=Laplacian(0.7), sigma=1.0, **AS_GIVEN)
    fit = model.fit(X, y > 0, method="map")
    peer = GaussianProcessClassifier(4.0 * sk.Matern(0.7, nu=0.5), optimizer=None).fit(X, y > 0)
    assert fit._problem.is_sparse
    assert fit.log_evidence == pytest.approx(peer.log_marginal_likelihood_value_, abs=0.005)


def test_many_groups_with_slopes_are_the_mixed_model():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": rng.normal(size=504), "g": np.r_[np.arange(500) % 125, 0, 0, -1, -1]}
    )
    x, g = table.to_numpy().T
    gram = np.outer(x, x) + (g[:, None] == g) * (1 + np.outer(x, x))
    y = np.linalg.cholesky(gram[:500, :500] + 0.09 * np.eye(500)) @ rng.normal(size=500)
    slope, group = Linear(columns="x"), Group(columns="g")
    kernel = slope + group + slope * group
    fit = bk.KernelModel(NOISE, kernel=kernel, sigma=1.0, **AS_GIVEN).fit(table[:500], y, **LAPLACE)
    sds = fit.coefficients()["mean"]
    gram = np.outer(x, x) * (1 + (g[:, None] == g) * sds["sd(g: x)"] ** 2)
    gram += (g[:, None] == g) * sds["sd(g)"] ** 2
    weights = np.linalg.solve(gram[:500, :500] + 0.09 * np.eye(500), gram[:500, 500:])
    covariance = gram[500:, 500:] - gram[500:, :500] @ weights
    with pytest.warns(UserWarning, match="new level"):
        assert_same_process(fit, table[500:], y @ weights, covariance, 1e-5)


def exact_log_posterior(X, y, logs):
    """Of the log length scale and log σ, which have standard normal priors."""
    gram = np.exp(2 * logs[1] - np.abs(X - X.T) / np.exp(logs[0])) + 0.09 * np.eye(len(y))
    return -(y @ np.linalg.solve(gram, y) + np.linalg.slogdet(gram)[1] + logs @ logs) / 2


def with_free_hyperparameters():
    prior = pz.LogNormal(0, 1)
    model = bk.KernelModel(NOISE, kernel=Laplacian(prior), sigma=prior, **AS_GIVEN)
    return model, *drawn(sk.Matern(0.7, nu=0.5), 80)


def test_the_search_finds_the_exact_optimum():
    model, X, y = with_free_hyperparameters()
    fit = model.fit(X, y, method="map")
    best = optimize.minimize(lambda logs: -exact_log_posterior(X, y, logs), np.zeros(2))
    assert fit._problem.is_sparse
    assert exact_log_posterior(X, y, np.log([*fit.hyperparameters.values()])) > -best.fun - 0.15


def assert_exact_hyperparameters(posterior, X, y):
    grid = np.stack(np.meshgrid(*[np.linspace(-2.5, 2.5, 45)] * 2), axis=-1).reshape(-1, 2)
    mass = np.exp([exact_log_posterior(X, y, logs) for logs in grid])
    for name, exact in zip(("lengthscale", "sigma"), grid.T, strict=True):
        for power in 1, 2:
            draws = np.log(posterior[f"{name}_mean"]).to_numpy() ** power
            assert_has_mean(draws, np.average(exact**power, weights=mass))


@pytest.mark.long
def test_mcmc_samples_the_exact_hyperparameters():
    model, X, y = with_free_hyperparameters()
    fit = model.fit(X, y, random_seed=0)
    assert fit._problem.is_sparse and fit.converged
    assert_exact_hyperparameters(fit.idata["posterior"], X, y)


@pytest.mark.long
def test_the_default_sampler_takes_the_pymc_model_and_finds_the_same_hyperparameters():
    model, X, y = with_free_hyperparameters()
    idata = bk.sample(model=model.build(X, y), random_seed=0)
    assert "hyper_acceptance_rate" in idata["sample_stats"]
    assert_exact_hyperparameters(idata["posterior"], X, y)


def test_the_pymc_model_has_the_exact_covariance_and_its_own_gradient():
    model, X, y = with_free_hyperparameters()
    built, rng = model.build(X, y), np.random.default_rng(0)
    point = {name: rng.normal(0, 0.3, np.shape(v)) for name, v in built.initial_point().items()}
    theta = built.compile_fn(built.replace_rvs_by_values([built["theta"]])[0], mode="FAST_COMPILE")
    root = np.array(
        [
            theta(point | {"weights_mean": unit.reshape(point["weights_mean"].shape)})
            for unit in np.eye(point["weights_mean"].size)
        ]
    )
    root = root.reshape(len(root), len(X), -1)[..., 0]
    length, sigma = np.exp([point["lengthscale_mean_log__"], point["sigma_mean_log__"]])
    np.testing.assert_allclose(root.T @ root, sigma**2 * np.exp(-abs(X - X.T) / length), atol=1e-6)
    logp, step = built.compile_logp(mode="FAST_COMPILE"), {}
    for name, value in point.items():
        step[name] = 1e-5 * rng.normal(size=value.shape)
    up, down = (logp({k: point[k] + sign * step[k] for k in point}) for sign in (1, -1))
    slope = built.compile_dlogp(mode="FAST_COMPILE")(point)
    assert slope @ np.hstack([*map(np.ravel, step.values())]) == pytest.approx(
        (up - down) / 2, 1e-3
    )


@pytest.mark.long
def test_a_latent_in_a_model_of_ones_own_has_the_exact_prior_at_old_and_new_places():
    (X, _), new = drawn(sk.RBF(), 80), [[5.0], [5.01], [10.4]]
    with pm.Model():
        process = bk.gp.Latent(Laplacian(0.7), sigma=1.0)
        both = [process.prior("f", X), process.conditional("new", new)]
    assert process._prior()[2].term.sparse
    draws = np.hstack(pm.draw(both, 600, random_seed=0, mode="FAST_COMPILE"))
    expected = sk.Matern(0.7, nu=0.5)(np.vstack([X, new]))
    np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.25)
    assert np.var(draws[:, -2] - draws[:, -3]) == pytest.approx(2 - 2 * expected[-2, -3], rel=0.2)
