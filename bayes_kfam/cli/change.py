"""`bayes-kfam change`: test a given moment, or search for the changes."""

import json
import warnings
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

import pandas as pd

from bayes_kfam.change import Changes, ChangeTest, change_test, detect_changes
from bayes_kfam.cli.outputs import check_outputs, write_outputs
from bayes_kfam.cli.table import CsvTable
from bayes_kfam.cli.timeline import Timeline, find_time_column


def run(arguments: Namespace) -> None:
    if arguments.example:
        arguments.file = Path(str(files("bayes_kfam.datasets") / f"{arguments.example}.csv"))
        arguments.report = arguments.report or Path(f"{arguments.example}.html")
        arguments.seed = arguments.seed or 0
    for_test = {n: getattr(arguments, n) for n in ("statistic", "method") if getattr(arguments, n)}
    if for_test and arguments.at is None:
        raise ValueError(f"--{next(iter(for_test))} applies to the test of one moment. Pass --at.")
    check_outputs([arguments.file], report=arguments.report, save=arguments.save)
    series, timeline = _read_series(arguments)
    options = {
        "alpha": arguments.alpha,
        "dependence": arguments.dependence,
        "missing": arguments.missing,
        "random_seed": arguments.seed,
    }
    if not arguments.json:
        warnings.filterwarnings("ignore", "The .* check failed")  # the verdict lists them
    result: Changes | ChangeTest
    if arguments.at is None:
        result = detect_changes(series, **options)
        split, time = {}, timeline.index.name
        found = time is not None and not (arguments.time or arguments.example)
        heading = f"Column {time!r} is taken as the time.\n" if found else ""
    else:
        row = timeline.locate(arguments.at)
        result = change_test(series.iloc[:row], series.iloc[row:], **options, **for_test)
        split = {"at": {"row": row, "line": timeline.lines[row], "label": timeline.labels[row]}}
        heading = f"The later window starts at {timeline.describe(row)}.\n"
    if arguments.json:
        print(json.dumps(split | result.to_dict(), indent=2))
    else:
        print(f"{heading}{result}")
    write_outputs(result, arguments)


def _read_series(arguments: Namespace) -> tuple[pd.DataFrame, Timeline]:
    table = CsvTable(arguments)
    time = find_time_column(table, arguments.columns) if arguments.time is None else arguments.time
    timeline = Timeline(table, time or None)
    series = table.frame(
        table.choose(arguments.columns, taken=[time]),
        "If that column labels the rows, pass it as --time. Otherwise pick others with --columns.",
        None if arguments.missing == "drop" else "To skip such rows, pass --missing drop.",
    )
    return series.set_axis(timeline.index), timeline
