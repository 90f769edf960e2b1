"""What one fit says at a set of rows, gathered in a single pass over its draws."""

from collections import defaultdict
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy.special import rel_entr

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Numbers
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.protocols import Predictive
from bayes_kfam.results.draws import affordable_rows
from bayes_kfam.results.solution import Solution
from bayes_kfam.workflow.comparison import Moments

#: Enough for a mean to within 0.05 posterior sd. Each draw of the hyperparameters costs a basis.
_DRAWS = 500
#: The most draws, and draws × sites, for an sd. More would follow long tails better.
_MOST_DRAWS, _MOST_VALUES = 4000, 2_000_000
_REPLICATES = 400  # among which a response is ranked, to within 0.025
#: The size of the simulation behind a divergence. More would lessen its error, and take longer.
_SIMULATED_ROWS, _SIMULATED_SITES = 1000, 6000


@dataclass(frozen=True, eq=False)
class Predictions:
    """`log_density` and `pit` are empty unless the rows were scored and the family has them."""

    theta: Moments
    expectation: Moments
    log_density: Array
    pit: Array


def predict(fit: Solution, data: Data, *, scored: bool, rng: np.random.Generator) -> Predictions:
    """Scores use every draw, so that they agree with the fit's `log_density`."""
    family, parts = cast(Predictive, fit.family), defaultdict(list)
    if not scored:  # a probability near 0 or 1 has a long tail, so its sd needs many draws
        affordable = _MOST_VALUES // len(fit.family.sites(data))
        fit = fit.thinned(min(max(affordable, _DRAWS), _MOST_DRAWS))
    wants_pit = scored and isinstance(family.schema.response, Numbers)
    for theta, chunk in fit.draws().chunks(data, family):
        for name, function in ("theta", family.theta_at_rows), ("mean", family.expectation):
            moments = Moments.of(function(theta, chunk))
            parts[name].append(np.stack([moments.mean, moments.sd], axis=-1))
        if scored:
            parts["log_density"].append(family.log_predictive(theta, chunk))
        if wants_pit:
            try:
                parts["pit"].append(_pit(family, theta, chunk, rng))
            except NotImplementedError:  # a user's family need not have a sampler
                wants_pit = False
    joined = {name: np.concatenate(chunks) for name, chunks in parts.items() if chunks}
    theta_moments, mean = (Moments(*np.moveaxis(joined[name], -1, 0)) for name in ("theta", "mean"))
    return Predictions(
        theta_moments, mean, *(joined.get(name, np.empty(0)) for name in ("log_density", "pit"))
    )


def _pit(family: Predictive, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
    """Each response's rank among predictive draws, with ties broken at random: uniform if right."""
    observed = family.schema.observed(data)[1]
    below, tied, total = np.zeros(len(data)), np.zeros(len(data)), 0
    while total < _REPLICATES:
        draws = family.replicate(theta, data, rng)
        below += (draws < observed).sum(axis=0)
        tied += (draws == observed).sum(axis=0)
        total += len(draws)
    if data.censored is not None:  # the rank of a bound's true value lies anywhere above its own
        tied = np.where(data.censored, total - below, tied)
    return (below + rng.random(len(data)) * (tied + 1)) / (total + 1)


def log_density(fit: Solution, data: Data) -> Array:
    family = cast(Predictive, fit.family)
    return fit.thinned(_DRAWS).draws().over_rows(family.log_predictive, data, family, axis=0)


def simulate(fit: Solution, data: Data, rng: np.random.Generator) -> Data:
    """New observations from the fit's predictive distribution, at rows like these."""
    family, columns = cast(Predictive, fit.family), fit.family.schema.columns
    size = affordable_rows(family, data, _SIMULATED_ROWS, _SIMULATED_SITES)
    rows = data.take(np.resize(spread_indices(len(data), size), size))

    def one_each(theta: Latents, chunk: Data) -> Array:
        draws = family.replicate(theta, chunk, rng)
        return draws[rng.integers(len(draws), size=len(chunk)), np.arange(len(chunk))]

    values = fit.thinned(_DRAWS // 2).draws().over_rows(one_each, rows, family, axis=0)
    if family.schema.conditional:
        response = family.schema.response
        y = response.encode(values, size) if isinstance(response, Numbers) else values
        return family.prepare(
            Data(rows.x, y, exposure=rows.exposure, trials=rows.trials, offset=rows.offset)
        )
    return family.prepare(Data((values - columns.centre) / columns.scale))


def divergence(log_reference: Array, log_other: Array) -> float:
    """KL(reference ‖ other) from draws of the reference. No term is negative, so it needs few."""
    log_ratio = log_other - log_reference
    return float(np.mean(np.expm1(log_ratio) - log_ratio))


def as_two_classes(probability: Array) -> Array:
    return np.stack([1 - probability, probability], axis=-1)


def class_divergence(reference: Array, other: Array) -> float:
    return float(rel_entr(reference, np.maximum(other, 1e-300)).sum(axis=-1).mean())
