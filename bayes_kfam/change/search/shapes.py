"""The Gaussian processes in time that a segment may follow, in state-space form.

Each has three states, of which the first is observed under white noise. Variances are in units of
the segment's unknown scale, which is half the variance of a row-to-row difference.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayes_kfam._util.arrays import Array


class Shape(NamedTuple):
    """A level, a trend and a fluctuation, of which the last two may be absent.

    `slope` is the prior sd of a line's rise over the whole series, and `curve` that of a smooth
    curve's, both in the series' sds. `share` is the part of the row-to-row variance that is not
    white noise: a random walk if `memory` is 1, and otherwise an AR(1) process, or with a `period`
    a damped cycle. With `inertia`, the steps that drive it are an AR(1) process themselves.
    """

    weight: float
    slope: float = 0.0
    curve: float = 0.0
    share: float = 0.0
    memory: float = 0.0
    period: float = np.inf
    inertia: float = 0.0


LEVEL = 1.5  # the prior sd of a segment's level, in the series' sds
_ALL = 0.99  # a little white noise lets rows that share a time differ
SHAPES = (
    Shape(30),
    *(Shape(3, share=_ALL, memory=memory) for memory in (0.3, 0.55, 0.75, 0.9)),
    Shape(1, share=0.1, memory=0.9),
    Shape(1, share=0.4, memory=0.85),
    *(Shape(1, share=share, memory=1) for share in (0.01, 0.04, 0.12, 0.4)),
    Shape(4, share=_ALL, memory=1),
    Shape(4, slope=6),
    *(Shape(1, slope=6, share=_ALL, memory=memory) for memory in (0.45, 0.8, 1)),
    *(Shape(0.5, slope=6, share=share, memory=1) for share in (0.04, 0.25)),
    Shape(2, slope=40),
    *(Shape(1, slope=40, share=_ALL, memory=memory) for memory in (0.6, 1)),
    *(Shape(1, slope=6, curve=curve) for curve in (3, 30)),
    Shape(1, slope=6, curve=10, share=0.1, memory=1),
    Shape(1, share=_ALL, memory=0.5, period=2),
    *(Shape(0.2, share=0.6, memory=0.8, period=period) for period in (2.5, 4)),
    *(
        Shape(0.2, share=0.6, memory=0.45 ** (1 / period), period=period)
        for period in (6, 9, 13, 20, 32)
    ),
    *(Shape(0.2, share=0.9, memory=memory, inertia=0.2) for memory in (0.5, 0.75, 0.9, 0.97)),
    *(Shape(0.2, share=0.9, memory=memory, inertia=0.6) for memory in (0.7, 0.9, 0.97)),
    Shape(0.2, share=0.9, memory=0.97, inertia=0.85),
    # A long series tells these from a walk, and without them would be cut into quicker pieces.
    *(Shape(1, share=_ALL, memory=memory) for memory in (0.95, 0.98, 0.993)),
)
WEIGHT, SLOPE, CURVE, SHARE, MEMORY, PERIOD, INERTIA = np.array(SHAPES).T
WANDERS, CYCLES = MEMORY == 1, np.isfinite(PERIOD)
#: Whether the second state is a slope, and not part of a fluctuation.
PLAIN = ~CYCLES & (INERTIA == 0)
#: Whether the third state is a fluctuation about the trend, and so part of the first.
FLUCTUATES = (SHARE > 0) & ~WANDERS
#: The commoner shapes, under which a step or a bend is also tried with the noise unchanged.
PUSHED = PLAIN & (CURVE == 0) & np.isin(SHARE, (0, _ALL))

#: The laws of the innovations: normal, heavy-tailed, and with clustered volatility as in GARCH.
#: Each has a prior weight, its most degrees of freedom, and GARCH's two coefficients.
LAWS = np.array([[0.75, 62, 0, 0], [0.1, 5, 0, 0], [0.15, 10, 0.2, 0.7]])


def prior_weights(span: float) -> Array:
    """By law and shape, for a series that lasts `span` steps."""
    # Smooth or slow noise that does not come back many times is a trend, and its turns are changes.
    slow = (INERTIA > 0) | (FLUCTUATES & ~CYCLES & (MEMORY > 0.9))
    lasts = np.where(slow, 1 / (1 - MEMORY * FLUCTUATES) + 1 / (1 - INERTIA), 0)
    # A jump that lasts is a change, so heavy tails are rare where innovations persist.
    tails = np.where(MEMORY > 0.8, [[1.0], [0.1], [0.1]], 1)
    weights = np.outer(LAWS[:, 0], WEIGHT * (span >= 15 * lasts)) * tails
    return weights / weights.sum()


@dataclass(frozen=True, eq=False)
class StateSpace:
    """Matrices with the shapes on the last axis. The first two have one for each distinct gap.

    `pushes` has the prior variances of a step and of a bend.
    """

    transition: Array
    disturbance: Array
    initial: Array
    noise: Array
    pushes: Array

    @classmethod
    def of(cls, gaps: Array, span: float, spread: float) -> "StateSpace":
        """For a series that lasts `span` steps, and whose sd is `spread` times its noise."""
        gap, curves = gaps[:, None], CURVE > 0
        move, push = np.zeros((2, len(gaps), 3, 3, len(SHAPES)))
        initial = np.zeros((3, 3, len(SHAPES)))
        move[:, 0, 0], move[:, 0, 1], move[:, 1, 1] = 1, gap * PLAIN, 1
        move[:, 0, 2], move[:, 1, 2], move[:, 2, 2] = curves * gap**2 / 2, curves * gap, 1
        for s in np.flatnonzero(FLUCTUATES):
            onward, stationary = _fluctuation(SHAPES[s], gaps)
            move[:, 1:, 1:, s], initial[1:, 1:, s] = onward, stationary
            push[:, 1:, 1:, s] = stationary - onward @ stationary @ onward.mT
        # A curve's second derivative is a random walk.
        bend = (CURVE * spread / span**2) ** 2
        orders, factorials = [2, 1, 0], [2, 1, 1]
        for i, j in np.ndindex(3, 3):
            power = orders[i] + orders[j] + 1
            push[:, i, j] += 10 * bend / span * gap**power / (power * factorials[i] * factorials[j])
        push[:, 0, 0] += 2 * SHARE * WANDERS * gap
        initial[0, 0] = (LEVEL * spread) ** 2
        initial[1, 1] += (SLOPE * spread / span) ** 2
        initial[2, 2] += bend
        # Add the fluctuation to the first state, so that the filter observes that state alone.
        move[:, 0] += FLUCTUATES * move[:, 2]
        move[:, :, 2] -= FLUCTUATES * move[:, :, 0]
        for covariance in push, initial[None]:
            covariance[:, 0] += FLUCTUATES * covariance[:, 2]
            covariance[:, :, 0] += FLUCTUATES * covariance[:, :, 2]
        return cls(move, push, initial, 1 - SHARE, (spread * np.array([LEVEL, 6 / span])) ** 2)


def _fluctuation(shape: Shape, gaps: Array) -> tuple[Array, Array]:
    """The last two states' transition over each gap, and their stationary covariance."""
    gaps = np.append(gaps, 1.0)
    decay, turn = shape.memory**gaps, 2 * np.pi / shape.period * gaps
    if shape.inertia:
        a, b, drive = -np.log(shape.memory), -np.log(shape.inertia), shape.inertia**gaps
        onward = np.array([[drive, 0 * gaps], [(drive - decay) / (a - b), decay]])
        stationary = np.array([[a * (a + b), a], [a, 1]])
    elif turn.any():
        onward = decay * np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        stationary = np.eye(2)
    else:  # the first of the two is the slope
        onward, stationary = np.array([[gaps**0, 0 * gaps], [0 * gaps, decay]]), np.diag([0, 1])
    lag_one = onward[1, :, -1] @ stationary[:, 1]
    return onward.transpose(2, 0, 1)[:-1], stationary * shape.share / (1 - lag_one)
