"""Pass-or-warn checks that results carry, and the warnings that they raise."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from bayes_kfam.storage.registry import stored


class ConvergenceWarning(UserWarning):
    """An optimiser or a sampler failed one of its checks."""


@stored("check")
@dataclass(frozen=True)
class Check:
    """One diagnostic. `convergence` is false for checks of an approximation or of the data."""

    name: str
    passed: bool
    detail: str
    convergence: bool = True

    def __str__(self) -> str:
        return f"{self.name}: {'pass' if self.passed else 'WARNING'} ({self.detail})"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    warnings.warn(
        message, category, stacklevel=2, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,)
    )


def warn_of_failures(checks: Iterable[Check]) -> None:
    for check in checks:
        if not check.passed:
            category = ConvergenceWarning if check.convergence else UserWarning
            warn(f"The {check.name} check failed: {check.detail}.", category)
