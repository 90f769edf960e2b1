"""Held-out scores: do things happen as often as the fit says that they will?"""

from contextlib import suppress

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import LabelSets
from bayes_kfam.results.solution import Solution
from bayes_kfam.workflow.predictions import Predictions, as_two_classes, log_density, simulate

_LEVELS = np.linspace(0, 1, 21)
_BINS = 10

type Curve = tuple[Array, Array]


def score(
    fit: Solution, predicted: Predictions, data: Data, rng: np.random.Generator
) -> tuple[dict[str, float], Curve | None, tuple[str, str]]:
    """Figures by name, the calibration curve (stated, observed), and the names of its axes."""
    family = fit.family
    figures = {"held-out log density": predicted.log_density.mean()}
    sets = isinstance(family.schema.response, LabelSets)
    if sets or family.schema.has_classes:
        probabilities = predicted.expectation.mean
        probabilities = as_two_classes(probabilities) if sets else probabilities
        probabilities, y = probabilities[data.y >= 0], data.y[data.y >= 0]
        right = probabilities.argmax(axis=-1) == y
        error, curve = reliability(probabilities.max(axis=-1), right)
        figures |= {"held-out accuracy": right.mean(), "held-out calibration error": error}
        return figures, curve, ("probability of the predicted class", "share that were right")
    # For each observation, the probability of the smallest predictive region that holds it.
    levels, region = None, "central intervals"
    if len(predicted.pit):
        levels = np.abs(2 * predicted.pit - 1)
    elif not family.schema.conditional:
        with suppress(NotImplementedError):
            typical = np.sort(log_density(fit, simulate(fit, data, rng)))
            levels = 1 - np.searchsorted(typical, predicted.log_density) / len(typical)
            region = "highest-density regions"
    if levels is None:
        return figures, None, ("", "")
    figures["held-out 90% coverage"] = np.mean(levels <= 0.9)
    coverage = (levels[:, None] <= _LEVELS).mean(axis=0)
    return figures, (_LEVELS, coverage), (f"level of the {region}", "share of rows inside")


def reliability(confidence: Array, right: Array) -> tuple[float, Curve]:
    """The mean gap between confidence and accuracy, over bins with equal numbers of rows."""
    count = int(np.clip(len(right) // 20, 1, _BINS))
    edges = np.quantile(confidence, np.linspace(0, 1, count + 1)[1:-1])
    _, bins = np.unique(np.searchsorted(edges, confidence), return_inverse=True)
    sizes = np.bincount(bins)
    stated, observed = (np.bincount(bins, values) / sizes for values in (confidence, right))
    return float(np.average(np.abs(stated - observed), weights=sizes)), (stated, observed)
