"""Clique kernels, and the conditional independences that they build in."""

from itertools import product

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import bayes_kfam as bk
from bayes_kfam.kernels import RBF, Cliques, Linear
from tests.structure.cases import CYCLE, cycle_sample, hidden_markov

PATH = [("a", "b"), ("b", "c")]


@pytest.mark.parametrize(
    ("graph", "cliques"),
    [
        (CYCLE, ["ab", "bc", "cd", "ad"]),
        ([*CYCLE, ("c", "a"), ("a", "c")], ["abc", "acd"]),
        (nx.Graph([("b", "a")]), ["ab", "c", "d"]),
        (np.array([[0, 3]]), ["ad", "b", "c"]),
        ([], ["a", "b", "c", "d"]),
        (nx.complete_graph(4), ["abcd"]),
    ],
)
def test_it_is_the_sum_over_the_maximal_cliques(graph, cliques):
    X, each = cycle_sample(6, 0) / 10, RBF(2.0) + 0.5 * Linear()
    expected = sum(each(X[list(clique)]) for clique in cliques)
    np.testing.assert_allclose(Cliques(graph, kernel=each)(X), expected)
    combined = 2 * Cliques(graph, kernel=each) + Linear()
    np.testing.assert_allclose(combined(X), 2 * expected + Linear()(X))


def test_numbers_name_the_columns_of_a_frame_that_has_them_as_labels():
    X = pd.DataFrame(np.random.default_rng(0).random((4, 3)), columns=[2, 0, 1])
    expected = RBF(1.0)(X[[0, 1]]) + RBF(1.0)(X[[2]])
    np.testing.assert_allclose(Cliques([(0, 1)], kernel=RBF(1.0))(X), expected)


def dependence(fit, first, second, given):
    """How far the density on a grid is from a product in two columns, given the third."""
    grid = pd.DataFrame(
        product(np.linspace(-1.5, 1.5, 5), repeat=3), columns=[given, first, second]
    )
    p = fit.predict(grid).to_numpy().reshape(5, 5, 5)
    p /= p.sum(axis=(1, 2), keepdims=True)
    return np.abs(p - p.sum(axis=1, keepdims=True) * p.sum(axis=2, keepdims=True)).max()


def test_a_density_has_the_graphs_conditional_independence_even_if_the_data_does_not():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(0, 0.7, (200, 3)) + rng.normal(0, 0.7, (200, 1)), columns=[*"abc"])
    markov, free = (
        bk.KernelModel("density", kernel=kernel, sigma=1.0).fit(X, method="map")
        for kernel in (Cliques(PATH, kernel=RBF(2.0)), RBF(2.0))
    )
    assert dependence(markov, "a", "c", given="b") < 1e-9
    assert dependence(markov, "a", "b", given="c") > 0.005
    assert dependence(free, "a", "c", given="b") > 0.005


@pytest.mark.filterwarnings("ignore:The .* check failed")
@pytest.mark.parametrize(
    "family", ["categorical", "hinge", "normal", "natural_normal", "poisson", "one_class"]
)
def test_with_any_family_the_latents_add_over_the_cliques(family):
    X = cycle_sample(30, 0)[["a", "b", "c"]]
    y = None if family == "one_class" else np.digitize(X["a"] * (X["c"] + 5), [-0.02, 0.02])
    model = bk.KernelModel(family, kernel=Cliques(PATH, kernel=RBF(2.0)), sigma=0.3)
    corners = pd.DataFrame(product([-0.5, 0.5], [100], [-5.05, -4.95]), columns=[*"abc"])
    theta = model.fit(X, y, method="map").theta(corners).to_numpy()
    assert np.ptp(theta, axis=0).max() > 1e-4
    np.testing.assert_allclose(theta[0] + theta[3], theta[1] + theta[2], atol=1e-7)


def test_each_clique_gets_its_own_length_scale_in_a_chain():
    X, y = hidden_markov(25, 0)
    rng = np.random.default_rng(0)
    X = [np.hstack([x, rng.random(x.shape)]) for x in X]
    fit = bk.KernelModel("chain", kernel=Cliques([])).fit(X, y, method="map")
    assert fit.converged
    assert set(fit.hyperparameters) == {"lengthscale_1", "lengthscale_2", "sigma"}
