"""`bayes-kfam fit`: a model of one column given others, or of the columns alone."""

from argparse import Namespace
from collections.abc import Sequence

import pandas as pd

from bayes_kfam.checks import warn
from bayes_kfam.cli.cells import is_gap, is_missing
from bayes_kfam.cli.outputs import check_outputs, write_outputs
from bayes_kfam.cli.table import CsvTable
from bayes_kfam.families.labels import LabelFamily
from bayes_kfam.model import KernelModel
from bayes_kfam.results.effects import SHOWN_EFFECTS, effect_table, has_effects
from bayes_kfam.results.fit import Fit, solution_of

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
    "density",
    "one_class",
    "point_process",
)
FILL_IN = "Fill in or remove that row."
DROP = "Fill in or remove that row, or pass --missing drop."
KEEP_OR_DROP = "Fill it in, or pass --missing keep or --missing drop."


def run(arguments: Namespace) -> None:
    check_outputs([arguments.file], report=arguments.report, save=arguments.save)
    table, target = CsvTable(arguments), arguments.target
    if target is None and arguments.family is None:
        raise ValueError("Name the column to predict with --target, or pass --family density.")
    model = KernelModel(
        arguments.family or _choose_family(table, target, arguments), max_rank=arguments.max_rank
    )
    family = model.family
    if bool(family.reader.response) == (target is None):
        need = "needs" if family.reader.response else "takes no"
        raise ValueError(f"The {family.name} family {need} --target.")
    drop = arguments.missing == "drop"
    y = (
        _labels(table, target, drop)
        if isinstance(family, LabelFamily)
        else numbers(table, target, drop)
    )
    names = table.choose(arguments.columns, taken=[target, arguments.exposure, arguments.trials])
    X = inputs(table, names, [], None if arguments.missing != "error" else KEEP_OR_DROP)
    fit = model.fit(
        X,
        y,
        exposure=numbers(table, arguments.exposure, drop),
        trials=numbers(table, arguments.trials, drop),
        missing=arguments.missing,
        method=arguments.method,
        draws=arguments.draws,
        random_seed=arguments.seed,
    )
    print(fit, fit.summary().to_string(float_format="{:.4g}".format), sep="\n\n")
    write_outputs(fit, arguments)
    if fit.converged and has_effects(solution_of(fit).family) and len(names) > 1:
        _print_effects(fit)


def numbers(table: CsvTable, name: str | None, gaps: bool = False) -> pd.Series | None:
    remedy = None if gaps else FILL_IN
    return None if name is None else table.frame([name], "It must be one.", remedy)[name]


def inputs(
    table: CsvTable, names: Sequence[str], labelled: Sequence[str], missing_remedy: str | None
) -> pd.DataFrame:
    """Numbers, dates or text. The `labelled` columns are text whatever they hold."""
    columns = {}
    for name in names:
        cells = table.text(name)
        values = None if name in labelled else table.values(name)
        columns[name] = cells.mask(is_gap(cells)) if values is None else values
        if missing_remedy:
            table.refuse(name, columns[name].isna(), f"is a missing value. {missing_remedy}")
    return pd.DataFrame(columns)


def _labels(table: CsvTable, name: str, drop: bool) -> pd.Series:
    kept = ~(drop & is_gap(table.text(name)))
    return table.labels(name, kept).astype(object).reindex(kept.index)


def _print_effects(fit: Fit) -> None:
    ranked, number = fit.importance(), "{:.4g}".format
    print("\nImportance: the sd of the prediction as one column varies\n")
    print(ranked.dropna(axis=1).to_string(float_format=number))
    for name in ranked.index[ranked["mean"] > 0][:SHOWN_EFFECTS]:
        table = effect_table(fit.effect(name))
        print(f"\nThe prediction along {name}, averaged over the rows (no causal claim)\n")
        print(table.to_string(float_format=number))


def _choose_family(table: CsvTable, target: str, arguments: Namespace) -> str:
    if arguments.trials:
        return "binomial"
    cells, drop = table.text(target), arguments.missing == "drop"
    codes = cells.str.fullmatch("0[0-9]+").any()
    values = None if codes else table.values(target)
    if values is None:
        count = cells[~(drop & is_gap(cells))].nunique()
        if count > max(len(cells) / 2, 2):
            table.refuse(
                target,
                ~is_missing(cells),
                f"is one of {count} different texts, too many for classes. Write plain numbers, "
                "or pass --family categorical.",
            )
        return "categorical" if count > 2 else "bernoulli"
    table.refuse(target, values.isna() & (not drop), f"is a missing value. {DROP}")
    if values.nunique() <= 2:
        return "bernoulli"
    if values.dtype.kind == "f" and (values % 1 == 0).all() and values.between(0, 100).all():
        warn(
            f"Column {target!r} is read as a measurement. If it holds classes or counts, pass "
            "--family categorical or --family poisson (negative_binomial if they vary more)."
        )
    return "normal"
