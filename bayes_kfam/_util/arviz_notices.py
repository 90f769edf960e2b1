"""Notices from ArviZ that would only be noise to our users."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_arviz(*, pareto_k: bool = False) -> Iterator[None]:
    """Hide its use of xarray's old names, and advice that is repeated or does not apply.

    With `pareto_k`, for a caller that reports them itself, also hide its warning of large values.
    """
    logger = logging.getLogger("arviz_stats.psense")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")
            # Both come from counts that happen to take few values.
            warnings.filterwarnings("ignore", ".* look binary|Found chain dimension to be longer")
            if pareto_k:
                warnings.filterwarnings("ignore", "Estimated shape parameter of Pareto")
            yield
    finally:
        logger.disabled = disabled
