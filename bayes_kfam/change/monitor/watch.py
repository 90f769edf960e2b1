"""Watch a stream for a departure from a reference sample."""

from numbers import Real

import numpy as np
import pandas as pd

from bayes_kfam._util.arguments import read_seed
from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam._util.memory import require_memory
from bayes_kfam._util.parallel import progress
from bayes_kfam.change.dependence import Dependence, allow_for_dependence, trend_checks
from bayes_kfam.change.monitor.alarm import Alarm
from bayes_kfam.change.monitor.cusum import Alternatives, calibrate_threshold
from bayes_kfam.change.signals import Signals
from bayes_kfam.change.steps import MIN_SEGMENT
from bayes_kfam.change.wording import caveats, dependence_note
from bayes_kfam.checks import Check, warn_of_failures
from bayes_kfam.data.series import as_batch, read_series
from bayes_kfam.data.tables import TableLike
from bayes_kfam.results.page import Page, Reportable
from bayes_kfam.storage.archive import save
from bayes_kfam.storage.atomic import FilePath
from bayes_kfam.storage.registry import stored

MIN_REFERENCE = 50
_REMEMBERED = 1000  # rows, for an alarm's `after`
_CHUNK = 1024


@stored("monitor")
class Monitor(Reportable):
    """A CUSUM on the kernel log likelihood ratio, with constant time and memory for each row.

    After an alarm it starts again against the same reference, so a lasting change raises alarms
    until you make a new monitor.

    Parameters
    ----------
    reference : table or array, (rows, columns)
        At least 50 rows of normal behaviour, in time order. As many as `run_length` is better.
    run_length : float
        The mean number of rows between false alarms, at least 10. The threshold errs on the long
        side, the more so for a short reference.
    dependence : {"auto", "none"}
        Estimate serial dependence and allow for it, or take the rows to be independent.
    missing : {"error", "drop"}
        What to do with rows that have a missing value. Positions count dropped rows too.
    random_seed : int or Generator, optional
    progressbar : bool

    Attributes
    ----------
    threshold : float
    position : int
        The number of rows fed so far.
    inflation : float
        Because of serial dependence, this many rows of the reference are worth one independent row.
    checks : tuple of Check

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> monitor = Monitor(rng.normal(size=1000), random_seed=0)
    >>> monitor.update(rng.normal(3, size=20))[0].position < 10
    True
    """

    run_length: float
    threshold: float
    position: int
    inflation: float
    checks: tuple[Check, ...]
    random_seed: int
    _missing: str
    _progressbar: bool
    _signals: Signals
    _reference: Array
    _serial: Dependence
    _alternatives: Alternatives
    _sums: Array
    _onsets: Array  # for each sum, the position of the first row since it was zero
    _recent: Array
    _recent_positions: Array

    def __init__(
        self,
        reference: TableLike,
        *,
        run_length: float = 1000,
        dependence: str = "auto",
        missing: str = "error",
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> None:
        if not isinstance(run_length, Real) or not 10 <= float(run_length) < np.inf:
            raise ValueError(f"run_length must be a number of at least 10, not {run_length!r}.")
        self.run_length, self.random_seed = float(run_length), read_seed(random_seed)
        self._missing, self._progressbar = missing, bool(progressbar)
        table, *_ = read_series(reference, "reference", min_rows=MIN_REFERENCE, missing=missing)
        self._signals, checks = Signals.learn(table, keep_constant=True)
        self._reference = table.values[:, self._signals.used]
        rows, columns = self._reference.shape
        require_memory(
            (rows + 2000) * (70 * columns + 700 * (columns > 1)) + 100 * columns**2,
            f"A reference of {rows:,} rows and {columns:,} column(s)",
            "Use a shorter stretch of it, or fewer columns.",
        )
        x, names, whole = self._signals.scale(self._reference), self._signals.names, np.r_[0, rows]
        self._serial, found = allow_for_dependence(x, names, dependence, whole)
        self.checks = (*checks, found, *trend_checks(x, names, whole, self._serial.carry))
        self.inflation = self._serial.inflation

        rng = np.random.default_rng(self.random_seed)
        self._alternatives, unused = Alternatives.learn(self._serial.filter(x), rng)
        block = (
            1 if self.inflation == 1 else min(int(10 * self._serial.remaining), len(unused) // 5)
        )
        self.threshold = calibrate_threshold(
            self._alternatives.log_ratios(unused), block, self.run_length, rng, progressbar
        )
        self.position = 0
        self._sums = np.zeros(len(self._alternatives))
        self._recent = self._reference[:0]
        self._recent_positions = np.empty(0, int)
        self._onsets = np.zeros(len(self._alternatives), int)
        warn_of_failures(self.checks)

    @property
    def score(self) -> float:
        """The largest CUSUM now. An alarm is raised when it passes `threshold`."""
        return float(self._sums.max(initial=0))

    def update(self, rows: TableLike) -> list[Alarm]:
        """Feed one row or many, and return the alarms that they raise.

        The alarms do not depend on how the stream is cut into batches. If any row is refused, none
        is taken.
        """
        labelled = isinstance(rows, pd.Series | pd.DataFrame)
        rows = as_batch(rows, self._signals.columns.names)
        if isinstance(rows, list | tuple | np.ndarray | pd.Series | pd.DataFrame) and not len(rows):
            return []
        table, kept, fed = read_series(rows, "rows", min_rows=0, missing=self._missing)
        values, positions = self._signals.select(table, "rows"), self.position + kept
        history = np.vstack([self._recent, values])
        history_positions = np.append(self._recent_positions, positions)
        sums, onsets, alarms = self._sums.copy(), self._onsets.copy(), []
        for row, onset, score in self._advance(values, positions, sums, onsets):
            stop = len(self._recent) + row + 1
            start = min(int(np.searchsorted(history_positions, onset)), stop - MIN_SEGMENT)
            since = history[max(start, stop - _REMEMBERED, 0) : stop].copy()
            position = int(positions[row])
            label = table.index[row] if labelled else position
            alarms.append(
                Alarm(position, onset, score, label, self._signals.names, self._reference, since)
            )
        self._sums, self._onsets, self.position = sums, onsets, self.position + fed
        self._recent = history[-_REMEMBERED:].copy()
        self._recent_positions = history_positions[-_REMEMBERED:].copy()
        return alarms

    def _advance(
        self, values: Array, positions: Array, sums: Array, onsets: Array
    ) -> list[tuple[int, int, float]]:
        """Update `sums` and `onsets` in place. Gives the row, onset and score of each alarm."""
        last = (self._recent if len(self._recent) else self._reference)[-1:]
        x = self._serial.filter(self._signals.scale(np.vstack([last, values])))
        x = x[len(x) - len(values) :]
        # No tilt of the reference can reach a new value in a column that never varied.
        constant = self._signals.columns.constant[self._signals.used]
        same = np.isclose(values[:, constant], self._reference[0, constant], rtol=1e-12, atol=0)
        novel, alarms = (~same.all(axis=1)).tolist(), []
        starts = range(0, len(x), _CHUNK)
        for start in progress(starts, "Monitoring", self._progressbar) if starts[1:] else starts:
            for row, ratios in enumerate(self._alternatives.log_ratios(x[start:][:_CHUNK]), start):
                onsets[sums == 0] = positions[row]
                sums += ratios
                np.maximum(sums, 0, out=sums)
                if novel[row]:
                    alarms.append((row, int(positions[row]), np.inf))
                elif len(sums) and sums[best := sums.argmax()] > self.threshold:
                    alarms.append((row, int(onsets[best]), float(sums[best])))
                else:
                    continue
                sums[:] = 0
        return alarms

    def save(self, path: FilePath) -> None:
        """Write one netCDF file, from which `bayes_kfam.load` resumes exactly here."""
        save(self, path)

    def __repr__(self) -> str:
        state = (
            f"A monitor with a reference of {len(self._reference):,} rows, set for a false alarm "
            f"every {self.run_length:,.0f} rows or more on average. After {self.position:,} rows "
            f"its score is {self.score:.3g}, and its threshold is {self.threshold:.3g}."
        )
        return "\n\n".join([state, *dependence_note(self.inflation), *caveats(self.checks)])

    def _repr_page_(self) -> Page:
        return Page("Monitor", repr(self), checks=self.checks, random_seed=self.random_seed)
