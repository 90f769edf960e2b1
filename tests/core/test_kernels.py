import numpy as np
import pandas as pd
import preliz as pz
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.interpolate import BSpline
from sklearn.gaussian_process import kernels as sk

import bayes_kfam as bk
from bayes_kfam import kernels as k
from bayes_kfam.kernels.basis import Basis, choose_pivots
from tests.own import Cauchy

X, Z = np.split(np.random.default_rng(0).normal(size=(50, 3)), [30])
SCALES = np.array([0.5, 1.0, 2.0])
PEERS = [
    (k.RBF(0.7), sk.RBF(0.7)),
    (k.RBF(SCALES), sk.RBF(SCALES)),
    (k.Laplacian(0.7), sk.Matern(0.7, nu=0.5)),
    (k.Matern32(SCALES), sk.Matern(SCALES, nu=1.5)),
    (k.Matern52(1.3), sk.Matern(1.3, nu=2.5)),
    (k.Linear(), sk.DotProduct(0)),
    (k.Polynomial(3, offset=4.0), sk.DotProduct(2) ** 3),
    (k.Constant(2.5), sk.ConstantKernel(2.5)),
    (Cauchy(2**0.5), sk.RationalQuadratic(1.0, alpha=1.0)),
    (2 * k.RBF(1.0) * k.Linear() + 0.5, 2 * sk.RBF(1.0) * sk.DotProduct(0) + 0.5),
]
KERNELS = [ours for ours, _ in PEERS] + [k.B3Spline(1.5), k.Periodic(2.0, 0.8)]


@pytest.mark.parametrize(("ours", "peer"), PEERS, ids=repr)
def test_kernels_match_scikit_learn(ours, peer):
    np.testing.assert_allclose(ours(X, Z), peer(X, Z), rtol=1e-10, atol=1e-12)


def test_the_periodic_kernel_matches_scikit_learn():
    peer = sk.ExpSineSquared(0.8, periodicity=2.0)
    np.testing.assert_allclose(k.Periodic(2.0, 0.8)(X[:, 0], Z[:, 0]), peer(X[:, :1], Z[:, :1]))


def test_the_spline_kernel_is_a_product_of_b_splines():
    spline = BSpline.basis_element([-2, -1, 0, 1, 2], extrapolate=False)
    expected = (np.nan_to_num(spline((X[:, None] - Z) / 1.5)) / spline(0)).prod(axis=-1)
    np.testing.assert_allclose(k.B3Spline(1.5)(X, Z), expected, atol=1e-12)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_the_basis_reproduces_the_kernel(kernel):
    x = np.random.default_rng(1).normal(size=(90, 3))
    gram = kernel(x)
    assert np.linalg.eigvalsh(gram).min() > -1e-9
    pivots = x[choose_pivots(kernel, x, tolerance=1e-10, max_rank=90)]
    features = Basis(kernel, pivots).features(np.vstack([x, x]))[90:]
    np.testing.assert_allclose(features @ features.T, gram, atol=1e-8 * gram.max())
    symbolic = Basis(kernel, pivots).symbolic_features(x, pt).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(symbolic, features, atol=1e-6)


@pytest.mark.parametrize("tolerance", [1e-2, 1e-5, 1e-8])
def test_the_basis_grows_to_its_tolerance(tolerance):
    x = np.random.default_rng(2).normal(size=(3000, 2))
    basis = Basis(k.RBF(1.0), x[choose_pivots(k.RBF(1.0), x, tolerance=tolerance, max_rank=500)])
    assert tolerance / 100 < (1 - (basis.features(x) ** 2).sum(axis=1)).max() < 1.05 * tolerance


def test_columns_go_by_name_or_position():
    frame = pd.DataFrame(X, columns=list("abc"))
    expected = sk.RBF(1.0)(X[:, [2, 0]]) + sk.DotProduct(0)(X[:, [1]])
    np.testing.assert_allclose(
        (k.RBF(1.0, columns=["c", 0]) + k.Linear(columns="b"))(frame), expected
    )
    with pytest.raises(ValueError, match="'d'"):
        k.RBF(1.0, columns="d")(frame)


def test_a_length_scale_for_each_column_finds_the_one_that_matters():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(120, 2)), columns=["noise", "signal"])
    y = np.sin(2 * frame["signal"]) + rng.normal(0, 0.2, 120)
    model = bk.KernelModel(bk.families.Normal(constant_noise=True), kernel=k.RBF(per_column=True))
    noise, signal = model.fit(frame, y, method="map").hyperparameters["lengthscale_mean"]
    assert noise > 5 * signal


@pytest.mark.parametrize("value", [0, -1.0, np.nan, "1", pz.Normal(0, 1), pz.Poisson(3)], ids=str)
def test_a_bad_hyperparameter_is_refused(value):
    with pytest.raises(ValueError, match="lengthscale"):
        k.RBF(value)


def test_an_indefinite_kernel_is_refused():
    class Distance(k.Kernel):
        def matrix(self, x, z, xp):
            return 1 + np.abs(x[:, :1] - z[:, 0])

    with pytest.raises(ValueError, match="positive definite"):
        bk.KernelModel("bernoulli", kernel=Distance()).fit(X, X[:, 0] > 0, method="map")


JOINT = {
    "bernoulli": (np.array([0, 1, 1, 0, 1]), lambda y: np.outer(2 * y - 1, 2 * y - 1)),
    "categorical": (np.array([0, 1, 2, 0, 1]), lambda y: y[:, None] == y),
    "poisson": (np.array([1, 2, 0, 3, 1]), lambda y: np.outer(y, y)),
    "natural_normal": (
        np.array([0.5, -1, 0.8, 1.2, -0.3]),
        lambda y: np.outer(y, y) + np.outer(y, y) ** 2,
    ),
}


@pytest.mark.parametrize("family", JOINT)
def test_prior_draws_of_theta_have_the_joint_kernel_as_covariance(family):
    (y, on_labels), x = JOINT[family], X[:5]
    model = bk.KernelModel(family, kernel=k.RBF(2.0), sigma=1.5, intercept=False, standardize=False)
    joint = model.joint_kernel(x, y)(x, y)
    np.testing.assert_allclose(joint, sk.RBF(2.0)(x) * on_labels(y))

    draws = pm.draw(model.build(x, y)["theta"], 6000, random_seed=0, mode="FAST_COMPILE")
    statistic = {
        "bernoulli": 2.0 * y[:, None] - 1,
        "categorical": y[:, None] == np.arange(3),
        "poisson": y[:, None],
        "natural_normal": np.column_stack([y, y**2]),
    }[family]
    theta = (draws.reshape(6000, 5, -1) * statistic).sum(axis=-1)
    scale = np.sqrt(np.outer(np.diag(joint), np.diag(joint)))
    assert np.all(np.abs(np.cov(theta.T) / 1.5**2 - joint) <= 0.07 * scale)
