"""Small structured models and simulated data, for these tests and for the contract suite."""

import itertools

import numpy as np
import pandas as pd

import bayes_kfam as bk

CYCLE = [("a", "b"), ("b", "c"), ("c", "d"), ("d", "a")]
CYCLE_PRECISION = np.array(
    [[1, -0.5, 0, 0.3], [-0.5, 1, -0.4, 0], [0, -0.4, 1, -0.3], [0.3, 0, -0.3, 1]]
)
LOOP_COUPLINGS = np.eye(4) - CYCLE_PRECISION
STICKY = np.array([[0.8, 0.15, 0.05], [0.05, 0.8, 0.15], [0.15, 0.05, 0.8]])


def hidden_markov(count, seed, lengths=(1, 7)):
    """Sequences of a sticky three-state chain, each state seen through unit normal noise."""
    rng = np.random.default_rng(seed)
    X, y = [], []
    for length in rng.integers(*lengths, count):
        states = [rng.integers(3)]
        while len(states) < length:
            states.append(rng.choice(3, p=STICKY[states[-1]]))
        X.append(1.5 * np.array(states)[:, None] + rng.standard_normal((length, 1)))
        y.append(np.array(["low", "mid", "top"])[states])
    return X, y


def cycle_sample(rows, seed):
    """Columns on very different scales, whose conditional independence graph is a four-cycle."""
    rng = np.random.default_rng(seed)
    values = rng.multivariate_normal(np.zeros(4), np.linalg.inv(CYCLE_PRECISION), rows)
    return pd.DataFrame(values * [1, 20, 0.1, 3] + [0, 100, -5, 1], columns=list("abcd"))


def chain():
    return bk.KernelModel("chain"), *hidden_markov(12, 0)


def partly_labelled(y, share, seed):
    rng = np.random.default_rng(seed)
    return [np.where(rng.random(len(path)) < share, None, path) for path in y]


def chain_with_gaps():
    X, y = hidden_markov(12, 0, (3, 7))
    return bk.KernelModel("chain"), X, partly_labelled(y, 0.25, 0)


def every_set(fields, couplings):
    """The spins of all sets of labels, and each row's score for each."""
    spins = np.array(list(itertools.product([-1, 1], repeat=len(couplings))))
    return spins, fields @ spins.T + ((spins @ couplings) * spins).sum(axis=1) / 2


def label_sets(rows, seed, couplings=LOOP_COUPLINGS, slope=0.8):
    """Exact draws from a field whose labels follow waves in x, by listing all the sets."""
    rng, size = np.random.default_rng(seed), len(couplings)
    x = rng.uniform(-2, 2, rows)
    spins, scores = every_set(slope * np.sin(x[:, None] + np.arange(size)) - 0.2, couplings)
    chosen = spins[(scores + rng.gumbel(size=scores.shape)).argmax(axis=1)]
    return pd.DataFrame({"x": x}), pd.DataFrame(1 * (chosen > 0), columns=list("abcdefgh")[:size])


def field(partition, graph=CYCLE):
    return bk.KernelModel(bk.families.MarkovField(graph, partition)), *label_sets(24, 0)


def ising(partition):
    return bk.KernelModel(bk.families.MarkovField(partition=partition)), label_sets(40, 0)[1], None


def graphical(prior):
    family = bk.families.GaussianGraphical(CYCLE, prior=prior)
    return bk.KernelModel(family), cycle_sample(60, 0), None


def clique_regression():
    X = cycle_sample(25, 1)[["a", "b", "c"]]
    kernel = bk.kernels.Cliques([("a", "b")])
    return bk.KernelModel("bernoulli", kernel=kernel), X, X["a"] * (X["b"] - 100) > 5


CASES = {
    "chain": chain,
    "chain_with_gaps": chain_with_gaps,
    "field_exact": lambda: field("exact"),
    "field_pseudo": lambda: field("pseudo"),
    "field_semidefinite": lambda: field("semidefinite"),
    "field_ising": lambda: ising("exact"),
    "graphical_conjugate": lambda: graphical("conjugate"),
    "graphical_normal": lambda: graphical("normal"),
    "cliques": clique_regression,
}
