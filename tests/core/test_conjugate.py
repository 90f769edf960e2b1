import numpy as np
import pytest
from scipy import integrate, special, stats

import bayes_kfam as bk
from tests.own import WaitingTime

pytestmark = pytest.mark.filterwarnings("error")


class OwnPoisson(bk.families.ExponentialFamily):
    def statistic(self, y):
        return y[:, None]

    def log_partition(self, theta, xp):
        return xp.exp(theta[..., 0])

    def moments(self, theta):
        return np.exp(theta), np.exp(theta)[..., None]

    def log_base(self, y):
        return -special.gammaln(y + 1)

    def sample(self, theta, rng):
        return rng.poisson(np.exp(theta[..., 0]))


class OwnNormal(bk.families.ExponentialFamily):
    statistic = bk.families.NaturalNormal.statistic
    log_partition = bk.families.NaturalNormal.log_partition
    moments = bk.families.NaturalNormal.moments


def student(prior):
    (mean, variance), m = prior.mean, prior.count
    return stats.t(m + 3, mean, np.sqrt(variance * (m + 1) / (m + 3)))


def negative_binomial(prior, exposure=1):
    return stats.nbinom(prior.count * prior.mean, prior.count / (prior.count + exposure))


def beta_binomial(prior, trials=1):
    return stats.betabinom(trials, prior.count * prior.mean, prior.count * (1 - prior.mean))


def lomax(prior):
    return stats.lomax(prior.count + 1, scale=prior.count * prior.mean)


#: A prior, observations, SciPy's predictive distribution and the accuracy.
CASES = {
    "bernoulli": (lambda: bk.Conjugate("bernoulli", 0.3, 4), [1, 0, 1, 1], beta_binomial, 1e-10),
    "poisson": (lambda: bk.Conjugate("poisson", 3, 5), [0, 7, 2, 4], negative_binomial, 1e-10),
    "normal": (lambda: bk.Conjugate("normal", (1e6, 4), 3), 1e6 + np.arange(4.0), student, 1e-8),
    "own": (lambda: bk.Conjugate(OwnPoisson(), 3, 5), [0, 7, 2, 4], negative_binomial, 1e-7),
    "weak": (lambda: bk.Conjugate(OwnPoisson(), 0.2, 0.1), [0, 0, 1, 90], negative_binomial, 1e-6),
    "large": (lambda: bk.Conjugate(OwnPoisson(), 1e5, 2), [99800, 100300], negative_binomial, 1e-6),
    "bounded": (lambda: bk.Conjugate(WaitingTime(), 200, 0.5), [50, 900, 3], lomax, 1e-7),
}


@pytest.mark.parametrize("name", CASES)
def test_the_evidence_is_the_product_of_scipys_predictive_laws(name):
    make, y, distribution, accuracy = CASES[name]
    prior, total = make(), 0.0
    for value in y:
        now = distribution(prior)
        total += now.logpmf(value) if hasattr(now, "pmf") else now.logpdf(value)
        prior = prior.update([value])
    assert make().log_evidence(y) == pytest.approx(total, abs=accuracy)
    at_once = make().update(y)
    assert at_once.count == pytest.approx(make().count + len(y))
    np.testing.assert_allclose(at_once.mean, prior.mean, rtol=1e-9)
    expected = (make().count * np.ravel(make().mean)[0] + np.sum(y)) / at_once.count
    assert np.ravel(at_once.mean)[0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_draws_follow_the_predictive_distribution(name):
    make, _, distribution, _ = CASES[name]
    draws = np.sort(make().sample(20_000, random_seed=0))
    shares = draws.searchsorted(draws[::200], "right") / len(draws)
    np.testing.assert_allclose(shares, distribution(make()).cdf(draws[::200]), atol=0.015)


def test_two_statistics_by_quadrature_match_the_normal_gamma_distribution():
    y, own = [0.3, 2.5, -1.0], bk.Conjugate(OwnNormal(), (1.0, 5.0), 3)
    assert own.log_evidence(y) == pytest.approx(
        bk.Conjugate("normal", (1, 4), 3).log_evidence(y), abs=1e-6
    )


def test_exposure_and_trials_count():
    rate, share = bk.Conjugate("poisson", 3, 5), bk.Conjugate("binomial", 0.3, 4)
    assert rate.log_evidence([9], exposure=2.5) == pytest.approx(
        negative_binomial(rate, 2.5).logpmf(9)
    )
    assert share.log_evidence([9], trials=20) == pytest.approx(beta_binomial(share, 20).logpmf(9))
    assert share.update([9, 1], trials=[20, 6]).mean == pytest.approx(11.2 / 30)


def test_classes_are_matched_by_label():
    prior, y = bk.Conjugate("categorical", {"z": 0.5, "a": 0.2, "k": 0.3}, 10), list("aazka")
    expected = stats.dirichlet_multinomial([5, 2, 3], 5).logpmf([1, 3, 1]) - np.log(20)
    assert prior.log_evidence(y) == pytest.approx(expected, abs=1e-10)
    assert prior.update(y).mean.to_dict() == pytest.approx({"z": 0.4, "a": 1 / 3, "k": 4 / 15})
    assert np.mean(prior.sample(10_000, random_seed=0) == "k") == pytest.approx(0.3, abs=0.015)


@pytest.mark.parametrize(
    ("family", "mean"),
    [
        *[("bernoulli", 1.0), ("poisson", 0), ("categorical", [0.5, 0.6]), ("normal", (0, -1))],
        *[("normal", 3.0), (OwnPoisson(), -1.0), (OwnPoisson(), 0.0), (WaitingTime(), -2.0)],
        (OwnNormal(), (2.0, 3.0)),
    ],
)
def test_a_mean_outside_the_range_is_refused(family, mean):
    with pytest.raises(ValueError, match=r"mean must be|outside the range"):
        bk.Conjugate(family, mean, 2)


def test_impossible_data_and_unsuited_families_are_refused():
    with pytest.raises(ValueError, match="above 1"):
        bk.Conjugate("bernoulli", 0.5, 2).update([0, 2])
    with pytest.raises(ValueError, match="cannot produce"):
        bk.Conjugate(WaitingTime(), 1, 2).update([-1.0])
    with pytest.raises(ValueError, match="no prior for the bernoulli"):
        bk.KernelModel("bernoulli", intercept=bk.Conjugate("poisson", 1, 1)).fit(
            range(4), [0, 1] * 2
        )


@pytest.mark.parametrize(
    ("family", "mean", "y"),
    [
        ("poisson", 3.0, [0, 1, 0, 0]),
        ("bernoulli", 0.8, [0, 0, 0, 1, 1]),
        ("binomial", 0.8, [0, 0, 0, 1]),
        ("categorical", {"c": 0.6, "a": 0.3, "b": 0.1}, list("aabbbcc")),
        ("natural_normal", (10.0, 4.0), [14.0, 9.0, 17.0, 12.0, 13.0]),
        (WaitingTime(), 2.0, [5.0, 1.0, 9.0, 4.0]),
    ],
)
@pytest.mark.long
def test_as_an_intercept_with_no_kernel_to_speak_of_it_updates_exactly(family, mean, y, tmp_path):
    prior, x = bk.Conjugate(family, mean, 3), np.arange(len(y))
    model = bk.KernelModel(family, kernel=bk.kernels.RBF(1.0), sigma=1e-6, intercept=prior)
    fit, after = model.fit(x, y, random_seed=0), prior.update(y).mean
    expected = after.sort_index() if family == "categorical" else np.ravel(after)[0]
    predicted = fit.predict([0], average=True)[0]
    np.testing.assert_allclose(
        predicted[1] if family == "bernoulli" else predicted, expected, rtol=0.05
    )
    assert fit.log_evidence == pytest.approx(prior.log_evidence(y), abs=0.4)
    fit.save(tmp_path / "fit.nc")
    assert repr(prior) in bk.load(tmp_path / "fit.nc")._repr_page_().tables[-1][1].to_numpy()


def test_the_pymc_model_and_the_prior_check_have_the_gamma_distribution():
    prior, x, y = bk.Conjugate("poisson", 3, 0.5), np.arange(6), [1, 4, 2, 2, 5, 3]
    model = bk.KernelModel("poisson", kernel=bk.kernels.RBF(1.0), sigma=0.3, intercept=prior)
    built = model.build(x, y)
    logp = built.compile_logp([built["intercept"]], mode="FAST_COMPILE")
    below = integrate.quad(
        lambda b: np.exp(logp(built.initial_point() | {"intercept": np.array(b)})), -30, 1
    )[0]
    distribution = stats.gamma(1.5, scale=2)
    assert below == pytest.approx(distribution.cdf(np.e), abs=1e-6)
    draws = model.check_prior(x, y, random_seed=0).idata["prior"]["intercept"].to_numpy()
    assert stats.kstest(np.exp(draws.ravel()), distribution.cdf).pvalue > 0.01
