"""The Turing Change Point Dataset, scored as in van den Burg and Williams (2020)."""

import json
from itertools import pairwise

import numpy as np
import pandas as pd


def read(folder, name):
    """The values, and each annotator's changes."""
    values = pd.read_csv(folder / "tcpd" / f"{name}.csv").drop(columns="time")
    marks = json.loads((folder / "tcpd" / "annotations.json").read_text())[name]
    return values, list(marks.values())


def _matches(truth, predicted, margin=5):
    unclaimed = sorted(predicted)
    for point in sorted(truth):
        near = [other for other in unclaimed if abs(other - point) <= margin]
        if near:
            unclaimed.remove(min(near, key=lambda other: abs(other - point)))
    return len(predicted) - len(unclaimed)


def f1(marks, locations):
    predicted, marks = {0, *locations}, [{0, *points} for points in marks]
    precision = _matches(set().union(*marks), predicted) / len(predicted)
    recall = np.mean([_matches(points, predicted) / len(points) for points in marks])
    return 2 * precision * recall / (precision + recall)


def covering(marks, locations, rows):
    def segments(points):
        return list(pairwise(sorted({0, *points, rows})))

    def best_overlap(a, b):
        return max(
            (min(b, d) - max(a, c)) / (max(b, d) - min(a, c)) for c, d in segments(locations)
        )

    covers = [sum((b - a) * best_overlap(a, b) for a, b in segments(points)) for points in marks]
    return np.mean(covers) / rows
