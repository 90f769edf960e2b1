"""Novelty detection beside its peers: python -m tests.benchmarks.novelty DATA_FOLDER

The folder holds novelty_cardio.csv, novelty_vowels.csv and novelty_wine.csv: the ADBench versions,
with a column `anomaly`. Each detector is trained on the even-numbered normal rows, and tested on
all other rows. The peers see columns standardised on the training rows.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

from bayes_kfam.estimators import NoveltyDetector

ALPHA = 0.05
SEEDS = 20  # the detector holds out rows at random, so one seed says little


def split(path):
    frame = pd.read_csv(path)
    anomaly = frame.pop("anomaly").to_numpy() == 1
    training = np.zeros(len(frame), dtype=bool)
    training[np.flatnonzero(~anomaly)[::2]] = True
    return frame[training], frame[~training], anomaly[~training]


def measure(detector, train, test, anomaly):
    """The AUC, and the share of normal test rows that are flagged."""
    detector.fit(train)
    flagged = detector.predict(test[~anomaly]) == -1
    return roc_auc_score(anomaly, -detector.score_samples(test)), flagged.mean()


def compare(train, test, anomaly):
    ours = [
        measure(NoveltyDetector(ALPHA, random_seed=seed), train, test, anomaly)
        for seed in range(SEEDS)
    ]
    scaler = StandardScaler().fit(train)
    train, test = scaler.transform(train), scaler.transform(test)
    distances = NearestNeighbors(n_neighbors=5).fit(train).kneighbors(test)[0][:, -1]
    return {
        "NoveltyDetector, default seed": ours[0],
        f"NoveltyDetector, mean of {SEEDS} seeds": np.mean(ours, axis=0),
        f"OneClassSVM(nu={ALPHA})": measure(OneClassSVM(nu=ALPHA), train, test, anomaly),
        "distance to the fifth neighbour": (roc_auc_score(anomaly, distances), np.nan),
    }


def main(data_folder):
    """Print the table, and return it with one row for each detector."""
    tables = {
        name: pd.DataFrame(
            compare(*split(Path(data_folder) / f"novelty_{name}.csv")), ["AUC", "false alarms"]
        ).T
        for name in ("cardio", "vowels", "wine")
    }
    tables["mean"] = sum(tables.values()) / len(tables)
    table = pd.concat(tables, axis=1)
    print(table.round(3).to_string(na_rep=""))
    print(f"Targets: mean AUC at least 0.96, and at most 7% false alarms at alpha = {ALPHA}.")
    return table


if __name__ == "__main__":
    main(sys.argv[1])
