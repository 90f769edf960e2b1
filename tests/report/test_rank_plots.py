"""The rank plots' p-values tell chains that disagree from chains that are only autocorrelated."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from matplotlib.text import Text

from bayes_kfam.plots.diagnostics import diagnostic_figures
from tests.benchmarks.change_scenarios import arma


def shown_p_values(chains):
    names = [f"v{i}" for i in range(len(chains))]
    posterior = xr.Dataset({n: (("chain", "draw"), c) for n, c in zip(names, chains, strict=True)})
    _, draw = diagnostic_figures(xr.DataTree.from_dict({"posterior": posterior}), names)[1]
    figure = draw()
    text = " ".join(each.get_text() for each in figure.findobj(Text))
    plt.close(figure)
    return np.array(re.findall(r"p=([\d.]+)", text), dtype=float)


def stationary_chains():
    """Six variables in four AR(1) chains, with unit variance and a correlation of 0.8."""
    rng = np.random.default_rng(0)
    return np.array([[arma(rng, 1000, [0.8]) for _ in range(4)] for _ in range(6)])


def test_autocorrelation_alone_is_not_flagged():
    p_values = shown_p_values(stationary_chains())
    assert len(p_values) == 6
    assert (p_values < 0.01).sum() <= 1


@pytest.mark.parametrize("shift", [1, 10])
def test_a_chain_that_sits_apart_is_flagged(shift):
    chains = stationary_chains()
    chains[:, 0] += shift
    assert (shown_p_values(chains) < 0.01).sum() == 6


def test_frozen_chains_are_flagged():
    assert shown_p_values([np.repeat(np.arange(4.0)[:, None], 200, axis=1)]) < 0.01
