"""What every family with class labels shares."""

from typing import Any

import numpy as np

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, draw_index, softmax
from bayes_kfam.checks import warn
from bayes_kfam.data.tables import Table, read_labels
from bayes_kfam.families.base import Coords, Data, Family
from bayes_kfam.families.curvature import Latents


def find_classes(labels: Array) -> Array:
    classes, counts = np.unique(labels, return_counts=True)
    if len(classes) == 1:
        raise ValueError(f"y has only one class, {classes.tolist()[0]!r}. At least two are needed.")
    if classes.dtype.kind == "f" and len(classes) > 2 and (classes != classes.round()).any():
        raise ValueError("y looks continuous, but this family needs class labels.")
    if (counts == 1).any():
        warn(f"Class(es) {quoted(classes[counts == 1].tolist())} have only one member.")
    return classes


def label_codes(labels: Array, classes: Array) -> Array:
    code_of = {label: code for code, label in enumerate(classes.tolist())}
    codes = np.array([code_of.get(label, -1) for label in labels.tolist()])
    if (codes < 0).any():
        row = int(np.argmax(codes < 0))
        raise ValueError(
            f"y has the label {labels.tolist()[row]!r} at row {row}, which is not among the "
            f"training classes {quoted(classes.tolist())}."
        )
    return codes


def class_scores(theta: Array) -> Array:
    """θ(x, y) along the classes. One latent stands for two classes, as −θ and θ."""
    return np.concatenate([-theta, theta], axis=-1) if theta.shape[-1] == 1 else theta


class LabelFamily(Family):
    """The response is held as positions in the sorted `_classes`."""

    _classes: Array

    def learn_more(self, table: Table, y: Any, standardize: bool) -> dict[str, Any]:
        return {"_classes": find_classes(read_labels(y, "y", len(table)))}

    def encode_response(self, y: Any, rows: int) -> Array:
        return label_codes(read_labels(y, "y", rows), self._classes)

    def expectation(self, theta: Latents, data: Data) -> Array:
        return softmax(class_scores(theta[0]))

    def expectation_coords(self) -> Coords:
        return {"class": self._classes}

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        return draw_index(self.expectation(theta, data), rng)

    def outside_domain(self, theta: Latents) -> None:
        return None

    def result_type(self) -> Any:
        from bayes_kfam.results.classification import ClassifierFit

        return ClassifierFit
