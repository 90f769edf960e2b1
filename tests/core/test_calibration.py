"""Simulation-based calibration: for data from the prior, the truth's rank is uniform."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import bayes_kfam as bk
from bayes_kfam.families.base import encoded
from bayes_kfam.families.integrated import for_sampling
from bayes_kfam.inference.mcmc import Sampling, prepare
from bayes_kfam.inference.point import choose_hyperparameters
from bayes_kfam.inference.transport import TransportSampler
from bayes_kfam.kernels.priors import LogNormal
from bayes_kfam.model import problem_of
from tests.contract.cases import CASES

RUNS, KEPT, THINNING = 150, 19, 8
PROPER = ["bernoulli", "categorical", "normal", "normal_constant", "natural_normal", "poisson"]
INTEGRATED = ["density", "point_process", "conditional_density"]


def template(name):
    """A problem whose scaling and default priors, which depend on data, are now fixed."""
    model, X, y = CASES[name]()
    if name == "natural_normal":  # the default spans seven decades, mostly outside the domain
        model = bk.KernelModel(name, sigma=LogNormal(0.0, 0.7))
    if name == "conditional_density":
        X, y, model = X[:10], y[:10], bk.KernelModel(model.family, sigma=LogNormal(0.0, 0.5))
    return problem_of(model, X, y)


def simulate(problem, rng):
    """The true values, θ as a function, and data from them. Refused draws are redrawn whole."""
    family, data = for_sampling(problem.family), problem.data
    while True:
        values = np.array([free.prior.ppf(rng.uniform()) for free, _ in problem.hyperparameters])
        truth = problem.with_pivots(values, 1e-9, 1000)
        weights = rng.normal(size=len(truth.precision))
        theta = truth.theta_at(family.sites(data), values, weights)
        if np.any(family.outside_domain(theta)):
            continue
        if family.schema.conditional:
            simulated = encoded(
                family, family.schema.columns.to_frame(data.x), response(family, theta, data, rng)
            )
        else:
            size = len(data)
            if family.name == "point_process":
                size = rng.poisson(np.exp(family.log_normaliser(theta, data)[0]))
            # A choice made on the data alone leaves the ranks uniform.
            if not 2 <= size <= 1000:
                continue
            simulated = encoded(family, family.draw(theta, data, size, rng))
        return values, truth.theta_at(problem.family.sites(simulated), values, weights), simulated


def response(family, theta, data, rng):
    y = family.replicate(theta, data, rng)
    return family.schema.classes[y] if family.schema.has_classes else y


def quantities(problem, values, theta):
    log_likelihood = problem.family.value_and_gradient(theta, problem.data)[0]
    return [*values, *(part[-len(part) // 2, 0] for part in theta), log_likelihood]


def ranks(problem, rng):
    values, theta, data = simulate(problem, rng)
    problem = replace(problem, data=data)
    sampling = Sampling("transport", 0, 0, 1, None, 0, False, default_tolerance=True)
    chosen = choose_hyperparameters(problem, 1e-6, 500, False)[0]
    estimate, start = prepare(problem, chosen, 1e-6, 500, sampling)
    chain, draws = TransportSampler(estimate.problem, start, rng, tune=120), []
    chain.resume()
    for iteration in range(120 + KEPT * THINNING):
        chain.advance()
        if iteration >= 120 and iteration % THINNING == 0:
            state = chain.state
            draws.append(quantities(problem, problem.constrain(state.frame.point), state.theta))
    return (np.array(draws) < quantities(problem, values, theta)).sum(axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROPER + INTEGRATED)
def test_ranks_are_uniform(name):
    problem, rng = template(name), np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore"):
        all_ranks = np.array([ranks(problem, rng) for _ in range(RUNS)])
    uniform = (all_ranks + rng.uniform(size=all_ranks.shape)) / (KEPT + 1)
    # Folding about the middle gives power against a posterior that is too wide or too narrow.
    both = np.hstack([uniform, np.abs(2 * uniform - 1)])
    p_value = stats.kstest(both, "uniform").pvalue.min() * both.shape[1]
    print(f"{name}: Bonferroni p = {min(p_value, 1):.3f}")
    assert p_value > 0.005
