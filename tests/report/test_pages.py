from dataclasses import replace
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.dates import num2date

import bayes_kfam as bk
from bayes_kfam.checks import Check
from tests.workflow.examples import FAMILIES, LABELS, RESPONSE, SECOND, data, fitted, methods, model


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("family", "method"), [(f, m) for f in FAMILIES for m in methods(f)])
def test_every_fit_has_a_plot_and_a_report_in_which_names_stay_text(family, method, tmp_path):
    fit = fitted(family, method)
    page = Parsed(bk.report(fit, tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not plt.get_fignums()
    for parsed in page, Parsed(fit._repr_html_()):
        assert not {"script", "b"} & {tag for tag, _ in parsed.tags}
        assert (LABELS[0] if family == "gaussian_graphical" else SECOND) in parsed.text
        assert all(check.name in parsed.text for check in fit.checks)
    images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(images) >= (3 if method == "mcmc" else 1)
    assert all(source.startswith("data:image/png") for source in images)
    assert f"Random seed {fit.random_seed}." in page.text

    _, ax = plt.subplots()
    assert fit.plot(ax=ax) is ax
    assert ax.has_data()


def test_the_finding_comes_first_and_holds_the_fit_s_own_figures():
    fit, (X, y) = fitted("bernoulli", "map"), data("bernoulli")
    text = Parsed(fit._repr_html_()).text.strip()
    assert f"gets {RESPONSE} right for {np.mean(fit.classify(X) == y):.0%}" in text.splitlines()[0]


def test_a_failed_fit_leads_with_its_failure():
    fit = replace(fitted("bernoulli", "map"), checks=(Check("optimiser", False, "stuck"),))
    text = Parsed(fit._repr_html_()).text.strip()
    assert "NOT converged" in text.splitlines()[0]
    assert "WARNING" in text


def test_axes_are_in_the_data_s_units_and_names():
    ax = fitted("normal", "map").plot()
    X, y = data("normal")
    np.testing.assert_allclose(ax.collections[0].get_offsets(), np.c_[X, y])
    assert (ax.get_xlabel(), ax.get_ylabel()) == tuple(
        n.replace("$", r"\$") for n in (SECOND, RESPONSE)
    )


def test_the_default_column_is_the_one_that_matters():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(80, 3)), columns=["a", "b", "c"])
    fit = bk.KernelModel("poisson").fit(X, rng.poisson(np.exp(1 + X["c"])), method="map")
    assert fit.plot().get_xlabel() == "c (other columns at typical values)"
    assert fit.plot("a").get_xlabel().startswith("a ")


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
@pytest.mark.parametrize("family", ["poisson", "point_process", "density"])
def test_times_are_drawn_as_dates(family, zone):
    times = pd.Series(pd.date_range("2021-01-01", periods=60, freq="5D", tz=zone), name="day")
    counts = np.arange(60) % 4 if family == "poisson" else None
    dated = bk.KernelModel(family, kernel=bk.kernels.RBF(1.0), sigma=1.0)
    fit = dated.fit(times, counts, method="laplace", draws=50, random_seed=0)
    ax = fit.plot()
    assert num2date(np.mean(ax.get_xlim())).strftime("%Y-%m") == "2021-05"
    assert ax.get_xlabel() == ("day (UTC)" if zone else "day")
    if counts is None:
        labels = [label.get_text() for label in fit.check_predictions().plot()[0].get_xticklabels()]
        assert {"May", "Jul"} & set(labels)


@pytest.mark.filterwarnings("error", "ignore::bayes_kfam.ConvergenceWarning")
@pytest.mark.parametrize(("draws", "chains"), [(4, 2), (100, 1)])
def test_short_chains_on_all_zero_counts_still_get_a_report(draws, chains, tmp_path):
    options = {"draws": draws, "chains": chains, "tune": 20, "random_seed": 0}
    fit = model("poisson").fit(np.arange(20), np.zeros(20), **options)
    assert "NOT converged" in bk.report(fit, tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_report_needs_a_result(tmp_path):
    with pytest.raises(ValueError, match="needs a result"):
        bk.report(bk.KernelModel("normal"), tmp_path / "report.html")
    assert not list(tmp_path.iterdir())
