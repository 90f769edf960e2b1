"""Small structured models and simulated data, for these tests and for the contract suite."""

import numpy as np
import pandas as pd

import bayes_kfam as bk

CYCLE = [("a", "b"), ("b", "c"), ("c", "d"), ("d", "a")]
CYCLE_PRECISION = np.array(
    [[1, -0.5, 0, 0.3], [-0.5, 1, -0.4, 0], [0, -0.4, 1, -0.3], [0.3, 0, -0.3, 1]]
)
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


def graphical(prior):
    family = bk.families.GaussianGraphical(CYCLE, prior=prior)
    return bk.KernelModel(family), cycle_sample(60, 0), None


def clique_regression():
    X = cycle_sample(25, 1)[["a", "b", "c"]]
    kernel = bk.kernels.Cliques([("a", "b")])
    return bk.KernelModel("bernoulli", kernel=kernel), X, X["a"] * (X["b"] - 100) > 5


CASES = {
    "chain": chain,
    "graphical_conjugate": lambda: graphical("conjugate"),
    "graphical_normal": lambda: graphical("normal"),
    "cliques": clique_regression,
}
