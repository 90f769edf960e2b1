"""MAP fits against scikit-learn's own solvers for the same problems."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.svm import SVC, LinearSVC, OneClassSVM

import bayes_kfam as bk

SIGMA, LENGTH = 0.8, 1.3
GAMMA = 0.5 / LENGTH**2


@pytest.fixture(params=[0, 1])
def data(request):
    rng = np.random.default_rng(request.param)
    X = rng.normal(size=(80, 3))
    return X, X[:, 0] - X[:, 1] ** 2 / 2 + rng.normal(0, 0.7, 80), rng.normal(size=(20, 3))


def paper(family, X, y=None, *, kernel=None, intercept=False, method="map", **rows):
    kernel = kernel or bk.kernels.RBF(LENGTH)
    model = bk.KernelModel(
        family, kernel=kernel, sigma=SIGMA, intercept=intercept, standardize=False
    )
    return model.fit(X, y, method=method, **rows)


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def kernel_features(X):
    values, vectors = np.linalg.eigh(sk.RBF(LENGTH)(X))
    return vectors * np.sqrt(values)


def test_bernoulli_is_the_gaussian_process_classifier(data):
    X, score, new = data
    fit = paper("bernoulli", X, score > 0)
    peer = GaussianProcessClassifier(4 * SIGMA**2 * sk.RBF(LENGTH), optimizer=None).fit(
        X, score > 0
    )
    mean, variance = peer.latent_mean_and_variance(new)
    close(2 * fit.theta(new), mean)
    close(fit.log_evidence, peer.log_marginal_likelihood_value_)
    close(sk.RBF(LENGTH)(new, X) @ fit.alpha.to_numpy(), fit.theta(new))

    draws = 2 * paper("bernoulli", X, score > 0, method="laplace", draws=5000, random_seed=0).theta(
        new
    )
    close(draws.mean(["chain", "draw"]), mean)
    np.testing.assert_allclose(draws.var(["chain", "draw"]), variance, rtol=0.06)


@pytest.mark.parametrize("rho", [1.0, 2.5])
def test_hinge_is_the_svm(data, rho):
    X, score, new = data
    family, C = bk.families.Hinge(rho=rho), 4 * SIGMA**2 / rho
    features = kernel_features(X)
    peer = LinearSVC(C=C, loss="hinge", fit_intercept=False, tol=1e-10, max_iter=10**6)
    expected = peer.fit(features, score > 0).decision_function(features)
    close(2 * paper(family, X, score > 0).theta(X) / rho, expected)

    fit = paper(family, X, score > 0, intercept=True)
    peer = SVC(C=C, gamma=GAMMA, tol=1e-10).fit(X, score > 0)
    close(2 * fit.theta(new) / rho, peer.decision_function(new))
    assert list(fit.support_vectors) == sorted(peer.support_)


def test_hinge_with_many_classes_is_the_crammer_singer_machine(data):
    X, score, _ = data
    y, features = np.digitize(score, [-1, 0, 0.7]), kernel_features(X)
    peer = LinearSVC(
        C=SIGMA**2, multi_class="crammer_singer", fit_intercept=False, tol=1e-10, max_iter=10**6
    )
    close(paper("hinge", X, y).theta(X), peer.fit(features, y).decision_function(features))


@pytest.mark.parametrize("nu", [0.11, 0.43])
def test_one_class_is_the_one_class_svm(data, nu):
    X, _, new = data
    peer = OneClassSVM(nu=nu, gamma=GAMMA, tol=1e-10).fit(X)
    rho = SIGMA**2 * peer.offset_[0]
    for family in (bk.families.OneClass(nu=nu), bk.families.OneClass(rho=rho)):
        fit = paper(family, X)
        close(fit.theta(new), SIGMA**2 * peer.score_samples(new))
        close(fit.rho, rho)
        assert list(fit.support_vectors) == sorted(peer.support_)


@pytest.mark.parametrize("family", [bk.families.Hinge(rho=2.5), bk.families.OneClass(nu=0.07)])
def test_many_rows_in_many_columns_give_the_same_map_by_either_solver(family, tmp_path):
    """Left to itself this fit goes to libsvm. With a `max_rank` it stays with the dual solver."""
    rng = np.random.default_rng(0)
    X, new = rng.normal(size=(700, 6)), rng.normal(size=(20, 6))
    X[:20] = X[20:40]
    y = X[:, 0] + rng.normal(size=700) > 0.5 if family.reader.response else None
    settings = {"kernel": bk.kernels.Matern52(2.0), "sigma": SIGMA}
    exact, dual = (
        bk.KernelModel(family, max_rank=rank, **settings).fit(X, y, method="map")
        for rank in (None, 700)
    )
    assert exact.converged and exact.basis_error == 0
    assert exact.rank == len(exact.support_vectors) < dual.rank
    exact.save(tmp_path / "fit.nc")
    close(bk.load(tmp_path / "fit.nc").theta(new), dual.theta(new))
    close(exact.idata["point_estimate"]["theta"], dual.theta(X))
    close(exact.alpha[40:], dual.alpha[40:])
    np.testing.assert_allclose(exact.predict(X), dual.predict(X), atol=1e-3)


def test_linear_poisson_is_ridge_poisson_regression(data):
    X, score, new = data
    rng = np.random.default_rng(5)
    exposure = rng.uniform(0.5, 3, len(X))
    y = rng.poisson(exposure * np.exp(score / 2))
    alpha = 1 / (SIGMA**2 * exposure.sum())
    peer = PoissonRegressor(alpha=alpha, fit_intercept=False, tol=1e-12, solver="newton-cholesky")
    peer.fit(X, y / exposure, sample_weight=exposure)
    fit = paper("poisson", X, y, kernel=bk.kernels.Linear(), exposure=exposure)
    close(fit.predict(new), peer.predict(new))


def test_linear_categorical_is_multinomial_logistic_regression(data):
    X, score, new = data
    y, weights = np.digitize(score, [-1, 0, 0.7]), np.linspace(0.5, 2, len(X))
    peer = LogisticRegression(fit_intercept=False, tol=1e-12, max_iter=10**4)
    peer.fit(SIGMA * X, y, sample_weight=weights)  # as a penalty of 1 / σ²
    fit = paper("categorical", X, y, kernel=bk.kernels.Linear(), weights=weights)
    close(fit.predict(new), peer.predict_proba(SIGMA * new))


def test_constant_noise_is_gaussian_process_regression(data):
    X, y, new = data
    family = bk.families.Normal(constant_noise=True, noise=0.6)
    peer = GaussianProcessRegressor(SIGMA**2 * sk.RBF(LENGTH), alpha=0.36, optimizer=None).fit(X, y)
    mean, covariance = peer.predict(new, return_cov=True)
    fit = paper(family, X, y, method="laplace", draws=5000, random_seed=0)
    close(fit.predict(new, average=True), mean)
    close(fit.log_evidence, peer.log_marginal_likelihood_value_)
    draws = fit.predict(new, joint=True).to_numpy().reshape(-1, len(new))
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.025)
    half_width = 1.6449 * np.sqrt(np.diag(covariance) + 0.36)
    np.testing.assert_allclose(fit.interval(new)[:, 1], mean + half_width, atol=0.03)


def test_the_chosen_hyperparameters_maximise_evidence_times_prior(data):
    import preliz as pz

    X, score, _ = data
    prior = pz.LogNormal(0, 1)
    settings = {"intercept": False, "standardize": False}
    model = bk.KernelModel("bernoulli", kernel=bk.kernels.RBF(prior), sigma=prior, **settings)
    chosen = model.fit(X, score > 0, method="map").hyperparameters
    peer = GaussianProcessClassifier(1.0 * sk.RBF(1.0), optimizer=None).fit(X, score > 0)

    def height(log_sigma, log_length):
        evidence = peer.log_marginal_likelihood(np.array([np.log(4) + 2 * log_sigma, log_length]))
        return evidence - (log_sigma**2 + log_length**2) / 2

    best = np.log([chosen["sigma"], chosen["lengthscale"]])
    for step in 0.05 * np.array([[1, 0], [0, 1], [1, 1]]):
        assert height(*best) > max(height(*best + step), height(*best - step))
