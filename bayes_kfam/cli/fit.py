"""`bayes-kfam fit`: a model of one column given others, or of the columns alone."""

from argparse import Namespace

import pandas as pd

from bayes_kfam.cli.columns import DROP, KEEP_OR_DROP, read_classes, read_inputs
from bayes_kfam.cli.messages import in_command_syntax
from bayes_kfam.cli.outputs import check_outputs, write_outputs
from bayes_kfam.cli.table import FileTable
from bayes_kfam.cli.target import choose_family
from bayes_kfam.families.labels import LabelFamily
from bayes_kfam.model import KernelModel
from bayes_kfam.results.effects import effect_table, leading_columns, shows_effects
from bayes_kfam.results.fit import Fit, solution_of


def run(arguments: Namespace) -> None:
    """Fit the model, print its summary and effects, and write the files that were asked for."""
    check_outputs([arguments.file], report=arguments.report, save=arguments.save)
    table, target = FileTable(arguments.file, arguments), arguments.target
    if target is None and arguments.family is None:
        raise ValueError("Name the column to predict with --target, or pass --family density.")
    needs_target = not arguments.family or KernelModel(arguments.family).family.reader.response
    if bool(needs_target) == (target is None):
        need = "needs" if needs_target else "takes no"
        raise ValueError(f"The {arguments.family} family {need} --target.")
    per_row = arguments.exposure, arguments.trials, arguments.offset, arguments.censored
    names = table.choose(arguments.columns, taken=[target, *per_row])
    remedy = DROP if arguments.family in ("density", "point_process") else KEEP_OR_DROP
    X = read_inputs(table, names, remedy if arguments.missing == "error" else None)
    family = arguments.family or choose_family(table, X, arguments)
    model, drop = KernelModel(family, max_rank=arguments.max_rank), arguments.missing == "drop"

    def numbers(name: str | None) -> pd.Series | None:
        if name is None:
            return None
        return table.frame([name], "It must be one.", None if drop else DROP)[name]

    y = (
        read_classes(table, target, drop)
        if isinstance(model.family, LabelFamily)
        else numbers(target)
    )
    fit = model.fit(
        X,
        _in_order(table, y, arguments) if arguments.order else y,
        exposure=numbers(arguments.exposure),
        trials=numbers(arguments.trials),
        offset=numbers(arguments.offset),
        censored=numbers(arguments.censored),
        missing=arguments.missing,
        method=arguments.method,
        draws=arguments.draws,
        random_seed=arguments.seed,
    )
    summary = fit.summary().to_string(float_format="{:.4g}".format)
    print(in_command_syntax(str(fit)), summary, sep="\n\n")
    write_outputs(fit, arguments)
    if shows_effects(solution_of(fit).family, fit.converged):
        _print_effects(fit)


def _in_order(table: FileTable, y: pd.Series | None, arguments: Namespace) -> pd.Series:
    """The target as an ordered categorical, with the labels of --order."""
    order = arguments.order
    if y is None or arguments.family not in (None, "ordinal") or len(set(order)) < len(order):
        raise ValueError("--order lists each label of the target once, for --family ordinal.")
    labels = y.dropna().astype(str).reindex(y.index)
    table.refuse(
        arguments.target, labels.notna() & ~labels.isin(order), "is not listed in --order."
    )
    return labels.astype(pd.CategoricalDtype(order, ordered=True))


def _print_effects(fit: Fit) -> None:
    """Print the importance of the columns, and the effects of the leading ones."""
    ranked, number = fit.importance(), "{:.4g}".format
    print("\nImportance: the sd of the prediction as one column varies\n")
    print(ranked.dropna(axis=1).to_string(float_format=number))
    for name in leading_columns(ranked):
        table = effect_table(fit.effect(name))
        print(f"\nThe prediction along {name}, averaged over the rows (no causal claim)\n")
        print(table.to_string(float_format=number))
