"""One small problem, (model, X, y), for each family. A new family adds its own here."""

import numpy as np
import pandas as pd

import bayes_kfam as bk
from tests.own import Cauchy, WaitingTime
from tests.structure import cases as structure

ROWS = 24


def rows(columns=2):
    rng = np.random.default_rng(7)
    X = pd.DataFrame(rng.normal(3, 2, (ROWS, columns)), columns=["größe", "b", "c"][:columns])
    return X, np.sin(X.iloc[:, 0].to_numpy() / 2), rng


def labelled(family, classes, **settings):
    X, signal, rng = rows()
    labels = pd.qcut(signal + rng.normal(0, 0.5, ROWS), len(classes), labels=classes)
    return bk.KernelModel(family, **settings), X, np.asarray(labels)


def real(family, **settings):
    X, signal, rng = rows(1)
    return bk.KernelModel(family, **settings), X, 50 + 10 * signal + rng.normal(0, 5, ROWS)


def ratings():
    X, signal, rng = rows(1)
    return bk.KernelModel("ordinal"), X, pd.qcut(signal + rng.normal(0, 0.5, ROWS), 4, False) + 1


def proportions():
    X, signal, rng = rows(1)
    return bk.KernelModel("beta"), X, rng.beta(6 + 3 * signal, 6 - 3 * signal)


def with_zeros(family):
    X, signal, rng = rows(1)
    y = rng.gamma(4, np.exp(signal / 2)) * (rng.random(ROWS) < 0.7)
    return bk.KernelModel(family), X, y if family == "hurdle_gamma" else np.ceil(y)


def counts(family="poisson"):
    X, signal, rng = rows()
    return bk.KernelModel(family), X, rng.poisson(np.exp(1 + signal))


def successes():
    X, signal, rng = rows()
    return bk.KernelModel("binomial"), X, rng.binomial(1, (2 + signal) / 4)


def mixed_table():
    X, signal, rng = rows()
    X["kind"] = rng.choice(["p", "q", "r"], ROWS)
    return bk.KernelModel("normal"), X, signal + (X["kind"] == "q") + rng.normal(0, 0.5, ROWS)


def waiting_times():
    X, signal, rng = rows()
    return bk.KernelModel(WaitingTime(), kernel=Cauchy()), X, rng.exponential(1 + signal / 3)


def similar_classes():
    _, X, y = labelled("categorical", [1, 2, 4])
    return bk.KernelModel("categorical", kernel=bk.kernels.Joint(y=bk.kernels.RBF(2.0))), X, y


def unlabelled(family, columns):
    return bk.KernelModel(family), rows(columns)[0], None


CASES = {
    "bernoulli": lambda: labelled("bernoulli", ["no", "yes"]),
    "categorical": lambda: labelled("categorical", ["a", "b", "c"]),
    "similar_classes": similar_classes,
    "boosting": lambda: labelled("boosting", ["no", "yes"], kernel=bk.kernels.Stumps()),
    "hinge": lambda: labelled("hinge", [False, True]),
    "hinge_many": lambda: labelled("hinge", [3, 5, 8]),
    "one_class": lambda: unlabelled("one_class", 2),
    "normal": lambda: real("normal"),
    "normal_constant": lambda: real(bk.families.Normal(constant_noise=True)),
    "natural_normal": lambda: real("natural_normal"),
    "student_t": lambda: real("student_t"),
    "gamma": lambda: real("gamma"),
    "weibull": lambda: real("weibull"),
    "beta": proportions,
    "ordinal": ratings,
    "hurdle_gamma": lambda: with_zeros("hurdle_gamma"),
    "hurdle_negative_binomial": lambda: with_zeros("hurdle_negative_binomial"),
    "poisson": counts,
    "negative_binomial": lambda: counts("negative_binomial"),
    "binomial": successes,
    "mixed_table": mixed_table,
    "density": lambda: unlabelled(bk.families.Density(nodes=64), 1),
    "point_process": lambda: unlabelled(bk.families.PointProcess(nodes=48), 1),
    "conditional_density": lambda: real(bk.families.ConditionalDensity(nodes=20), max_rank=60),
    "own": waiting_times,
    **structure.CASES,
}
