"""The sentences of a change test's verdict."""

import numpy as np
import pandas as pd

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.two_windows.permutation import Calibration
from bayes_kfam.change.wording import INTERVAL, percent

_LITTLE_OVERLAP = 2.0  # a KL divergence, beyond which the prior holds the estimate down


def whether(
    later: Array, calibration: Calibration, alpha: float, log_factor: float | None, inflation: float
) -> str:
    windows = f"the {(~later).sum():,} rows before and the {later.sum():,} rows after"
    p_value, at_floor = calibration.p_value, not (calibration.null >= calibration.statistic).any()
    text = (
        f"The distribution changed between {windows}."
        if p_value <= alpha
        else f"No change was detected between {windows}."
    )
    text += (
        f" With no change, a difference this large would turn up about {percent(p_value)} of "
        f"the time{' or less' if at_floor else ''} (p = {p_value:.3g}, against a "
        f"false-alarm rate of {percent(alpha)})."
    )
    if log_factor is not None:
        factor = np.exp(min(abs(log_factor), 20))
        amount = f"{factor:.1f}" if factor < 10 else f"{float(f'{factor:.2g}'):,.0f}"
        amount = "over a million" if factor > 1e6 else amount
        text += (
            f" The Bayes factor is {amount} to 1 in favour of "
            f"{'a change' if log_factor > 0 else 'no change'}"
            f"{', which is weak evidence' if factor < 3 else ''}."
        )
        if p_value <= alpha and log_factor < 1 and inflation > 1:
            text += (
                " It discounts related rows more heavily than the p-value does, and here that "
                "leaves it little to go on."
            )
    return text


def one_class_note(name: str, statistic: float, threshold: float, method: str) -> str:
    text = (
        f"The {name} statistic is {statistic:.3g}, and its threshold is {threshold:.3g}. It mainly "
        "sees data leaving the old range, and can miss a shift or a narrowing."
    )
    if method == "mcmc":
        text += " Its posterior is a generalised one, since the loss is not a likelihood."
    return text


def how_much(kl: pd.Series, changed: bool, difference: str) -> str:
    """`kl` is the divergence's row of the summary, which for a MAP has no interval."""
    if not changed:
        text = "That does not prove that nothing changed"
        if "high" not in kl:
            return f"{text}: a small change can go unseen."
        return (
            f"{text}: a divergence of up to {kl['high']:.2g} is plausible, which is like a shift "
            f"of {_as_shift(kl['high'])} standard deviations in the mean."
        )
    size = kl.get("mean", kl["map"])
    interval = "a point estimate"
    if "high" in kl:
        interval = f"{INTERVAL:.0%} interval {kl['low']:.2g} to {kl['high']:.2g}"
    likeness = f"That is like a shift of {_as_shift(size)} standard deviations in the mean."
    if size > _LITTLE_OVERLAP:
        likeness = "The windows overlap so little that the true size may be far larger."
    return (
        f"The size of the change, as a Kullback–Leibler divergence, is {size:.2g} ({interval}). "
        f"{likeness} {difference}"
    )


def _as_shift(kl: float) -> str:
    return f"{np.sqrt(2 * max(kl, 0)):.2g}"
