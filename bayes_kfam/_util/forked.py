"""Brief tasks in forked copies of this process, which start in hundredths of a second.

joblib's workers take seconds to import the package, so they pay only for long work. PyMC also forks
on Linux. Windows cannot, and macOS's BLAS does not survive it.
"""

import multiprocessing
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import cast

from bayes_kfam._util.parallel import blas_threads

#: The seconds after which a copy ends itself, in case it is deadlocked or has lost its parent.
_LIFETIME = 60

#: In a copy, the function that it runs. It is inherited, and so need not be pickled.
_function: Callable[..., object]


def can_fork() -> bool:
    """Whether this is the main thread of a process on Linux."""
    return sys.platform == "linux" and threading.current_thread() is threading.main_thread()


def run_forked[T, R](function: Callable[[T], R], tasks: Sequence[T], copies: int) -> list[R]:
    """`function` on each task, in order and on one BLAS thread, as in `run_tasks`.

    It raises `BrokenExecutor` if a copy dies, or takes over a minute.
    """
    context = multiprocessing.get_context("fork")
    with blas_threads(1), ProcessPoolExecutor(copies, context, _begin, (function,)) as pool:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork")  # of deadlocks, which the lifetime ends
            results = pool.map(_call, tasks)
        return cast(list[R], list(results))


def _begin(function: Callable[..., object]) -> None:
    global _function
    _function = function
    for number in signal.SIGINT, signal.SIGALRM:  # each then ends the copy, with no traceback
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(_LIFETIME)


def _call(task: object) -> object:
    return _function(task)
