"""What a chain of either kind keeps between runs, and what it yields."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.space import LatentPrior, Visit

STATISTICS = ("diverging", "n_steps", "acceptance_rate", "hyper_acceptance_rate", "step_size", "lp")


@dataclass
class Walker:
    """It holds no large matrix. A draw is `sweeps` rounds of moves, so that draws differ enough."""

    rng: np.random.Generator
    #: The mode at which it begins.
    home: int = 0
    step_size: float = 0.8
    angle: float = 1.2
    sweeps: int = 1
    target_accept: float = 0.84
    last: Visit | None = None


class Draw(NamedTuple):
    prior: LatentPrior
    u: Array
    weights: Array
    #: As `STATISTICS` names them.
    statistics: tuple[float, ...]
