"""A Hamiltonian proposal for z that follows its N(0, I) part exactly and needs no factorisation."""

import math
from dataclasses import dataclass

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.frames import State

_MAX_STEPS = 100
_UNSTABLE = 6.0  # the range of the energy along a path
_REFINEMENTS = (1, 3, 12, 48)


@dataclass(slots=True)
class Proposal:
    state: State
    log_ratio: float
    steps: int
    refined: bool
    diverged: bool = False


@dataclass(slots=True)
class _Path:
    end: State
    momentum: Array
    energy_error: float
    steps: int
    stable: bool
    last_step: Array


def propose(state: State, step_size: float, rng: np.random.Generator) -> Proposal:
    """Follow one path, again with finer steps if it is unstable.

    A refined path counts only if the way back would have been refined as far, which keeps the
    move reversible. A path that is unstable at the finest steps is a divergence.
    """
    # A quarter turn would give an independent draw if z were exactly standard normal. A little
    # more makes successive draws err on opposite sides.
    angle = 1.4 + 0.8 * rng.random()
    steps = min(math.ceil(angle / step_size), _MAX_STEPS)
    step = min(angle / steps, step_size)
    momentum = rng.standard_normal(len(state.z))
    taken = 0
    for level, factor in enumerate(_REFINEMENTS):
        path = _follow(state, momentum, step / factor, steps * factor)
        taken += path.steps
        if path.stable:
            reversible = not any(
                _follow(path.end, -path.momentum, step / coarser, steps * coarser).stable
                for coarser in _REFINEMENTS[:level]
            )
            log_ratio = -path.energy_error if reversible else -np.inf
            return Proposal(path.end, log_ratio, taken, refined=level > 0)
    # To run into the edge of the family's domain is a plain rejection, whatever the step size.
    ahead = state.frame.state(path.end.z + 2 * path.last_step)
    diverged = min(path.end.log_density, ahead.log_density) > -np.inf
    return Proposal(state, -np.inf, taken, refined=True, diverged=diverged)


def _follow(state: State, momentum: Array, step: float, steps: int) -> _Path:
    cos, sin = math.cos(step), math.sin(step)
    first = low = high = energy = momentum @ momentum / 2 - state.log_density
    force = state.force()
    for taken in range(1, steps + 1):
        momentum = momentum + step / 2 * force
        z, momentum = cos * state.z + sin * momentum, cos * momentum - sin * state.z
        previous, state = state, state.frame.state(z)
        force = state.force()
        momentum = momentum + step / 2 * force
        energy = momentum @ momentum / 2 - state.log_density
        low, high = min(low, energy), max(high, energy)
        if not math.isfinite(energy) or high - low > _UNSTABLE:
            return _Path(state, momentum, np.inf, taken, False, z - previous.z)
    return _Path(state, momentum, energy - first, steps, True, z - previous.z)
