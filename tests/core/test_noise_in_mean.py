"""A mean that follows the sd of the noise, which a default normal fit gains for skewed amounts."""

import numpy as np
import pandas as pd
import pytest

import bayes_kfam as bk
from bayes_kfam.kernels.base import kernel_diagonal, kernel_matrix
from bayes_kfam.kernels.noise_scale import NoiseScale

pytestmark = pytest.mark.filterwarnings("ignore:The single mode check")

GAINED = "a mean that follows the sd of the noise"


def skewed_amounts(seed, rows):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-1.7, 1.7, (rows, 3)), columns=["size", "age", "idle"])
    truth = np.exp(1.6 * X["size"] + 0.9 * X["age"]).to_numpy()
    return X, rng.gamma(3, truth / 3), truth


def test_the_kernel_is_the_covariance_of_a_multiple_of_a_log_normal_sd():
    sites, pivots = np.linspace(0, 3, 13)[:, None], np.array([[0.0], [2.0], [3.0]])
    coefficients, root = np.array([-1.0, 0.5, 3.0]), np.tril(np.full((3, 3), 0.3))
    kernel = NoiseScale(bk.kernels.RBF(1.0), pivots, coefficients, root, sites)
    cross, rng = np.exp(-((sites - pivots.T) ** 2) / 2), np.random.default_rng(0)
    sds = np.exp((coefficients + rng.normal(size=(400_000, 3)) @ root.T) @ cross.T / 2)
    fitted = np.exp(cross @ coefficients / 2)
    sds *= fitted / fitted.max() / sds.mean(axis=0)
    gram = kernel_matrix(kernel, sites, sites)
    np.testing.assert_allclose(gram, sds.T @ sds / len(sds), rtol=0.01)
    np.testing.assert_allclose(kernel_diagonal(kernel, sites), gram.diagonal())


def test_the_mean_of_the_largest_amounts_is_not_taken_for_noise():
    ratios, covered = [], []
    for seed in range(4):
        X, y, truth = skewed_amounts(seed, 1200)
        fit = bk.KernelModel("normal").fit(X[:200], y[:200], method="laplace", random_seed=0)
        largest = truth > np.quantile(truth, 0.9)
        ratios.append(fit.predict(X[largest]).mean().item() / truth[largest].mean())
        low, high = fit.interval(X[200:], prob=0.9).to_numpy().T
        covered.append(np.mean((low < y[200:]) & (y[200:] < high)))
    assert np.mean(ratios) == pytest.approx(1, abs=0.2)
    assert np.mean(covered) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_a_noise_that_varies_apart_from_the_mean_leaves_the_kernel_alone(seed):
    X, _, scale = skewed_amounts(seed, 200)
    y = np.random.default_rng(seed + 10).normal(np.sin(X["idle"]), scale / 3)
    assert GAINED not in str(bk.KernelModel("normal").fit(X, y, method="map"))


@pytest.mark.filterwarnings("ignore:.*taken as relative weights")
def test_a_weight_of_two_is_a_repeated_row():
    X, y, _ = skewed_amounts(0, 120)
    weights, model = 1 + (np.arange(120) % 4 == 0), bk.KernelModel("normal")
    rows = np.repeat(np.arange(120), weights)
    weighted = model.fit(X, y, weights=weights, method="map")
    repeated = model.fit(X.iloc[rows], y[rows], method="map")
    assert GAINED in str(weighted)
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=0.02 * y.std())
