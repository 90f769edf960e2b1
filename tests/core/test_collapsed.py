"""The coordinates in which Student's errors are normal, and θ is integrated out."""

import numpy as np
import pytest
from scipy import stats

import bayes_kfam as bk
from bayes_kfam.core import additions
from bayes_kfam.inference.sampler.collapsed import CollapsedWhitening, GivenMixing
from bayes_kfam.inference.sampler.gradient import slow_gradient
from bayes_kfam.inference.sampler.marginal import MarginalWhitening
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.model import problem_of
from tests.core.test_joint_moves import table

pytestmark = [
    pytest.mark.parametrize("rank", [14, 6], ids=["among the sites", "among the pivots"]),
    pytest.mark.parametrize("varies", [False, True], ids=["constant scale", "varying scale"]),
]


def collapsed(rank, varies, **rows):
    """The whitening as a function of η and `noise_z` laid end to end, and two such points."""
    (X, y), rng = table(), np.random.default_rng(0)
    problem = problem_of(bk.KernelModel("student_t"), X, y, "keep", **rows)
    if varies:  # with a floor about as large as the scale
        family = problem.family.with_varying_noise([None, np.full(1, 4.0)])
        problem = additions.with_varying_noise(problem, family)
    middle = problem.prior_quantile(0.5)
    space = ProblemSpace(problem.with_pivots(middle[None], 1e-9, rank, np.ones(1)))
    draw = space.draw(middle, rng.normal(0, 0.3, len(space.precision)))
    fitted, outer = GivenMixing.fitted(space, [draw]), len(middle)

    def at(x):
        return CollapsedWhitening(fitted, space.prior(x[:outer]), x[outer:])

    first = CollapsedWhitening(fitted, space.prior(draw.point))
    assert isinstance(first.normal, MarginalWhitening) == (rank == 14)
    assert (len(first.noise_z) > len(y)) == varies == (first.errors.share.min() < 0.99)
    x = np.append(draw.point, first.noise_z)
    return at, x + rng.normal(0, 0.6, (2, len(x)))


def test_the_density_and_the_draws_are_those_of_a_gp_with_normal_errors(rank, varies):
    at, points = collapsed(rank, varies)
    gaps = []
    for whitening in map(at, points):
        space, prior, u = whitening.space, whitening.prior, whitening.centre().u
        theta, problem = space.theta(u, prior.means), space.problem
        nu = np.exp(theta[2][0, 0] / 2)
        mixing = stats.gamma(nu / 2, scale=2 / nu).ppf(stats.norm.cdf(whitening.scores))
        design = space.linear.dense_designs[0]
        features = prior.roots[0].transposed_times(design)
        kernel, y = features @ features.T, problem.data.y - np.ravel(prior.means[0])
        covariance = kernel + np.diag(problem.family.scale(theta) ** 2 / mixing)
        expected = stats.multivariate_normal(cov=covariance).logpdf(y) + prior.log_density
        expected += stats.norm.logpdf(whitening.scores).sum()
        if varies:
            weights = prior.roots[1].whiten(whitening.noise_u[None])
            expected += stats.norm.logpdf(weights).sum() + whitening.noise.log_volume(prior)
        gaps.append(whitening.log_marginal - expected)

        own, gain = slice(design.shape[1]), np.linalg.solve(covariance, kernel).T
        root = (
            np.array([whitening.colour(z) - u for z in np.eye(whitening.size)])[:, own] @ design.T
        )
        np.testing.assert_allclose(design @ u[own], gain @ y, atol=1e-6)
        np.testing.assert_allclose(root.T @ root, kernel - gain @ kernel, atol=1e-6)
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-6)


def test_the_gradient_matches_differences_under_weights(rank, varies):
    at, (x, _) = collapsed(rank, varies, weights=np.resize([0.5, 1, 3], 14))
    steps = 1e-5 * np.eye(len(x))
    differences = [(at(x + h).log_marginal - at(x - h).log_marginal) / 2e-5 for h in steps]
    np.testing.assert_allclose(slow_gradient(at(x), []), differences, rtol=1e-3, atol=1e-3)


def test_a_chain_resumes_at_its_last_u_and_a_move_of_the_noise_level_keeps_the_scores(rank, varies):
    at, (x, other) = collapsed(rank, varies)
    old, prior = at(x), at(other).prior
    u = old.colour(np.random.default_rng(0).normal(size=old.size))
    resumed = CollapsedWhitening(old.approximation, old.prior, u=u).located(u)
    np.testing.assert_allclose(resumed.u, u, atol=1e-7)
    moved = old.with_same_noise(old.approximation, prior, u)
    np.testing.assert_array_equal(moved.scores, old.scores)
    np.testing.assert_allclose(moved.noise_u, old.noise_u, atol=1e-7)
