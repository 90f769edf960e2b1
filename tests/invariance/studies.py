"""A model with its data, and other ways to write the same data down.

A family joins through `tests/contract/cases.py`, and an input by a line in `EQUIVALENTS`.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import bayes_kfam as bk
from bayes_kfam.data.responses import Amounts, Measurements
from bayes_kfam.kernels import Group, Linear
from tests.contract.cases import CASES, ROWS


@dataclass(frozen=True)
class Study:
    model: bk.KernelModel
    X: pd.DataFrame | list
    y: object
    #: Arguments with a value for each row, such as `exposure`.
    sizes: dict = field(default_factory=dict)
    missing: str = "error"

    @property
    def has_unit(self):
        return self.model.family.reader.response in (Amounts, Measurements)

    def take(self, rows):
        def taken(part):
            if isinstance(part, list):
                return [part[row] for row in rows]
            if isinstance(part, pd.DataFrame):
                return part.iloc[rows].reset_index(drop=True)
            return None if part is None else np.asarray(part)[rows]

        sizes = {name: taken(values) for name, values in self.sizes.items()}
        return replace(self, X=taken(self.X), y=taken(self.y), sizes=sizes)


def clinics(family, size=None, gaps=False, **settings):
    """Counts in a table with a category, an ordered category and, if asked, gaps."""
    rng = np.random.default_rng(3)
    X = pd.DataFrame({"dose": rng.uniform(0, 4, 40), "clinic": rng.choice(list("pqrst"), 40)})
    X["stage"] = pd.Categorical.from_codes(rng.integers(0, 3, 40), ["low", "mid", "high"], True)
    sizes = rng.integers(5, 15, 40)
    y = rng.binomial(sizes, 0.1 + X["dose"] / 8 + (X["clinic"] == "q") / 4)
    if gaps:
        X.loc[[2, 11, 30], "dose"], X.loc[[4, 20], "clinic"] = np.nan, None
    model = bk.KernelModel(family, **settings)
    return Study(model, X, y, {size: sizes} if size else {}, "keep" if gaps else "error")


def followed_up():
    """Survival times with an offset, of which a quarter are censored."""
    rng = np.random.default_rng(3)
    rows = {"censored": rng.random(ROWS) < 0.25, "offset": rng.normal(0, 0.2, ROWS)}
    return Study(*CASES["weibull"](), rows)


GROUPED = Linear(columns=["dose", "stage"]) + Group(columns="clinic")
STUDIES = {name: lambda case=case: Study(*case()) for name, case in CASES.items()} | {
    "groups_and_exposure": lambda: clinics("poisson", "exposure", kernel=GROUPED),
    "gaps_and_trials": lambda: clinics("binomial", "trials", gaps=True),
    "censored_with_offset": followed_up,
}


def arrow_backed(frame):
    return pa.Table.from_pandas(frame).to_pandas(types_mapper=pd.ArrowDtype)


def as_polars(frame):
    """With an ordered category as an `Enum`, which is how polars declares an order."""
    ordered = frame.select_dtypes("category")
    enums = [pl.col(c).cast(pl.Enum(list(ordered[c].cat.categories))) for c in ordered]
    return pl.from_pandas(frame.astype(dict.fromkeys(ordered, object))).with_columns(enums)


@dataclass(frozen=True)
class Form:
    """How a study is written down. The defaults leave it as it is."""

    shuffled: bool = False
    reversed_columns: bool = False
    #: Whether text labels get other names, which sort the other way.
    renamed: bool = False
    x_unit: float = 1.0
    y_unit: float = 1.0
    container: Callable = pd.DataFrame
    #: "weights" or "repeats" count each row once, twice or three times.
    counted_by: str = ""
    saved: bool = False
    n_jobs: int = 1

    def name(self, label):
        if not (self.renamed and isinstance(label, str)):
            return label
        return f"{chr(ord('a') + ord('z') - ord(label[0]))} {label}"

    def original_name(self, label):
        return label[2:] if self.renamed and isinstance(label, str) else label

    def table(self, X):
        if isinstance(X, list):
            return [self.x_unit * sequence for sequence in X]
        X = X.copy()
        for column, dtype in X.dtypes.items():
            if dtype.kind == "f":
                X[column] *= self.x_unit
            elif isinstance(dtype, pd.CategoricalDtype):
                X[column] = X[column].cat.rename_categories(self.name)
            elif dtype.kind == "O":
                X[column] = X[column].map(self.name)
        return self.container(X.iloc[:, ::-1] if self.reversed_columns else X)

    def response(self, y, has_unit):
        if isinstance(y, pd.DataFrame):
            return self.table(y)
        if isinstance(y, list):
            return [self.response(path, has_unit) for path in y]
        if y is None or np.asarray(y).dtype.kind not in "OU":
            return self.y_unit * np.asarray(y) if has_unit else y
        return np.array([self.name(label) for label in y])

    def write(self, study):
        """The arguments X and y, and the per-row ones."""
        return self.table(study.X), self.response(study.y, study.has_unit), study.sizes

    def fit(self, study, **options):
        rng = np.random.default_rng(0)
        counts = rng.integers(1, 4, len(study.X))
        if self.counted_by == "weights":
            study = replace(study, sizes=study.sizes | {"weights": counts})
        elif self.counted_by == "repeats":
            study = study.take(np.arange(len(counts)).repeat(counts))
        X, y, sizes = self.write(
            study.take(rng.permutation(len(study.X))) if self.shuffled else study
        )
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", "The .* check failed")  # the checks are compared
            warnings.filterwarnings("ignore", "The .* count each value of y")
            options |= {"missing": study.missing, "n_jobs": self.n_jobs, "random_seed": 0}
            fit = study.model.fit(X, y, **sizes, **options)
        if not self.saved:
            return fit
        with TemporaryDirectory() as folder:
            fit.save(Path(folder, "fit.nc"))
            return bk.load(Path(folder, "fit.nc"))


#: Each is the settings of two forms that must give the same results.
EQUIVALENTS = {
    "row order": ({}, {"shuffled": True}),
    "column order": ({}, {"reversed_columns": True}),
    "level names": ({}, {"renamed": True}),
    "units of X": ({}, {"x_unit": 250.0}),
    "units of y": ({}, {"y_unit": 0.004}),
    "polars": ({}, {"container": as_polars}),
    "Arrow": ({}, {"container": pa.Table.from_pandas}),
    "Arrow-backed pandas": ({}, {"container": arrow_backed}),
    "a save": ({}, {"saved": True}),
    "workers": ({}, {"n_jobs": 2}),
    "weights": ({"counted_by": "repeats"}, {"counted_by": "weights"}),
}


def together(*names):
    """Two forms that differ in all these ways at once."""
    sides = zip(*(EQUIVALENTS[name] for name in names), strict=True)
    return tuple(Form(**{k: v for each in side for k, v in each.items()}) for side in sides)
