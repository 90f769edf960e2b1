"""A change test in words and tables."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayes_kfam.change.wording import (
    INTERVAL,
    caveats,
    dependence_note,
    describe_columns,
    largest_difference,
    percent,
)
from bayes_kfam.results.page import Page
from bayes_kfam.results.summary import METHOD_NAMES

if TYPE_CHECKING:
    from bayes_kfam.change.two_windows.outcome import ChangeTest

_LITTLE_OVERLAP = 2.0  # a KL divergence, beyond which the prior holds the estimate down


def verdict(test: "ChangeTest") -> str:
    return "\n\n".join(
        [_whether(test), *_how_much(test), *dependence_note(test.inflation), *caveats(test.checks)]
    )


def _whether(test: "ChangeTest") -> str:
    windows = f"the {(~test._later).sum():,} rows before and the {test._later.sum():,} rows after"
    at_floor = not (test.null_distribution >= test.statistic).any()
    text = (
        f"The distribution changed between {windows}."
        if test.changed
        else f"No change was detected between {windows}."
    )
    text += (
        f" With no change, a difference this large would turn up about {percent(test.p_value)} of "
        f"the time{' or less' if at_floor else ''} (p = {test.p_value:.3g}, against a "
        f"false-alarm rate of {percent(test.alpha)})."
    )
    if (log_factor := test.log_bayes_factor) is not None:
        factor = np.exp(min(abs(log_factor), 20))
        amount = f"{factor:.1f}" if factor < 10 else f"{float(f'{factor:.2g}'):,.0f}"
        amount = "over a million" if factor > 1e6 else amount
        text += (
            f" The Bayes factor is {amount} to 1 in favour of "
            f"{'a change' if log_factor > 0 else 'no change'}"
            f"{', which is weak evidence' if factor < 3 else ''}."
        )
        if test.changed and log_factor < 1 and test.inflation > 1:
            text += (
                " It discounts related rows more heavily than the p-value does, and here that "
                "leaves it little to go on."
            )
    return text


def _how_much(test: "ChangeTest") -> list[str]:
    if test.statistic_name != "evidence":
        text = (
            f"The {test.statistic_name} statistic is {test.statistic:.3g}, and its threshold is "
            f"{test.threshold:.3g}. It mainly sees data leaving the old range, and can miss a "
            "shift or a narrowing."
        )
        if test.method == "mcmc":
            text += " Its posterior is a generalised one, since the loss is not a likelihood."
        return [text]
    kl = test.summary().loc["kl"]
    if not test.changed:
        text = "That does not prove that nothing changed"
        if test.method == "map":
            return [f"{text}: a small change can go unseen."]
        return [
            f"{text}: a divergence of up to {kl['high']:.2g} is plausible, which is like a shift "
            f"of {_as_shift(kl['high'])} standard deviations in the mean."
        ]
    size = kl.get("mean", kl["map"])
    interval = "a point estimate"
    if test.method != "map":
        interval = f"{INTERVAL:.0%} interval {kl['low']:.2g} to {kl['high']:.2g}"
    likeness = f"That is like a shift of {_as_shift(size)} standard deviations in the mean."
    if size > _LITTLE_OVERLAP:
        likeness = "The windows overlap so little that the true size may be far larger."
    return [
        f"The size of the change, as a Kullback–Leibler divergence, is {size:.2g} ({interval}). "
        f"{likeness} "
        + largest_difference(
            test._values[~test._later], test._values[test._later], test._signals.names
        )
    ]


def _as_shift(kl: float) -> str:
    return f"{np.sqrt(2 * max(kl, 0)):.2g}"


def outcome_page(test: "ChangeTest") -> Page:
    def panels() -> Any:
        return test.plot()

    figures: list[tuple[str, Any]] = [
        (
            "Top: the two samples, and where the density rose and fell. Bottom: the statistic "
            "against what chance gives, which says whether there is a change, and the posterior "
            "of its size, which stays a little above zero even with no change.",
            panels,
        )
    ]
    if test.method == "mcmc":
        from bayes_kfam.plots.diagnostics import diagnostic_figures

        free = [name for name in ("lengthscale", "sigma") if name in test.idata["posterior"]]
        figures += diagnostic_figures(test.idata, [*test.summary().index, *free])
    windows = {"before": test._values[~test._later], "after": test._values[test._later]}
    described = {window: describe_columns(values) for window, values in windows.items()}
    columns = {f"{k} {w}": described[w][k] for k in described["before"] for w in windows}
    decision = {
        "statistic": test.statistic,
        "threshold": test.threshold,
        "p-value": test.p_value,
        "log Bayes factor": test.log_bayes_factor,
    }
    settings = test._model.settings | {
        "inference": f"{METHOD_NAMES[test.method]}, in {test.seconds:.2g} s",
        "permutations": f"{len(test.null_distribution):,}",
    }
    ends = {"low": percent((1 - INTERVAL) / 2), "high": percent((1 + INTERVAL) / 2)}
    return Page(
        title="Change test",
        finding=verdict(test),
        tables=[
            ("Is there a change?", pd.DataFrame(decision, index=[test.statistic_name])),
            ("How large is it?", test.summary().rename(columns=ends)),
            ("The columns", pd.DataFrame(columns, index=list(test._signals.names))),
            ("The model and its priors", pd.DataFrame({"setting": settings})),
        ],
        figures=figures,
        checks=test.checks,
        random_seed=test.random_seed,
    )
