"""AdaBoost's loss, and the kernel of all stumps."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import bayes_kfam as bk
from bayes_kfam.kernels import Stumps
from tests.contract.cases import CASES


def sample(rows, seed, slope=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 2))
    return X, rng.random(rows) < expit(2 * slope * X[:, 0])


def test_the_kernel_is_the_average_over_explicit_stumps():
    X, new = sample(30, 0)[0].round(1), 2 * sample(9, 1)[0].round(1)  # with ties

    def stumps(rows):
        sides = [split(rows[:, None], X) for split in (np.greater, np.greater_equal)]
        return np.where(np.hstack(sides), 1, -1).reshape(len(rows), -1)

    np.testing.assert_allclose(
        Stumps()(X, new), stumps(X) @ stumps(new).T / (2 * X.size), atol=1e-12
    )


def test_a_monotone_transform_of_a_column_changes_nothing():
    (X, y), new = sample(60, 0), sample(20, 1)[0]

    def bent(rows):
        return np.column_stack([np.exp(3 * rows[:, 0]), -(rows[:, 1] ** 3)])

    model = bk.KernelModel("boosting", kernel=Stumps())
    plain, curved = (model.fit(rows, y, method="map") for rows in (X, bent(X)))
    np.testing.assert_allclose(plain.predict(new), curved.predict(bent(new)), atol=1e-8)


def test_categories_have_no_order_and_gaps_have_stumps_of_their_own():
    levels = ["a", "a", "b", "c"]
    np.testing.assert_allclose(Stumps()(levels)[0], [1, 1, 0.25, 0.25])
    x = pd.DataFrame({"x": np.where(np.arange(90) % 3, np.linspace(0, 1, 90), np.nan)})
    model = bk.KernelModel("boosting", kernel=Stumps())
    fit = model.fit(x, x["x"].isna(), missing="keep", method="map")
    np.testing.assert_array_equal(fit.classify(x), x["x"].isna())


@pytest.mark.parametrize(
    "name", [n for n in CASES if not n.startswith(("graphical", "field_ising"))]
)
@pytest.mark.filterwarnings("ignore:The (basis|normaliser) check")
def test_stumps_serve_every_family(name):
    model, X, y = CASES[name]()
    fit = bk.KernelModel(model.family, kernel=Stumps(), max_rank=model.max_rank).fit(
        X, y, method="map"
    )
    assert fit.converged
    assert np.isfinite(fit.predict(X)).all()


def test_the_map_minimises_the_exponential_loss():
    X, y = sample(25, 2)
    gram, signs = Stumps()(X), 2 * y - 1
    root = np.linalg.cholesky(gram + 1e-12 * np.eye(25))
    best = minimize(lambda w: np.exp(-signs * (1.5 * root @ w)).sum() + w @ w / 2, np.zeros(25))
    family = bk.families.Boosting(learning_rate=1)
    fit = bk.KernelModel(family, kernel=Stumps(), sigma=1.5, intercept=False).fit(
        X, y, method="map"
    )
    np.testing.assert_allclose(fit.theta(X), 1.5 * root @ best.x, atol=1e-4)
    np.testing.assert_allclose(fit.predict(X)[:, 1], expit(2 * fit.theta(X)))
    np.testing.assert_allclose(
        np.exp(fit.log_density(X, y)), fit.predict(X).to_numpy()[range(25), 1 * y]
    )


def test_the_learning_rate_gives_the_variance_of_the_sandwich_estimate():
    model = bk.KernelModel("boosting", kernel=bk.kernels.Linear(), sigma=3.0)
    for slope in 0.0, 2.0:
        X, y = sample(2000, 3, slope)
        log_odds = LogisticRegression(tol=1e-8).fit(10 * X, y).decision_function(10 * X)
        fit, sech = model.fit(X, y, method="map"), 1 / np.cosh(log_odds / 2)
        design = np.c_[X, np.ones(len(X))]
        bread = design @ np.linalg.solve(design.T @ (sech[:, None] * design), design.T)
        ratios = (bread**2).sum(axis=1) / bread.diagonal()
        assert fit.learning_rate == pytest.approx(1 / ratios.mean(), abs=0.01)
        assert fit.log_evidence is None
    assert model.family.learning_rate is None


@pytest.mark.calibration
def test_the_intervals_cover_the_true_probabilities():
    model, held = bk.KernelModel("boosting", kernel=bk.kernels.Linear(), sigma=3.0), []
    for seed in range(150):
        X, y = sample(400, seed)
        draws = model.fit(X, y, method="laplace", chains=1, random_seed=seed).predict(X[:20])[
            ..., 1
        ]
        low, high = draws.quantile([0.05, 0.95], ["chain", "draw"])
        held.append((low < expit(2 * X[:20, 0])) & (expit(2 * X[:20, 0]) < high))
    print(f"boosting: 90% intervals cover {np.mean(held):.1%}")
    assert 0.85 < np.mean(held) < 0.95


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="boosting family needs two classes, but y has 3"):
        bk.KernelModel("boosting").fit(np.arange(9), np.arange(9) % 3)
    with pytest.raises(ValueError, match="learning_rate must be a positive number"):
        bk.families.Boosting(learning_rate=0)
