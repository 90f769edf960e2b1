"""A Hamiltonian proposal for z that follows its N(0, I) part exactly and needs no factorisation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.frames import State

_MAX_STEPS = 100
_UNSTABLE = 6.0  # the range of the energy along a path
_REFINEMENTS = (1, 3, 12, 48)


@dataclass(slots=True)
class Path[S]:
    """An infinite `energy_error` rejects it."""

    end: S
    momentum: Array
    energy_error: float
    steps: int
    stable: bool
    refined: bool = False

    @staticmethod
    def judged[T](end: T, momentum: Array, energy_error: float, steps: int) -> "Path[T]":
        stable = abs(energy_error) <= _UNSTABLE
        return Path(end, momentum, energy_error if stable else np.inf, steps, stable)


def refine[S](follow: Callable[[S, Array, int], Path[S]], state: S, momentum: Array) -> Path[S]:
    """Follow one path, again with finer steps if it is unstable.

    A refined path counts only if the way back would have been refined as far, which keeps the
    move reversible.
    """
    taken = 0
    for level, fineness in enumerate(_REFINEMENTS):
        path = follow(state, momentum, fineness)
        path.steps, path.refined = (taken := taken + path.steps), level > 0
        if path.stable:
            if level and any(
                follow(path.end, -path.momentum, coarser).stable for coarser in _REFINEMENTS[:level]
            ):
                path.energy_error = np.inf
            break
    return path


def propose(state: State, step_size: float, rng: np.random.Generator) -> tuple[Path[State], bool]:
    """A path, and whether it diverged, by being unstable at the finest steps."""
    # A quarter turn would give an independent draw if z were exactly standard normal. A little
    # more makes successive draws err on opposite sides.
    angle = 1.7 + 0.7 * rng.random()
    steps = min(math.ceil(angle / step_size), _MAX_STEPS)
    step = min(angle / steps, step_size)
    path = refine(partial(_follow, step, steps), state, rng.standard_normal(len(state.z)))
    if path.stable:
        return path, False
    # No step is fine enough at the edge of the family's domain. To run into it is a plain
    # rejection, and so is the same path in reverse, which is flung back from it.
    reach = 2 * step / _REFINEMENTS[-1] * path.momentum
    around = path.end, *(state.frame.state(path.end.z + side * reach) for side in (1, -1))
    return path, min(each.log_density for each in around) > -np.inf


def _follow(step: float, steps: int, state: State, momentum: Array, fineness: int) -> Path[State]:
    step, steps = step / fineness, steps * fineness
    cos, sin = math.cos(step), math.sin(step)
    first = low = high = energy = momentum @ momentum / 2 - state.log_density
    kick = step / 2 * state.force()
    for taken in range(1, steps + 1):
        before = momentum + kick
        z, arrival = cos * state.z + sin * before, cos * before - sin * state.z
        state = state.frame.state(z)
        kick = step / 2 * state.force()
        momentum = arrival + kick
        energy = momentum @ momentum / 2 - state.log_density
        low, high = min(low, energy), max(high, energy)
        if not math.isfinite(energy) or high - low > _UNSTABLE:
            return Path(state, arrival, np.inf, taken, False)
    return Path(state, momentum, energy - first, steps, True)
