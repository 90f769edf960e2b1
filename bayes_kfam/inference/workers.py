"""Where a fit's chains run: in this process, in forked copies of it, or in joblib's workers.

A user's `n_jobs` or joblib configuration decides that. With neither, the chains take all the cores
if that saves time: by forks where those are safe, and else by workers. Their draws are the same in
every case.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from functools import partial
from pickle import PicklingError

from joblib import effective_n_jobs

from bayes_kfam._util.forked import can_fork, run_forked
from bayes_kfam._util.parallel import has_idle_workers, may_start_workers, run_tasks
from bayes_kfam.inference.sampler.space import Space

#: The seconds that joblib's workers take to start, and that a run loses to them once ready.
_STARTING_SECONDS, _LOST_SECONDS = 3.5, 0.5
#: The seconds of work that repay the start of forked copies.
_FORKED_FROM = 0.15
#: A copy counts as hung after the first in seconds, plus the second times the seconds expected.
_PATIENCE = 60.0, 10.0


class Workers:
    """Runs tasks on each of so many `chains` in this `space`."""

    def __init__(self, space: Space, chains: int, n_jobs: int | None) -> None:
        self._space, self._n_jobs = space, n_jobs
        unasked = n_jobs is None and may_start_workers()
        #: The cores that may be taken unasked.
        self._cores = min(effective_n_jobs(-1), chains) if unasked else 1
        self._forks, self._in_joblib = can_fork(), False

    def start_for(self, seconds: float) -> bool:
        """Start joblib's workers, if so long a run pays for that, and say whether it did."""
        if self._forks or self._in_joblib or self._cores == 1:
            return False
        delay = _LOST_SECONDS + self._space.loading_seconds
        delay += 0.0 if has_idle_workers() else _STARTING_SECONDS
        if seconds / 2 <= delay:  # two would halve the time
            return False
        self._in_joblib = True
        self.run(partial(_load, self._space), range(self._cores), 0.0)
        return True

    def run[T, R](self, task: Callable[[T], R], chains: Sequence[T], seconds: float) -> list[R]:
        """A task on each chain, for about so many seconds in all.

        Once workers that were not asked for fail to run one, every task runs here.
        """
        if self._cores > 1 and (self._in_joblib or (self._forks and seconds > _FORKED_FROM)):
            with suppress(PicklingError, BrokenExecutor, OSError):
                if self._in_joblib:
                    return run_tasks(task, chains, n_jobs=self._cores, progressbar=False)
                return run_forked(task, chains, self._cores, _PATIENCE[0] + _PATIENCE[1] * seconds)
            self._cores = 1
        return run_tasks(task, chains, n_jobs=self._n_jobs, progressbar=False)


def _load(space: Space, number: int) -> None:
    """A task that only has a worker unpickle the space."""
