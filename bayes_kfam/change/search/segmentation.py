"""Many changes: split wherever a scan is significant, then confirm and place each split."""

from dataclasses import dataclass, field

import numpy as np

from bayes_kfam._util.arrays import Array, is_constant
from bayes_kfam._util.parallel import progress
from bayes_kfam.change.score import Score
from bayes_kfam.change.search.scan import Scan, search_rank, window_scores
from bayes_kfam.change.signals import standardise
from bayes_kfam.change.steps import MIN_SEGMENT


@dataclass(frozen=True, eq=False)
class Search:
    """A stretch is tested at its share of `alpha`, by length.

    The shares of the stretches that hold no change sum to at most `alpha`, which therefore bounds
    the chance of any false change. The p-values are scaled up to match.
    """

    x: Array
    inflation: float
    alpha: float
    rng: np.random.Generator
    _confirmed: dict[tuple[int, int], float] = field(default_factory=dict)

    def run(self, progressbar: bool) -> tuple[float, dict[int, float]]:
        """The p-value for any change at all, and the p-value of each change by position."""
        cuts: dict[int, float] = {}
        waiting, p_values = [(0, len(self.x))], []
        with progress(None, "Searching", progressbar, total=len(self.x), unit=" rows") as bar:
            while waiting:
                start, stop = waiting.pop()
                p, scan = self._test(start, stop, inner=True)
                p_values.append(p)
                if scan is None or p > self.alpha:
                    bar.update(stop - start)
                    continue
                found = [start + cut for cut in scan.cuts()]
                cuts |= dict.fromkeys(found, p)
                waiting += zip([start, *found], [*found, stop], strict=True)
        kept, dropped = self._prune(cuts)
        return (dropped if cuts and not kept else p_values[0]), kept

    def _test(self, start: int, stop: int, *, inner: bool) -> tuple[float, Scan | None]:
        rows, share = self.x[start:stop], (stop - start) / len(self.x)
        if len(rows) < 2 * MIN_SEGMENT or is_constant(rows).all():
            return 1.0, None
        scan = Scan.of(rows, self.inflation, inner=inner)
        return min(1.0, scan.p_value(self.alpha * share, self.rng) / share), scan

    def _prune(self, cuts: dict[int, float]) -> tuple[dict[int, float], float]:
        """Drop the weakest cut until each is significant between its two neighbours.

        Gives the cuts that are left, and the p-value of the last one to go.
        """
        cuts, dropped = dict(cuts), 1.0
        while cuts:
            bounds = [0, *sorted(cuts), len(self.x)]
            p_values = {
                cut: max(cuts[cut], self._confirm(start, stop))
                for start, cut, stop in zip(bounds, bounds[1:], bounds[2:], strict=False)
            }
            weakest = max(p_values, key=p_values.__getitem__)
            if p_values[weakest] <= self.alpha:
                return p_values, dropped
            dropped = p_values[weakest]
            del cuts[weakest]
        return {}, dropped

    def _confirm(self, start: int, stop: int) -> float:
        if (start, stop) not in self._confirmed:
            self._confirmed[start, stop] = self._test(start, stop, inner=False)[0]
        return self._confirmed[start, stop]


def place_cuts(
    x: Array, cuts: list[int], inflation: float
) -> tuple[list[int], list[tuple[int, Array]], Array]:
    """Move each cut to its most probable row between its neighbours.

    Gives the rows, each posterior with the row at which it starts, and the score of every row.
    """
    bounds, posteriors = [0, *cuts, len(x)], []
    score = np.full(len(x), np.nan) if cuts else split_scores(x, inflation)
    for number in range(1, len(bounds) - 1):
        start, stop = bounds[number - 1], bounds[number + 1]
        scores = split_scores(x[start:stop], inflation)
        bounds[number] = start + int(np.nanargmax(scores))
        score[start:stop] = np.fmax(score[start:stop], scores)
        weights = np.exp(scores[MIN_SEGMENT : 1 - MIN_SEGMENT] - np.nanmax(scores))
        posteriors.append((start + MIN_SEGMENT, weights / weights.sum()))
    return bounds[1:-1], posteriors, score


def split_scores(x: Array, inflation: float) -> Array:
    """The log Bayes factor for a new segment starting at each row; NaN too near the ends."""
    splits = np.arange(MIN_SEGMENT, len(x) - MIN_SEGMENT + 1)
    score = Score.of(standardise(x), tolerance=0.01, max_rank=search_rank(x))
    scores = np.full(len(x), np.nan)
    scores[splits] = window_scores(score, splits, len(x), inflation)
    return scores


def shortest_interval(probabilities: Array, mass: float) -> tuple[int, int]:
    """The first and last of the fewest consecutive positions that hold `mass` and the mode."""
    below = np.append(0, np.cumsum(probabilities))
    mode = probabilities.argmax()
    starts = np.arange(mode + 1)
    stops = np.maximum(np.searchsorted(below, below[starts] + mass), mode + 1)
    starts, stops = starts[stops < len(below)], stops[stops < len(below)]
    best = np.lexsort((below[starts] - below[stops], stops - starts))[0]
    return int(starts[best]), int(stops[best] - 1)
