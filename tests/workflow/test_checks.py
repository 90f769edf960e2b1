import warnings
from dataclasses import replace
from functools import cache

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import preliz as pz
import pytest

import bayes_kfam as bk
from tests.contract.cases import CASES
from tests.workflow.examples import FAMILIES, data, fitted, methods, model

LIKELIHOODS = [family for family in FAMILIES if "laplace" in methods(family)]
CONSTANT_NOISE = bk.families.Normal(constant_noise=True)


def failed(check):
    return {each.name for each in check.checks if not each.passed}


def laplace(family, X, y=None):
    return bk.KernelModel(family).fit(X, y, method="laplace", random_seed=0)


def test_prior_draws_have_the_covariance_of_the_kernel():
    x, kernel = np.linspace(0, 3, 6), bk.kernels.Matern32(1.5)
    prior = bk.KernelModel("poisson", kernel=kernel, sigma=0.5, intercept=False, standardize=False)
    idata = prior.check_prior(x, np.ones(6), exposure=10, draws=4000, random_seed=0).idata
    theta = idata["prior"]["theta"].to_numpy()[0]
    np.testing.assert_allclose(np.cov(theta.T), 0.25 * kernel(x), atol=0.025)
    assert float(idata["prior_predictive"]["y"].mean()) == pytest.approx(10 * np.exp(0.125), 0.03)


def test_hyperparameters_are_drawn_from_their_priors():
    X, y = data("bernoulli", 10)
    prior = bk.KernelModel("bernoulli", sigma=pz.Gamma(4, 2))
    sigma = prior.check_prior(X, y, draws=1000, random_seed=0).idata["prior"]["sigma"]
    assert (float(sigma.mean()), float(sigma.std())) == pytest.approx((2, 1), abs=0.1)


def test_the_natural_normal_prior_is_truncated():
    check = bk.KernelModel("natural_normal").check_prior(*data("normal"), draws=100, random_seed=0)
    assert check.idata["prior"].sizes["draw"] == 100
    assert (check.idata["prior"]["theta"].sel(latent="theta2") < 0).all()


def test_a_prior_far_from_the_data_fails():
    narrow = bk.KernelModel("poisson", sigma=0.1, intercept=False)
    assert not narrow.check_prior(np.arange(30), np.full(30, 50), random_seed=0).passed


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", LIKELIHOODS)
def test_every_family_has_its_checks_and_their_plots(family):
    checks = [fitted(family, "mcmc").check_predictions()]
    if family != "gaussian_graphical":
        checks.append(model(family).check_prior(*data(family), draws=100, random_seed=0))
        assert checks[1].passed
    for check in checks:
        assert np.isfinite(check.table).all(axis=None)
        axes = check.plot()
        axes[0].figure.canvas.draw()  # fails if a name is read as mathematics
        assert axes[0].has_data()


def test_overdispersed_counts_fail_and_poisson_counts_pass():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 6, 200)
    rate = np.exp(2 + np.sin(x))
    assert laplace("poisson", x, rng.poisson(rate)).check_predictions().passed
    mixed = rng.poisson(rate * rng.gamma(3, 1 / 3, 200))
    own = bk.KernelModel("poisson", kernel=bk.kernels.RBF(1.0))
    assert "LOO-PIT" in failed(
        own.fit(x, mixed, method="laplace", random_seed=0).check_predictions()
    )
    assert laplace("poisson", x, mixed).check_predictions().passed  # the default gains row noise


def test_noise_that_varies_fails_only_the_model_that_holds_it_constant():
    rng = np.random.default_rng(2)
    x = rng.uniform(0, 1, 150)
    y = rng.normal(x, 0.2 + x)
    table = laplace(CONSTANT_NOISE, x, y).check_predictions().table
    assert table.at["variation in error size along x0", "tail probability"] < 0.01
    assert laplace("normal", x, y).check_predictions().passed


def test_a_missing_edge_fails():
    X, _ = data("gaussian_graphical", 200)
    assert laplace(bk.families.GaussianGraphical([(0, 1), (1, 2)]), X).check_predictions().passed
    assert not laplace(bk.families.GaussianGraphical([(0, 1)]), X).check_predictions().passed


def test_missing_transitions_fail():
    rng = np.random.default_rng(3)
    X = [rng.normal(size=length) for length in rng.integers(8, 16, 20)]
    y = [np.cumsum(rng.random(len(x)) < 0.1) % 2 for x in X]
    assert laplace("chain", X, y).check_predictions().passed
    assert not laplace(bk.families.Chain(transition_sd=0), X, y).check_predictions().passed


def test_a_fit_too_large_to_store_its_replicates_is_checked_all_the_same():
    fit = fitted("poisson", "laplace")
    large = replace(fit, idata=fit.idata.drop_nodes(["posterior_predictive", "log_likelihood"]))
    stored, computed = fit.check_predictions(), large.check_predictions()
    np.testing.assert_allclose(*(c.idata["log_likelihood"]["y"] for c in (stored, computed)))
    assert computed.table.at["mean", "median"] == pytest.approx(
        stored.table.at["mean", "median"], 0.03
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bernoulli", "poisson", "normal"])
def test_a_right_model_rarely_fails(family):
    failures = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 10, 120)
        y = {
            "bernoulli": rng.logistic(2 * np.sin(x)) > 0,
            "poisson": rng.poisson(np.exp(np.sin(x))),
            "normal": rng.normal(np.sin(x), 0.5),
        }[family]
        right = bk.KernelModel(CONSTANT_NOISE if family == "normal" else family)
        fit = right.fit(x, y, method="laplace", random_seed=seed)
        failures += not fit.check_predictions().passed
    print(f"{family}: {failures} of 100 failed")
    assert failures <= 8


@cache
def with_noise_prior(mu, sigma):
    prior = pz.LogNormal(mu, sigma)
    y = np.random.default_rng(0).normal(0, 1, 60)
    family = bk.families.Normal(constant_noise=True, noise=prior)
    regression = bk.KernelModel(family, kernel=bk.kernels.Linear(), sigma=1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bk.ConvergenceWarning)
        return regression.fit(np.arange(60), y, draws=500, chains=2, tune=100, random_seed=0)


def test_sensitivity_takes_arvizs_choices_of_variables():
    fit = with_noise_prior(-1, 0.1)
    whole = fit.prior_sensitivity()
    pd.testing.assert_frame_equal(
        fit.prior_sensitivity(var_names="noise"), whole.loc[["log noise"]]
    )
    assert len(fit.prior_sensitivity("predict", filter_vars="like")) == 5
    assert fit.prior_sensitivity(["theta"], coords={"obs": [3]}).index.str.contains("3").all()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        theirs = az.psense_summary(fit.idata, var_names=["intercept_mean", "noise"])
    for column in "prior", "likelihood":
        assert theirs.at["intercept_mean", column] == whole.at["intercept_mean", column]
    assert "conflict" in theirs.at["noise", "diagnosis"]


def test_sensitivity_tells_a_conflicting_prior_from_a_weak_one():
    weak, tight = (with_noise_prior(*p) for p in [(0, 2), (-1, 0.1)])
    assert weak.prior_sensitivity().at["log noise", "diagnosis"] == "✓"
    assert "conflict" in tight.prior_sensitivity().at["log noise", "diagnosis"]
    priors = weak.idata["log_prior"]
    assert set(priors) == {"noise", "intercept_mean"}  # and not the weights
    log_noise = np.log(weak.idata["posterior"]["noise"].to_numpy())
    np.testing.assert_allclose(priors["noise"], pz.Normal(0, 2).logpdf(log_noise))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["categorical", "point_process", "chain", "gaussian_graphical"])
def test_sensitivity_covers_families_with_their_own_structure(family):
    table = fitted(family, "mcmc").prior_sensitivity()
    assert (table[["prior", "likelihood"]].max() > 0).all()
    assert table.index[-1].startswith("prediction at row")


def test_a_ranking_says_which_scores_it_cannot_trust():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 60)
    y, line = rng.negative_binomial(2, 0.05, 60), bk.kernels.Linear()
    with pytest.warns(bk.CheckWarning, match="overdispersion"):
        fits = {
            family: bk.KernelModel(family, kernel=line).fit(x, y, method="laplace", random_seed=0)
            for family in ("poisson", "negative_binomial")
        }
    rough = bk.KernelModel("poisson", kernel=bk.kernels.RBF(0.01), sigma=1.0)
    fits["rough"] = rough.fit(x, y, method="laplace", random_seed=0)
    with pytest.warns(bk.CheckWarning, match="The rank of '(poisson|rough)'") as caught:
        cautions = bk.compare_models(fits)["caution"]
    assert len(caught) == 2
    assert "overdispersion" in cautions["poisson"]
    assert "Pareto k over 0.6" in cautions["rough"]
    assert cautions["negative_binomial"] == ""


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Estimated shape", "ignore:The rank")
def test_models_rank_as_arviz_ranks_their_idata():
    fits = {family: fitted(family, "mcmc") for family in ("normal", "natural_normal")}
    flat = bk.KernelModel(CONSTANT_NOISE, kernel=bk.kernels.RBF(1.0), sigma=0.001)
    fits["flat"] = flat.fit(*data("normal"), method="laplace", random_seed=0)
    ours = bk.compare_models(fits)
    theirs = az.compare({name: fit.idata for name, fit in fits.items()}, round_to="none")
    np.testing.assert_allclose(ours["elpd"], theirs["elpd"])
    assert ours.index[-1] == "flat"


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Estimated shape parameter")
@pytest.mark.parametrize("family", LIKELIHOODS)
def test_arviz_reads_idata_as_it_is(family):
    fit = fitted(family, "mcmc")
    assert az.loo(fit.idata).elpd == pytest.approx(fit.loo().elpd)
    first = {dim: [0, 1] for dim in ("obs", "site") if dim in fit.idata["posterior"].dims}
    assert np.isfinite(az.summary(fit.idata, "theta", coords=first, round_to="none")["r_hat"]).any()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Estimated shape parameter")
@pytest.mark.parametrize(
    ("family", "plot", "options"),
    [
        ("bernoulli", az.plot_ppc_pava, {}),
        ("poisson", az.plot_ppc_rootogram, {}),
        ("poisson", az.plot_trace_dist, {"var_names": "intercept"}),
        ("normal", az.plot_loo_pit, {}),
        ("normal", az.plot_lm, {}),
        ("natural_normal", az.plot_psense_dist, {"var_names": "theta", "coords": {"obs": [0]}}),
        ("normal", az.plot_ppc_dist, {"num_samples": 5}),
    ],
)
def test_arviz_plots_idata_as_it_is(family, plot, options):
    figure = plot(fitted(family, "mcmc").idata, **options).viz["figure"].item()
    assert figure.axes[0].has_data()


def test_steps_that_do_not_apply_say_why():
    graph = "gaussian_graphical"
    for step, message in [
        (fitted("hinge", "mcmc").check_predictions, "not a likelihood"),
        (lambda: model("hinge").check_prior(*data("hinge")), "not a likelihood"),
        (lambda: model(graph).check_prior(*data(graph)), "cannot be drawn from"),
        (fitted("poisson", "map").check_predictions, "no draws"),
        (fitted("poisson", "laplace").prior_sensitivity, "method='mcmc'"),
        (fitted("density", "mcmc").prior_sensitivity, "no prior to scale"),
        (lambda: bk.compare_models([fitted("poisson", "mcmc")] * 2), "dict"),
        (
            lambda: bk.compare_models({f: fitted(f, "mcmc") for f in ("poisson", "normal")}),
            "different observations",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            step()


@pytest.mark.parametrize("name", ["bernoulli", "poisson", "normal", "density"])
def test_a_check_with_one_panel_draws_in_the_axes_given(name):
    model, X, y = CASES[name]()
    check = model.fit(X, y, method="laplace", random_seed=0).check_predictions()
    figure, (left, right) = plt.subplots(1, 2)
    before = plt.get_fignums()
    assert check.plot(ax=right).tolist() == [right]
    assert right.has_data() and not left.has_data() and plt.get_fignums() == before
    plt.close(figure)
