"""Tasks in forked copies of this process, which start in hundredths of a second.

joblib's workers take seconds to import the package and to compile a model. PyMC also forks on
Linux. Windows cannot, and neither macOS's BLAS nor JAX survives it.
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

#: In a copy, the function that it runs. It is inherited, and so need not be pickled.
_function: Callable[..., object]


def can_fork() -> bool:
    """Whether this is the main thread of a process on Linux that has not loaded JAX."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return sys.platform == "linux" and in_main_thread and "jax" not in sys.modules


def run_forked[T, R](
    function: Callable[[T], R], tasks: Sequence[T], copies: int, lifetime: float
) -> list[R]:
    """`function` on each task, in order and on one BLAS thread, as in `run_tasks`.

    A copy ends itself after `lifetime` seconds, in case it is deadlocked or has lost its parent.
    That, or any other death of a copy, raises `BrokenExecutor`.
    """
    context, inherited = multiprocessing.get_context("fork"), (function, lifetime)
    with blas_threads(1), ProcessPoolExecutor(copies, context, _begin, inherited) as pool:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork")  # of deadlocks, which the lifetime ends
            results = pool.map(_call, tasks)
        return cast(list[R], list(results))


def _begin(function: Callable[..., object], lifetime: float) -> None:
    global _function
    _function = function
    for number in signal.SIGINT, signal.SIGALRM:  # each then ends the copy, with no traceback
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, lifetime)


def _call(task: object) -> object:
    return _function(task)
