"""The mixture of Student t distributions about which the hyperparameters are proposed.

In a component's whitened coordinates, a preconditioned Crank–Nicolson step (Cotter and others 2013)
is

    x′ = x cos a + s ε sin a,    ε ~ N(0, I),

for an angle a. A t distribution is N(0, s² I) with a random s, which is drawn given x. The step may
end in another component. It is reversible with respect to the mixture's density q, so its
Metropolis–Hastings ratio is that of posterior / q at the new point to the same at the old.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bayes_kfam._util.arrays import Array, softmax
from bayes_kfam.inference.search.optimiser import Candidate, mass_shares

#: Degrees of freedom. Fewer reach further into the tails, and are rejected more often.
_FREEDOM = 7.0
#: The weight of an extra, wide component, and of those that are each long in one entry of η. They
#: trade acceptance for a way out of the tails.
_WIDE_SHARE, _LONG_SHARE = 0.12, 0.25
#: A long component's extra sd, in that entry's sds given the others.
_LONG_REACH = 3.0
#: The least weight of a mode. It wastes a few proposals, so that no chain loses its way back.
_LEAST_WEIGHT = 0.04

#: A weight, a centre and a covariance.
type _Component = tuple[float, Array, Array]


@dataclass(slots=True)
class Location:
    """A point of η, in relation to the mixture.

    Attributes
    ----------
    whitened
        (components, η): the point in each component's whitened coordinates.
    shares
        Proportional to each component's probability given the point.
    log_density
        The mixture's, up to a constant.
    mode
        The posterior mode to which the likeliest component belongs.
    """

    whitened: Array
    shares: Array
    log_density: float
    mode: int


class Proposal(NamedTuple):
    """A new point of η, and the log of the density of proposing it over that of the way back."""

    point: Array
    log_ratio: float


class StudentMixture:
    """`weights` (k,), `centres` (k, η) and `covariances` (k, η, η) of k components.

    `modes` (k,) says to which mode of the posterior each belongs. A component's scale matrix is
    0.9 of its entry in `covariances`, so that it is somewhat wider than a normal with that entry.
    """

    def __init__(self, weights: Array, centres: Array, covariances: Array, modes: Array) -> None:
        totals = np.bincount(modes, weights)[modes]
        weights = weights * np.maximum(1, _LEAST_WEIGHT * weights.sum() / totals)
        self.weights, self.centres = weights / weights.sum(), centres
        self.covariances, self.modes = covariances, modes
        self.roots = np.linalg.cholesky(0.9 * covariances)
        self.is_multimodal = bool(modes.any())
        self._inverses = np.linalg.inv(self.roots)
        self._heights = np.log(self.weights) - np.linalg.slogdet(self.roots)[1]
        self._power = (_FREEDOM + centres.shape[1]) / 2

    @classmethod
    def at_modes(cls, weights: Array, centres: Array, covariances: Array) -> Self:
        """A mixture with one component for each mode."""
        return cls(weights, centres, covariances, np.arange(len(weights)))

    @classmethod
    def at_optima(cls, optima: Sequence[Candidate]) -> Self:
        """A mixture with the mass and the covariance of each optimum of the evidence."""
        centres, covariances = zip(*((each.point, each.covariance) for each in optima), strict=True)
        return cls.at_modes(mass_shares(optima), np.array(centres), np.array(covariances))

    def locate(self, point: Array) -> Location:
        """The point in each component's whitened coordinates, and its most likely mode."""
        whitened = (self._inverses @ (point - self.centres)[..., None])[..., 0]
        logs = self._heights - self._power * np.log(_FREEDOM + np.vecdot(whitened, whitened))
        top = logs.argmax()
        shares = np.exp(logs - logs[top])
        return Location(whitened, shares, logs[top] + math.log(shares.sum()), self.modes[top])

    def modes_of(self, points: Array) -> Array:
        """The `mode` that `locate` gives, for each of the points (n, η)."""
        return self.modes[self._log_components(points).argmax(axis=0)]

    def centre_of(self, mode: int) -> Array:
        """The weighted mean of the centres of one mode's components."""
        weights = self.weights * (self.modes == mode)
        return weights @ self.centres / weights.sum()

    def log_densities(self, points: Array) -> Array:
        """The `log_density` that `locate` gives, for each of the points (n, η)."""
        return np.logaddexp.reduce(self._log_components(points))

    def _log_components(self, points: Array) -> Array:
        """The log of each component's weight times its density, with shape (k, n)."""
        whitened = (points - self.centres[:, None]) @ self._inverses.mT
        falls = self._power * np.log(_FREEDOM + np.vecdot(whitened, whitened))
        return self._heights[:, None] - falls

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Independent points (count, η)."""
        components = rng.choice(len(self.weights), count, p=self.weights)
        whitened = rng.standard_normal((count, self.centres.shape[1], 1))
        whitened *= np.sqrt(_FREEDOM / rng.chisquare(_FREEDOM, (count, 1, 1)))
        return self.centres[components] + (self.roots[components] @ whitened)[..., 0]

    def step(self, point: Array, angle: float, rng: np.random.Generator) -> Proposal:
        """Propose a point by a Crank–Nicolson step, which leaves the mixture invariant.

        Parameters
        ----------
        point : array
            The current one.
        angle : float
            π / 2 gives an uncorrelated draw, less a local move, and more an overrelaxed one.
        rng : numpy.random.Generator

        Returns
        -------
        Proposal
        """
        here = self.locate(point)
        component = pick(here.shares, rng)
        old = here.whitened[component]
        # The t is a scale mixture of normals, and the step keeps that scale.
        scale = math.sqrt((_FREEDOM + old @ old) / rng.chisquare(_FREEDOM + len(old)))
        new = math.cos(angle) * old + math.sin(angle) * scale * rng.standard_normal(len(old))
        if rng.random() < max(math.sin(angle) ** 2, 0.3 * self.is_multimodal):
            component = pick(self.weights, rng)
        return self._proposal(here, component, new)

    def swap(self, point: Array, rng: np.random.Generator) -> Proposal:
        """The point with the same whitened coordinates in a component drawn afresh.

        This too is reversible with respect to the mixture.
        """
        here = self.locate(point)
        old, component = here.whitened[pick(here.shares, rng)], pick(self.weights, rng)
        return self._proposal(here, component, old)

    def _proposal(self, here: Location, component: int, whitened: Array) -> Proposal:
        point = self.centres[component] + self.roots[component] @ whitened
        return Proposal(point, self.locate(point).log_density - here.log_density)

    def refitted(self, points: Array, efficiency: float) -> "StudentMixture":
        """A mixture fitted to draws, and shrunk towards this one.

        Parameters
        ----------
        points : array
            The draws (n, η).
        efficiency : float
            Their effective sample size divided by n.

        Returns
        -------
        StudentMixture
        """
        parts, modes = [], self.modes_of(points)
        for mode in range(self.modes.max() + 1):
            own, weights = points[modes == mode], self.weights * (self.modes == mode)
            centre = self.centre_of(mode)
            gaps = self.centres - centre
            spread = self.covariances + gaps[:, None] * gaps[..., None]
            covariance = np.tensordot(weights / weights.sum(), spread, 1)
            mass = efficiency * len(own) + 10 * weights.sum()
            for weight, *shape in _components(own, efficiency, centre, covariance):
                parts.append((weight * mass, *shape, mode))
        return StudentMixture(*map(np.array, zip(*parts, strict=True)))


def pick(weights: Array, rng: np.random.Generator) -> int:
    """A random index, with probabilities in proportion to the weights."""
    total = weights.cumsum()
    return int(total.searchsorted(rng.random() * total[-1]))


def _components(
    points: Array, efficiency: float, centre: Array, covariance: Array
) -> list[_Component]:
    """Those for one mode's draws: up to three for their bulk, and others for the tails.

    The draws' overall moments are shrunk towards `centre` and `covariance`.
    """
    size, effective = len(centre), efficiency * len(points)
    if effective < 2:
        return [(1.0, centre, covariance)]
    trust = effective / (effective + 2 + size**2 / 2)
    centre = centre + (points.mean(axis=0) - centre) * effective / (effective + 4)
    covariance = trust * np.atleast_2d(np.cov(points.T)) + (1 - trust) * covariance
    count = int(min(1 + effective // (15 * size), 3))
    extra = _for_the_tails(centre, covariance)
    rest = 1 - sum(weight for weight, *_ in extra)
    weights, *shapes = _fitted_by_em(points, efficiency, count, centre, covariance)
    return [*zip(rest * weights, *shapes, strict=True), *extra]


def _for_the_tails(centre: Array, covariance: Array) -> list[_Component]:
    """Components that cover what a few hundred draws miss, and where a chain would then stick.

    A posterior's long tails mostly run along one entry of η, such as the length scale of a column
    that others can stand in for. Among several entries, a t's tails seldom reach those.
    """
    size = len(centre)
    wide = _WIDE_SHARE, centre, (1.5 + 4 / size) * covariance
    reaches = np.diag(_LONG_REACH**2 / np.linalg.inv(covariance).diagonal())
    long = [(_LONG_SHARE / size, centre, covariance + np.diag(row)) for row in reaches]
    return [wide, *long] if size > 2 else [wide]


def _fitted_by_em(
    points: Array, efficiency: float, count: int, centre: Array, covariance: Array
) -> tuple[Array, Array, Array]:
    """The weights, centres and covariances of `count` normals, each shrunk towards these."""
    if count == 1:
        return np.ones(1), centre[None], covariance[None]
    ranks = (points @ np.linalg.eigh(covariance)[1][:, -1]).argsort().argsort()
    shares = np.eye(count)[ranks * count // len(points)].T
    for _ in range(25):
        counts, borrowed = shares.sum(axis=1) + 1e-9, 2 * len(centre) / efficiency
        centres = (shares @ points + centre) / (counts[:, None] + 1)
        gaps = points - centres[:, None]
        scatter = (shares[..., None] * gaps).mT @ gaps
        covariances = (scatter + 0.7 * borrowed * covariance) / (counts + borrowed)[:, None, None]
        logs = (np.log(counts + borrowed) - np.linalg.slogdet(covariances)[1] / 2)[:, None]
        shares = softmax((logs - np.vecdot(gaps @ np.linalg.inv(covariances), gaps) / 2).T).T
    return (counts + 1) / (counts + 1).sum(), centres, covariances
