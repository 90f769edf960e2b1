"""`bayes-kfam predict`: a file's rows, with a saved fit's predictions beside them."""

from argparse import Namespace

import numpy as np
import pandas as pd

from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import warn_of_failures
from bayes_kfam.cli.columns import FILL_IN, read_inputs_like
from bayes_kfam.cli.outputs import check_outputs, write_rows
from bayes_kfam.cli.table import FileTable
from bayes_kfam.cli.target import FAMILIES
from bayes_kfam.data.responses import Numbers
from bayes_kfam.data.schema import RowValues
from bayes_kfam.results.classification import ClassifierFit
from bayes_kfam.results.density import DensityFit
from bayes_kfam.results.fit import Fit, solution_of
from bayes_kfam.results.margin import OneClassFit
from bayes_kfam.storage import load


def run(arguments: Namespace) -> None:
    """Write the file's rows with the predictions beside them, as CSV."""
    check_outputs([arguments.saved, arguments.file], output=arguments.output)
    fit = load(arguments.saved)
    if not isinstance(fit, Fit) or fit.model.family.name not in FAMILIES:
        raise ValueError(f"{arguments.saved} does not hold a fit that predicts from single rows.")
    warn_of_failures(fit.checks)
    table, schema = FileTable(arguments.file, arguments), solution_of(fit).schema
    columns = schema.columns
    names = (
        columns.names
        if columns.named
        else table.choose(None, taken=[arguments.exposure, arguments.trials, arguments.offset])
    )
    X = read_inputs_like(table, names, columns, FILL_IN if schema.missing == "error" else None)
    sizes = {
        name: table.frame([column], "It must be one.", FILL_IN)[column]
        for name in ("exposure", "trials", "offset")
        if (column := getattr(arguments, name)) is not None
    }
    predictions = pd.DataFrame(_predictions(fit, X, **sizes), index=X.index)
    write_rows(table, predictions, arguments.output)


def _predictions(
    fit: Fit,
    X: pd.DataFrame,
    exposure: RowValues = None,
    trials: RowValues = None,
    offset: RowValues = None,
) -> dict[str, Array]:
    """The columns to add to the rows, by name. They depend on the kind of fit."""
    mean = fit.predict(X, exposure=exposure, trials=trials, offset=offset, average=True).to_numpy()
    if isinstance(fit, ClassifierFit):
        shares = {f"probability_{label}": p for label, p in zip(fit.classes_, mean.T, strict=True)}
        labels = fit.classes_[np.nan_to_num(mean).argmax(axis=1)].astype(object)
        return {"prediction": np.where(np.isnan(mean[:, 0]), "", labels)} | shares
    if isinstance(solution_of(fit).schema.response, Numbers):
        lower, upper = (
            fit.interval(X, prob=0.9, exposure=exposure, trials=trials, offset=offset).to_numpy().T
        )
        return {"prediction": mean, "lower_90": lower, "upper_90": upper}
    if isinstance(fit, OneClassFit):
        return {"novel": 1 - mean}
    if isinstance(fit, DensityFit):
        return {"intensity" if fit.model.family.name == "point_process" else "density": mean}
    return {"prediction": mean}
