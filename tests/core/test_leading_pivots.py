"""The approximation whose curvature lies in the leading pivots, against plain matrix algebra."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg

import bayes_kfam as bk
from bayes_kfam.inference.point import solve_point
from bayes_kfam.inference.sampler import problem_space
from bayes_kfam.inference.sampler.leading import LeadingBlock
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.restriction import restricted
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Whitening
from bayes_kfam.model import problem_of

RESPONSES = {
    "bernoulli": lambda y: y > 0,
    "categorical": lambda y: pd.qcut(y, 3, labels=False),
    "gamma": lambda y: np.exp(y / 2),
    "student_t": lambda y: y,
    "normal": lambda y: y,
}


@pytest.fixture(autouse=True)
def classes_together(monkeypatch):
    monkeypatch.setattr(problem_space, "_CONTRASTS_FROM", (1000, 1000))


def at_the_mode(family, noise=None):
    """Laplace's approximation for 130 rows of three columns, all of them pivots, and its mode."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(130, 3))
    y = RESPONSES[family](X[:, 0] + rng.normal(0, noise or 1, len(X)))
    family = bk.families.StudentT(noise=noise) if noise else family
    problem = problem_of(bk.KernelModel(family), X, y, "keep")
    values = problem.prior_quantile(0.5)
    values[problem.is_lengthscale] = 4.0
    space = ProblemSpace(problem.with_pivots(values[None], 0.0, len(X), np.ones(1)))
    mode = space.draw(values, solve_point(space.problem, values, dense=True).mode.weights)
    return GaussianApproximation.fitted(space, [mode]), mode


def symmetric(lower):
    return np.tril(lower) + np.tril(lower, -1).T


@pytest.mark.parametrize("family", ["bernoulli", "categorical", "gamma", "student_t"])
def test_it_is_the_normal_with_the_nystrom_curvature_and_the_whole_slope(family):
    whole, mode = at_the_mode(family)
    space, few = whole.space, restricted(whole, [mode])
    prior, block = space.prior(mode.point), few.main.block
    before, after = (Whitening(each, prior).main for each in (whole, few))
    (width, size), leading = space.places[0][1], np.append(np.arange(block.count), -1)
    assert block.count < 0.75 * size

    root = np.tril(prior.roots[0].root)
    covariance, projection = root @ root.T, np.zeros((size, size))
    projection[:, leading] = linalg.solve(covariance[leading][:, leading], covariance[leading]).T
    root, projection = (np.kron(np.eye(width), each) for each in (root, projection))
    gram = symmetric(before.quadratic.gram)
    reduced = projection.T @ gram @ projection
    # In the weights, where the precision is well conditioned.
    expected = np.linalg.inv(np.eye(len(root)) + root.T @ reduced @ root)
    linear = before.quadratic.linear[0] + (reduced - gram) @ mode.u

    def weights(z):
        return linalg.solve_triangular(root, after.colour(z), lower=True)

    mean = weights(np.zeros(len(root)))
    columns = np.array([weights(z) - mean for z in np.eye(len(root))])
    np.testing.assert_allclose(columns.T @ columns, expected, atol=1e-6)
    np.testing.assert_allclose(mean, expected @ root.T @ linear, atol=1e-5)


@pytest.mark.parametrize("family", ["bernoulli", "categorical", "gamma"])
def test_it_fits_the_posterior_about_as_well_as_the_whole(family):
    whole, mode = at_the_mode(family)
    prior, zs = (
        whole.space.prior(mode.point),
        np.random.default_rng(0).normal(size=(200, len(mode.u))),
    )

    def error(approximation):
        """The sd of the log ratio of the posterior to the approximation."""
        whitening = Whitening(approximation, prior)
        return np.std([whitening.position(z).log_density + z @ z / 2 for z in zs])

    few = restricted(whole, [mode])
    assert isinstance(few.main.block, LeadingBlock)
    assert error(few) < error(whole) + 0.25


@pytest.mark.parametrize(("family", "noise"), [("student_t", 0.003), ("normal", None)])
def test_precise_data_and_an_exact_approximation_keep_every_pivot(family, noise):
    whole, mode = at_the_mode(family, noise)
    assert restricted(whole, [mode]) is whole
