"""The command's subcommands and options."""

import re
import warnings
from argparse import ArgumentParser, ArgumentTypeError
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import pandas as pd

from bayes_kfam.change.two_windows.target import FAMILIES
from bayes_kfam.change.two_windows.two_sample import STATISTICS
from bayes_kfam.cli import change, fit, monitor, novelty, predict, target
from bayes_kfam.data.schema import MISSING
from bayes_kfam.inference.options import METHODS
from bayes_kfam.novelty import STATISTICS as NOVELTY_STATISTICS


class Parser(ArgumentParser):
    """An argument parser whose errors are one line, with no usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"bayes-kfam: error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> ArgumentParser:
    """The parser of the whole command. Its result's `run` is the chosen subcommand's function."""
    parser = Parser(
        prog="bayes-kfam",
        description="Find changes and novel rows, and fit Bayesian kernel models, from a file.",
        epilog="To start: bayes-kfam change --example nile",
    )
    parser.add_argument("--version", action="version", version=version("bayes-kfam"))
    commands = parser.add_subparsers(required=True, metavar="{change,monitor,novelty,fit,predict}")
    for name, summary, add_arguments, module in [
        ("change", "test one moment for a change, or search for changes", _add_change, change),
        ("monitor", "feed a file's new rows to a saved monitor", _add_monitor, monitor),
        ("novelty", "flag rows that are unlike a file of normal ones", _add_novelty, novelty),
        ("fit", "fit a model to a table", _add_fit, fit),
        ("predict", "predict a table's rows with a saved fit", _add_predict, predict),
    ]:
        # Abbreviations would stop working whenever an option was added.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run)
        add_arguments(command)
        _add_reading(command)
    return parser


def _add_change(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("file", nargs="?", type=Path, metavar="FILE", help="rows in time order")
    source.add_argument("--example", choices=["nile"], help="use bundled data, and write a report")
    add = parser.add_argument
    add(
        "--at",
        metavar="LABEL_OR_ROW",
        help="where the later window starts: a time, or a row counted from 0. Write label:50 or "
        "row:50 to say which. Left out, the changes are searched for",
    )
    add(
        "--time",
        metavar="COL",
        help="labels and spaces the rows: one column, several as in year,month, or '' for none "
        "(default: dates, years, or a column that counts)",
    )
    add("--alpha", type=float, default=0.05, help="the chance of a false alarm (default: 0.05)")
    add("--target", metavar="COL", help="with --at: test only this column, given the others")
    add("--family", choices=FAMILIES, metavar="NAME", help=f"the target's: {', '.join(FAMILIES)}")
    add("--min-size", type=float, metavar="KL", help="with --at: the least change that matters")
    add("--statistic", choices=STATISTICS, help="with --at (default: evidence)")
    add("--method", choices=METHODS, help="with --at, for the change's size (default: mcmc)")
    add(
        "--dependence",
        choices=["auto", "none"],
        default="auto",
        help="model seasons, trends and dependence, or take the rows as they are (default: auto)",
    )
    add(
        "--missing",
        choices=MISSING,
        default="error",
        help="what to do with rows that have a missing value (default: error)",
    )
    add("--json", action="store_true", help="print the result as JSON")
    _add_analysis(parser)


def _add_monitor(parser: ArgumentParser) -> None:
    parser.epilog = (
        f"The exit status is 0 with no alarm, {monitor.ALARM} with one and 1 for an error."
    )
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="rows in time order; those seen are skipped")
    add("--state", type=Path, required=True, metavar="STATE.nc", help="read, and then replaced")
    add("--json", action="store_true", help="print the result as JSON")
    add("--report", type=Path, metavar="OUT.html", help="write a self-contained page")
    add(
        "--stale-after",
        type=_duration,
        metavar="TIME",
        help="raise an alarm if there has been no new row for this long, such as 2h or 30min",
    )
    add = parser.add_argument_group("starting a monitor, when there is no state yet").add_argument
    add("--reference", type=Path, metavar="NORMAL", help="at least 50 rows of normal behaviour")
    add("--columns", nargs="+", action="extend", metavar="COL", help="(default: all the others)")
    add("--time", metavar="COL", help="tells which rows are new (default: a column of dates)")
    add("--target", metavar="COL", help="watch only this column, given the others")
    add("--run-length", type=float, metavar="N", help="rows between false alarms (default: 1000)")
    add(
        "--relearn",
        action="store_true",
        default=None,
        help="report a lasting change once, and learn the new normal",
    )
    add("--alpha", type=float, help="the chance of naming any column wrongly (default: 0.05)")
    add("--dependence", choices=["auto", "none"], help="as for `change` (default: auto)")
    add("--missing", choices=MISSING, help="as for `change` (default: error)")
    add("--seed", type=int, metavar="N", help="makes the threshold repeatable")


def _add_novelty(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", type=Path, metavar="REFERENCE", help="rows that are taken as normal")
    add("file", type=Path, metavar="NEW", help="the rows to assess, with those columns")
    add(
        "--columns", nargs="+", action="extend", metavar="COL", help="(default: all of REFERENCE's)"
    )
    add("--alpha", type=float, default=0.05, help="the chance of a false alarm (default: 0.05)")
    add("--fdr", type=float, default=0.1, help="the false discovery rate (default: 0.1)")
    add("--statistic", choices=NOVELTY_STATISTICS, default="surprise", help="(default: surprise)")
    add("--missing", choices=MISSING, default="error", help="as for `fit` (default: error)")
    add("--seed", type=int, default=0, metavar="N", help="chooses any subsample (default: 0)")
    add("--output", type=Path, metavar="OUT.csv", help="(default: standard output)")
    add("--json", action="store_true", help="print the result as JSON, in place of the rows")
    add("--report", type=Path, metavar="OUT.html", help="write a self-contained page")
    add("--save", type=Path, metavar="OUT.nc", help="save the result, its data included")


def _add_fit(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="one observation in each row")
    add("--target", metavar="COL", help="the response; none for density, one_class, point_process")
    add(
        "--family",
        choices=target.FAMILIES,
        metavar="NAME",
        help=f"one of {', '.join(target.FAMILIES)} (default: bernoulli for a target with two "
        "values, categorical for other text, negative_binomial for counts, and normal for other "
        "numbers)",
    )
    add("--method", choices=METHODS, default="mcmc", help="(default: mcmc)")
    add("--exposure", metavar="COL", help="for the poisson and negative_binomial families")
    add("--trials", metavar="COL", help="for the binomial family")
    add("--offset", metavar="COL", help="a known part, on the scale of the link")
    add("--censored", metavar="COL", help="1 or true where the target is only a lower bound")
    add("--order", nargs="+", metavar="LABEL", help="an ordinal target's labels, lowest first")
    add(
        "--missing",
        choices=MISSING,
        default="error",
        help="what to do with rows that have a missing value (default: error)",
    )
    _add_analysis(parser)


def _add_predict(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("saved", type=Path, metavar="SAVED", help="a file written by `fit --save`")
    add("file", type=Path, metavar="FILE", help="has the fit's columns, in any order")
    add("--exposure", metavar="COL", help="for the poisson and negative_binomial families")
    add("--trials", metavar="COL", help="for the binomial family")
    add("--offset", metavar="COL", help="if the fit had one")
    add("--output", type=Path, metavar="OUT.csv", help="(default: standard output)")


def _add_analysis(parser: ArgumentParser) -> None:
    """Add the options that `change` and `fit` share."""
    add = parser.add_argument
    add("--columns", nargs="+", action="extend", metavar="COL", help="(default: all the others)")
    add("--draws", type=int, metavar="N", help="for each of four chains")
    add("--max-rank", type=int, metavar="N", help="the most features in the basis")
    add("--seed", type=int, metavar="N", help="makes the run repeatable")
    add("--report", type=Path, metavar="OUT.html", help="write a self-contained page")
    add("--save", type=Path, metavar="OUT.nc", help="save the result, its data included")


def _add_reading(parser: ArgumentParser) -> None:
    """Add the options that say how a file is read, which every subcommand has."""
    add = parser.add_argument_group("reading the file, should it ask for one of these").add_argument
    add("--sheet", metavar="NAME", help="of an .xlsx workbook (default: the first that is filled)")
    add("--encoding", metavar="NAME", help="such as cp1252 (default: utf-8)")
    add("--separator", type=_separator, metavar="CHAR", help="one character, or `tab`")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    add("--date-format", type=_date_format, metavar="FORMAT", help="such as %%d/%%m/%%Y")
    add("--header-line", type=int, metavar="N", help="the line with the names; 0 if there is none")
    add("--row-names", action="store_true", help="rows start with a name that has no heading")
    add_list = partial(add, nargs="+", action="extend", default=[])
    add_list("--skip-lines", type=int, metavar="N", help="lines to leave out, counted from 1")
    add_list("--categories", metavar="COL", help="columns of labels that look like numbers")
    add(
        "--missing-marker",
        action="append",
        default=[],
        metavar="TEXT",
        help="a cell that means a missing value, such as -999; may be repeated",
    )


def _separator(text: str) -> str:
    """The character that a value of --separator stands for."""
    if text in ("tab", r"\t"):
        return "\t"
    if len(text) != 1:
        raise ArgumentTypeError("it must be one character, or `tab`")
    return text


def _duration(text: str) -> pd.Timedelta:
    """A value of --stale-after. pandas would read a bare number as nanoseconds."""
    with warnings.catch_warnings(action="ignore"):  # of "1d", which pandas spells "1D"
        span = pd.to_timedelta(text, errors="coerce")
    if not re.search("[A-Za-z:]", text) or not span > pd.Timedelta(0):
        raise ArgumentTypeError("it must be a length of time with its unit, such as 2h or 30min")
    return span


def _date_format(text: str) -> str:
    """A value of --date-format, once pandas has accepted its syntax."""
    try:
        pd.to_datetime(["?"], format=text, errors="coerce")
    except (ValueError, re.error) as error:
        fault = "a field is given twice" if isinstance(error, re.error) else str(error).rstrip(".")
        raise ArgumentTypeError(
            f"{fault}. Write it like %d/%m/%Y or '%m/%d/%y %I:%M %p'"
        ) from error
    return text
