"""The structured models on public data: OCR words beside CRFsuite, and the mathmarks graphs.

Run as `python -m tests.benchmarks.structure DATA_FOLDER`. The folder holds ocr_letters.csv and
mathmarks.csv. Times are CPU seconds.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_kfam as bk

BUTTERFLY = [
    ("mechanics", "vectors"),
    ("mechanics", "algebra"),
    ("vectors", "algebra"),
    ("algebra", "analysis"),
    ("algebra", "statistics"),
    ("analysis", "statistics"),
]


def read_words(folder, fold):
    """(X, y) for the words of one fold, and for those of the other nine."""
    letters = pd.read_csv(folder / "ocr_letters.csv", dtype={"pixels": str})
    raw = np.frombuffer(bytes.fromhex("".join(letters["pixels"])), np.uint8)
    pixels, labels = np.unpackbits(raw).reshape(len(letters), -1), letters["letter"].to_numpy(str)

    def words(chosen):
        starts = np.flatnonzero(letters["position"][chosen] == 0)[1:]
        return np.split(pixels[chosen], starts), np.split(labels[chosen], starts)

    inside = (letters["fold"] == fold).to_numpy()
    return words(inside), words(~inside)


def kernel_crf(train, **settings):
    fit = bk.KernelModel("chain", **settings).fit(*train, method="map")
    print(fit, fit.hyperparameters, sep="\n")
    return fit.viterbi


def crfsuite(train):
    """A linear CRF on the pixels and a bias, with CRFsuite's default L2 penalty."""
    import pycrfsuite

    def features(word):
        return [["bias", *map(str, np.flatnonzero(letter))] for letter in word]

    trainer, tagger = pycrfsuite.Trainer(verbose=False), pycrfsuite.Tagger()
    trainer.set_params({"feature.possible_states": True, "feature.possible_transitions": True})
    for word, labels in zip(*train, strict=True):
        trainer.append(features(word), labels.tolist())
    with tempfile.TemporaryDirectory() as folder:
        trainer.train(f"{folder}/model")
        tagger.open(f"{folder}/model")
    return lambda X: [tagger.tag(features(word)) for word in X]


def ocr(folder, fold):
    train, (X, y) = read_words(folder, fold)
    methods = {
        "chain, defaults": kernel_crf,
        "chain, linear kernel": lambda train: kernel_crf(train, kernel=bk.kernels.Linear()),
        "python-crfsuite": crfsuite,
    }
    rows = {}
    for name, method in methods.items():
        start = time.process_time()
        label = method(train)
        seconds = time.process_time() - start
        error = np.mean(np.concatenate(label(X)) != np.concatenate(y))
        rows[name] = {"letter error": error, "seconds to fit": seconds}
    print(f"\nOCR, trained on fold {fold} ({len(train[0])} words), tested on {len(X)} words")
    print(pd.DataFrame(rows).T.round(3))


def mathmarks(folder):
    import arviz as az

    marks = pd.read_csv(folder / "mathmarks.csv")
    fits = {
        name: bk.KernelModel(bk.families.GaussianGraphical(graph, prior="flat")).fit(
            marks, random_seed=0
        )
        for name, graph in {"butterfly": BUTTERFLY, "full": None, "empty": []}.items()
    }
    table = az.compare({name: fit.idata for name, fit in fits.items()}, round_to="none")
    table["deviance"] = [fits[name].deviance for name in table.index]
    table["df"] = [fits[name].degrees_of_freedom for name in table.index]
    print("\nmathmarks, flat prior")
    print(table[["deviance", "df", "elpd", "elpd_diff", "dse"]].round(4))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fold", type=int, default=0, choices=range(10), help="the training fold")
    arguments = parser.parse_args()
    mathmarks(arguments.folder)
    ocr(arguments.folder, arguments.fold)
