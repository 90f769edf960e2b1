import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import bayes_kfam as bk
from bayes_kfam.kernels import RBF, Joint
from tests.contract.cases import CASES

pytestmark = pytest.mark.filterwarnings("error")
ALIKE = pd.DataFrame([[1, 0.7, 0.2], [0.7, 1, 0.5], [0.2, 0.5, 1]], list("abc"), list("abc"))


def fitted(kernel, method="map", **settings):
    _, X, y = CASES["categorical"]()
    model = bk.KernelModel("categorical", kernel=kernel, **settings)
    return model.fit(X, y, method=method, random_seed=0), X, y


@pytest.mark.parametrize("nudge", [0, 1e-9])
def test_the_identity_is_the_plain_family(nudge):
    identity = pd.DataFrame(np.eye(3) + nudge, list("abc"), list("abc"))
    plain, X, _ = fitted(RBF())
    fit = fitted(Joint(x=RBF(), y=identity))[0]
    np.testing.assert_allclose(fit.predict(X), plain.predict(X), atol=2e-3 if nudge else 0)
    assert fit.log_evidence == pytest.approx(plain.log_evidence, abs=0.01)


def test_the_map_is_that_of_the_kronecker_product():
    settings = {"sigma": 1.5, "intercept": False, "standardize": False}
    shuffled = ALIKE.loc[list("cab"), list("bca")]
    fit, X, y = fitted(Joint(x=RBF(2.0), y=shuffled), **settings)
    gram, chosen = RBF(2.0)(X), y[:, None] == np.array(list("abc"))
    root = np.linalg.cholesky(1.5**2 * np.kron(gram, ALIKE) + 1e-10 * np.eye(72))

    def loss(w):
        theta = (root @ w).reshape(-1, 3)
        return (special.logsumexp(theta, axis=1) - theta[chosen]).sum() + w @ w / 2

    theta = (root @ optimize.minimize(loss, np.zeros(72)).x).reshape(-1, 3)
    np.testing.assert_allclose(fit.theta(X), theta, atol=1e-3)
    np.testing.assert_allclose(gram @ fit.alpha.to_numpy(), theta, atol=1e-3)
    np.testing.assert_allclose(fit.joint_kernel(X, y), gram * ALIKE.loc[y, y], atol=1e-12)


def test_classes_that_are_wholly_alike_keep_their_own_shares():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=400), rng.choice([1, 2, 3], 400, p=[0.6, 0.1, 0.3])
    twins = pd.DataFrame([[1, 1, 0], [1, 1, 0], [0, 0, 1]], [1, 2, 3], ["1", "2", "3"])
    fit = bk.KernelModel("categorical", kernel=Joint(y=twins)).fit(x, y, method="laplace")
    np.testing.assert_allclose(fit.predict([0.0], average=True)[0], [0.6, 0.1, 0.3], atol=0.06)


@pytest.mark.slow
def test_ordered_classes_share_strength():
    rng, gains = np.random.default_rng(0), []
    for _ in range(3):
        x = rng.uniform(-2, 2, 1120)
        y = np.digitize(np.sin(1.5 * x) + rng.normal(0, 0.4, 1120), np.linspace(-1, 1, 7))
        scores = [
            bk.KernelModel("categorical", kernel=kernel)
            .fit(x[:120], y[:120], method="laplace", random_seed=0)
            .log_density(x[120:], y[120:])
            for kernel in (Joint(y=RBF(2.0)), None)
        ]
        gains.append(float((scores[0] - scores[1]).mean()))
    assert np.mean(gains) > 0


def test_for_a_scalar_y_it_is_the_product_kernel():
    _, X, y = CASES["conditional_density"]()
    family = bk.families.ConditionalDensity(nodes=20)
    fits = [
        bk.KernelModel(family, kernel=kernel, sigma=2.0).fit(X, y, method="map")
        for kernel in (Joint(x=RBF(1.5), y=RBF(1.2)), RBF(1.5, columns=0) * RBF(1.2, columns=1))
    ]
    np.testing.assert_allclose(*(fit.log_density(X, y) for fit in fits))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (ALIKE.replace(0.2, -0.9), "not positive semidefinite"),
        (ALIKE + np.triu(np.ones((3, 3)), 1) / 10, "not symmetric"),
        (ALIKE.replace(0.2, np.nan), "missing"),
        (ALIKE.iloc[:2, :2], r"lacks the class\(es\) 'c'"),
        (ALIKE.iloc[:2], "same classes"),
        (ALIKE * 0 + 1, "all classes alike"),
        (ALIKE.to_numpy(), "DataFrame whose index"),
        (RBF(1.0), "classes that are numbers"),
    ],
)
def test_a_bad_similarity_is_refused(y, message):
    with pytest.raises(ValueError, match=message):
        fitted(Joint(y=y))


def test_it_is_refused_where_it_would_be_ignored():
    _, X, y = CASES["poisson"]()
    with pytest.raises(ValueError, match="its own kernel on y"):
        bk.KernelModel("poisson", kernel=Joint(y=RBF(1.0))).fit(X, y, method="map")
    with pytest.raises(ValueError, match="whole kernel"):
        fitted(Joint(y=ALIKE) + RBF())
