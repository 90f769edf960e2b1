"""The result of a change test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.ratio import Ratio
from bayes_kfam.change.signals import Signals, soft_clip
from bayes_kfam.change.two_windows.permutation import Calibration
from bayes_kfam.change.two_windows.support import Supports
from bayes_kfam.change.two_windows.verdict import how_much, one_class_note, whether
from bayes_kfam.change.wording import (
    INTERVAL,
    caveats,
    checks_as_dicts,
    dependence_note,
    describe_columns,
    largest_difference,
    percent,
)
from bayes_kfam.checks import Check
from bayes_kfam.data.tables import TableLike, read_table, row_labels
from bayes_kfam.plots.change_test import Samples, plot_null, plot_samples, plot_size
from bayes_kfam.plots.diagnostics import diagnostic_figures
from bayes_kfam.results.page import Page, Reportable
from bayes_kfam.results.summary import METHOD_NAMES
from bayes_kfam.storage.archive import save
from bayes_kfam.storage.atomic import FilePath
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Pooled(NamedTuple):
    """What comparing tests needs: both windows' rows, the model, and the log ratio at such rows."""

    values: Array
    model: Ratio | Supports
    log_ratio: Callable[[Array], xr.DataArray]


@stored("change_test")
@dataclass(frozen=True, eq=False, repr=False)
class ChangeTest(Reportable):
    """Whether two windows differ (`changed`, `p_value`), and by how much (`idata`, `log_ratio`).

    Attributes
    ----------
    statistic_name : {"evidence", "glr", "novelty"}
    alpha : float
    method : {"mcmc", "laplace", "map"}
    inflation : float
        Because of serial dependence, this many rows were counted as one independent row.
    checks : tuple of Check
        Of the data and of convergence. Each has `name`, `passed` and `detail`.
    random_seed : int
        Reproduces the test, even if none was given.
    seconds : float
    """

    statistic_name: str
    alpha: float
    method: str
    inflation: float
    checks: tuple[Check, ...]
    random_seed: int
    seconds: float
    _calibration: Calibration
    _model: Ratio | Supports
    _signals: Signals
    _values: Array
    _later: Array

    @property
    def changed(self) -> bool:
        """Whether `p_value <= alpha`, which is the same as `statistic > threshold`."""
        return self.p_value <= self.alpha

    @property
    def p_value(self) -> float:
        return self._calibration.p_value

    @property
    def statistic(self) -> float:
        """What the permutations calibrate. For "evidence", the log Bayes factor expanded at 0."""
        return self._calibration.statistic

    @property
    def threshold(self) -> float:
        return self._calibration.threshold(self.alpha)

    @property
    def null_distribution(self) -> Array:
        """The statistic for each permutation."""
        return self._calibration.null

    @property
    def log_bayes_factor(self) -> float | None:
        """For a change against none, from the real fits. None for the one-class statistics."""
        return self._model.log_bayes_factor

    @property
    def raw_sum(self) -> float:
        """The MAP's sum over the later window without g, as Canu and Smola print it.

        It is Σθ₁ − θ₀ for "glr", Σθ₀ for "novelty" and the summed log odds for "evidence". It has
        no threshold.
        """
        return float(self.idata["point_estimate"]["raw_sum"])

    @property
    def idata(self) -> xr.DataTree:
        """For ArviZ: `log_glr`, and `kl` or `novelty`, in `point_estimate` and `posterior`."""
        return self._model.idata

    @property
    def converged(self) -> bool:
        """Whether the optimiser or the sampler passed its checks. The p-value needs neither."""
        return all(check.passed for check in self.checks if check.convergence)

    @property
    def before(self) -> pd.DataFrame:
        """The rows and columns that were tested."""
        return pd.DataFrame(self._values[~self._later], columns=list(self._signals.names))

    @property
    def after(self) -> pd.DataFrame:
        """The rows and columns that were tested."""
        return pd.DataFrame(self._values[self._later], columns=list(self._signals.names))

    def log_ratio(self, X: TableLike) -> xr.DataArray:
        """log p_after(x) − log p_before(x), by (chain, draw, obs); for a MAP, by obs alone."""
        values = self._signals.select(read_table(X), "X")
        return self._log_ratio(values).assign_coords(row_labels(X))

    def _log_ratio(self, values: Array, *, point: bool = False) -> xr.DataArray:
        x = soft_clip(self._signals.scale(values))
        return self._model.log_ratio(x, point=point).rename("log_ratio")

    def summary(self) -> pd.DataFrame:
        """The size of the change: the MAP, and the posterior's mean, sd and 90% interval."""
        rows = {}
        for name in "log_glr", "kl" if self.statistic_name == "evidence" else "novelty":
            rows[name] = {"map": float(self.idata["point_estimate"][name])}
            if self.method != "map":
                draws = self.idata["posterior"][name].to_numpy()
                low, high = np.quantile(draws, [(1 - INTERVAL) / 2, (1 + INTERVAL) / 2])
                rows[name] |= {"mean": draws.mean(), "sd": draws.std(), "low": low, "high": high}
        return pd.DataFrame(rows).T

    def to_dict(self) -> dict[str, Any]:
        """The findings, as values that `json.dumps` accepts."""
        names = "changed p_value alpha statistic_name statistic threshold log_bayes_factor raw_sum"
        names += " method inflation converged random_seed seconds"
        return {name: getattr(self, name) for name in names.split()} | {
            "rows": {"before": int((~self._later).sum()), "after": int(self._later.sum())},
            "columns": list(self._signals.names),
            "permutations": len(self.null_distribution),
            "size": self.summary().to_dict("index"),
            "checks": checks_as_dicts(self.checks),
            "verdict": repr(self),
        }

    def plot(self, column: str | int | None = None) -> "Figure":
        """The two samples, the posterior, the null distribution and the log density ratio.

        With several columns, `column` chooses the one to show. By default it is the one or two
        that matter most.
        """
        samples = Samples(self._values, self._later, self._signals.names, self._log_ratio)
        figure, left, right = plot_samples(samples, column)
        decision = self.statistic, self.threshold, self.p_value
        plot_null(self.null_distribution, *decision, self.statistic_name, left)
        name, label = "log_glr", "log likelihood ratio of the later window"
        if self.statistic_name == "novelty":
            name, label = "novelty", "novelty statistic"
        draws = None if self.method == "map" else self.idata["posterior"][name].to_numpy()
        plot_size(self.summary().loc[name], draws, label, right)
        return figure

    def save(self, path: FilePath) -> None:
        """Write one netCDF file, the data included, for `bayes_kfam.load`."""
        save(self, path)

    def _pooled_(self) -> Pooled:
        """For the package's other layers, as `_repr_page_` is."""
        return Pooled(self._values, self._model, self._log_ratio)

    def __repr__(self) -> str:
        later, log_factor = self._later, self.log_bayes_factor
        finding = whether(later, self._calibration, self.alpha, log_factor, self.inflation)
        if self.statistic_name == "evidence":
            moved = largest_difference(
                self._values[~later], self._values[later], self._signals.names
            )
            size = how_much(self.summary().loc["kl"], self.changed, moved)
        else:
            size = one_class_note(self.statistic_name, self.statistic, self.threshold, self.method)
        return "\n\n".join([finding, size, *dependence_note(self.inflation), *caveats(self.checks)])

    def _repr_page_(self) -> Page:
        caption = (
            "Top: the two samples, and where the density rose and fell. Bottom: the statistic "
            "against what chance gives, which says whether there is a change, and the posterior "
            "of its size, which stays a little above zero even with no change."
        )
        figures: list[tuple[str, Callable[[], Figure]]] = [(caption, self.plot)]
        if self.method == "mcmc":
            free = [name for name in ("lengthscale", "sigma") if name in self.idata["posterior"]]
            figures += diagnostic_figures(self.idata, [*self.summary().index, *free])
        windows = {"before": self._values[~self._later], "after": self._values[self._later]}
        described = {window: describe_columns(values) for window, values in windows.items()}
        columns = {f"{k} {w}": described[w][k] for k in described["before"] for w in windows}
        decision = {
            "statistic": self.statistic,
            "threshold": self.threshold,
            "p-value": self.p_value,
            "log Bayes factor": self.log_bayes_factor,
        }
        settings = self._model.settings | {
            "inference": f"{METHOD_NAMES[self.method]}, in {self.seconds:.2g} s",
            "permutations": f"{len(self.null_distribution):,}",
        }
        ends = {"low": percent((1 - INTERVAL) / 2), "high": percent((1 + INTERVAL) / 2)}
        return Page(
            title="Change test",
            finding=repr(self),
            tables=[
                ("Is there a change?", pd.DataFrame(decision, index=[self.statistic_name])),
                ("How large is it?", self.summary().rename(columns=ends)),
                ("The columns", pd.DataFrame(columns, index=list(self._signals.names))),
                ("The model and its priors", pd.DataFrame({"setting": settings})),
            ],
            figures=figures,
            checks=self.checks,
            random_seed=self.random_seed,
        )
