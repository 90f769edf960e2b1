"""MCMC where classes separate, against exact answers."""

import numpy as np
import preliz as pz
import pymc as pm
import pytest
from scipy import special

import bayes_kfam as bk
from bayes_kfam.inference.sampler import interweaving, moves, problem_space, warm_up
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.separation import ScaledExpansions
from bayes_kfam.inference.sampler.space import Draw
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Whitening
from bayes_kfam.kernels import RBF, Linear
from bayes_kfam.model import problem_of
from tests.core.test_joint_moves import (
    assert_classes_follow_importance_sampling,
    assert_has_weighted_moments,
    from_prior,
)
from tests.core.test_samplers import PAPER


def slope_posterior(x, y):
    """The space of a model with one slope, and exact draws from a grid over log σ and the slope."""
    model = bk.KernelModel("bernoulli", kernel=Linear(), sigma=pz.LogNormal(3, 1), **PAPER)
    problem = problem_of(model, x, y, "keep")
    space = ProblemSpace(problem.with_pivots(np.ones((1, 1)), 1e-9, 1, np.ones(1)))
    priors = [space.prior(np.array([point])) for point in np.linspace(-1, 8, 150)]
    sizes = np.geomspace(0.1, 1e4, 1500)
    slopes = np.append(-sizes, sizes)
    logs = np.array([space.likelihood(priors[0], np.array([u]))[0] for u in slopes])
    logs += np.log(abs(slopes))  # the width of each step of the grid
    grid = [p.log_density - p.point - (slopes / p.values) ** 2 / 2 + logs for p in priors]
    picks = np.random.default_rng(0).choice(np.size(grid), 600, p=special.softmax(np.ravel(grid)))
    places = zip(*np.unravel_index(picks, np.shape(grid)), strict=True)
    return space, [Draw.of(priors[i], slopes[[j]]) for i, j in places]


@pytest.mark.parametrize(("noise", "exponent"), [(0, 1), (1, 0)], ids=["separate", "overlap"])
def test_z_has_much_the_same_posterior_at_every_sigma(noise, exponent):
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], 200) * rng.uniform(0.5, 2, 200)
    space, draws = slope_posterior(x, x + noise * rng.logistic(size=200) > 0)
    fitted = GaussianApproximation.fitted(space, draws)
    assert isinstance(fitted.main, ScaledExpansions)
    assert fitted.main.exponent == pytest.approx(exponent, abs=0.2)
    draws.sort(key=lambda draw: draw.point[0])
    z = [Whitening(fitted, space.prior(draw.point)).located(draw.u).z[0] for draw in draws]
    quarters = np.reshape(z, (4, -1))
    sds = quarters.std(axis=1)
    assert sds.max() < 1.6 * sds.min()
    assert np.ptp(quarters.mean(axis=1)) < 0.6 * sds.mean()


@pytest.mark.long
@pytest.mark.parametrize("slow_from", [1, 0], ids=["usual moves", "with steps in σ"])
def test_separating_labels_follow_importance_sampling_from_the_prior(monkeypatch, slow_from):
    monkeypatch.setattr(warm_up, "_NEEDS_RESERVE", slow_from)
    rng, y = np.random.default_rng(0), np.array([0, 0, 1, 1])
    x = np.array([[-1.2, 0.3], [-0.7, -0.5], [0.6, 0.4], [1.4, -0.2]])
    kernel = RBF(pz.LogNormal(0, 1), per_column=True)
    model = bk.KernelModel("bernoulli", kernel=kernel, sigma=pz.LogNormal(2, 1), **PAPER)
    posterior = model.fit(x, y, random_seed=0).idata["posterior"]
    lengths, sigma, covariance = from_prior(x, 300_000, rng)
    theta = np.exp(2) * (np.linalg.cholesky(covariance) @ rng.normal(size=(len(sigma), 4, 1)))
    pairs = [
        (np.log(posterior["sigma"]), sigma + 2),
        (np.log(posterior["lengthscale"][..., 0]), lengths[:, 0]),
        (np.arcsinh(posterior["theta"].to_numpy()[:, :, 1].squeeze()), np.arcsinh(theta[:, 1, 0])),
    ]
    log_likelihood = special.log_expit(2 * (2 * y - 1) * theta[..., 0]).sum(axis=1)
    assert_has_weighted_moments(pairs, log_likelihood)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*only one member")
def test_tempered_steps_alone_sample_labels_whose_mean_a_potential_holds(monkeypatch):
    for other in "move_hyperparameters", "step_locally":
        monkeypatch.setattr(moves, other, lambda chain: None)
    # A chance that depends on σ would bias it, but for the move's correction.
    monkeypatch.setattr(
        interweaving,
        "_chance_of_trying",
        lambda at: 1.0 if at.whitening.prior.roots[0].mean_variance > 5 else 0.4,
    )
    rng, y, x = np.random.default_rng(0), np.array([0, 0, 1]), np.array([[-1.2], [0.0], [0.6]])

    def pull(model):
        pm.Potential("pull", -0.5 * ((model["theta"].mean() - 1) / 0.2) ** 2)

    kernel = RBF(pz.LogNormal(0, 1))
    model = bk.KernelModel("bernoulli", kernel=kernel, sigma=pz.LogNormal(0, 1), **PAPER)
    posterior = model.fit(x, y, extend=pull, draws=2000, random_seed=0).idata["posterior"]
    lengths, sigma, covariance = from_prior(x, 1_500_000, rng)
    theta = (np.linalg.cholesky(covariance) @ rng.normal(size=(len(sigma), 3, 1)))[..., 0]
    log_weights = special.log_expit(2 * (2 * y - 1) * theta).sum(axis=1)
    log_weights -= 0.5 * ((theta.mean(axis=1) - 1) / 0.2) ** 2
    pairs = [(np.log(posterior["sigma"]), sigma), (np.log(posterior["lengthscale"]), lengths[:, 0])]
    assert_has_weighted_moments(pairs, log_weights)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*only one member")
@pytest.mark.parametrize("weights", [0, 1000], ids=["contrasts apart", "classes together"])
def test_metropolis_steps_for_many_classes_follow_importance_sampling(monkeypatch, weights):
    monkeypatch.setattr(problem_space, "_CONTRASTS_FROM", (weights, weights))
    assert_classes_follow_importance_sampling()


@pytest.mark.calibration
def test_classes_that_one_column_determines_converge():
    X = np.random.default_rng(0).uniform(0, 3, (60, 3))
    assert bk.KernelModel("categorical").fit(X, X[:, 0].astype(int), random_seed=0).converged
