"""Run the default sampler's chains: warm them up together, and sample until they pass their checks.

The chains advance in segments whose lengths do not depend on the clock. So the draws are the same
wherever `workers.py` runs the segments, and a run can move to other cores once it proves long.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import geometric_mean

import numpy as np
import xarray as xr
from tqdm import tqdm

from bayes_kfam._util.arrays import Array, labelled, spread_indices
from bayes_kfam._util.parallel import blas_threads, progress
from bayes_kfam.inference.diagnostics import SamplerOutput, Watch
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.inference.sampler.chain import Chain, ChainState, Evaluations, Sampler
from bayes_kfam.inference.sampler.new_modes import with_new_mode
from bayes_kfam.inference.sampler.record import STATISTICS, Record
from bayes_kfam.inference.sampler.space import Draw
from bayes_kfam.inference.sampler.warm_up import (
    largest_autocorrelation,
    refitted,
    stage_lengths,
    thinning_needed,
    with_paced_jumps,
)
from bayes_kfam.inference.time_estimate import TimeEstimate
from bayes_kfam.inference.workers import Workers

#: The warm-up ends early once the lag-1 autocorrelation is under the first, with at least the
#: second number of draws. Looser values save time, and risk a sampler that has not seen the tails.
_MIXING, _FEWEST_TO_JUDGE = 0.35, 250
#: The lag-1 autocorrelation that thinning aims at, and the most thinning: in the warm-up, and for a
#: number of draws that the user set. Lower aims give more effective draws, and take longer.
_IN_WARM_UP, _FOR_SET_DRAWS = (0.85, 3), (0.55, 6)
#: The most iterations for each draw that is returned. It bounds the wait for a chain that is stuck.
_LONGEST = 32
#: A round adds this share of the draws that the checks seem to lack, since the worst of many noisy
#: figures overstates those. It adds at least the second share of all so far, and at most as many.
_OF_SHORTFALL, _LEAST_GROWTH = 0.5, 0.125
#: How many times too short the chains must be for a refit between rounds.
_WORTH_A_REFIT = 1.25
#: How many times nearer to passing a round must be alone, for the earlier ones to count as warm-up.
#: Less would drop them by chance, and with them any tail that only they have seen.
_FAR_BETTER = 4.0
#: How many times too short the chains must be for a new mode to be worth another warm-up.
_FAR_SHORT = 4.0
#: Iterations in a segment. Fewer show the progress more finely, and wait on the workers more often.
_SEGMENT = 500
#: The most gradients that a segment keeps for the metric. More fit it better, and take memory.
_MOST_GRADIENTS = 150

#: The model's variables, from the chains' draws.
type Naming = Callable[[Record], xr.Dataset]


@dataclass
class Chains:
    """All the chains of one fit, with the sampler that they share. Each run updates them."""

    sampler: Sampler
    states: list[ChainState]
    options: RunOptions
    timer: TimeEstimate
    #: What the last segment saw of the log density.
    _seen: Evaluations = field(default_factory=lambda: Evaluations([], [], []))
    #: How long an iteration took in each of the last two. A short segment may be slow by chance.
    _seconds: deque[float] = field(default_factory=lambda: deque(maxlen=2))

    def __post_init__(self) -> None:
        self._workers = Workers(self.sampler.space, len(self.states), self.options.n_jobs)

    def warm_up(self) -> Iterator[Array]:
        """Tune the chains and refit their sampler, in stages, as far as the result is iterated.

        It yields the recent draws (n, η) before each refit, so that the caller may begin again.
        """
        lengths, thinning = stage_lengths(self.options.tune), 1
        recent: Record | None = None
        with self._progress("Warming up", self.options.tune) as bar:
            while lengths:
                new = self._advance(length := lengths.pop(0), bar, tuning=True)
                self._share_step_sizes()
                self.sampler = with_paced_jumps(self.sampler, self._seen.jump_rates, bool(lengths))
                if length >= 10 and lengths:  # the last stage only fits the step sizes
                    recent = Record.end_to_end([recent.later_half(), new]) if recent else new
                    yield np.concatenate(recent.points)
                    if self._add_any_new_mode(pooled := recent.pooled()):
                        bar.close()
                        yield from self.warm_up()
                        return
                    correlation, used = largest_autocorrelation(new), self.states[0].thinning
                    if used == 1 and correlation < _MIXING and len(pooled) >= _FEWEST_TO_JUDGE:
                        del lengths[:-1]  # further refits could gain little
                    self._refit(pooled, correlation, last=len(lengths) == 1)
                    self._thin(thinning_needed(correlation, used, *_IN_WARM_UP))
                    thinning = thinning_needed(correlation, used, *_FOR_SET_DRAWS)
                    self._expect(sum(lengths) + self.options.draws)
        self._thin(1 if self.options.default_draws else thinning)
        self._expect(self.options.draws * self.states[0].thinning)

    def sample(self, name: Naming, watch: Watch) -> SamplerOutput:
        """Draw and, unless the user set the number of draws, go on while R-hat or ESS fails.

        The result always has the same number of draws, evenly spaced along the chains. If they find
        another mode, they are warmed up again and begin anew.

        Parameters
        ----------
        name : Naming
            Turns the raw draws into the model's named variables.
        watch : Watch
            Selects the variables whose convergence is checked.

        Returns
        -------
        SamplerOutput
        """
        output = partial(_output, count=self.options.draws, name=name, watch=watch)
        while (samples := self._sample_in_rounds(output)) is None:
            deque(self.warm_up(), 0)
        return samples

    def _sample_in_rounds(self, output: Callable[[Record], SamplerOutput]) -> SamplerOutput | None:
        """The draws, or None once the sampler has a new mode.

        Each round lengthens the chains by what the checks suggest. If a refit makes them mix far
        better, as when they have found a long tail, the earlier rounds are dropped.
        """
        count = self.options.draws
        with self._progress("Sampling", count) as bar:
            kept = self._advance(count, bar)
            samples, left = output(kept), (_LONGEST - self.states[0].thinning) * count
            while self.options.default_draws and samples.shortfall > 1 and left > 0:
                if samples.shortfall > _FAR_SHORT and self._add_any_new_mode(kept.pooled()):
                    return None
                if samples.shortfall > _WORTH_A_REFIT:  # the warm-up may have missed a tail
                    self._refit(kept.pooled(), largest_autocorrelation(kept), last=True)
                if kept.length >= 2 * count:  # to bound the memory
                    kept = kept.thinned(np.arange(0, kept.length, 2))
                    self._thin(2 * self.states[0].thinning)
                thinning = self.states[0].thinning
                growth = np.clip(_OF_SHORTFALL * (samples.shortfall - 1), _LEAST_GROWTH, 1)
                more = math.ceil(min(kept.length * growth, left / thinning))
                bar.total, left = bar.total + more, left - more * thinning
                self._expect(more * thinning)
                new = self._advance(more, bar)
                samples = output(kept := Record.end_to_end([kept, new]))
                if more >= count and samples.shortfall > 1:
                    alone = output(new)
                    if _FAR_BETTER * alone.shortfall < samples.shortfall:
                        kept, samples = new, alone
        return samples

    def _progress(self, label: str, total: int) -> tqdm:
        return progress(None, label, self.options.progressbar, total=total)

    def _add_any_new_mode(self, draws: Sequence[Draw]) -> bool:
        """Give the sampler any new mode of η that the draws show. If so, it needs a warm-up."""
        with blas_threads(1):
            found = with_new_mode(self.sampler, draws)
        if found:
            self.sampler = found
            self._thin(1)
        return bool(found)

    def _refit(self, draws: Sequence[Draw], correlation: float, last: bool) -> None:
        with blas_threads(1):
            thinning = self.states[0].thinning
            self.sampler = refitted(self.sampler, draws, correlation, thinning, self._seen, last)

    def _thin(self, thinning: int) -> None:
        for state in self.states:
            state.thinning = thinning

    def _share_step_sizes(self) -> None:
        for steps in zip(*(state.steps for state in self.states), strict=True):
            mean = geometric_mean(step.value for step in steps)
            for step in steps:
                step.value = mean

    def _expect(self, iterations: int) -> None:
        """With this many more iterations ahead, start any workers that pay, or tell the user."""
        if not self._workers.start_for(seconds := self._seconds_for(iterations)):
            self.timer.expect(seconds)

    def _seconds_for(self, iterations: int) -> float:
        return min(self._seconds, default=0.0) * iterations

    def _advance(self, count: int, bar: tqdm, tuning: bool = False) -> Record:
        """The next `count` kept draws of each chain."""
        kept, thinning = [], self.states[0].thinning
        segments = 1 if tuning else min(math.ceil(count * thinning / _SEGMENT), count)
        for length in np.diff(np.linspace(0, count, segments + 1).astype(int)):
            began, segment = time.perf_counter(), partial(_segment, self.sampler, length, tuning)
            results = self._workers.run(segment, self.states, self._seconds_for(length * thinning))
            self._seconds.append((time.perf_counter() - began) / (length * thinning))
            self.states, new, seen = map(list, zip(*results, strict=True))
            self._seen = Evaluations(*(list(itertools.chain(*p)) for p in zip(*seen, strict=True)))
            kept.append(Record.side_by_side(new))
            bar.update(length)
        return Record.end_to_end(kept)


def _segment(
    sampler: Sampler, count: int, tuning: bool, state: ChainState
) -> tuple[ChainState, Record, list[Array]]:
    """Advance one chain. It returns its state, its draws, and each part of its `Evaluations`.

    The state is among them since a worker changes only a copy.
    """
    chain = Chain(sampler, state, tuning)
    kept, gradients = chain.run(count), chain.seen.gradients
    gradients = [gradients[i] for i in spread_indices(len(gradients), _MOST_GRADIENTS)]
    return state, kept, [np.array(part) for part in chain.seen._replace(gradients=gradients)]


def _output(kept: Record, count: int, name: Naming, watch: Watch) -> SamplerOutput:
    """`count` evenly spaced draws of each chain, as the model's variables."""
    kept = kept.thinned(spread_indices(kept.length, count)) if kept.length > count else kept
    statistics = {
        key: labelled(kept.statistics[..., i].astype(kind), ("chain", "draw"), {})
        for i, (key, kind) in enumerate(STATISTICS.items())
    }
    return SamplerOutput(name(kept), xr.Dataset(statistics), watch)
