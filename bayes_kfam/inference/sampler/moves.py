"""The moves that need no gradient in the hyperparameters η. Each leaves the posterior invariant.

| Move                          | Changes            | Keeps       | Costs                  |
|-------------------------------|--------------------|-------------|------------------------|
| `move_latents`                | z                  | η           | A few likelihoods      |
| `move_hyperparameters`        | η                  | z           | A factorisation        |
| `step_locally`                | η, a little        | z           | A factorisation        |
| `jump`                        | η, to a fresh draw | z           | A factorisation        |
| `redraw_slow_hyperparameters` | A few entries of η | z           | Two factorisations     |
| `exchange_lengthscales`       | Two entries of η   | z           | A factorisation        |
| `swap_modes`                  | η, to another mode | z           | A few factorisations   |
| `move_noise_level`            | The noise level    | z           | A factorisation        |
| `move_noise`                  | A noise block's z  | η and z     | A factorisation        |

Those that keep the weights are in `interweaving.py`.
"""

import math
from contextlib import suppress
from typing import cast

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.chain import Chain, Move
from bayes_kfam.inference.sampler.hamiltonian import propose
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.surrogate import Pool, trial

#: The range of a short step's angle. Smaller ones are accepted more, and go less far.
_SHORT_ANGLES = 0.15, 0.6
#: The change in log density beyond which a proposal is kept from the surrogate. Those lie so far
#: out that they would set its scale. A lower limit would bias it where the changes are noisy.
_LARGEST_GAIN = 40.0
#: How often a swap is tried between modes that lie close. Each costs a factorisation.
_SWAP_SHARE = 0.3
#: The proposals between modes that lie apart. Only those that leave the mode cost a factorisation.
_SWAPS = 10
#: The redraws of slow hyperparameters after each trajectory. Each costs a factorisation too.
_SLOW_JUMPS = 2
#: The sd of a jump in the log of the noise level, and how often one is tried at most. Longer jumps
#: cross a tail sooner, and are rejected more.
_LEVEL_JUMP, _LEVEL_SHARE = 1.2, 0.6


def move_latents(chain: Chain) -> None:
    """Hamiltonian Monte Carlo for z, as in `hamiltonian.py`, or a direct draw where z is normal."""
    whitening = chain.position.whitening
    if whitening.approximation.is_exact:
        new = whitening.position(chain.rng.standard_normal(len(chain.position.z)))
        gain = new.log_density - chain.position.log_density  # the test then only sees rounding
        squares = float(new.z @ new.z - chain.position.z @ chain.position.z)
        chain.latent_rates.append(chain.accept(new, gain + squares / 2))
        return
    step, stiffness = chain.state.latent_step, whitening.main.stiffness
    path, diverged = propose(chain.position, step.value / stiffness, chain.rng)
    chain.latent_rates.append(rate := chain.accept(path.end, -path.energy_error))
    chain.diverged |= diverged
    chain.steps += path.steps
    if chain.tuning:
        step.adapt(0.0 if path.refined else rate)


def move_hyperparameters(chain: Chain) -> None:
    """A Crank–Nicolson step in η, as in `mixture.py`. The step size is its angle.

    Any surrogate guides the steps, if long ones are accepted often enough to be of use.
    """
    sampler, step, rng = chain.sampler, chain.state.hyper_step, chain.rng
    if sampler.surrogate and rng.random() < math.sin(min(step.value, math.pi / 2)) ** 2:
        rate = _try_from_pool(chain)
    else:
        rate = _try_step(chain, step.value)
    chain.hyper_rates.append(rate)
    if chain.tuning:
        step.adapt(rate)


def step_locally(chain: Chain) -> None:
    """A short Crank–Nicolson step in η, which succeeds even where the mixture is a poor guide."""
    _try_step(chain, chain.rng.uniform(*_SHORT_ANGLES))


def _try_step(chain: Chain, angle: float) -> float:
    """As `_try_point`, for a Crank–Nicolson step."""
    point = chain.position.whitening.prior.point
    return _try_point(chain, *chain.sampler.mixture.step(point, angle, chain.rng))


def now_and_then(chain: Chain, move: Move, chance: float) -> None:
    """Make a move with this chance."""
    if chain.rng.random() < chance:
        move(chain)


def in_the_tails(chain: Chain, move: Move, times: int, depth: float) -> None:
    """Make a reversible move a few times, but mostly where the mixture is thin and jumps fail.

    Each is made with the chance c = min(1, q₀ / q), where q is the mixture's density, and log q₀
    lies `depth` under that at which its tails begin. The result stands with the chance
    c(new) / c(old), which keeps the posterior as it is.
    """

    def log_chance() -> float:
        here = chain.sampler.mixture.locate(chain.position.whitening.prior.point)
        return min(chain.sampler.tails_from - depth - here.log_density, 0.0)

    before = log_chance()
    for _ in range(times):
        if -chain.rng.exponential() < before:
            old, chain.persistent = chain.position, None  # a momentum would make it irreversible
            move(chain)
            chain.persistent = None
            if -chain.rng.exponential() < (after := log_chance()) - before:
                before = after
            else:
                chain.position = old


def jump(chain: Chain) -> None:
    """An independent proposal of all of η, from the mixture, which any surrogate guides."""
    chain.seen.jump_rates.append(_try_from_pool(chain))


def _try_from_pool(chain: Chain) -> float:
    """As `_try_point`, for a candidate from the chain's pool, which is renewed every few jumps."""
    if not (chain.pool and chain.pool.uses_left):
        chain.pool = Pool(chain.sampler.mixture, chain.sampler.surrogate, chain.rng)
    pool, old = chain.pool, chain.position
    chosen, point, log_proposal_ratio = pool.propose(old.whitening.prior.point, chain.rng)
    rate = _try_point(chain, point, log_proposal_ratio)
    if chain.position is not old:
        pool.exchange(chosen)
    return rate


def redraw_slow_hyperparameters(chain: Chain) -> None:
    """A step from the mixture for those entries of η that the warm-up found to be slow, if any.

    Where several columns can stand in for each other, their length scales have modes that the
    search may not have found, and that trajectories seldom pass between.
    """
    if not (slow := chain.sampler.slow):
        return
    for _ in range(_SLOW_JUMPS):
        point = chain.position.whitening.prior.point.copy()
        proposal = slow.mixture.step(point[slow.entries], math.pi / 2, chain.rng)
        point[slow.entries] = proposal.point
        _try_point(chain, point, proposal.log_ratio)


def exchange_lengthscales(chain: Chain) -> None:
    """Exchange the length scales of a random pair of correlated columns.

    Either column can explain what the two share. So one length scale must be short and the other is
    free, and trajectories seldom pass from one such case to the other.
    """
    pair = chain.rng.choice(cast(ProblemSpace, chain.sampler.space).correlated_lengthscales)
    point = chain.position.whitening.prior.point.copy()
    point[pair] = point[pair[::-1]]
    _try_point(chain, point, 0.0)


def swap_modes(chain: Chain) -> None:
    """Jumps to the matching point of another mode of η.

    Modes that share an approximation lie close, and get one jump now and then. Those that do not
    have no other link, and get several.
    """
    sampler, rng = chain.sampler, chain.rng
    if len(sampler.approximations) > 1:
        for _ in range(_SWAPS):
            proposal = sampler.mixture.swap(point := chain.position.whitening.prior.point, rng)
            if sampler.mode_of(proposal.point) != sampler.mode_of(point):
                _try_point(chain, *proposal)
    elif sampler.mixture.is_multimodal and rng.random() < _SWAP_SHARE:
        _try_point(chain, *sampler.mixture.swap(chain.position.whitening.prior.point, rng))


def _try_point(chain: Chain, point: Array, log_proposal_ratio: float) -> float:
    """Test a new η at the same z, and return the probability of acceptance."""
    sampler, old = chain.sampler, chain.position
    with suppress(np.linalg.LinAlgError):
        new = sampler.whitening(sampler.space.prior(point), old.whitening.noise_z).position(old.z)
        if abs(gain := new.log_density - old.log_density) < _LARGEST_GAIN:
            chain.seen.trials.append(trial(old.whitening.prior.point, point, gain))
        return chain.accept(new, gain - log_proposal_ratio)
    return 0.0


def move_noise_level(chain: Chain) -> None:
    """Now and then, a long random-walk step in the noise level, at the noise latent's same shape.

    The data may bound the noise only from above, which leaves its log a long tail to cross. Where
    the level is known closely the step is mostly rejected, and is tried less often.
    """
    sampler, old = chain.sampler, chain.position
    at = cast(ProblemSpace, sampler.space).level_places[0]
    if chain.rng.random() < min(sampler.metrics[0].sd(at) + 0.05, _LEVEL_SHARE):
        point = old.whitening.prior.point.copy()
        point[at] += _LEVEL_JUMP * chain.rng.normal()
        if sampler.mode_of(point) != sampler.mode_of(old.whitening.prior.point):
            return  # the noise block would have another map, and the move a Jacobian
        with suppress(np.linalg.LinAlgError):
            approximation, prior = old.whitening.approximation, sampler.space.prior(point)
            new = old.whitening.with_same_noise(approximation, prior, old.u).position(old.z)
            chain.accept(new, new.log_density - old.log_density)


def move_noise(chain: Chain) -> None:
    """A Crank–Nicolson step in the noise block's z, which leaves N(0, I) invariant."""
    old, step = chain.position, chain.state.noise_step
    here, rate = old.whitening.noise_z, 0.0
    z = math.cos(step.value) * here + math.sin(step.value) * chain.rng.standard_normal(len(here))
    with suppress(np.linalg.LinAlgError):
        new = chain.sampler.whitening(old.whitening.prior, z).position(old.z)
        rate = chain.accept(new, new.log_density - old.log_density + float(z @ z - here @ here) / 2)
    if chain.tuning:
        step.adapt(rate)
