"""A first guide for any space: the modes of the Laplace evidence in η, and a stand-in at each."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from bayes_kfam._util.arrays import Array, softmax
from bayes_kfam.inference.sampler.frames import Frame, Guide
from bayes_kfam.inference.sampler.mixture import Mixture
from bayes_kfam.inference.sampler.space import Space, Visit
from bayes_kfam.inference.sampler.stand_in import StandIn

_LADDER = (-3.0, -1.5, 1.5)  # further starts, as shifts of the log length scales
_REACH = 2.0  # how far one stand-in is trusted in η
_NO_MASS = 8.0  # log evidence below the best
_WIDEST = 2.0  # sd of a first proposal


@dataclass(frozen=True, eq=False)
class _Summit:
    point: Array
    stand_in: StandIn
    height: float


@np.errstate(all="ignore")
def searched_guide(space: Space, points: Sequence[Array], weights: Array) -> Guide:
    """From these values of η, the first of which must have a finite density with `weights`."""
    first = _summit(space, points[0], space.values(space.prior(points[0]), weights))
    summits, starts = [(first, _covariance(space, first))], list(points[1:])
    if space.is_lengthscale.any():
        starts += [first.point + shift * space.is_lengthscale for shift in _LADDER]

    def is_new(point: Array) -> bool:
        gaps = ((point - summit.point, covariance) for summit, covariance in summits)
        return all(gap @ np.linalg.solve(covariance, gap) > 9 for gap, covariance in gaps)

    for start in starts:
        with suppress(np.linalg.LinAlgError):
            point, height = _climb(_evidence(space, first.stand_in), start, 3 * _REACH)
            if is_new(point) and height > first.height - 3 * _NO_MASS:
                summit = _summit(space, point, _frame(space, first.stand_in, point).mean)
                summits += [(summit, _covariance(space, summit))] if is_new(summit.point) else []
    masses = np.array([s.height + np.linalg.slogdet(c)[1] / 2 for s, c in summits])
    order = [i for i in np.argsort(-masses) if masses[i] > masses.max() - _NO_MASS]
    centres = np.array([summits[i][0].point for i in order])
    covariances = np.array([summits[i][1] for i in order])
    mixture = Mixture(softmax(masses[order]), centres, covariances, np.arange(len(order)))
    return Guide(space, mixture, [summits[i][0].stand_in for i in order])


def _frame(space: Space, stand_in: StandIn, point: Array) -> Frame:
    alone = Mixture(np.ones(1), point[None], np.eye(len(point))[None], np.zeros(1, dtype=int))
    return Frame(Guide(space, alone, [stand_in]), space.prior(point))


def _evidence(space: Space, stand_in: StandIn) -> Callable[[Array], float]:
    def height(point: Array) -> float:
        with suppress(np.linalg.LinAlgError):
            value = _frame(space, stand_in, point).state(np.zeros(len(space.precision))).log_density
            if np.isfinite(value):
                return value
        return -1e15

    return height


def _climb(height: Callable[[Array], float], point: Array, reach: float) -> tuple[Array, float]:
    if not len(point):
        return point, height(point)
    # Relative to the start, and compressed, so that one wild value does not end the search.
    base = height(point)
    result = minimize(
        lambda at: np.arcsinh((base - height(at)) / 10),
        point,
        method="L-BFGS-B",
        bounds=list(zip(point - reach, point + reach, strict=True)),
        options={"eps": 1e-3, "ftol": 1e-3, "maxiter": 25},
    )
    return result.x, height(result.x)


def _summit(space: Space, point: Array, u: Array) -> _Summit:
    """Alternates Newton's method in u with a climb in η under the stand-in that it leaves."""
    for _ in range(25):
        stand_in = _at_mode(space, point, u)
        evidence = _evidence(space, stand_in)
        summit = _Summit(point, stand_in, evidence(point))
        point, height = _climb(evidence, point, _REACH)
        if height < summit.height + 0.1:
            break
        u = _frame(space, stand_in, point).mean
    return summit


def _at_mode(space: Space, point: Array, u: Array) -> StandIn:
    for _ in range(30):
        stand_in = StandIn.at_mode(space, Visit(point, u, [], np.empty(0)))
        frame = _frame(space, stand_in, point)
        here = frame.located(u)
        trials = (frame.state((1 - 0.5**k) * here.z) for k in range(40))
        better = next((trial for trial in trials if trial.log_density > here.log_density), None)
        if better is None or here.z @ here.z < 0.5:
            break
        u = better.u
    return stand_in


def _covariance(space: Space, summit: _Summit) -> Array:
    height, size, step = _evidence(space, summit.stand_in), len(summit.point), 0.05
    steps, hessian = step * np.eye(size), np.zeros((size, size))

    def drop(shift: Array) -> float:
        return 2 * summit.height - height(summit.point + shift) - height(summit.point - shift)

    own = [drop(shift) for shift in steps]
    for i, j in itertools.combinations(range(size), 2):
        hessian[i, j] = hessian[j, i] = (drop(steps[i] + steps[j]) - own[i] - own[j]) / 2
    values, axes = np.linalg.eigh((hessian + np.diag(own)) / step**2)
    return axes / values.clip(_WIDEST**-2, 1e6) @ axes.T
