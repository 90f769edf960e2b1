"""The predictive density is right where the likelihood is far narrower than θ's posterior."""

import numpy as np
import pytest
from scipy import integrate, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import bayes_kfam as bk
from bayes_kfam.families.predictive_density import by_quadrature

pytestmark = pytest.mark.filterwarnings("ignore::bayes_kfam.CheckWarning")
SETTINGS = {"kernel": bk.kernels.RBF(1.0), "sigma": 1.0, "intercept": False, "standardize": False}


@pytest.mark.parametrize("method", ["laplace", "mcmc"])
def test_precise_data_has_the_exact_gaussian_process_density(method):
    x, new = np.arange(0.0, 12, 2)[:, None], np.arange(1.0, 11, 2)[:, None]
    exact = GaussianProcessRegressor(sk.RBF(1.0), alpha=1e-6, optimizer=None).fit(x, np.sin(x))
    mean, sd = exact.predict(new, return_std=True)
    z = np.array([0, 1, -2, 4, -6])
    family = bk.families.Normal(constant_noise=True, noise=1e-3)
    fit = bk.KernelModel(family, **SETTINGS).fit(x, np.sin(x[:, 0]), method=method, random_seed=0)
    errors = fit.log_density(new, mean + z * sd) - stats.norm.logpdf(mean + z * sd, mean, sd)
    assert (abs(errors) < 0.1 * (1 + z**2)).all()  # the variance of the draws is within a fifth


def test_large_counts_have_the_log_normal_density():
    x, new = np.arange(0.0, 12, 2)[:, None], np.arange(1.0, 11, 2)[:, None]
    exact = GaussianProcessRegressor(sk.RBF(1.0), alpha=1e-8, optimizer=None).fit(x, np.sin(x))
    mean, sd = exact.predict(new, return_std=True)
    z, counts = np.array([0, 1, -2, 4, -5]), np.round(1e8 * np.exp(np.sin(x[:, 0])))
    model = bk.KernelModel("poisson", **SETTINGS)
    fit = model.fit(x, counts, exposure=1e8, method="laplace", random_seed=0)
    y = np.round(1e8 * np.exp(mean + z * sd))
    truth = stats.lognorm.logpdf(y, sd, scale=1e8 * np.exp(mean))
    assert (abs(fit.log_density(new, y, exposure=1e8) - truth) < 0.1 * (1 + z**2)).all()


@pytest.mark.parametrize("scale", [1e-4, 0.03, 0.3, 3.0])
@pytest.mark.parametrize("freedom", [3, 200])
def test_the_quadrature_is_scipys_for_narrow_and_wide_likelihoods(scale, freedom):
    y, draws = np.array([0.3, -2.0, 5.0, 9.0]), np.array([-1.0, 1.0])[:, None, None]

    def integrand(theta, value):
        return stats.t.pdf(value, freedom, theta, scale) * stats.norm.pdf(theta)

    def integral(value):
        edges = value + scale * np.array([-1000, -30, -3, 0, 3, 30, 1000])
        points = np.append(edges[abs(edges) < 15], 0)
        return integrate.quad(integrand, -15, 15, (value,), points=points, epsabs=0, limit=200)[0]

    ours = by_quadrature(
        lambda theta: stats.t.logpdf(y, freedom, theta[0][..., 0], scale), [np.tile(draws, (4, 1))]
    )
    np.testing.assert_allclose(ours, np.log([integral(value) for value in y]), atol=0.02)
