"""The families for counts, amounts and outliers, against SciPy and against each other."""

import warnings

import numpy as np
import pytest
from scipy import optimize, stats

import bayes_kfam as bk
from bayes_kfam.kernels import RBF, Linear
from tests.own import WaitingTime

pytestmark = pytest.mark.filterwarnings("error")

# For each: the true law given a linear predictor and a row's size, and the name of that size.
LAWS = {
    "poisson": (lambda f, n: stats.poisson(n * np.exp(f)), "exposure"),
    "negative_binomial": (lambda f, n: stats.nbinom(2, 2 / (2 + n * np.exp(f))), "exposure"),
    "binomial": (lambda f, n: stats.binom(n, 1 / (1 + np.exp(-f))), "trials"),
    "gamma": (lambda f, n: stats.gamma(3, scale=np.exp(f) / 3), None),
    "student_t": (lambda f, n: stats.t(4, f, 0.5), None),
}
FIXED = {
    "negative_binomial": bk.families.NegativeBinomial(dispersion=0.5),
    "gamma": bk.families.Gamma(dispersion=1 / 3),
    "student_t": bk.families.StudentT(noise=0.5, degrees_of_freedom=4),
}


def sample(name, rows, seed):
    rng, (law, size) = np.random.default_rng(seed), LAWS[name]
    x, n = rng.normal(size=rows), rng.integers(5, 30, rows)
    return x, law(0.3 + 0.8 * x, n).rvs(random_state=rng), n, {size: n} if size else {}


@pytest.mark.parametrize("name", LAWS)
def test_with_a_wide_linear_prior_it_is_the_generalised_linear_model(name):
    x, y, n, sizes = sample(name, 300, 0)

    def terms(p):
        law = LAWS[name][0](p[0] + p[1] * x, n)
        return (law.logpmf if hasattr(law.dist, "pmf") else law.logpdf)(y)

    best = optimize.minimize(lambda p: -terms(p).sum(), [0.3, 0.8]).x
    model = bk.KernelModel(FIXED.get(name, name), kernel=Linear() + 1.0, sigma=100.0)
    fit, law = model.fit(x, y, method="map", **sizes), LAWS[name][0](best[0] + best[1] * x, n)
    np.testing.assert_allclose(fit.predict(x, **sizes), law.mean(), rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(fit.log_density(x, y, **sizes), terms(best), atol=2e-3)
    np.testing.assert_allclose(fit.noise(x, **sizes), law.std(), rtol=1e-3)
    ends = np.column_stack(law.interval(0.8))
    assert np.isclose(fit.interval(x, prob=0.8, **sizes), ends, rtol=1e-3, atol=1e-3).mean() > 0.99


@pytest.mark.parametrize("name", LAWS)
def test_default_intervals_cover_as_the_true_ones_do(name):
    (x, y, _, sizes), (new, truth, n, new_sizes) = sample(name, 500, 1), sample(name, 600, 2)
    fit = bk.KernelModel(name).fit(x, y, method="laplace", random_seed=0, **sizes)
    ours = fit.interval(new, **new_sizes).to_numpy().T
    true = LAWS[name][0](0.3 + 0.8 * new, n).interval(0.9)
    covered = [np.mean((low <= truth) & (truth <= high)) for low, high in (ours, true)]
    assert covered[0] == pytest.approx(covered[1], abs=0.03)
    for size in sizes:
        with pytest.warns(UserWarning, match=f"had {size}.*Pass `{size}`"):
            fit.predict(new)


def test_a_family_of_ones_own_has_intervals_by_simulation():
    x, y = np.linspace(0, 1, 200), np.random.default_rng(0).exponential(size=200)
    fit = bk.KernelModel(WaitingTime()).fit(x, y, method="map", random_seed=0)
    expected = stats.expon(scale=fit.predict([0.5]).item()).interval(0.5)
    np.testing.assert_allclose(fit.interval([0.5], prob=0.5)[0], expected, rtol=0.1)


def test_binomial_rows_are_their_trials_taken_one_by_one():
    x, y, n, _ = sample("binomial", 20, 0)
    settings = {"kernel": RBF(1.0), "sigma": 1.5, "standardize": False}
    single = np.concatenate([np.arange(trials) < count for trials, count in zip(n, y, strict=True)])
    each = bk.KernelModel("bernoulli", **settings).fit(np.repeat(x, n), single, method="map")
    fit = bk.KernelModel("binomial", **settings).fit(x, y, trials=n, method="map")
    np.testing.assert_allclose(fit.predict(x, trials=1), each.predict(x)[:, 1], atol=1e-5)


@pytest.mark.parametrize(
    ("family", "y", "sizes", "message"),
    [
        ("binomial", [0, 3, 1], {}, "above the number of trials, first at row 1. Pass `trials`"),
        ("binomial", [0, 1, 1], {"trials": 2.5}, "trials has 3 fractional"),
        ("gamma", [1, 0, 2], {}, "zero or less"),
        ("negative_binomial", [1, 0.5, 2], {}, "fractional count"),
        ("poisson", [1, 0, 2], {"trials": 4}, "takes no trials"),
    ],
)
def test_impossible_responses_are_named(family, y, sizes, message):
    with pytest.raises(ValueError, match=message):
        bk.KernelModel(family).fit([1, 2, 3], y, method="map", **sizes)


@pytest.mark.parametrize("size", [20, 1e6])
def test_outliers_do_not_drag_a_student_t_line(size):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 200)
    y = 2 * x + rng.normal(0, 0.1, 200) + size * (np.arange(200) < 10)
    fit = bk.KernelModel("student_t").fit(x, y, method="laplace", random_seed=0)
    assert np.polyfit(x, fit.predict(x, average=True), 1)[0] == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("columns", [1, 4])
@pytest.mark.parametrize("level", [3, 100])
def test_overdispersed_counts_gain_row_noise_or_with_a_users_kernel_a_warning(level, columns):
    rng = np.random.default_rng(level)
    X = rng.normal(size=(150, columns))
    mean, model = level * np.exp(np.sin(2 * X[:, 0])), bk.KernelModel("poisson")
    assert all(check.passed for check in model.fit(X, rng.poisson(mean), method="map").checks)
    scattered = rng.poisson(mean * rng.gamma(2, 0.5, 150))
    assert model.fit(X, scattered, method="map").hyperparameters["dispersion"] == pytest.approx(
        0.5, rel=0.5
    )
    with pytest.warns(UserWarning) as caught:
        bk.KernelModel("poisson", kernel=bk.kernels.RBF(2.0)).fit(X, scattered, method="map")
    assert any("negative_binomial" in str(each.message) for each in caught)


def test_the_warning_gives_pearsons_ratio_as_a_plain_number():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=300), rng.poisson(500 * rng.gamma(2, 0.5, 300))
    model = bk.KernelModel("poisson", kernel=bk.kernels.RBF(100.0), sigma=0.01)
    with pytest.warns(UserWarning, match=r"vary \d{3} times") as caught:
        model.fit(x, y, method="map")
    ratio = int(str(caught[0].message).split("vary ")[1][:3])
    assert ratio == pytest.approx(y.var(ddof=1) / y.mean(), rel=0.01)


def test_rows_of_little_weight_do_not_make_counts_overdispersed():
    rng = np.random.default_rng(0)
    x, wild = rng.normal(size=300), np.arange(300) < 60
    y = rng.poisson(20 * np.where(wild, rng.gamma(2, 0.5, 300), 1))
    model = bk.KernelModel("poisson", kernel=bk.kernels.RBF(1.0), sigma=0.5)
    fit = model.fit(x, y, weights=np.where(wild, 1e-3, 1), method="map")
    assert all(check.passed for check in fit.checks)
    with pytest.warns(UserWarning, match="negative_binomial"):
        model.fit(x, y, method="map")


@pytest.mark.parametrize("method", ["map", "laplace"])
@pytest.mark.parametrize("rows", [3, 12, 100])
@pytest.mark.parametrize("family", ["normal", "natural_normal", "student_t", "gamma"])
def test_exact_or_few_rows_fit(family, rows, method):
    x = np.linspace(1, 2, rows)
    warnings.filterwarnings("ignore", "The (single mode|domain) check|At . row")
    fit = bk.KernelModel(family).fit(x, x, method=method, random_seed=0)
    assert fit.converged
    assert fit.predict([1.3], average=True).item() == pytest.approx(
        1.3, abs=0.25 if rows < 5 else 0.02
    )
