"""The sampler for many hyperparameters: its gradient, and its draws against exact answers."""

import numpy as np
import pandas as pd
import preliz as pz
import pytest
from scipy import signal, special, stats
from sklearn.gaussian_process import kernels as sk

import bayes_kfam as bk
from bayes_kfam.inference import mcmc
from bayes_kfam.inference.point import solve_point
from bayes_kfam.inference.sampler import choice, moves, problem_space, restriction, separation
from bayes_kfam.inference.sampler.chain import Chain
from bayes_kfam.inference.sampler.choice import choose_sampler, first_states
from bayes_kfam.inference.sampler.gradient import slow_gradient
from bayes_kfam.inference.sampler.joint import move_jointly
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.noise import can_follow_noise
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.space import Draw
from bayes_kfam.inference.sampler.warm_up import _slow_entries, with_paced_jumps
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Whitening
from bayes_kfam.kernels import RBF, Group, Laplacian, Linear, Matern32, Matern52, Periodic
from bayes_kfam.model import problem_of
from tests.core.test_samplers import PAPER, assert_has_mean


def table(rows=14):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(rows, 3)), columns=list("abc"))
    X["kind"] = rng.choice(list("xyz"), rows)
    X.loc[2, "b"] = np.nan
    return X, X["a"].to_numpy() + rng.normal(0, 0.5, rows)


EACH = {"per_column": True}
MODELS = {
    "bernoulli": ("bernoulli", None, lambda y: y > 0),
    "fixed kernel": ("bernoulli", RBF(2.0), lambda y: y > 0),
    "categorical": ("categorical", None, lambda y: pd.qcut(y, 3, labels=False)),
    "five classes": ("categorical", None, lambda y: pd.qcut(y, 5, labels=False)),
    "normal": ("normal", None, lambda y: y),
    "normal, low rank": ("normal", None, lambda y: y),
    "student_t": ("student_t", RBF(**EACH) * Laplacian(columns=["a", "c"]), lambda y: y),
    "counts": (
        "negative_binomial",
        Matern32(pz.Uniform(0.5, 4), **EACH) + Group(columns="kind") * Linear(columns="a"),
        lambda y: np.exp(y).round(),
    ),
    "hurdle": ("hurdle_gamma", None, lambda y: y.clip(0)),
    "ordinal": ("ordinal", None, lambda y: pd.qcut(y, 4, labels=False)),
    "periodic": ("poisson", Periodic(pz.Gamma(9, 3), **EACH), lambda y: np.exp(y).round()),
}


@pytest.fixture(params=MODELS, scope="module")
def space_and_draws(request):
    family, kernel, response = MODELS[request.param]
    (X, y), rng = table(), np.random.default_rng(1)
    problem = problem_of(bk.KernelModel(family, kernel=kernel), X, response(y), "keep")
    middle = problem.prior_quantile(0.5)
    rank = 6 if "low rank" in request.param else 12
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(problem_space, "_CONTRASTS_FROM", (50, 50))  # between 3 classes and 5
        space, draws = ProblemSpace(problem.with_pivots(middle[None], 1e-6, rank, np.ones(1))), []
    assert (space.contrasts is not None) == (request.param == "five classes")
    for _ in range(30):
        prior = space.prior(problem.unconstrain(middle) + rng.normal(0, 0.4, len(middle)))
        draws.append(Draw.of(prior, space.values(prior, rng.normal(size=len(space.precision)))))
    space.align_contrasts(draws[0])
    return space, draws


def test_the_prepared_kernel_gives_the_model_its_own_prior(space_and_draws):
    space, draws = space_and_draws
    prior = space.prior(draws[0].point)
    for bound, root, mean in zip(
        space.problem.bind(prior.values), prior.roots, prior.means, strict=True
    ):
        assert mean == pytest.approx(bound.prior_mean)
        if (rank := bound.term.rank) and bound.term.reference is not None:
            own = root.root[:rank, :rank]
            np.testing.assert_allclose(own, bound.sigma * bound.basis.factor, atol=1e-9)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("rank", "lengthscale", "known"),
    [(80, 1.0, 90), (70, 1.0, 70), (50, 300.0, 0)],
    ids=["repeated pivots", "other sites", "few pivots, and nearly singular"],
)
def test_products_that_skip_the_pivots_match_the_whole_design(rank, lengthscale, known, intercept):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 3))[np.arange(90) % 80]
    model = bk.KernelModel("normal", kernel=(Matern52(), None), intercept=intercept)
    problem = problem_of(model, X, rng.normal(size=90), "keep")
    values = problem.prior_quantile(0.5)
    values[problem.value_places["lengthscale_mean"]] = lengthscale
    space = ProblemSpace(problem.with_pivots(values[None], 0.0, rank, np.ones(1)))
    design, split = space.linear.dense_designs[0], space.pivot_design
    assert len(split.known) >= known if known else not len(split.known)
    weights, matrix = rng.gamma(2, size=len(design)), np.cov(rng.normal(size=design.shape).T)
    gram = np.tril(design.T * weights @ design)
    np.testing.assert_allclose(np.tril(split.gram(weights)), gram, atol=1e-6)
    variances = np.diag(design @ matrix @ design.T)
    np.testing.assert_allclose(split.variances(np.tril(matrix)), variances, atol=1e-6)


def ratings(rows):
    """Five ordered classes, of which the lowest is rare."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3))
    return X, np.digitize(X[:, 0] + rng.logistic(size=rows), [-3, -1, 0.5, 2])


def test_the_approximation_moves_with_a_cutpoint_as_the_mode_does():
    problem = problem_of(bk.KernelModel("ordinal", kernel=RBF(2.0)), *ratings(200), "keep")
    middle = problem.prior_quantile(0.5)
    space = ProblemSpace(problem.with_pivots(middle[None], 1e-6, 30, np.ones(1)))
    wider = middle.copy()
    wider[problem.value_places["gap_1"]] *= 1.2
    before, after = (
        space.draw(values, solve_point(space.problem, values, dense=True).mode.weights)
        for values in (middle, wider)
    )
    fitted = GaussianApproximation.fitted(space, [before] * 2)
    foreseen = Whitening(fitted, space.prior(after.point)).centre().u
    old, new, guess = (
        space.theta(u, space.means(before.levels))[0] for u in (before.u, after.u, foreseen)
    )
    assert abs(guess - new).mean() < 0.2 * abs(old - new).mean()


def test_the_approximation_for_students_errors_passes_through_the_rows_as_the_noise_vanishes():
    X, y = table()
    problem = problem_of(bk.KernelModel("student_t", kernel=Laplacian(1.0)), X, y, "keep")
    middle = problem.prior_quantile(0.5)
    space = ProblemSpace(problem.with_pivots(middle[None], 1e-12, len(y), np.ones(1)))
    mode = space.draw(middle, solve_point(space.problem, middle, dense=True).mode.weights)
    fitted = GaussianApproximation.fitted(space, [mode])
    point = problem.unconstrain(middle)
    point[problem.value_places["noise"]] -= 5
    prior = space.prior(point)
    theta, log_variance, _ = space.theta(Whitening(fitted, prior).centre().u, prior.means)
    assert (abs(theta[:, 0] - problem.data.y) < 3 * np.exp(log_variance[0] / 2)).all()


def test_a_censored_rows_precision_stays_finite_as_the_noise_vanishes():
    (X, y), censored = table(), np.arange(14) % 2 == 0
    model = bk.KernelModel(bk.families.Normal(constant_noise=True), kernel=Laplacian(1.0))
    problem = model.fit(X[["a", "c"]], y, censored=censored, method="map")._problem
    middle = problem.prior_quantile(0.5)
    space = ProblemSpace(problem.with_pivots(middle[None], 1e-12, len(y), np.ones(1)))
    mode = space.draw(middle, solve_point(space.problem, middle, dense=True).mode.weights)
    fitted = GaussianApproximation.fitted(space, [mode])
    growth = fitted.main.scaling.at(space.means(mode.levels)[1] - 10)[0]
    assert growth[censored].max() <= 2
    assert growth[~censored] == pytest.approx(np.exp(10), rel=0.05)


@pytest.fixture(params=["all pivots", "leading pivots"])
def either_curvature(request, monkeypatch):
    """With leading pivots, every model that can has the fewest, whatever that leaves out."""
    if request.param == "leading pivots":
        monkeypatch.setattr(restriction, "_LEAST_RANK", 3)
        monkeypatch.setattr(restriction, "_AMOUNT", np.inf)


@pytest.mark.usefixtures("either_curvature")
@pytest.mark.parametrize("follow_noise", [False, True])
def test_the_gradient_and_the_jacobian_match_differences(
    space_and_draws, follow_noise, monkeypatch
):
    space, draws = space_and_draws
    if follow_noise and not can_follow_noise(space):
        draws = draws[:1]  # Laplace's expansion
    if not follow_noise:  # as for a long table
        monkeypatch.setattr("bayes_kfam.inference.sampler.noise._ROWS_PER_PIVOT", 0)
        monkeypatch.setattr("bayes_kfam.inference.sampler.noise._CHEAP_GRAM", 0)
    fitted = GaussianApproximation.fitted(space, draws, in_cells=False)
    fitted = restriction.restricted(fitted, draws)
    point = np.mean([draw.point for draw in space_and_draws[1][:3]], axis=0)
    start = Whitening(fitted, space.prior(point), u=draws[0].u).located(draws[0].u)
    x = np.concatenate([point, start.whitening.noise_z, start.z])
    outer, slow = len(point), len(x) - len(start.z)

    def position(x):
        return Whitening(fitted, space.prior(x[:outer]), x[outer:slow]).position(x[slow:])

    def differences(x):
        ends = [[position(x + sign * h) for h in 1e-5 * np.eye(len(x))] for sign in (1, -1)]
        above, below = np.array([[[*p.weights, p.log_density] for p in side] for side in ends])
        return (above - below) / 2e-5

    other = x + 0.5 * (np.arange(len(x)) >= slow)
    here, there = map(differences, (x, other))
    close = {"rtol": 2e-3, "atol": 2e-3}
    np.testing.assert_allclose(start.force() - start.z, here[slow:, -1], **close)
    positions = [start, start.whitening.position(other[slow:])]
    gradient = slow_gradient(start.whitening, [] if fitted.is_exact else positions)
    np.testing.assert_allclose(gradient, (here + there)[:slow, -1] / 2, **close)
    stretches = np.linalg.svd(here[outer:, :-1], compute_uv=False)
    assert start.whitening.log_volume == pytest.approx(np.log(stretches).sum(), abs=1e-3)
    np.testing.assert_allclose(start.whitening.located(start.u).z, start.z, atol=1e-6)
    assert fitted.is_exact == (follow_noise and space.problem.family.name == "normal")


def test_a_path_that_blows_up_is_reported_as_a_divergence(space_and_draws):
    space, draws = space_and_draws
    point = draws[0].point
    mixture = StudentMixture.at_modes(np.ones(1), point[None], np.eye(len(point))[None] * 1e8)
    sampler = choice._with_joint_moves(space, draws[:1], mixture)
    (state,) = first_states(sampler, [np.random.default_rng(0)])
    state.last = draws[0]
    assert Chain(sampler, state, tuning=False).run(20).statistics[..., 0].any()


@pytest.fixture
def joint_only(monkeypatch):
    """Checks that every sampler of the test has the joint move."""
    samplers = []

    def noted(*arguments):
        samplers.append(choose_sampler(*arguments))
        return samplers[-1]

    monkeypatch.setattr(mcmc, "choose_sampler", noted)
    yield
    assert {sampler.schedule.main[0] for sampler in samplers} == {move_jointly}


@pytest.fixture(params=["paths alone", "with jumps"])
def either_cycle(request, monkeypatch, joint_only):
    """Jumps are most of a small model's moves, and would hide a fault in the joint one."""
    monkeypatch.setattr(problem_space, "_CONTRASTS_FROM", (0, 0))
    monkeypatch.setattr(separation, "_SEPARATING", 0)
    if request.param == "paths alone":
        monkeypatch.setattr(choice, "_MOST_JUMPED", 0)


@pytest.mark.parametrize(("slope", "joint"), [(0.5, False), (50, True)])
def test_labels_get_the_joint_move_only_where_they_separate(slope, joint, monkeypatch):
    samplers, rng = [], np.random.default_rng(0)
    X = rng.normal(size=(150, 3))
    y = rng.random(len(X)) < special.expit(slope * (X[:, 0] + X[:, 1] ** 2 - 1))

    def noted(*arguments):
        samplers.append(choose_sampler(*arguments))
        return samplers[-1]

    monkeypatch.setattr(mcmc, "choose_sampler", noted)
    with pytest.warns(bk.CheckWarning):  # of so few draws
        bk.KernelModel("bernoulli").fit(X, y, draws=4, tune=0, random_seed=0)
    assert (move_jointly in samplers[0].schedule.main) == joint


def test_jumps_are_made_as_often_as_their_acceptance_pays(space_and_draws):
    space, draws = space_and_draws
    mixture = StudentMixture.at_modes(
        np.ones(1), draws[0].point[None], np.eye(len(draws[0].point))[None]
    )
    sampler = choice._with_joint_moves(space, draws[:1], mixture)

    def jumps(rate, warming_up=False):
        cycle = with_paced_jumps(sampler, [rate], warming_up).schedule.cycle()
        assert cycle[0][0] is move_jointly
        assert cycle[1][0] is moves.move_latents
        return sum(moves.jump in each for each in cycle)

    noisy = sampler.approximations[0].noise is not None
    assert [jumps(rate) for rate in (0.02, 0.2, 0.5)] == [0, 2, 5 if noisy else 10]
    assert [jumps(rate, warming_up=True) for rate in (0.02, 0.5)] == [1, 5]


@pytest.mark.parametrize("thinning", [1, 2, 4])
def test_slow_hyperparameters_are_judged_by_iterations_and_stay_slow_while_redraws_help(thinning):
    def autoregressions(*correlations_at_lag_8):
        noise = np.random.default_rng(0).normal(size=40_000)
        each = [signal.lfilter([1], [1, -(c ** (1 / 8))], noise) for c in correlations_at_lag_8]
        return np.column_stack(each)[::thinning]

    slow = _slow_entries(autoregressions(0.05, 0.55, 0.3, 0.7), thinning, None)
    assert slow.entries.tolist() == [3, 1]
    assert _slow_entries(autoregressions(0.05, 0.3, 0.3, 0.1), thinning, slow).entries == [1]


@pytest.mark.calibration
@pytest.mark.usefixtures("joint_only")
def test_a_table_with_no_noise_converges():
    X, new = np.random.default_rng(2).uniform(-2, 2, (2, 40, 3))
    fit = bk.KernelModel("normal").fit(X, np.sin(X[:, 0]) + X[:, 1] ** 2, random_seed=0)
    errors = fit.predict(new, average=True) - np.sin(new[:, 0]) - new[:, 1] ** 2
    assert fit.converged
    assert np.median(np.abs(errors)) < 0.05


@pytest.mark.calibration
@pytest.mark.usefixtures("joint_only")
def test_two_columns_that_explain_y_equally_well_share_the_posterior():
    rng = np.random.default_rng(0)
    a, b, c = rng.uniform(-2, 2, (3, 12))
    # Swapping two columns only reorders the rows, so each is as likely to be the shorter.
    X = np.vstack([np.c_[a, a + b / 6, c], np.c_[a + b / 6, a, c]])
    y = np.tile(np.sin(2 * a) + rng.normal(0, 0.05, 12), 2)
    lengths = (
        bk.KernelModel("normal").fit(X, y, random_seed=0).idata["posterior"]["lengthscale_mean"]
    )
    assert_has_mean(1.0 * (lengths[..., 0].to_numpy() < lengths[..., 1].to_numpy()), 0.5)


def from_prior(x, count, rng):
    """Log length scales, log σ and roots of the covariance, under standard log-normal priors."""
    lengths, sigma = rng.normal(size=(count, x.shape[1])), rng.normal(size=count)
    squared = (x[:, None] - x) ** 2 @ np.exp(-2 * lengths).T
    covariance = (np.exp(2 * sigma) * np.exp(-squared / 2)).T + 1e-9 * np.eye(len(x))
    return lengths, sigma, covariance


def assert_has_weighted_moments(pairs, log_weights):
    weights = special.softmax(log_weights)
    assert 1 / (weights @ weights) > 8000  # so that the reference's own error is negligible
    for draws, reference in pairs:
        for power in (1, 2):
            assert_has_mean(np.asarray(draws) ** power, weights @ reference**power)


@pytest.mark.filterwarnings("ignore:.*only one member")
@pytest.mark.usefixtures("either_cycle")
@pytest.mark.long
def test_classes_follow_importance_sampling_from_the_prior():
    assert_classes_follow_importance_sampling()


@pytest.mark.filterwarnings("ignore:.*only one member")
@pytest.mark.parametrize("separating", [0, np.inf], ids=["joint moves", "Metropolis steps"])
@pytest.mark.long
def test_classes_follow_it_with_curvature_in_one_pivot(separating, monkeypatch):
    monkeypatch.setattr(separation, "_SEPARATING", separating)
    monkeypatch.setattr(restriction, "_LEAST_RANK", 3)
    monkeypatch.setattr(restriction, "_AMOUNT", np.inf)
    # So crude an approximation visits large σ seldom, and short runs understate their own error.
    assert_classes_follow_importance_sampling(chains=6)


def assert_classes_follow_importance_sampling(chains=2):
    rng, y, prior = np.random.default_rng(0), [0, 1, 2, 0], pz.LogNormal(0, 1)
    x = rng.normal(size=(4, 3))
    model = bk.KernelModel("categorical", kernel=RBF(prior, **EACH), sigma=prior, **PAPER)
    posterior = model.fit(x, y, chains=chains, random_seed=0).idata["posterior"]
    lengths, sigma, covariance = from_prior(x, 200_000, rng)
    theta = np.linalg.cholesky(covariance) @ rng.normal(size=(len(sigma), 4, 3))
    pairs = [
        (np.log(posterior["sigma"]), sigma),
        (np.log(posterior["lengthscale"][..., 1]), lengths[:, 1]),
        (np.arcsinh(posterior["theta"][:, :, 0, 0]), np.arcsinh(theta[:, 0, 0])),
        (np.arcsinh(posterior["theta"][:, :, 1].sum("class")), np.arcsinh(theta[:, 1].sum(axis=1))),
    ]
    assert_has_weighted_moments(pairs, special.log_softmax(theta, 2)[:, range(4), y].sum(axis=1))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*only one member")
@pytest.mark.usefixtures("either_cycle")
def test_ratings_follow_importance_sampling_from_the_prior():
    rng, y, prior = np.random.default_rng(0), np.array([0, 1, 2, 1, 2]), pz.LogNormal(0, 1)
    x = rng.normal(size=(5, 3))
    model = bk.KernelModel("ordinal", kernel=RBF(prior, **EACH), sigma=prior, **PAPER)
    posterior = model.fit(x, y, chains=2, random_seed=0).idata["posterior"]
    lengths, sigma, covariance = from_prior(x, 300_000, rng)
    usual = special.logit(np.array([1.5, 4]) / 6.5)  # the cutpoints of the counts plus a half
    gap = 1.5 * np.ptp(usual) * rng.lognormal(size=(len(sigma), 1))
    theta = (np.linalg.cholesky(covariance) @ rng.normal(size=(len(sigma), 5, 1)))[..., 0] - usual[
        0
    ]
    below = np.stack([0 * theta, special.expit(-theta), special.expit(gap - theta), 1 + 0 * theta])
    pairs = [
        (np.log(posterior["sigma"]), sigma),
        (np.log(posterior["lengthscale"][..., 0]), lengths[:, 0]),
        (np.log(posterior["gap_1"]), np.log(gap[:, 0])),
    ]
    chances = np.diff(below, axis=0)[y, :, range(5)].clip(1e-300)
    assert_has_weighted_moments(pairs, np.log(chances).sum(axis=0))


@pytest.mark.calibration
@pytest.mark.usefixtures("either_cycle")
def test_varying_noise_follows_importance_sampling_with_the_mean_integrated_out():
    assert_varying_noise_follows_importance_sampling()


def assert_varying_noise_follows_importance_sampling():
    rng, prior, count = np.random.default_rng(1), pz.LogNormal(0, 1), 300_000
    x = rng.normal(size=(7, 3))
    y = np.sin(x[:, 0]) + rng.normal(0, 0.2, 7)
    model = bk.KernelModel(
        bk.families.Normal(noise=pz.LogNormal(-1, 1)),
        kernel=(RBF(prior, **EACH), RBF(2.0)),
        sigma=(prior, pz.LogNormal(0, 0.5)),
        **PAPER,
    )
    posterior = model.fit(x, y, draws=2000, random_seed=0).idata["posterior"]
    lengths, sigma, covariance = from_prior(x, count, rng)
    noise, variation = rng.normal(-1, 1, count), rng.normal(0, 0.5, count)
    shape = stats.multivariate_normal(cov=sk.RBF(2.0)(x)).rvs(count, random_state=rng)
    log_variance = 2 * noise[:, None] + np.exp(variation)[:, None] * shape
    covariance += np.exp(log_variance)[:, None] * np.eye(7)
    fit_term = np.linalg.solve(covariance, y) @ y
    pairs = [
        (np.log(posterior["sigma_mean"]), sigma),
        (np.log(posterior["lengthscale_mean"][..., 0]), lengths[:, 0]),
        (np.log(posterior["noise"]), noise),
        (np.log(posterior["sigma_log_variance"]), variation),
        (posterior["theta"][:, :, 0, 1], log_variance[:, 0]),
    ]
    assert_has_weighted_moments(pairs, -(np.linalg.slogdet(covariance)[1] + fit_term) / 2)


@pytest.mark.long
@pytest.mark.usefixtures("either_cycle")
def test_exchanged_length_scales_follow_importance_sampling(monkeypatch):
    monkeypatch.setattr(choice, "_EXCHANGE_AT_TIMES", moves.exchange_lengthscales)
    rng, prior = np.random.default_rng(0), pz.LogNormal(0, 1)
    a, b, c = rng.normal(size=(3, 8))
    x, y = np.c_[a, a + b / 3, c], np.sin(2 * a)
    assert np.corrcoef(x.T)[0, 1] > 0.9
    family = bk.families.Normal(constant_noise=True, noise=0.2)
    model = bk.KernelModel(family, kernel=RBF(prior, **EACH), sigma=prior, **PAPER)
    posterior = model.fit(x, y, chains=2, random_seed=0).idata["posterior"]
    drawn = np.log(posterior["lengthscale_mean"])
    lengths, _, covariance = from_prior(x, 200_000, rng)
    covariance += 0.04 * np.eye(8)
    heights = -(np.linalg.solve(covariance, y) @ y + np.linalg.slogdet(covariance)[1]) / 2
    pairs = [(drawn[..., 0], lengths[:, 0]), (drawn[..., 1], lengths[:, 1])]
    assert_has_weighted_moments(pairs, heights)
