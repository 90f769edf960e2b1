"""Simulation-based calibration: for data from the prior, the truth's rank is uniform."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import bayes_kfam as bk
from bayes_kfam.core.budget import Budget
from bayes_kfam.families.base import encoded
from bayes_kfam.families.protocols import Likelihood
from bayes_kfam.inference.mcmc import sample_posterior
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.inference.sampling_plan import plan_sampling
from bayes_kfam.inference.search.choice import choose_hyperparameters
from bayes_kfam.inference.time_estimate import TimeEstimate
from bayes_kfam.kernels.priors import LogNormal
from bayes_kfam.model import problem_of
from tests.contract.cases import CASES
from tests.structure.cases import CYCLE

KEPT, THINNING, TUNE = 19, 5, 100
# The other priors of the graphical family are not normalised, and have a closed form to test.
NAMES = [
    name
    for name, case in CASES.items()
    if isinstance(problem_of(*case()).family, Likelihood)
    and name not in ("own", "cliques", "mixed_table", "graphical_conjugate")
]


def template(name):
    """A problem whose scaling and default priors, which depend on data, are now fixed."""
    if name == "table":  # whose length scales move jointly with θ
        X = np.random.default_rng(0).normal(size=(18, 3))
        return problem_of(bk.KernelModel("categorical"), X, np.arange(18) % 3)
    model, X, y = CASES[name]()
    if name == "natural_normal":  # the default spans seven decades, mostly outside the domain
        model = bk.KernelModel(name, sigma=LogNormal(0.0, 0.7))
    if name == "conditional_density":
        X, y, model = X[:10], y[:10], bk.KernelModel(model.family, sigma=LogNormal(0.0, 0.5))
    if name == "graphical_normal":
        model = bk.KernelModel(bk.families.GaussianGraphical(CYCLE, prior="normal", prior_sd=0.5))
    return problem_of(model, X, y)


def simulate(problem, rng):
    """The true values, θ as a function, and data from them. Refused draws are redrawn whole."""
    family, data = problem.family.for_sampling(), problem.data
    while True:
        drawn = [free.prior.ppf(rng.uniform(size=free.size)) for free, _ in problem.hyperparameters]
        values = np.concatenate([[], *drawn])
        truth = problem.with_pivots(values, 1e-9, 1000)
        weights = rng.normal(size=len(truth.precision))
        theta = truth.theta_at(family.sites(data), values, weights)
        if np.any(family.outside_domain(theta)):
            continue
        if family.schema.sequences:
            simulated = replace(data, y=np.where(data.y < 0, -1, family.paths(theta, data, rng)))
        elif family.name == "markov_field":
            simulated = replace(data, y=family.replicate(theta, data, rng))
        elif family.name == "gaussian_graphical":
            simulated = encoded(family, family.replicate(theta, data, rng))
        elif family.schema.conditional:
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
        if family.name == "conditional_density":  # a real fit lays its nodes over its own data
            margin = 0.15 * np.ptp(data.y)
            if (
                simulated.y.min() < data.y.min() - margin
                or simulated.y.max() > data.y.max() + margin
            ):
                continue
        return values, truth.theta_at(problem.family.sites(simulated), values, weights), simulated


def response(family, theta, data, rng):
    y = family.replicate(theta, data, rng)
    return family.schema.classes[y] if family.schema.has_classes else y


def quantities(problem, values, theta):
    log_likelihood = problem.family.value_and_gradient(theta, problem.data)[0]
    return [*values, *(part[-len(part) // 2, 0] for part in theta), log_likelihood]


def ranks(problem, rng):
    """By every step of a fit: the search for modes, the choice of a basis, warm-up and sampling."""
    values, theta, data = simulate(problem, rng)
    problem, timer = replace(problem, data=data), TimeEstimate("mcmc", False)
    sampling = RunOptions(
        "mcmc", "transport", KEPT * THINNING, TUNE, 1, None, rng.integers(2**31), False
    )
    budget = Budget.of(problem, "mcmc", None, None)
    choice = choose_hyperparameters(problem, budget, timer, curvature=True)
    samples = sample_posterior(plan_sampling(choice, budget), sampling, timer)[1]
    posterior = samples.posterior.isel(draw=slice(0, None, THINNING))
    sites = [posterior[term.sites_name][0].to_numpy() for term in problem.terms]
    draws = zip(problem.flat_values(posterior, KEPT), *sites, strict=True)
    drawn = [quantities(problem, each, parts) for each, *parts in draws]
    return (np.array(drawn) < quantities(problem, values, theta)).sum(axis=0)


#: These have only the long simulation, so that the checks end in time.
SLOW_ONLY = {
    *("binomial", "chain_with_gaps", "conditional_density", "field_ising", "gamma"),
    *("hurdle_negative_binomial", "natural_normal", "negative_binomial", "normal_constant"),
    *("point_process", "similar_classes", "student_t"),
}


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        pytest.param(name, runs, marks=pytest.mark.calibration if runs == 40 else pytest.mark.slow)
        for runs in (40, 200)
        for name in (*NAMES, "table")
        if runs == 200 or name not in SLOW_ONLY
    ],
)
def test_ranks_are_uniform(name, runs):
    problem, rng = template(name), np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore"):
        all_ranks = np.array([ranks(problem, rng) for _ in range(runs)])
    uniform = (all_ranks + rng.uniform(size=all_ranks.shape)) / (KEPT + 1)
    # Folding about the middle gives power against a posterior that is too wide or too narrow.
    folded = np.abs(2 * uniform - 1)
    both = np.hstack([uniform, folded])
    p_value = stats.kstest(both, "uniform").pvalue.min() * both.shape[1]
    missed = np.mean(folded > 0.8)
    print(f"{name}: Bonferroni p = {min(p_value, 1):.3f}; 80% intervals miss {missed:.1%}")
    assert p_value > 0.002
    assert missed < 0.33  # more than two standard errors below twice the stated rate
