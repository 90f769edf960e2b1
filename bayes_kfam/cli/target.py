"""The family that `bayes-kfam fit` gives a target when there is no --family."""

import warnings
from argparse import Namespace

import numpy as np
import pandas as pd
from scipy import stats

from bayes_kfam._util.arrays import spread_indices
from bayes_kfam.checks import warn
from bayes_kfam.cli.cells import is_missing, is_missing_label
from bayes_kfam.cli.columns import DROP
from bayes_kfam.cli.table import FileTable
from bayes_kfam.model import KernelModel

#: The families that need nothing but a table's columns.
FAMILIES = (
    "bernoulli",
    "categorical",
    "hinge",
    "normal",
    "natural_normal",
    "conditional_density",
    "student_t",
    "gamma",
    "poisson",
    "negative_binomial",
    "binomial",
    "ordinal",
    "beta",
    "hurdle_gamma",
    "hurdle_negative_binomial",
    "weibull",
    "density",
    "one_class",
    "point_process",
)
#: Whole numbers with this share of zeros are counts, since normal intervals would go below zero.
#: A lower share would give Poisson-wide intervals to more measurements that start at zero.
_ZEROS = 0.05
#: Whole numbers with under this share of the Poisson variance are measurements. Nearer to 1, more
#: true counts would be taken for measurements; lower, more measurements get wide intervals.
_UNDERDISPERSED = 0.5
#: The most rows of the pilot fit. More would follow finer detail, and take longer.
_PILOT_ROWS = 500


def choose_family(table: FileTable, X: pd.DataFrame, arguments: Namespace) -> str:
    """The name of the family for the column `arguments.target`, given the inputs `X`."""
    if arguments.trials or arguments.exposure:
        return "binomial" if arguments.trials else "negative_binomial"
    if arguments.censored or arguments.order:
        return "weibull" if arguments.censored else "ordinal"
    target, drop = arguments.target, arguments.missing == "drop"
    cells = table.text(target)
    values = None if cells.str.fullmatch("0[0-9]+").any() else table.values(target)
    if values is None:
        count = cells[~(drop & is_missing_label(cells))].nunique()
        fault = (
            f"is one of {count} different texts, too many for classes. Write plain numbers, or "
            "pass --family categorical."
        )
        table.refuse(target, ~is_missing(cells) & (count > max(len(cells) / 2, 2)), fault)
        return "categorical" if count > 2 else "bernoulli"
    table.refuse(target, values.isna() & (not drop), f"is a missing value. {DROP}")
    y = values.dropna()
    if y.nunique() <= 2:
        return "bernoulli"
    if y.dtype.kind != "f" or not (y.between(0, 2**53) & (y % 1 == 0)).all():
        return "normal"
    rounded = np.gcd.reduce(y.to_numpy("int64")) > 1  # as prices in hundreds are
    if not rounded and ((y == 0).mean() >= _ZEROS or not _is_underdispersed(X.loc[y.index], y)):
        family, read_as, other = "negative_binomial", "counts", "normal for a measurement"
    else:
        family, read_as, other = "normal", "a measurement", "negative_binomial for counts"
    warn(
        f"Column {target!r} is read as {read_as}. Pass --family {other}, or --family categorical "
        "for classes."
    )
    return family


def _is_underdispersed(X: pd.DataFrame, y: pd.Series) -> bool:
    """Whether y varies far less about a pilot fit than Poisson counts would, as heights do.

    With fitted means μ, Pearson's statistic Σ (y − μ)² / (μ + 1) has the mean n = Σ μ / (μ + 1)
    for Poisson counts. It must be under half of that, and under the 1% point of χ² on 0.75 n
    degrees of freedom, which leaves a quarter of them to the fit.
    """
    rows = np.argsort(y.to_numpy(), kind="stable")[spread_indices(len(y), _PILOT_ROWS)]
    X, counts = X.iloc[rows], y.to_numpy()[rows]
    with warnings.catch_warnings(action="ignore"):  # the fit that follows warns of the data
        pilot = KernelModel("negative_binomial").fit(
            X, counts, method="map", missing="keep", random_seed=0, progressbar=False
        )
        mean = pilot.predict(X, average=True).to_numpy()
    pearson, expected = np.sum((counts - mean) ** 2 / (mean + 1)), np.sum(mean / (mean + 1))
    return bool(pearson < min(_UNDERDISPERSED * expected, stats.chi2.ppf(0.01, 0.75 * expected)))
