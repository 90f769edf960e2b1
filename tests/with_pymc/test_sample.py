"""`bk.gp.Latent`, `bk.sample` and `extend`, against exact posteriors and plain PyMC."""

import _thread
import time

import arviz as az
import numpy as np
import pandas as pd
import preliz as pz
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import stats
from sklearn.gaussian_process import kernels as sk

import bayes_kfam as bk
from bayes_kfam._util.tensors import OfData
from tests.contract.cases import CASES
from tests.core.test_samplers import assert_has_mean, assert_same_posterior

RBF = bk.kernels.RBF
QUIET = {"random_seed": 0, "progressbar": False}


@pytest.fixture
def interpreted():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


@pytest.mark.long
def test_two_terms_and_a_noise_level_have_the_exact_posterior():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"x": rng.uniform(-2, 2, 30), "site": rng.choice(list("pqrs"), 30)})
    y = 300 + np.sin(2 * table["x"]) + 0.5 * (table["site"] == "q") + rng.normal(0, 0.3, 30)
    new = pd.DataFrame({"x": [0.0, 2.5, 9.0]})
    with pm.Model():
        curve = bk.gp.Latent(RBF(pm.Gamma("ell", 3, 3)), sigma=1.0)
        sites = bk.gp.Latent(bk.kernels.Group(), sigma=0.5)
        f = curve.prior("f", table[["x"]], dims="row") + sites.prior("g", table[["site"]])
        pm.Normal("y", pm.Normal("b", 301, 2) + f, pm.Uniform("noise", 0.1, 0.8), observed=y)
        idata = bk.sample(**QUIET)
        curve.conditional("f_new", new)
        drawn = pm.sample_posterior_predictive(idata, var_names=["f_new"], **QUIET)
    assert idata.attrs["converged"] and "hyper_acceptance_rate" in idata["sample_stats"]
    assert idata["posterior"]["f"].dims == ("chain", "draw", "row")

    x, site = table[["x"]].to_numpy(), table["site"].to_numpy()
    rows = []
    for length in np.linspace(0.02, 3, 70):
        cross = sk.RBF(length)(new, x)
        for noise in np.linspace(0.105, 0.795, 70):
            gram = sk.RBF(length)(x) + 0.25 * (site[:, None] == site) + 4 + noise**2 * np.eye(30)
            solved = np.linalg.solve(gram, np.column_stack([y - 301, cross.T]))
            log_mass = -((y - 301) @ solved[:, 0] + np.linalg.slogdet(gram)[1]) / 2
            mean, variance = cross @ solved[:, 0], 1 - np.diagonal(cross @ solved[:, 1:])
            mass = np.exp(log_mass) * stats.gamma.pdf(3 * length, 3)
            rows.append(
                [mass, length, noise, 301 + 4 * solved[:, 0].sum(), *mean, *variance + mean**2]
            )
    mass, *columns = np.transpose(rows)
    f_new = drawn["posterior_predictive"]["f_new"].to_numpy().transpose(2, 0, 1)
    draws = [*(idata["posterior"][name] for name in ("ell", "noise", "b")), *f_new, *f_new**2]
    for ours, exact in zip(draws, columns, strict=True):
        assert_has_mean(ours, np.average(exact, weights=mass))


def censored_weibull(f, rng, x):
    times = rng.weibull(1.5, len(x)) * np.exp(np.sin(2 * x))
    law = pm.Weibull.dist(pm.LogNormal("own", 0, 0.5), pm.math.exp(f))
    pm.Censored("y", law, lower=None, upper=2.0, observed=np.minimum(times, 2.0))


def beta_regression(f, rng, x):
    share, size = 1 / (1 + np.exp(-np.sin(2 * x))), pm.LogNormal("own", 2, 0.5)
    y = rng.beta(8 * share, 8 * (1 - share))
    pm.Beta("y", mu=pm.math.sigmoid(f), nu=size, observed=y)


@pytest.mark.parametrize(
    "likelihood",
    [
        pytest.param(censored_weibull, marks=pytest.mark.calibration),
        pytest.param(beta_regression, marks=pytest.mark.slow),
    ],
)
def test_it_agrees_with_pymcs_latent_gp(likelihood):
    X, new, trees = np.random.default_rng(0).uniform(-2, 2, (25, 1)), [[0.1], [2.6], [8.0]], []
    for ours in True, False:
        with pm.Model():
            ell, sigma = pm.LogNormal("ell", 0, 0.5), pm.LogNormal("sigma", 0, 0.5)
            gp = bk.gp.Latent(bk.kernels.Matern52(ell), sigma=sigma)
            gp = gp if ours else pm.gp.Latent(cov_func=sigma**2 * pm.gp.cov.Matern52(1, ell))
            likelihood(gp.prior("f", X), np.random.default_rng(1), X[:, 0])
            options = (
                {} if ours else {"draws": 2000, "chains": 2, "cores": 1, "target_accept": 0.95}
            )
            idata = (bk.sample if ours else pm.sample)(**options, **QUIET)
            gp.conditional("f_new", np.array(new))
            drawn = pm.sample_posterior_predictive(idata, var_names=["f_new"], **QUIET)
        both = xr.merge(
            [idata["posterior"].to_dataset(), drawn["posterior_predictive"].to_dataset()]
        )
        trees.append(xr.DataTree.from_dict({"posterior": both}))
    assert_same_posterior(*trees, ["ell", "sigma", "own", "f", "f_new"])


@pytest.mark.usefixtures("interpreted")
def test_priors_of_every_kind_give_the_kernels_covariance():
    X = np.random.default_rng(0).normal(size=(6, 2))
    with pm.Model() as model:
        data = pm.Data("X", X)
        kernel = pm.HalfNormal("share") * RBF(pz.Gamma(9, 9), per_column=True) + RBF(2.0)
        bk.gp.Latent(kernel, sigma=pz.LogNormal(0, 1)).prior("f", data)
    assert model.coords["f_lengthscale_column"] == ("x0", "x1")
    fixed = pm.do(model, {"share": 0.5, "f_lengthscale": [0.8, 1.3], "f_sigma": 2.0})
    for rows in X, X[:4] + 0.7:
        pm.set_data({"X": rows}, model=fixed)
        expected = 4 * (0.5 * sk.RBF([0.8, 1.3])(rows) + sk.RBF(2.0)(rows))
        draws = pm.draw(fixed["f"], 1200, random_seed=0)
        np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.8)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
def test_a_coarse_basis_is_reported():
    x = np.linspace(0, 10, 60)
    with pm.Model():
        gp = bk.gp.Latent(RBF(pm.LogNormal("ell", -0.7, 0.2)), sigma=1.0, max_rank=8)
        pm.Normal("y", gp.prior("f", x), 0.5, observed=np.sin(3 * x))
        with pytest.warns(UserWarning, match="basis check failed: for f_weights, rank 8"):
            idata = bk.sample(30, tune=30, chains=2, **QUIET)
        with pytest.warns(UserWarning, match="raise `max_rank`"):
            assert not gp.check(idata).passed
        gp.conditional("f_new", [1.0])
        with pytest.warns(UserWarning, match="length scales drawn"):
            pm.sample_posterior_predictive(idata, var_names=["f_new"], **QUIET)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore:The basis")
@pytest.mark.long
def test_a_model_that_our_sampler_does_not_suit_goes_to_pymc_and_is_checked():
    with pm.Model():
        f = bk.gp.Latent(RBF(1.0), sigma=1.0).prior("f", [0.0, 1.0])
        pm.Normal("y", f + 5 * pm.Bernoulli("k", 0.5), 1, observed=[0.0, 0.1])
        with pytest.warns(bk.ConvergenceWarning, match="ESS"):
            idata = bk.sample(20, tune=20, chains=2, cores=1, **QUIET)
    assert not idata.attrs["converged"]
    assert "tree_depth" in idata["sample_stats"]


def test_bad_input_is_refused():
    with pm.Model(coords={"row": range(3)}):
        gp = bk.gp.Latent()
        with pytest.raises(ValueError, match="Call `prior` first"):
            gp.conditional("f", [1.0])
        with pytest.raises(ValueError, match="X must be data"):
            gp.prior("f", pm.Normal("x", shape=(4, 1)))
        with pytest.raises(ValueError, match="length 3, but there are 2 rows"):
            gp.prior("g", [1.0, 2.0], dims="row")
        with pytest.raises(ValueError, match="lengthscale must be positive"):
            bk.gp.Latent(RBF(pm.Normal("signed"))).prior("h", [1.0, 2.0])


def pull_down(model):
    level = pm.Normal("level", -1, 0.2)
    pm.Potential("pull", -2 * (model["theta"].mean() - level) ** 2)


@pytest.mark.long
def test_an_extension_gives_the_reweighted_posterior_and_a_whole_fit(tmp_path):
    model, X, y = CASES["bernoulli"]()
    fit, plain = model.fit(X, y, extend=pull_down, **QUIET), model.fit(X, y, draws=4000, **QUIET)
    mean = plain.idata["posterior"]["theta"].mean("obs")
    weights = stats.norm.pdf(mean, -1, np.hypot(0.5, 0.2))
    for name in "theta", "sigma":
        ours, theirs = (
            each.idata["posterior"][name].to_numpy().reshape(4, -1, 24 if name == "theta" else 1)
            for each in (fit, plain)
        )
        expected = np.average(theirs.mean(-1), weights=weights)
        assert ours.mean() == pytest.approx(expected, abs=0.12 * ours.mean(-1).std())
    assert fit.idata["posterior"]["theta"].mean() < mean.mean() - 0.5 * mean.std()
    assert fit.converged and fit.log_evidence is None
    np.testing.assert_allclose(
        fit.idata["point_estimate"]["theta"], fit.theta(X).mean(("chain", "draw")), atol=0.1
    )
    fit.save(tmp_path / "fit.nc")
    loaded = bk.load(tmp_path / "fit.nc")
    xr.testing.assert_allclose(loaded.predict(X[:3]), fit.predict(X[:3]))
    assert "level" in loaded.summary().index and "map" not in loaded.summary()
    assert "level, pull" in loaded._repr_html_()
    assert "pull" in fit.build().named_vars
    with pytest.raises(ValueError, match="Pass that function"):
        loaded.build()


@pytest.mark.long
def test_an_extension_that_shortens_the_length_scale_gets_the_exact_posterior():
    x = np.linspace(0, 1, 70)
    y, extra = np.random.default_rng(0).normal(size=(2, 70))
    prior = pz.LogNormal(np.log(0.3), 0.5)
    family = bk.families.Normal(constant_noise=True, noise=1.0)
    settings = {"sigma": 1.0, "intercept": False, "standardize": False}
    model = bk.KernelModel(family, kernel=RBF(prior), **settings)
    fit = model.fit(
        x, y, extend=lambda m: pm.Normal("extra", m["theta"][:, 0], 0.3, observed=extra), **QUIET
    )
    # The two observations of each θ amount to their precision-weighted mean.
    noise, lengths = 1 / (1 + 0.3**-2), np.geomspace(0.004, 0.1, 80)
    logs = [
        stats.multivariate_normal.logpdf(
            (y + extra / 0.3**2) * noise, cov=RBF(length)(x) + noise * np.eye(70)
        )
        + prior.logpdf(length)
        + np.log(length)
        for length in lengths
    ]
    expected = np.average(np.log(lengths), weights=np.exp(logs - np.max(logs)))
    drawn = np.log(fit.idata["posterior"]["lengthscale_mean"].to_numpy())
    assert drawn.mean() == pytest.approx(expected, abs=0.15 * drawn.std())
    assert all(check.passed for check in fit.checks if check.name == "basis")
    assert (
        fit.idata["posterior"]["weights_mean"][0, 0].size
        > model.build(x, y)["weights_mean"].eval().size
    )


@pytest.mark.long
def test_workers_give_a_users_model_the_same_draws():
    model, X, y = CASES["poisson"]()
    with model.build(X, y):
        one, two = (bk.sample(cores=cores, **QUIET) for cores in (1, 2))
    xr.testing.assert_equal(one["posterior"].to_dataset(), two["posterior"].to_dataset())


@pytest.mark.slow
def test_an_extension_agrees_with_pm_sample():
    model, X, y = CASES["poisson"]()
    fit = model.fit(X, y, extend=pull_down, **QUIET)
    with model.build(X, y) as built:
        pull_down(built)
        # With longer steps NUTS sticks where σ is large, and is too rough a reference.
        plain = pm.sample(4000, chains=2, cores=1, target_accept=0.99, **QUIET)
    assert_same_posterior(fit.idata, plain, ["lengthscale", "sigma", "level", "theta"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "map", "extend": pull_down}, "needs method='mcmc'"),
        ({"method": "laplace", "extend": pull_down}, "needs method='mcmc'"),
        ({"extend": lambda model: pm.do(model, {"sigma": 1.0})}, "may only add"),
        ({"extend": lambda _: pm.set_data({"y_observed": np.zeros(24, int)})}, "may only add"),
    ],
)
def test_nothing_that_an_extension_does_is_ignored(options, message):
    model, X, y = CASES["bernoulli"]()
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, **options)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
def test_a_conditional_declared_before_sampling_takes_more_rows():
    far = 50 + 0.6 * np.arange(130.0)[:, None]
    with pm.Model():
        gp = bk.gp.Latent(RBF(1.0), sigma=2.0)
        pm.Normal("y", gp.prior("f", [0.0, 1.0]), 1, observed=[0.0, 0.1])
        gp.conditional("f_new", pm.Data("new", [[0.5]]))
        idata = bk.sample(150, tune=30, chains=2, **QUIET)
        pm.set_data({"new": far})
        drawn = pm.sample_posterior_predictive(idata, var_names=["f_new"], **QUIET)
    f = drawn["posterior_predictive"]["f_new"].to_numpy().reshape(300, 130)
    assert f.std() == pytest.approx(2, rel=0.05)
    assert np.mean(f[:, 1:] * f[:, :-1]) / 4 == pytest.approx(np.exp(-0.18), abs=0.07)


@pytest.mark.parametrize("value", [0, 1.5, "high"])
def test_target_accept_is_checked(value):
    with pm.Model(), pytest.raises(ValueError, match="target_accept must be a number between"):
        bk.sample(target_accept=value)


def brief_extension(extend, **options):
    x = np.linspace(0, 1, 12)
    model = bk.KernelModel("poisson", kernel=RBF(1.0), sigma=1.0)
    options = {"draws": 20, "tune": 20, "chains": 2} | options | QUIET
    return model.fit(x, np.arange(12) % 4, extend=extend, **options)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
@pytest.mark.parametrize(
    "extend",
    [
        lambda model: pm.Potential("pull", -(model["theta"].mean() ** 2)),
        lambda model: pm.Normal("seen", model["theta"][0], observed=0.3),
        lambda model: None,
    ],
)
def test_an_extension_need_add_no_variable(extend):
    fit = brief_extension(extend)
    assert list(fit.summary().index) == ["intercept"]
    assert "extended with" in fit._repr_html_()


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
def test_an_extension_does_not_depend_on_arvizs_index_origin():
    plain = brief_extension(pull_down)
    with az.rc_context({"data.index_origin": 1}):
        shifted = brief_extension(pull_down)
    for group in plain.idata.children:
        xr.testing.assert_equal(shifted.idata[group].to_dataset(), plain.idata[group].to_dataset())


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
def test_an_extension_saves_with_coordinates_of_any_kind(tmp_path):
    days = pd.date_range("2024-03-30", periods=3, tz="Europe/Berlin")
    coords = {
        "zoned": days,
        "date": days.date,
        "month": pd.period_range("2024-01", periods=3, freq="M"),
        "text": list("abc"),
    }

    def extend(model):
        model.add_coords(coords)
        for dim in coords:
            pm.Normal(f"by_{dim}", pm.Data(f"at_{dim}", np.zeros(3), dims=dim), dims=dim)

    fit = brief_extension(extend)
    fit.save(tmp_path / "fit.nc")
    loaded = bk.load(tmp_path / "fit.nc")
    for dim, labels in coords.items():
        for group in "posterior", "constant_data":
            assert list(map(str, loaded.idata[group].indexes[dim])) == list(map(str, labels))
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())


@pytest.mark.parametrize("mode", ["FAST_COMPILE", pytest.param("NUMBA", marks=pytest.mark.slow)])
@pytest.mark.long
def test_ctrl_c_stops_nuts_after_one_chain_has_finished(mode):
    """PyMC runs its own NUTS in the first mode, and nutpie in the second."""
    calls = []

    def interrupt(value):
        """Runs once for each draw, of which a chain has 60 with its warm-up."""
        calls.append(None)
        if len(calls) == 110:
            _thread.interrupt_main()
        time.sleep(0.05 * (len(calls) >= 110))  # so that the chains cannot end before it is seen
        return value

    def extend(model):
        pm.Deterministic("seen", OfData(interrupt)(model["theta"]))

    with pytensor.config.change_flags(mode=mode), pytest.raises(KeyboardInterrupt):
        brief_extension(extend, sampler="nuts", chains=8)
    assert len(calls) < 180


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore::UserWarning")  # the chains are short
def test_the_draws_have_their_log_likelihood_and_a_report(tmp_path):
    y = np.sin(np.arange(12.0))
    with pm.Model():
        f = bk.gp.Latent(RBF(3.0), sigma=0.5).prior("f", np.arange(12.0))
        pm.Normal("y", pm.Normal("level") + f, 1, observed=y)
        idata = bk.sample(60, tune=30, chains=2, **QUIET)
    mean = (idata["posterior"]["f"] + idata["posterior"]["level"]).to_numpy()
    np.testing.assert_allclose(idata["log_likelihood"]["y"], stats.norm.logpdf(y, mean))
    page = bk.report(idata, tmp_path / "page.html").read_text()
    assert "level" in page and "Leave-one-out" in page and -20 < az.loo(idata).elpd < -12
