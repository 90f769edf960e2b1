"""The page for the draws of a PyMC model of the user's own."""

import re

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arviz_notices import quiet_arviz
from bayes_kfam.checks import Check
from bayes_kfam.inference.diagnostics import convergence_checks
from bayes_kfam.plots.diagnostics import diagnostic_figures
from bayes_kfam.results.page import Page

_MOST_ENTRIES = 20  # of a variable in the table; a larger one is a function, and needs a plot


def sampled_page(idata: xr.DataTree) -> Page:
    """The small variables' estimates, any LOO scores, the checks and the chains' plots."""
    from arviz_stats import summary

    posterior, checks = idata["posterior"].to_dataset(), _checks(idata)
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    small = [
        str(name)
        for name, values in posterior.items()
        if values.size <= _MOST_ENTRIES * chains * draws and not str(name).endswith("weights")
    ]
    finding = f"The model was sampled by {chains} chain(s) of {draws:,} draws."
    failed = ", ".join(check.name for check in checks if not check.passed)
    if any(check.convergence and not check.passed for check in checks):
        finding += f" It has NOT converged, so do not rely on it: see {failed}."
    else:
        finding += f" It converged, with a warning on: {failed}." if failed else " It converged."
    if large := [str(name) for name in posterior if name not in small]:
        finding += f" The table leaves out {', '.join(large)}."
    with quiet_arviz(pareto_k=True):
        tables = (
            [("Estimates", pd.DataFrame(summary(idata, small, round_to="none")))] if small else []
        )
        if "log_likelihood" in idata.children:
            tables.append(("Leave-one-out cross-validation", _scores(idata)))
    seed = idata.attrs.get("random_seed")
    figures = diagnostic_figures(idata, small)
    return Page(
        "A PyMC model", finding, tables, figures, checks, None if seed is None else int(seed)
    )


def _checks(idata: xr.DataTree) -> list[Check]:
    """Those that `bk.sample` wrote down, or else those of convergence."""
    if lines := re.findall(
        r"^(.*?): (pass|WARNING) \((.*)\)$", idata.attrs.get("checks", ""), re.M
    ):
        return [
            Check(name, word == "pass", detail, name != "basis") for name, word, detail in lines
        ]
    posterior = idata["posterior"].to_dataset()
    moving = [
        name for name, values in posterior.items() if np.ptp(values.to_numpy(), axis=(0, 1)).all()
    ]
    statistics = idata["sample_stats"].to_dataset() if "sample_stats" in idata.children else {}
    return convergence_checks(
        posterior[moving or list(posterior)],
        xr.Dataset(statistics) if "diverging" in statistics else None,
    )


def _scores(idata: xr.DataTree) -> pd.DataFrame:
    """A row for each observed variable."""
    from arviz_stats import loo

    rows = {}
    for name in idata["log_likelihood"].data_vars:
        result = loo(idata, var_name=name, pointwise=True)
        rough = int((result.pareto_k > result.good_k).sum())
        rows[name] = float(result.elpd), float(result.se), float(result.p), rough
    columns = ["elpd", "se", "effective parameters", "rows with a large Pareto k"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)
