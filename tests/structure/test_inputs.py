"""Awkward and wrong inputs to the structured models."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import bayes_kfam as bk
from bayes_kfam.families import Chain, GaussianGraphical
from bayes_kfam.kernels import RBF, Cliques
from tests.structure.cases import CYCLE, cycle_sample, hidden_markov

X, y = hidden_markov(12, 0, lengths=(3, 6))
FRAMES = [pd.DataFrame({"u": x[:, 0], "v": np.cos(7 * x[:, 0])}) for x in X]


def fit_chain(X, y, **options):
    return bk.KernelModel("chain", kernel=RBF(1.5), sigma=3.0).fit(X, y, method="map", **options)


def with_item(sequences, number, item):
    return [*sequences[:number], item, *sequences[number + 1 :]]


@pytest.mark.parametrize(
    "model",
    [
        lambda graph: bk.KernelModel(GaussianGraphical(graph)),
        lambda graph: bk.KernelModel("density", kernel=Cliques(graph)),
    ],
)
@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ([("a", "a")], "self-loop at 'a'"),
        (nx.Graph([("a", "b"), ("b", "b")]), "self-loop at 'b'"),
        ([("a", 0)], "self-loop at 'a'"),
        ([("a", "z")], "unknown node.*'z'.*'a', 'b', 'c', 'd'"),
        (nx.empty_graph(["a", "z"]), "unknown node.*'z'"),
        ([(0, 4)], "unknown node.* 4"),
        (nx.DiGraph([("a", "b")]), "directed"),
        (["ab"], "pair of columns"),
        (np.eye(4), "pair of columns"),
        ({"a": ["b"]}, "list of edges"),
        ("ab", "list of edges"),
    ],
)
def test_a_bad_graph_is_named(model, graph, message):
    with pytest.raises(ValueError, match=message):
        model(graph).fit(cycle_sample(20, 0), method="map")


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (with_item(X, 2, np.empty((0, 1))), y, "Sequence 2 of X is empty"),
        (X, with_item(y, 2, []), "Sequence 2 of y is empty"),
        (X, with_item(y, 3, ["low"] * 9), r"Sequence 3 has length \d in X, but 9 labels"),
        (X, y[:-1], "y has 11 sequences, but X has 12"),
        (X, None, "needs a response"),
        ([], [], "no sequences"),
        (np.vstack(X), np.hstack(y), "one array for each sequence"),
        (FRAMES[0], y[0], "one array for each sequence"),
        (X, list(range(12)), "y must be a list with one array"),
        (with_item(X, 4, X[4] * np.nan), y, "sequence 4 of X has .* missing .* first at row 0"),
        (with_item(X, 4, np.ma.masked_greater(X[4], -99)), y, "sequence 4 of X has .* missing"),
        (with_item(X, 4, np.tile(X[4], 2)), y, "sequence 4 of X has 2 column"),
        (with_item(FRAMES, 1, FRAMES[1][["u"]]), y, "sequence 1 of X differ.*Missing: 'v'"),
        ([frame.assign(v="text") for frame in FRAMES], y, "'v' .* encoding"),
        (X, [[None] * len(x) for x in X], "no labels: every position is missing"),
        (X, with_item(y, 0, [np.inf, *y[0][1:]]), "missing or infinite label"),
        (X, [["low"] * len(x) for x in X], "only one class, 'low'"),
    ],
)
def test_bad_sequences_are_named(inputs, labels, message):
    with pytest.raises(ValueError, match=message):
        fit_chain(inputs, labels)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Chain(transition_sd=-1), "transition_sd"),
        (lambda: fit_chain(X, y, weights=np.ones(40)), "each of the 12 sequences"),
        (lambda: fit_chain(X, y, exposure=1.0), "takes no exposure"),
        (lambda: fit_chain(X, y).predict(X[0]), r"pass \[X\]"),
        (lambda: fit_chain(X, y).log_density([[0.0]], [["new"]]), "'new'.*not among"),
        (lambda: GaussianGraphical(prior="wishart"), "'conjugate', 'normal', 'flat'"),
        (lambda: GaussianGraphical(prior_sd=1.0), "belongs to prior='normal'"),
        (lambda: GaussianGraphical(prior_rows=0), "positive"),
        (lambda: Cliques(CYCLE, kernel=RBF(columns="a")), "graph chooses the columns"),
    ],
)
def test_bad_settings_are_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: X.assign(c=1.0), "Constant column.*'c'"),
        (lambda X: X.assign(b=2 * X["a"]), "clique 'a', 'b' has collinear"),
        (lambda X: X[:2], "collinear columns in these 2 rows"),
        (lambda X: cycle_sample(3, 0), "too few rows for this graph"),
        (lambda X: X.assign(d=np.inf), "'d' of X has 20 missing or infinite"),
    ],
)
def test_data_with_no_estimate_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        bk.KernelModel(GaussianGraphical(CYCLE, prior="flat")).fit(change(cycle_sample(20, 0)))


def test_sequences_may_come_in_any_usual_form():
    expected = fit_chain(X, y).predict(X)
    table = pd.DataFrame({"x": np.vstack(X)[:, 0], "y": pd.Categorical(np.hstack(y))})
    groups = [group for _, group in table.groupby(expected["obs"].to_numpy())]
    for inputs, labels in [
        ([x[:, 0].tolist() for x in X], [path.tolist() for path in y]),
        (pd.Series(X), tuple(y)),
        ([group[["x"]] for group in groups], [group["y"] for group in groups]),
        (X, ["".join(label[0] for label in path) for path in y]),
    ]:
        np.testing.assert_allclose(fit_chain(inputs, labels).predict(inputs), expected)
    block, labels = np.array([x[:3] for x in X]), np.array([path[:3] == "low" for path in y])
    assert fit_chain(block, labels).viterbi(block)[0].dtype == bool


def test_columns_are_matched_by_name_and_their_units_do_not_matter():
    expected = fit_chain(FRAMES, y).predict(FRAMES)
    mixed = with_item(FRAMES, 3, FRAMES[3][["v", "u"]])
    scaled = [frame * [1e-3, 1e6] + [0, 1.7e9] for frame in FRAMES]
    dated = [frame.assign(v=pd.to_datetime(frame["v"], unit="s")) for frame in scaled]
    for frames in (mixed, scaled, dated):
        np.testing.assert_allclose(fit_chain(frames, y).predict(frames), expected, atol=1e-6)
    with pytest.warns(UserWarning, match="Constant column.*'w'"):
        fit = fit_chain([frame.assign(w=5) for frame in FRAMES], y)
    new = [frame.assign(w=6) for frame in FRAMES]
    np.testing.assert_allclose(fit.predict(new), expected, atol=1e-6)


def test_a_label_seen_once_warns_and_keeps_its_place():
    with pytest.warns(UserWarning, match="'odd' have only one member"):
        fit = fit_chain(X, with_item(y, 0, ["odd", *y[0][1:]]))
    assert fit.classes_.tolist() == ["low", "mid", "odd", "top"]
    np.testing.assert_allclose(fit.predict(X).sum("class"), 1)


@pytest.mark.parametrize("prior", ["conjugate", "normal", "flat"])
def test_a_graphical_model_does_not_depend_on_units(prior):
    data, factors = cycle_sample(30, 0), np.array([1e-3, 1e6, 1.0, 7.0])
    moved = data * factors + [0, 0, 1e6, 0]
    model = bk.KernelModel(GaussianGraphical(CYCLE, prior=prior))
    before, after = model.fit(data, method="map"), model.fit(moved, method="map")
    np.testing.assert_allclose(after.partial_correlation, before.partial_correlation, atol=1e-7)
    shift = after.log_density(moved) - before.log_density(data)
    np.testing.assert_allclose(shift, -np.log(factors).sum(), atol=1e-6)
