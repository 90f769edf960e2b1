"""The samplers against exact posteriors, plain PyMC and each other."""

from dataclasses import replace

import arviz as az
import numpy as np
import preliz as pz
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats
from sklearn.gaussian_process import kernels as sk

import bayes_kfam as bk
from bayes_kfam.inference import chains
from bayes_kfam.inference.diagnostics import convergence_checks
from bayes_kfam.inference.sampler import choice, hamiltonian, moves, surrogate, warm_up
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.schedule import Schedule
from bayes_kfam.inference.sampler.surrogate import Pool, Surrogate, trial
from tests.contract.cases import CASES
from tests.own import WaitingTime

PAPER = {"intercept": False, "standardize": False}


def assert_same_posterior(first, second, names):
    """Means and standard deviations agree within 4.5 Monte Carlo standard errors."""
    a, b = (az.summary(tree, var_names=names, round_to="none") for tree in (first, second))
    assert list(a.index) == list(b.index)
    for moment in ("mean", "sd"):
        error = np.hypot(a[f"mcse_{moment}"], b[f"mcse_{moment}"])
        assert (np.abs(a[moment] - b[moment]) < 4.5 * error).all()
        assert (error < 0.12 * a["sd"]).all()


def assert_has_mean(draws, expected):
    """`draws` has shape (chain, draw)."""
    error = az.mcse(np.asarray(draws), chain_axis=0, draw_axis=1)
    assert abs(np.mean(draws) - expected) < 4.5 * error < 0.25 * np.std(draws)


@pytest.mark.calibration
def test_bernoulli_agrees_with_a_hand_written_latent_gp():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 2))
    y = X[:, 0] + rng.normal(size=20) > 0
    with pm.Model():
        lengthscale, sigma = pm.LogNormal("lengthscale", 0, 0.5), pm.LogNormal("sigma", 0, 0.5)
        gp = pm.gp.Latent(cov_func=sigma**2 * pm.gp.cov.ExpQuad(2, lengthscale))
        pm.Bernoulli("y", logit_p=2 * gp.prior("theta", X), observed=y)
        plain = pm.sample(1500, chains=2, cores=1, random_seed=0, quiet=True)
    prior = pz.LogNormal(0, 0.5)
    model = bk.KernelModel("bernoulli", kernel=bk.kernels.RBF(prior), sigma=prior, **PAPER)
    fit = model.fit(X, y, random_seed=0)
    assert fit.converged
    assert_same_posterior(fit.idata, plain, ["lengthscale", "sigma", "theta"])


def test_the_surrogate_learns_a_curved_ridge():
    def log_posterior(points):
        return -(points[:, 0] ** 2 + (points[:, 1] - points[:, 0] ** 2 / 4) ** 2) / 2

    rng = np.random.default_rng(0)
    mixture = StudentMixture.at_modes(np.ones(1), np.zeros((1, 2)), np.eye(2)[None])
    old, new = mixture.draw(1000, rng).reshape(2, 500, 2)
    gains = log_posterior(new) - log_posterior(old) + rng.normal(0, 0.5, 500)
    learned = Surrogate(mixture, list(map(trial, old, new, gains)))
    points = rng.uniform(-2, 2, (200, 2))
    exact = log_posterior(points)
    assert np.std(learned(points) - exact) < np.std(exact - mixture.log_densities(points)) / 4


def test_jumps_reach_a_long_tail_along_one_of_many_hyperparameters():
    def log_posterior(points):  # the likelihood levels off in the first entry
        first = np.logaddexp(stats.norm.logpdf(points[:, 0]), np.log(0.01))
        return first + stats.norm.logpdf(points[:, 0], 3, 4) - (points[:, 1:] ** 2).sum(axis=1) / 2

    rng = np.random.default_rng(0)
    old = rng.standard_normal((1500, 12))  # a warm-up that never saw the tail
    mixture = StudentMixture.at_modes(np.ones(1), np.zeros((1, 12)), np.eye(12)[None])
    mixture = mixture.refitted(old, 0.3)
    new = mixture.draw(1500, rng)
    gains = log_posterior(new) - log_posterior(old)
    learned, point, draws = Surrogate(mixture, list(map(trial, old, new, gains))), old[0], []
    for _ in range(600):
        pool = Pool(mixture, learned, rng)
        while pool.uses_left:
            chosen, new, log_ratio = pool.propose(point, rng)
            if np.subtract(*log_posterior(np.array([new, point]))) - log_ratio > -rng.exponential():
                pool.exchange(chosen)
                point = new
            draws.append(point[0])
    grid = np.linspace(-15, 25, 2001)
    mass = np.exp(log_posterior(grid[:, None]))
    assert_has_mean(np.array([draws]) > 4, np.average(grid > 4, weights=mass))
    assert az.ess(np.array([draws]), chain_axis=0, draw_axis=1) > len(draws) / 15


def test_a_pool_that_serves_many_jumps_leaves_the_posterior_as_it_is(monkeypatch):
    monkeypatch.setattr(surrogate, "_CANDIDATES", 3)
    rng, point, draws = np.random.default_rng(0), np.zeros(1), []
    mixture = StudentMixture.at_modes(np.ones(1), np.zeros((1, 1)), np.eye(1)[None])
    for _ in range(3000):
        pool = Pool(mixture, lambda points: -8 - points[:, 0] * (1 + points[:, 0] / 2), rng)
        while pool.uses_left:
            chosen, new, log_ratio = pool.propose(point, rng)
            if ((point[0] - 1) ** 2 - (new[0] - 1) ** 2) / 2 - log_ratio > -rng.exponential():
                pool.exchange(chosen)
                point = new
            draws.append(point[0])
    assert_has_mean(np.array([draws]), 1)
    assert_has_mean(np.array([draws]) ** 2, 2)


@pytest.mark.long
@pytest.mark.parametrize("misled", [False, True])
@pytest.mark.parametrize("joint", [False, True])
def test_sampled_hyperparameters_follow_the_exact_marginal_likelihood(misled, joint, monkeypatch):
    monkeypatch.setattr(choice, "_gradient_pays", lambda space, mode: joint)
    if misled:  # jumps among few candidates, guided by a surrogate that is far off
        monkeypatch.setattr(warm_up, "_GUIDED_FROM", 1)
        monkeypatch.setattr(surrogate, "_CANDIDATES", 3)
        monkeypatch.setattr(Surrogate, "__call__", lambda _, points: 2 * points[:, 0] - 9)
        monkeypatch.setattr(warm_up, "_TAIL_SHARE", 1.0)  # and tails that begin at the centre
    rng = np.random.default_rng(1)
    x = rng.uniform(-2, 2, (25, 1))
    y = np.sin(2 * x[:, 0]) + rng.normal(0, 0.3, 25)
    family = bk.families.Normal(constant_noise=True, noise=pz.Uniform(0.1, 0.8))
    model = bk.KernelModel(family, kernel=bk.kernels.RBF(pz.Gamma(3, 3)), sigma=1.0, **PAPER)
    posterior = model.fit(x, y, random_seed=0, n_jobs=1).idata["posterior"]

    lengths, noises = np.linspace(0.02, 3, 100), np.linspace(0.105, 0.795, 70)
    mass = np.empty((100, 70))
    for i, length in enumerate(lengths):
        values, vectors = np.linalg.eigh(sk.RBF(length)(x))
        sd = np.sqrt(values + noises[:, None] ** 2)
        mass[i] = stats.norm.pdf(y @ vectors, scale=sd).prod(axis=1) * stats.gamma.pdf(
            3 * length, 3
        )
    mass /= mass.sum()
    for power in (1, 2):
        assert_has_mean(posterior["lengthscale_mean"] ** power, mass.sum(axis=1) @ lengths**power)
        assert_has_mean(posterior["noise"] ** power, mass.sum(axis=0) @ noises**power)


ONE_WEIGHT = {
    "skewed": ("poisson", [0, 0, 1], lambda t: t - 3 * np.exp(t)),
    "kinked": (
        "hinge",
        [0, 1, 1],
        lambda t: -np.maximum(1 + 2 * t, 0) - 2 * np.maximum(1 - 2 * t, 0),
    ),
    "truncated": (
        WaitingTime(),
        [2.0, 0.5, 0.5],
        lambda t: 3 * (t - 1) + 3 * np.log(np.maximum(1 - t, 1e-99)),
    ),
}


@pytest.mark.parametrize("unstable", [hamiltonian._UNSTABLE, 0.03], ids=["usual", "often refined"])
@pytest.mark.parametrize("case", ONE_WEIGHT)
@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
@pytest.mark.long
def test_a_single_weight_follows_its_integrated_posterior(case, unstable, monkeypatch):
    monkeypatch.setattr(hamiltonian, "_UNSTABLE", unstable)
    family, y, log_likelihood = ONE_WEIGHT[case]
    model = bk.KernelModel(family, kernel=bk.kernels.Constant(1.0), sigma=3.0, **PAPER)
    fit = model.fit([0, 1, 2], y, draws=3000, chains=1, tune=0, random_seed=0)
    draws = 3 * fit.idata["posterior"]["weights"][..., 0]
    grid = np.linspace(-15, 15, 6001)
    mass = np.exp(log_likelihood(grid) - grid**2 / 18)
    for power in (1, 2):
        assert_has_mean(draws**power, np.average(grid**power, weights=mass))


def against_nuts(name):
    model, X, y = CASES[name]()
    default = model.fit(X, y, random_seed=0)
    assert default.converged
    reference = model.fit(X, y, sampler="nuts", tune=600, draws=2000, chains=2, random_seed=0)
    scales = list(default.hyperparameters)

    def light_tailed(fit):
        """θ is as heavy-tailed as σ, so its own sd would be too noisy to compare."""
        draws = fit.idata["posterior"].to_dataset()
        draws = np.arcsinh(draws[["theta"]]).merge(np.log(draws[scales]))
        return xr.DataTree.from_dict({"posterior": draws})

    assert_same_posterior(light_tailed(default), light_tailed(reference), ["theta", *scales])
    return reference


@pytest.mark.calibration
@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
def test_the_default_sampler_agrees_with_nuts():
    reference = against_nuts("poisson")
    assert reference.idata["sample_stats"]["diverging"].mean() < 0.003


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name", ["hinge", "one_class", "normal", "categorical", "density", "point_process"]
)
def test_the_default_sampler_agrees_with_nuts_on_other_families(name):
    against_nuts(name)


@pytest.mark.long
def test_plain_pm_sample_accepts_the_built_model():
    _, X, y = CASES["bernoulli"]()
    model = bk.KernelModel("bernoulli", kernel=bk.kernels.RBF(1.0), sigma=1.0)
    with model.build(X, y):
        plain = pm.sample(1000, chains=2, cores=1, random_seed=0, quiet=True)
    assert plain["posterior"]["theta"].dims == ("chain", "draw", "obs")
    fit = model.fit(X, y, random_seed=0)
    assert_same_posterior(fit.idata, plain, ["intercept", "theta"])


def test_a_flat_intercept_never_has_the_zero_gradient_that_crashes_nutpie():
    model = bk.KernelModel("hinge", kernel=bk.kernels.RBF(1.0), sigma=1.0)
    built = model.build([0, 1, 2, 3], [0, 0, 1, 1])
    point = built.initial_point() | {"intercept": np.array(0.1)}  # all four slopes cancel
    slope = built.compile_dlogp([built["intercept"]], mode="FAST_COMPILE")(point)
    assert 0 < abs(slope.item()) < 1e-12


class Toy:
    """A position and its whitening: N(0, 1), times a factor that is given with its log's slope."""

    def __init__(self, factor, z):
        self.whitening, self.factor, self.z = self, factor, z
        log, slope = factor(z[0])
        self.log_density, self.force = log - z[0] ** 2 / 2, lambda: np.array([slope])

    def position(self, z):
        return Toy(self.factor, z)


def toy_chain(factor, count):
    rng, state, draws, divergences = np.random.default_rng(0), Toy(factor, np.zeros(1)), [], 0
    for _ in range(count):
        path, diverged = hamiltonian.propose(state, 1.2, rng)
        state = path.end if -path.energy_error > -rng.exponential() else state
        draws.append(state.z[0])
        divergences += diverged
    return np.array(draws), divergences


def test_the_edge_of_the_domain_is_no_divergence_and_no_bias():
    def root(z):  # as a normal likelihood vanishes with its precision
        return (np.log(0.5 - z) / 2, -0.5 / (0.5 - z)) if z < 0.5 else (-np.inf, 0.0)

    draws, divergences = toy_chain(root, 8000)
    assert divergences == 0
    mass, moment = (
        stats.norm.expect(lambda z, k=k: z**k * np.sqrt(0.5 - z), ub=0.5) for k in (0, 1)
    )
    assert_has_mean(draws.reshape(4, -1), moment / mass)


def test_a_steep_wall_inside_the_domain_is_a_divergence():
    assert toy_chain(lambda z: (-1e6 * max(z - 0.5, 0) ** 2, -2e6 * max(z - 0.5, 0)), 50)[1] > 5


@pytest.mark.long
@pytest.mark.parametrize("family", ["gamma", "negative_binomial"])
def test_short_chains_suffice_for_a_rough_series_whose_dispersion_is_barely_bounded_below(family):
    y = np.round(1e6 * np.exp(np.random.default_rng(0).normal(0, 0.1, 80).cumsum()))
    model = bk.KernelModel(family, kernel=bk.kernels.Laplacian())
    assert model.fit(np.arange(80.0), y, draws=400, n_jobs=1, random_seed=0).converged


def test_short_chains_warn_and_flag_the_fit():
    model, X, y = CASES["bernoulli"]()
    with pytest.warns(bk.ConvergenceWarning) as caught:
        fit = model.fit(X, y, draws=20, tune=5, random_seed=0)
    assert any("ESS" in str(warning.message) for warning in caught)
    assert not fit.converged
    assert "NOT converged" in repr(fit)


def test_default_chains_run_on_until_they_converge(monkeypatch):
    # So that 1,000 draws are too few.
    monkeypatch.setattr("bayes_kfam.inference.chains._FOR_SET_DRAWS", (0.55, 1))
    monkeypatch.setattr("bayes_kfam.inference.diagnostics.MIN_ESS", 600)
    model, X, y = CASES["poisson"]()
    with pytest.warns(bk.ConvergenceWarning):
        short = model.fit(X, y, chains=1, draws=1000, random_seed=0)
    longer = model.fit(X, y, chains=1, random_seed=0)
    assert longer.converged
    assert longer.idata["posterior"].sizes == short.idata["posterior"].sizes
    assert longer.idata["posterior"]["sigma"][0, 0] == short.idata["posterior"]["sigma"][0, 0]


def test_a_round_in_which_the_chains_were_stuck_is_dropped_once_they_mix(monkeypatch):
    sample, refitted = chains.Chains.sample, chains.refitted

    def stuck_until_a_refit(self, *arguments):
        usual = self.sampler.schedule
        self.sampler = replace(self.sampler, schedule=Schedule([moves.move_latents]))
        monkeypatch.setattr(chains, "refitted", lambda *a: replace(refitted(*a), schedule=usual))
        return sample(self, *arguments)

    monkeypatch.setattr(chains.Chains, "sample", stuck_until_a_refit)
    model, X, y = CASES["poisson"]()
    fit = model.fit(X, y, random_seed=0, n_jobs=1)
    assert fit.converged
    assert all(len(np.unique(chain[:30])) > 5 for chain in fit.idata["posterior"]["sigma"])


@pytest.mark.long
def test_the_tail_where_classes_separate_has_its_right_mass():
    """One weight and a heavy-tailed σ, whose likelihood is nearly flat once σ is large."""
    x, y = np.array([-2.0, -1.0, 1.0, 2.0]), [0, 0, 1, 1]
    model = bk.KernelModel(
        "bernoulli", kernel=bk.kernels.Linear(), sigma=pz.LogNormal(0, 2), **PAPER
    )
    log_sigma = np.log(model.fit(x, y, chains=2, random_seed=0).idata["posterior"]["sigma"])
    s, w = np.meshgrid(np.linspace(-10, 12, 500), np.linspace(-6, 6, 2000))
    likelihood = special.expit(2 * (np.exp(s) * w)[..., None] * np.abs(x)).prod(axis=-1)
    mass = likelihood * np.exp(-(s**2) / 8 - w**2 / 2)
    for power in (1, 2):
        assert_has_mean(log_sigma**power, np.average(s**power, weights=mass))


@pytest.mark.parametrize("fault", ["shifted", "wider", "sticky", "frozen"])
def test_the_checks_find_one_bad_entry_among_many(fault):
    draws = np.random.default_rng(0).normal(size=(4, 1000, 500))

    def passed():
        posterior = xr.Dataset({"w": (("chain", "draw", "basis"), draws)})
        return all(check.passed for check in convergence_checks(posterior))

    assert passed()
    entry = draws[0, :, 321]
    if fault == "sticky":
        draws[..., 321] = np.repeat(draws[:, :50, 321], 20, axis=1)
    else:
        entry[:] = {"shifted": entry + 0.6, "wider": 3 * entry, "frozen": 0 * entry}[fault]
    assert not passed()


@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
def test_the_hyperparameters_of_many_classes_are_sampled():
    X = np.random.default_rng(0).normal(size=(110, 5))
    X = np.column_stack([X, X[:, 0] > 0])
    model = bk.KernelModel("categorical")
    fit = model.fit(X, np.arange(110) % 6, draws=20, tune=20, chains=1, random_seed=0)
    assert fit.idata["posterior"]["weights"][0, 0].size > 600
    assert all(fit.idata["posterior"][name].std("draw").min() > 0 for name in fit.hyperparameters)
