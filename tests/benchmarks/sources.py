"""Markov fields and boosting: the relaxation's error, emotions, a grid of labels, and AdaBoost.

Run as `python -m tests.benchmarks.sources DATA_FOLDER [PART ...]`. The folder holds emotions.csv
and the Pima and Ripley files. Times are CPU seconds, and memory is the process's peak so far.
"""

import argparse
import resource
import time
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from scipy.special import expit, logsumexp
from sklearn.ensemble import AdaBoostClassifier
from sklearn.metrics import log_loss

import bayes_kfam as bk
from bayes_kfam.families.markov_field.relaxation import Relaxation
from tests.structure.cases import every_set


def timed(model, *data, **options):
    start = time.process_time()
    fit = model.fit(*data, random_seed=0, n_jobs=1, **options)
    return fit, time.process_time() - start


def relaxation(folder):
    """Every pair is coupled, uniformly within ±0.3, and the fields are normal with sd 0.5."""
    rng, gaps, errors, extremes = np.random.default_rng(0), [], [], []
    for _ in range(200):
        fields, upper = rng.normal(0, 0.5, (1, 12)), np.triu(rng.uniform(-0.3, 0.3, (12, 12)), 1)
        spins, scores = every_set(fields, upper + upper.T)
        relaxed, exact = Relaxation(fields, upper + upper.T), logsumexp(scores)
        gaps.append(relaxed.log_partition[0] - exact)
        errors.append(np.abs(relaxed.probabilities() - np.exp(scores - exact) @ (spins > 0)).mean())
        extremes.append(relaxed.probabilities())
    row = {"least gap": min(gaps), "mean gap": np.mean(gaps), "marginals' error": np.mean(errors)}
    return {"12 labels": row | {"lowest": np.min(extremes), "highest": np.max(extremes)}}


def emotions(folder):
    table = pd.read_csv(folder / "emotions.csv")
    train = table.pop("split") == "train"
    X, Y = table.iloc[:, :-6], table.iloc[:, -6:]
    fit, seconds = timed(bk.KernelModel("markov_field"), X[train], Y[train], method="laplace")
    loss = -float(fit.log_density(X[~train], Y[~train]).mean())
    return {"markov_field": {"negative log probability": loss, "seconds": seconds}}


def grid_sample(columns, rows=1000):
    """Couplings uniform within ±0.5, fields that wave along x, and 300 sweeps of Gibbs sampling."""
    rng, graph = np.random.default_rng(0), nx.grid_2d_graph(10, 10)
    edges = np.array(nx.convert_node_labels_to_integers(graph).edges)
    couplings = np.zeros((100, 100))
    couplings[*edges.T] = rng.uniform(-0.5, 0.5, len(edges))
    couplings += couplings.T
    X = rng.normal(size=(rows, columns))
    fields = 0.5 * np.sin(X @ rng.normal(size=(columns, 100)) + rng.uniform(0, 7, 100))
    spins = rng.choice([-1.0, 1.0], (rows, 100))
    black = np.array([sum(node) % 2 == 0 for node in graph])
    for group in [black, ~black] * 300:
        chance = expit(2 * (fields[:, group] + spins @ couplings[:, group]))
        spins[:, group] = np.where(rng.random(chance.shape) < chance, 1, -1)
    return X if columns else None, spins > 0, edges.tolist(), couplings


def grid(folder):
    rows = {}
    for partition in "pseudo", "semidefinite":
        for columns in 0, 2:
            X, Y, edges, truth = grid_sample(columns)
            model = bk.KernelModel(bk.families.MarkovField(edges, partition))
            fit, seconds = timed(model, X, Y, method="map")
            found, strong = fit.couplings.to_numpy(), np.abs(truth) > 0.2
            rows[f"{partition}, {columns} columns"] = {
                "right signs beyond 0.2": np.mean(np.sign(found[strong]) == np.sign(truth[strong])),
                "slope on the truth": np.vdot(found, truth) / np.vdot(truth, truth),
                "converged": float(fit.converged),
                "seconds": seconds,
                "GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
            }
    return rows


def boosting(folder):
    rows = {}
    for name in "pima", "ripley_synth":
        train, test = (pd.read_csv(folder / f"{name}_{part}.csv") for part in ("train", "test"))
        X, y, new, truth = (
            train.iloc[:, :-1],
            train.iloc[:, -1],
            test.iloc[:, :-1],
            test.iloc[:, -1],
        )
        found = {
            "AdaBoost": (AdaBoostClassifier(random_state=0).fit(X, y).predict_proba(new), None)
        }
        for method in "map", "laplace", "mcmc":
            model = bk.KernelModel("boosting", kernel=bk.kernels.Stumps())
            fit, seconds = timed(model, X, y, method=method)
            found[method] = fit.predict(new, average=True).to_numpy(), seconds
        for method, (shares, seconds) in found.items():
            error = np.mean(fit.classes_[shares.argmax(axis=1)] != truth)
            loss = log_loss(truth, shares)
            rows[f"{name}, {method}"] = {"error": error, "log loss": loss, "seconds": seconds}
    return rows


if __name__ == "__main__":
    parts = {part.__name__: part for part in (relaxation, emotions, grid, boosting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=f"among {', '.join(parts)}; all by default")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        table = pd.DataFrame(parts[name](arguments.folder), dtype=float).T
        print(name, table.round(3).to_string(na_rep=""), "", sep="\n", flush=True)
