"""MAP and Laplace results against the posterior."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from bayes_kfam._util.arrays import spread_indices
from bayes_kfam.plots.style import BLUE, GREEN, GREY, RED, axes, legend, plain
from bayes_kfam.workflow.comparison import NAMES

_LOOKS: dict[str, dict[str, Any]] = {
    "map": {"color": RED, "marker": "o"},
    "laplace": {"color": GREEN, "marker": "x"},
    "mcmc": {"color": BLUE, "marker": "s"},
}
_MOST_ESTIMATES = 14
_MOST_POINTS = 400


def plot_comparison(comparison: Any) -> Any:
    panels = [_estimates] * bool(len(comparison.estimates)) + [_predictions]
    panels += [_calibration] * bool(comparison._calibration)
    size = (max(3.6 * len(panels), 5), 3.6)
    _, grid = plt.subplots(1, len(panels), figsize=size, layout="constrained", squeeze=False)
    for panel, ax in zip(panels, grid[0], strict=True):
        panel(comparison, axes(ax))
    return grid[0]


def _estimates(comparison: Any, ax: Axes) -> None:
    z = comparison.estimates.filter(regex=" z$")
    furthest = z.abs().max(axis=1).nlargest(_MOST_ESTIMATES).index
    z = z[z.index.isin(furthest)]
    for width in 1, 2:
        ax.axvspan(-width, width, color=BLUE, alpha=0.12, lw=0)
    ax.axvline(0, color=BLUE, lw=1)
    for method in comparison._criteria:
        ax.plot(z[f"{method} z"], range(len(z)), ls="", label=NAMES[method], **_LOOKS[method])
    ax.set_yticks(range(len(z)), [plain(name) for name in z.index])
    ax.set(xlabel="z (bands: 1 and 2 posterior sds)", ylim=(len(z) - 0.5, -0.5), title="Estimates")


def _predictions(comparison: Any, ax: Axes) -> None:
    """Gaps, since on the predictions' own scale every method would lie on one diagonal."""
    reference = comparison._curves[comparison.reference]
    mean, sd = reference.mean.ravel(), reference.sd.ravel()
    shown = np.argsort(mean)[spread_indices(len(mean), _MOST_POINTS)]
    label = f"{NAMES[comparison.reference]} ± 1 sd"
    ax.vlines(mean[shown], -sd[shown], sd[shown], color=BLUE, alpha=0.2, label=label)
    ax.axhline(0, color=BLUE, lw=1)
    for method in comparison._criteria:
        gaps = comparison._curves[method].mean.ravel()[shown] - mean[shown]
        ax.plot(mean[shown], gaps, ls="", ms=2.5, mew=0.7, label=NAMES[method], **_LOOKS[method])
    name = plain(comparison._curve_name)
    ax.set(xlabel=f"posterior mean {name}", ylabel="difference from it", title="Row by row")
    legend(ax, markerscale=2)


def _calibration(comparison: Any, ax: Axes) -> None:
    ax.axline((1, 1), slope=1, color=GREY, lw=1, ls="--")
    for method, curve in comparison._calibration.items():
        ax.plot(*curve, ms=3, lw=1, label=NAMES[method], **_LOOKS[method])
    stated, observed = comparison._calibration_axes
    ax.set(xlabel=stated, ylabel=observed, title="Held-out calibration")
    legend(ax)
