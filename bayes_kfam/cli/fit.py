"""`bayes-kfam fit`: a model of one column given others, or of the columns alone."""

from argparse import Namespace

import pandas as pd

from bayes_kfam.checks import warn
from bayes_kfam.cli.cells import is_missing
from bayes_kfam.cli.outputs import check_outputs, write_outputs
from bayes_kfam.cli.table import CsvTable
from bayes_kfam.families.labels import LabelFamily
from bayes_kfam.model import KernelModel

FAMILIES = (
    "bernoulli",
    "categorical",
    "hinge",
    "normal",
    "natural_normal",
    "conditional_density",
    "poisson",
    "density",
    "one_class",
    "point_process",
)
FILL_IN = "Fill in or remove that row."


def run(arguments: Namespace) -> None:
    check_outputs([arguments.file], report=arguments.report, save=arguments.save)
    table, target = CsvTable(arguments), arguments.target
    if target is None and arguments.family is None:
        raise ValueError("Name the column to predict with --target, or pass --family density.")
    model = KernelModel(
        arguments.family or _choose_family(table, target), max_rank=arguments.max_rank
    )
    family = model.family
    if bool(family.reader.response) == (target is None):
        need = "needs" if family.reader.response else "takes no"
        raise ValueError(f"The {family.name} family {need} --target.")
    y = table.labels(target) if isinstance(family, LabelFamily) else numbers(table, target)
    names = table.choose(arguments.columns, taken=[target, arguments.exposure])
    X = table.frame(names, "Encode it as numbers, or pick others with --columns.", FILL_IN)
    exposure = numbers(table, arguments.exposure)
    fit = model.fit(
        X.reset_index(drop=True),
        None if y is None else y.reset_index(drop=True),
        exposure=None if exposure is None else exposure.to_numpy(),
        method=arguments.method,
        draws=arguments.draws,
        random_seed=arguments.seed,
    )
    print(fit, fit.summary().to_string(float_format="{:.4g}".format), sep="\n\n")
    write_outputs(fit, arguments)


def numbers(table: CsvTable, name: str | None) -> pd.Series | None:
    return None if name is None else table.frame([name], "It must be one.", FILL_IN)[name]


def _choose_family(table: CsvTable, target: str) -> str:
    cells = table.text(target)
    codes = cells.str.fullmatch("0[0-9]+").any()
    values = None if codes else table.values(target)
    if values is None:
        count = cells.nunique()
        if count > max(len(cells) / 2, 2):
            table.refuse(
                target,
                ~is_missing(cells),
                f"is one of {count} different texts, too many for classes. Write plain numbers, "
                "or pass --family categorical.",
            )
        return "categorical" if count > 2 else "bernoulli"
    table.refuse(target, values.isna(), f"is a missing value. {FILL_IN}")
    if values.nunique() <= 2:
        return "bernoulli"
    if values.dtype.kind == "f" and (values % 1 == 0).all() and values.between(0, 100).all():
        warn(
            f"Column {target!r} is read as a measurement. If it holds classes or counts, pass "
            "--family categorical or --family poisson."
        )
    return "normal"
