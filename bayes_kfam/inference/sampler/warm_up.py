"""The parts of the warm-up, which runs in stages.

After each stage the chains pool their draws to refit what they share: the Gaussian approximation,
the mixture and surrogate, and any metric. `inference/chains.py` runs the stages.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.inference.sampler.chain import Evaluations, Sampler, SlowEntries
from bayes_kfam.inference.sampler.choice import with_reserve
from bayes_kfam.inference.sampler.metric import Metric
from bayes_kfam.inference.sampler.mixing import is_scale_mixture
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.record import Record
from bayes_kfam.inference.sampler.restriction import restricted
from bayes_kfam.inference.sampler.rival_rows import find_rival_rows
from bayes_kfam.inference.sampler.space import Draw
from bayes_kfam.inference.sampler.surrogate import Surrogate

#: Where each stage ends, as a share of the warm-up. More stages improve the sampler sooner, and
#: each costs a refit.
_STAGES = (0.01, 0.04, 0.14, 0.32, 0.56, 0.88, 1.0)
#: The draws from which an approximation or a metric is refitted. Fewer would fit their noise.
_FEWEST_REFITTED = 30
#: The hyperparameters from which a surrogate guides Metropolis steps. The mixture fits fewer well.
_GUIDED_FROM = 3
#: The share of the distinct draws of η that count as in the mixture's tails.
_TAIL_SHARE = 0.015
#: Entries of u whose mixing is watched. More catch a slow one, and also more noise.
_PROBES = 48
#: The lag in iterations, and the autocorrelation there above which a hyperparameter is slow. Lower
#: would spend redraws on those that the joint move mixes well enough.
_SLOW_LAG, _SLOW = 8, 0.4
#: That autocorrelation for one that was slow before, since its redraws lower it.
_STILL_SLOW = 0.2
#: The most of them that jump together. With more, the jumps are seldom accepted.
_MOST_SLOW = 6
#: The rate of acceptance under which jumps in all of η cost more than they gain, and are given up.
_HOPELESS = 0.1
#: The most iterations of jumps to each joint move, in the warm-up and where the noise varies.
_FEW_JUMPS = 5
#: The lag-1 autocorrelation over which a move in reserve pays for itself, and the fewest draws to
#: show that. The first stages have fewer, and mix slowly for want of a refit.
_NEEDS_RESERVE, _FEWEST_FOR_RESERVE = 0.75, 200


def stage_lengths(tune: int) -> list[int]:
    """The number of draws in each stage of a warm-up of `tune` draws."""
    ends = np.unique(np.ceil(np.array(_STAGES) * tune).astype(int))
    return [int(length) for length in np.diff(ends, prepend=0) if length]


@np.errstate(all="ignore")
def refitted(
    sampler: Sampler,
    draws: Sequence[Draw],
    correlation: float,
    thinning: int,
    seen: Evaluations,
    last: bool,
) -> Sampler:
    """The sampler, fitted to what its chains have seen.

    Parameters
    ----------
    sampler : Sampler
    draws : Sequence[Draw]
        Of all the chains.
    correlation : float
        Their lag-1 autocorrelation, which gives their effective sample size.
    thinning : int
        The iterations for each of them.
    seen : Evaluations
        Of all the chains, under the present approximation.
    last : bool
        Whether no refit follows. The joint move then keeps the approximation that its metric saw.

    Returns
    -------
    Sampler
    """
    points = np.array([draw.point for draw in draws])
    if not sampler.metrics:
        sampler = _with_approximations(sampler, draws, points)
        sampler = _with_proposals(sampler, points, correlation, seen) if points.size else sampler
    elif len(seen.gradients) >= _FEWEST_REFITTED:
        slow = _slow_entries(points, thinning, sampler.slow)
        sampler = replace(sampler, metrics=_refitted_metrics(sampler, seen), slow=slow)
        sampler = sampler if last else _with_approximations(sampler, draws, points)
        if seen.jump_rates or sampler.schedule.reserve or len(sampler.approximations) > 1:
            sampler = _with_proposals(sampler, points, correlation, seen)
    can_judge = len(draws) >= _FEWEST_FOR_RESERVE
    return _with_any_reserve(sampler, draws, correlation) if can_judge else sampler


def _with_any_reserve(sampler: Sampler, draws: Sequence[Draw], correlation: float) -> Sampler:
    """It turns to its reserve if the chains are slow, or if only that links θ's modes."""
    if is_scale_mixture(space := sampler.space):
        pairs = find_rival_rows(space, draws).union(sampler.rival_rows)
        sampler = replace(sampler, rival_rows=sorted(pairs))
    is_needed = correlation > _NEEDS_RESERVE or sampler.rival_rows
    return with_reserve(sampler, draws) if is_needed else sampler


def _modes_to_refit(sampler: Sampler, points: Array) -> Iterator[tuple[int, Array]]:
    """Each mode that holds enough of these points (n, η), and which of them it holds."""
    modes = sampler.modes_of(points)
    for mode in np.flatnonzero(np.bincount(modes) >= _FEWEST_REFITTED):
        yield int(mode), modes == mode


def _with_approximations(sampler: Sampler, draws: Sequence[Draw], points: Array) -> Sampler:
    """Each is fitted to the draws in its own mode."""
    approximations, metrics = list(sampler.approximations), list(sampler.metrics)
    for mode, inside in _modes_to_refit(sampler, points):
        own = list(itertools.compress(draws, inside))
        approximations[mode] = restricted(approximations[mode].refitted(own), own)
        if metrics:
            metrics[mode] = metrics[mode].with_centred_z(approximations[mode])
    return replace(sampler, approximations=approximations, metrics=metrics)


def _refitted_metrics(sampler: Sampler, seen: Evaluations) -> list[Metric]:
    """Each is fitted to the gradients in its own mode."""
    (x, gradients), metrics = np.stack(seen.gradients, axis=1), list(sampler.metrics)
    for mode, inside in _modes_to_refit(sampler, x[:, : metrics[0].outer]):
        metrics[mode] = metrics[mode].refitted(x[inside], gradients[inside])
    return metrics


def _with_proposals(
    sampler: Sampler, points: Array, correlation: float, seen: Evaluations
) -> Sampler:
    """With its mixture fitted to draws of η, and its surrogate to the trials."""
    mixture = sampler.mixture.refitted(points, (1 - correlation) / (1 + correlation))
    trials = [*(sampler.surrogate.trials if sampler.surrogate else []), *seen.trials]
    guided = points.shape[1] >= _GUIDED_FROM and len(trials) >= _FEWEST_REFITTED
    surrogate = Surrogate(mixture, trials) if guided else None
    tails_from = np.quantile(mixture.log_densities(np.unique(points, axis=0)), _TAIL_SHARE)
    return replace(sampler, mixture=mixture, surrogate=surrogate, tails_from=tails_from)


def with_paced_jumps(sampler: Sampler, rates: Sequence[float], warming_up: bool) -> Sampler:
    """The sampler with as many iterations of jumps to each joint move as their acceptance pays for.

    At a rate of acceptance a there are 1 + 36 a²: two at a = 0.2, and ten at a = 0.5. The warm-up
    makes only a few, since its metric needs the joint moves' gradients. So do chains whose noise
    varies by a latent or by mixing variables: they have tails that only a joint move leaves.
    Hopeless jumps are dropped.
    """
    if not rates:
        return sampler
    count = round(1 + 36 * (rate := np.mean(rates)) ** 2)
    if warming_up or sampler.approximations[0].noise or sampler.approximations[0].score_count:
        count = min(count, _FEW_JUMPS)
    if rate < _HOPELESS and not warming_up:
        count = 0
    return replace(sampler, schedule=replace(sampler.schedule, iterations_with_jumps=count))


def _slow_entries(points: Array, thinning: int, earlier: SlowEntries | None) -> SlowEntries | None:
    """From draws (n, η) of the chains, laid end to end."""
    lag = math.ceil(_SLOW_LAG / thinning)
    jumps = np.mean((points[lag:] - points[:-lag]) ** 2, axis=0)
    excess = np.nan_to_num(1 - jumps / points.var(axis=0) / 2) - _SLOW
    if earlier:
        excess[earlier.entries] += _SLOW - _STILL_SLOW
    entries = np.argsort(-excess)[: min(np.sum(excess > 0), _MOST_SLOW)]
    if not len(entries):
        return None
    own = points[:, entries]
    covariance = np.atleast_2d(np.cov(own.T)) + 1e-6 * np.eye(len(entries))
    one = StudentMixture.at_modes(np.ones(1), own.mean(axis=0)[None], covariance[None])
    # The draws pass between modes seldom, but show the shape of each far sooner.
    return SlowEntries(entries, one.refitted(own, efficiency=0.4))


def largest_autocorrelation(record: Record) -> float:
    """The largest lag-1 rank autocorrelation among the hyperparameters and 48 latent values.

    The fourth root of the lag-4 autocorrelation is taken where it is less, since persistent
    momentum makes the correlation fall faster than geometrically.
    """
    probes = spread_indices(record.u.shape[-1], _PROBES)
    watched = np.concatenate([record.points, record.u[..., probes]], axis=-1)
    # Ranks, as R-hat and ESS use, so that a heavy tail does not set the figure.
    flat = watched.reshape(-1, watched.shape[-1])
    ranks = flat.argsort(axis=0, kind="stable").argsort(axis=0).reshape(watched.shape)
    correlations = []
    for lag in 1, 4:
        jumps = np.mean((ranks[:, lag:] - ranks[:, :-lag]) ** 2.0, axis=(0, 1))
        correlations.append((1 - jumps / ranks.var(axis=(0, 1)) / 2).clip(0) ** (1 / lag))
    return float(np.clip(np.min(correlations, axis=0).max(), 0.01, 0.999))


def thinning_needed(correlation: float, thinning: int, wanted: float, most: int) -> int:
    """The iterations for each kept draw that bring their autocorrelation to about `wanted`.

    `correlation` was measured with `thinning`.
    """
    needed = math.ceil(thinning * math.log(wanted) / math.log(correlation) - 0.25)
    return min(max(needed, 1), most)
