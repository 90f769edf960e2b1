"""The moves for Student's errors that integrate the latent function out."""

from dataclasses import replace

import numpy as np
import preliz as pz
import pytest
from scipy import stats

import bayes_kfam as bk
from bayes_kfam.core import additions
from bayes_kfam.inference import mcmc
from bayes_kfam.inference.sampler import choice
from bayes_kfam.inference.sampler.choice import choose_sampler
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.new_modes import with_added_mode
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.scale_mixture import move_given_mixing, redraw_mixing
from bayes_kfam.inference.sampler.schedule import Schedule
from bayes_kfam.inference.sampler.space import Draw
from bayes_kfam.kernels import RBF, Laplacian
from bayes_kfam.model import problem_of
from tests.core.test_joint_moves import assert_has_weighted_moments, table
from tests.core.test_samplers import PAPER, assert_has_mean


@pytest.mark.long
@pytest.mark.parametrize("kind", ["dense", "sparse", "two modes", "joint", "joint, two modes"])
def test_moves_given_mixing_alone_follow_importance_sampling_from_the_prior(monkeypatch, kind):
    sparse, joint = kind == "sparse", "joint" in kind

    def with_the_move_alone(space, starts, mixture):
        sampler = choose_sampler(space, starts, mixture)
        if "two modes" in kind:  # side by side, so that the chains cross all the time
            heavy = Draw.of(space.prior(starts[0].point - [0, 0.5, 0.7, 2]), starts[0].u)
            sampler = with_added_mode(sampler, heavy, mixture.covariances[0], 0.5)
        assert bool(sampler.metrics) == joint
        if joint:
            return choice.with_reserve(sampler, starts)
        return replace(sampler, schedule=Schedule(sampler.schedule.reserve))

    monkeypatch.setattr(choice, "_MANY_LENGTHSCALES", 1 if joint else 2)
    monkeypatch.setattr(mcmc, "choose_sampler", with_the_move_alone)
    monkeypatch.setattr(additions, "LOCAL_FROM", (2 if sparse else 100,) * 3)
    x, y = np.array([0.0, 0.3, 1.0, 2.0]), np.array([0.5, 2.5, -0.2, 0.4])
    weights, offset = np.array([1.0, 0.5, 2.0, 0.5]), np.array([0.0, 0.0, -0.5, 0.3])
    prior, freedom = pz.LogNormal(0, 0.7), pz.Uniform(2.2, 12)
    family = bk.families.StudentT(noise=pz.LogNormal(-0.5, 0.7), degrees_of_freedom=freedom)
    model = bk.KernelModel(family, kernel=Laplacian(prior), sigma=prior, **PAPER)
    fit = model.fit(x, y, weights=weights, offset=offset, draws=1500, n_jobs=1, random_seed=0)
    assert fit._problem.is_sparse == sparse

    rng, count = np.random.default_rng(0), 1_000_000
    length, sigma, noise = rng.normal([[0], [0], [-0.5]], 0.7, (3, count))
    nu = rng.uniform(2.2, 12, count)
    correlation = np.exp(-abs(x[:, None] - x) / np.exp(length)[:, None, None])
    unit = np.linalg.cholesky(correlation) @ rng.normal(size=(count, 4, 1))
    theta = np.exp(sigma) * unit[..., 0].T + offset[:, None]
    heights = weights @ stats.t.logpdf(y[:, None], nu, theta, np.exp(noise))
    posterior = fit.idata["posterior"]
    pairs = [
        (np.log(posterior["lengthscale"]), length),
        (np.log(posterior["sigma"]), sigma),
        (np.log(posterior["noise"]), noise),
        (posterior["degrees_of_freedom"], nu),
        (fit.predict(x, offset=offset)[..., 1], theta[1]),
    ]
    assert_has_weighted_moments(pairs, heights)


@pytest.mark.parametrize(("lightest", "collapses"), [(0.5, True), (1e-3, False)])
def test_chains_keep_no_mixing_variable_that_can_round_to_zero(lightest, collapses):
    X, y = table()
    weights = np.append(lightest, np.ones(len(y) - 1))
    problem = problem_of(bk.KernelModel("student_t"), X, y, "keep", weights=weights)
    middle = problem.prior_quantile(0.5)
    space = ProblemSpace(problem.with_pivots(middle[None], 1e-6, 12, np.ones(1)))
    start = space.draw(middle, np.zeros(len(space.precision)))
    mixture = StudentMixture.at_modes(np.ones(1), start.point[None], np.eye(len(middle))[None])
    moves = choice.with_reserve(choose_sampler(space, [start], mixture), [start]).schedule.cycle()[
        0
    ]
    assert (redraw_mixing in moves, move_given_mixing in moves) == (collapses, not collapses)


@pytest.mark.calibration
def test_a_rough_series_with_little_noise_converges():
    rng = np.random.default_rng(0)
    y = rng.normal(size=80).cumsum() + 0.05 * rng.standard_t(3, 80)
    model = bk.KernelModel("student_t", kernel=Laplacian())
    assert model.fit(np.arange(80.0), y, random_seed=0).converged


@pytest.mark.long
@pytest.mark.parametrize("kind", ["fixed", "Metropolis steps", "joint moves"])
def test_the_chains_follow_each_of_two_rival_rows_as_often_as_quadrature_says(kind, monkeypatch):
    monkeypatch.setattr(choice, "_MANY_LENGTHSCALES", 0 if kind == "joint moves" else 1)
    sigma = 1.0 if kind == "fixed" else pz.LogNormal(0, 0.01)
    x, y = np.array([0.0, 0.0, 5.0, 10.0, 15.0]), np.array([0.2, 1.0, -0.5, 0.7, 0.1])
    family = bk.families.StudentT(noise=0.005, degrees_of_freedom=3.0)
    model = bk.KernelModel(family, kernel=RBF(0.5), sigma=sigma, **PAPER)
    fit = model.fit(x, y, n_jobs=1, random_seed=0)
    grid = np.linspace(-1, 2, 30_001)
    heights = stats.norm.pdf(grid) * stats.t.pdf(y[:2, None], 3, grid, 0.005).prod(axis=0)
    assert fit.converged
    assert_has_mean(
        1.0 * (fit.predict(x[:1])[..., 0] > 0.6), np.average(grid > 0.6, weights=heights)
    )
