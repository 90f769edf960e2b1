"""Normal errors with the mean integrated out among the sites, against the closed form."""

import numpy as np
import pytest
from scipy import stats

import bayes_kfam as bk
from bayes_kfam.inference.sampler.gradient import slow_gradient
from bayes_kfam.inference.sampler.marginal import MarginalWhitening
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.space import Draw
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Whitening
from bayes_kfam.model import problem_of
from tests.core.test_joint_moves import table

CASES = {
    "every site a pivot": ({}, {}, 14),
    "other sites": ({}, {}, 10),
    "constant noise": ({"family": bk.families.Normal(constant_noise=True)}, {}, 10),
    "no intercept": ({"intercept": False}, {}, 10),
    "weights and offsets": ({}, {"weights": np.arange(1, 15) / 5, "offset": np.arange(14.0)}, 10),
}


@pytest.fixture(params=CASES)
def whitening(request):
    settings, extras, rank = CASES[request.param]
    model, rng = bk.KernelModel(**{"family": "normal"} | settings), np.random.default_rng(0)
    problem = problem_of(model, *table(), "keep", **extras)
    middle = problem.prior_quantile(0.5)
    space = ProblemSpace(problem.with_pivots(middle[None], 1e-6, rank, np.ones(1)))
    prior = space.prior(problem.unconstrain(middle) + rng.normal(0, 0.4, len(middle)))
    draw = Draw.of(prior, space.values(prior, rng.normal(size=len(space.precision))))
    return MarginalWhitening(GaussianApproximation.fitted(space, [draw]), prior, u=draw.u)


def moved(whitening, step, kind=MarginalWhitening):
    """At η and the noise block's z plus this step."""
    outer = len(whitening.prior.point)
    prior = whitening.space.prior(whitening.prior.point + step[:outer])
    return kind(whitening.approximation, prior, whitening.noise_z + step[outer:])


def test_the_draws_have_the_posterior_mean_and_covariance(whitening):
    space, prior, data = whitening.space, whitening.prior, whitening.approximation.main
    design, root = space.linear.dense_designs[0], np.tril(prior.roots[0].root)
    precisions = data.scaled(prior, whitening.noise_u)[0]
    covariance = np.linalg.inv(np.linalg.inv(root @ root.T) + design.T * precisions @ design)
    zs = np.eye(sum(design.shape))
    mean, *others = (whitening.position(z).u[: len(root)] for z in [0 * zs[0], *zs])
    np.testing.assert_allclose(mean, covariance @ design.T @ (precisions * data.targets), atol=1e-8)
    np.testing.assert_allclose((others - mean).T @ (others - mean), covariance, atol=1e-8)
    u = whitening.position(stats.norm.rvs(size=len(zs), random_state=0)).u
    np.testing.assert_allclose(whitening.located(u).u, u, atol=1e-8)


def test_the_marginal_density_is_that_of_the_factor_among_the_pivots(whitening):
    size = len(whitening.prior.point) + len(whitening.noise_z)
    for step in np.random.default_rng(0).normal(0, 0.3, (3, size)):
        expected = moved(whitening, step, Whitening).centre().log_density
        assert moved(whitening, step).log_marginal == pytest.approx(expected, abs=1e-6)


def test_its_gradient_matches_differences(whitening):
    steps = 1e-5 * np.eye(len(whitening.prior.point) + len(whitening.noise_z))
    changes = [moved(whitening, h).log_marginal - moved(whitening, -h).log_marginal for h in steps]
    np.testing.assert_allclose(slow_gradient(whitening, []), np.divide(changes, 2e-5), atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("noise", [1e-1, 1e-3, 1e-4, 1e-5, 1e-6])
def test_repeated_rows_with_a_tiny_noise_give_draws_that_pass_through_them(noise):
    x = np.random.default_rng(0).uniform(-2, 2, (60, 3))[np.arange(70) % 60]
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + np.random.default_rng(1).normal(0, noise, 70)
    model = bk.KernelModel(bk.families.Normal(noise=noise, constant_noise=True))
    fit = model.fit(x, y, draws=50, tune=50, chains=2, random_seed=0)
    # The jitter that keeps the kernel positive definite adds an error of up to about 0.001.
    assert np.abs(fit.predict(x).to_numpy() - y).max() < 6 * noise + 0.01
