"""Loops that numba compiles on first use, and then caches on disk."""

from collections.abc import Callable
from functools import cache, wraps


def compiled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function when it is first called, without the disk cache if that fails."""

    @cache
    def build(on_disk: bool) -> Callable[P, R]:
        from numba import njit

        fast = {"contract", "reassoc", "arcp", "nsz"}
        return njit(function, cache=on_disk, fastmath=fast, error_model="numpy")

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            return build(True)(*arguments, **options)
        except Exception:  # a damaged cache can raise anything; the loop's own errors recur
            return build(False)(*arguments, **options)

    return call
