"""Newton's method with a backtracking line search (Boyd and Vandenberghe 2004, section 9.5).

At x, with gradient g and minus the Hessian H, the step is H⁻¹ g. `decrement` is gᵀ H⁻¹ g, the
square of their Newton decrement, and twice what is left to gain if the function is quadratic. For a
log posterior it is also the squared distance to the mode in standard deviations, so one tolerance
serves problems of any scale.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayes_kfam._util.arrays import Array

#: Steps before giving up. A concave problem needs about ten, so more only prolong a failure.
MAX_STEPS = 200
#: The share of its linear forecast that a step must gain, by Armijo's rule. Less lets the steps
#: swing from side to side where H is too small, and more shortens good ones.
_ARMIJO = 0.1


class NewtonResult(NamedTuple):
    """Where the steps ended, the decrement there, and how many were taken."""

    point: Array
    decrement: float
    steps: int


def newton[S](
    evaluate: Callable[[Array], tuple[float, S]],
    direction: Callable[[S], tuple[Array, float]],
    starts: list[Array],
    tolerance: float,
) -> NewtonResult:
    """Maximise a function, until the decrement is under `tolerance` or rounding stops its fall.

    Parameters
    ----------
    evaluate : function
        From a point to the value, which is −∞ outside the domain, and what `direction` needs.
    direction : function
        From that to the Newton step and the decrement. H may be replaced by any positive definite
        matrix.
    starts : list of arrays
        The steps begin at the best of these. It raises LinAlgError if none has a finite value.
    tolerance : float

    Returns
    -------
    NewtonResult
    """
    point, (value, state) = max(((x, evaluate(x)) for x in starts), key=lambda pair: pair[1][0])
    if not np.isfinite(value):
        raise np.linalg.LinAlgError("The log likelihood is not finite at the prior mean.")
    previous = np.inf
    for steps in range(MAX_STEPS + 1):
        step, decrement = direction(state)
        at_rounding = previous / 2 < decrement < 1e-6
        if decrement < tolerance or at_rounding or steps == MAX_STEPS:
            # The step is already paid for, and so near the mode it doubles the correct digits.
            return NewtonResult(point + step if decrement < 1e-7 else point, decrement, steps)
        # Very near the mode the gain is lost in rounding, and a step is safe unless it overshoots.
        safe, previous = decrement < min(1e-4, previous / 4), decrement
        for length in 0.5 ** np.arange(60):
            trial = evaluate(point + length * step)
            if trial[0] - value > (-1.0 if safe else _ARMIJO * length * decrement):
                point, (value, state) = point + length * step, trial
                break
        else:
            break
    return NewtonResult(point, decrement, steps)
