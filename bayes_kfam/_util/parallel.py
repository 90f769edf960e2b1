"""Independent tasks through joblib, and progress bars for long work."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController
from tqdm import tqdm


def progress(
    items: Iterable[object] | None, label: str, show: bool = True, **options: object
) -> tqdm:
    """A bar that appears in a terminal or a notebook, once the work has taken a few seconds."""
    notebook = type(sys.stderr).__module__.startswith(("ipykernel", "marimo"))
    watched = notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
    # TQDM_DISABLE is tqdm's own switch, which an explicit `disable` would otherwise override.
    hidden = not (show and watched) or bool(os.environ.get("TQDM_DISABLE"))
    return tqdm(items, desc=label, disable=hidden, delay=3, leave=False, **options)


@cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)

    return ThreadpoolController()


def blas_threads(limit: int | None) -> AbstractContextManager[object]:
    """A context that caps the BLAS threads; None leaves them alone."""
    return _thread_pools().limit(limits=limit, user_api="blas")


def may_start_workers() -> bool:
    """Whether this is the main process, and the user has not configured joblib."""
    from joblib.parallel import get_active_backend

    backend, n_jobs = get_active_backend()
    unset = n_jobs is None and not backend.nesting_level and type(backend).__name__ == "LokyBackend"
    return unset and multiprocessing.current_process().name == "MainProcess"


def has_idle_workers() -> bool:
    """Whether joblib still has the workers of an earlier run. It keeps them for five minutes."""
    return any(child.name.startswith("Loky") for child in multiprocessing.active_children())


def _run_numbered[T, R](function: Callable[[T], R], number: int, task: T) -> tuple[int, R]:
    with blas_threads(1):
        return number, function(task)


def run_tasks[T, R](
    function: Callable[[T], R],
    tasks: Sequence[T],
    *,
    n_jobs: int | None = None,
    label: str = "Working",
    progressbar: bool = True,
) -> list[R]:
    """`function` on each task, in order, on the active joblib backend.

    Every task gets one BLAS thread, even when there is one worker: that avoids oversubscription,
    and keeps rounding, and so the results, the same for any number of workers.
    """
    from joblib import Parallel, delayed, wrap_non_picklable_objects
    from joblib.parallel import get_active_backend

    return_as = "generator_unordered"
    if not get_active_backend()[0].supports_return_generator:
        # The `multiprocessing` backend, which also cannot pickle a closure by itself.
        return_as, function = "list", wrap_non_picklable_objects(function)

    # Held here too, since threads of one process share the limit and would undo each other's.
    with blas_threads(1):
        results = Parallel(n_jobs=n_jobs, max_nbytes=None, return_as=return_as)(
            delayed(_run_numbered)(function, number, task) for number, task in enumerate(tasks)
        )
        finished = dict(progress(results, label, progressbar, total=len(tasks)))
    return [finished[number] for number in range(len(tasks))]
