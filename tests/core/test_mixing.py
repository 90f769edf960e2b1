"""Expectation propagation for Student's errors, and the search for a mode with heavy tails."""

import numpy as np
import preliz as pz
import pytest
from scipy import optimize, special, stats

import bayes_kfam as bk
from bayes_kfam.inference.sampler.choice import choose_sampler
from bayes_kfam.inference.sampler.heavy_tails import with_any_heavy_tails
from bayes_kfam.inference.sampler.mixing import Propagation, QuantileHistograms
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.kernels import RBF
from bayes_kfam.model import problem_of
from tests.core.test_samplers import PAPER


def space_of(x, y, noise, **arguments):
    """Its hyperparameters are σ, the noise and ν."""
    family = bk.families.StudentT(noise=noise)
    model = bk.KernelModel(family, kernel=RBF(1.0), sigma=pz.LogNormal(0, 1.5), **PAPER)
    problem = problem_of(model, x, y, "keep", **arguments)
    middle = problem.prior_quantile(0.5)
    return ProblemSpace(problem.with_pivots(middle[None], 1e-10, len(x), np.ones(1)))


def log_evidences(space, rows):
    priors = [space.prior(space.problem.unconstrain(np.array(values))) for values in rows]
    return np.array([Propagation.settled(space, p).log_density - p.log_density for p in priors])


def by_quadrature(y, sigma, noise, nu, weights=1.0):
    """The log evidence of rows that are independent a priori."""
    theta = np.linspace(-40, 40, 8001)[:, None]
    heights = stats.norm.logpdf(theta, 0, sigma) + weights * stats.t.logpdf(y, nu, theta, noise)
    return special.logsumexp(heights, axis=0).sum()


HYPERPARAMETERS = [(1.0, 0.05, 2.2), (0.3, 0.5, 3.0), (2.0, 0.1, 30.0), (0.1, 0.3, 2.5)]


@pytest.mark.parametrize("weighted", [False, True])
def test_the_evidence_is_exact_for_rows_that_lie_far_apart(weighted):
    rng = np.random.default_rng(0)
    y, offset = rng.standard_t(2, 12), rng.normal(size=12)
    weights = rng.choice([0.5, 1, 3], 12) if weighted else np.ones(12)
    space = space_of(20.0 * np.arange(12), y, None, weights=weights, offset=offset)
    gaps = log_evidences(space, HYPERPARAMETERS)
    gaps -= [by_quadrature(y - offset, *values, weights) for values in HYPERPARAMETERS]
    assert np.ptp(gaps) < 0.05


def test_the_evidence_is_close_to_importance_sampling_for_neighbours():
    rng = np.random.default_rng(0)
    x, y = np.array([0.0, 0.5, 1.0, 2.0, 2.4, 3.5]), np.array([0.1, 0.5, 3.0, 0.7, 0.4, -0.3])
    rows, correlation = [(1.0, 0.2, 2.2), (0.5, 0.5, 3.0), (1.5, 1.0, 30.0)], RBF(1.0)(x[:, None])
    gaps = log_evidences(space_of(x, y, None), rows)
    unit = rng.multivariate_normal(0 * x, correlation, 200_000)
    for i, (sigma, noise, nu) in enumerate(rows):
        gaps[i] -= special.logsumexp(stats.t.logpdf(y, nu, sigma * unit, noise).sum(axis=1))
    assert np.ptp(gaps) < 0.3


@pytest.mark.parametrize("seed", range(3))
def test_a_histogram_inverts_its_distribution_function_whose_slope_is_its_density(seed):
    rng = np.random.default_rng(seed)
    histograms = QuantileHistograms.of(rng.dirichlet(np.full(94, 0.2), 50).T)
    quantiles = special.ndtr(rng.uniform(-5, 3, 50))
    probabilities, log_density = histograms.cdf(quantiles)
    assert histograms.ppf(probabilities)[0] == pytest.approx(quantiles, rel=1e-5)
    rises = histograms.cdf(quantiles + (step := 1e-4 * quantiles * (1 - quantiles)))[0]
    assert (rises - probabilities) / step == pytest.approx(np.exp(log_density), rel=0.01)
    assert histograms.cdf(np.ones(50))[0] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("outliers", [[], [8, -7, 9]], ids=["clean", "outliers"])
def test_a_mode_with_heavy_tails_is_added_only_where_there_are_outliers(outliers, seed):
    """The known mode takes all of y for θ, with next to no noise."""
    y = np.append(np.random.default_rng(seed).normal(size=50), outliers)
    space = space_of(20.0 * np.arange(len(y)), y, pz.LogNormal(-5, 1))
    start = space.draw(np.array([y.std(), np.exp(-5), 8.0]), y / y.std())
    mixture = StudentMixture.at_modes(np.ones(1), start.point[None], np.diag([0.01, 1, 1])[None])
    sampler = with_any_heavy_tails(choose_sampler(space, [start], mixture))
    assert len(sampler.approximations) == len(sampler.starts) == 1 + bool(outliers)
    if outliers:

        def depth(point):
            prior = space.prior(point)
            return -prior.log_density - by_quadrature(y, *prior.values)

        found = sampler.mixture.centres[1]
        assert depth(found) < depth(start.point) - 5
        assert depth(found) < optimize.minimize(depth, found, tol=0.05).fun + 0.5
