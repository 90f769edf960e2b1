"""Nodes and weights for the integral in g, and the check of its error."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import Check
from bayes_kfam.data.axes import Axis
from bayes_kfam.kernels.inputs import Inputs
from bayes_kfam.kernels.priors import Hyper, LogNormal

_TRUSTED_ERROR = 0.02
_TAIL = 6.0  # standard deviations of the base measure beyond the data


def _product(axes: Sequence[Array]) -> Array:
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def _thinning_nodes(summary: Array, count: int) -> tuple[Array, Array]:
    """Nodes and their widths: evenly spaced over the data, then thinning into the tails.

    It is the midpoint rule under a smooth change of variable, so it converges very fast.
    """
    _, sd, low, high = summary
    u, inner = (2 * np.arange(count) + 1) / count - 1, 0.65 * (high - low)
    outer = max((high - low) / 2 + _TAIL * sd - inner, 0.0)
    return (low + high) / 2 + inner * u + outer * u**11, (inner + 11 * outer * u**10) * 2 / count


def node_spacing(summary: Array, count: int) -> float:
    """Over the data, along the axis where it is widest."""
    return max(_thinning_nodes(each, count)[1].min() for each in summary.T)


def _along(axis: Axis, summary: Array, count: int) -> tuple[Array, Array, Array]:
    """Nodes, log weights and widths. On a lattice each node has the mass of the nearest cells."""
    if axis.shares:
        return (
            np.arange(len(axis.shares), dtype=float),
            np.log(axis.shares),
            np.zeros(len(axis.shares)),
        )
    (nodes, widths), (mean, sd) = _thinning_nodes(summary, count), summary[:2]
    if not axis.step:
        return nodes, np.log(widths) + Axis().log_base(nodes, mean, sd), widths
    # Every cell that the data spans, or else those about the commonest value, where θ could spike.
    first, last = np.round((axis.unwarp(summary[2:]) - axis.origin) / axis.step)
    cells = np.arange(first - 2, last + 3) if last - first < 1.5 * count else np.arange(-3, 4)
    x = np.unique(axis.rounded(np.append(axis.unwarp(nodes), axis.origin + axis.step * cells)))
    edges = np.r_[
        -np.inf, axis.rounded((x[1:] + x[:-1]) / 2 - axis.step / 4) + axis.step / 2, np.inf
    ]
    return axis.warp(x), axis.log_mass(edges[:-1], edges[1:], mean, sd), np.zeros(len(x))


@dataclass(frozen=True, eq=False)
class Quadrature:
    """∫ h(x) f(x) dx ≈ Σ exp(log_weights) f(nodes). Each node stands for a box of `widths`."""

    nodes: Array
    log_weights: Array
    widths: Array

    @classmethod
    def box(cls, low: Array, high: Array, counts: Array) -> Self:
        """The midpoint rule, with h = 1."""
        width = (high - low) / counts
        nodes = low + width * (_product([np.arange(count) for count in counts]) + 0.5)
        return cls(
            nodes, np.full(len(nodes), np.log(width).sum()), np.broadcast_to(width, nodes.shape)
        )

    @classmethod
    def normal_grid(cls, axes: Sequence[Axis], summary: Array, count: int) -> Self:
        """For a normal h on each of the `axes`, whose summaries are the columns of `summary`."""
        parts = [_along(axis, each, count) for axis, each in zip(axes, summary.T, strict=True)]
        nodes, log_weights, widths = map(_product, zip(*parts, strict=True))
        return cls(nodes, log_weights.sum(axis=1), widths)

    @classmethod
    def normal_sobol(
        cls, mean: Array, sd: Array, landmarks: Array, count: int, scramble: int
    ) -> Self:
        """For a normal h in any dimension: importance-weighted quasi-Monte Carlo draws.

        The first half come from h. The rest come from a kernel density about the `landmarks`,
        since h alone puts few nodes where correlated or clustered data lies.
        """
        from scipy.stats import qmc

        size, power = len(mean), int(np.ceil(np.log2(count))) - 1
        uniform = qmc.Sobol(size + 1, rng=scramble).random_base2(power) + 2.0**-31  # never 0
        normal, centres = special.ndtri(uniform[:, 1:]), (landmarks - mean) / sd
        covariance = np.cov(centres.T) + 1e-3 * np.eye(size)
        root = np.linalg.cholesky(covariance) * len(centres) ** (-1 / (size + 4)) * 1.5
        near = centres[(uniform[:, 0] * len(centres)).astype(int)] + normal @ root.T
        points = np.vstack([normal, near])
        distances = cdist(*(np.linalg.solve(root, x.T).T for x in (points, centres)), "sqeuclidean")
        log_near = special.logsumexp(-distances / 2, axis=1) - np.log(len(centres))
        log_ratio = log_near - np.log(np.diagonal(root)).sum() + (points**2).sum(axis=1) / 2
        log_weights = special.log_softmax(-np.logaddexp(0, log_ratio))
        return cls(mean + sd * points, log_weights, np.zeros_like(points))

    def draw(self, probabilities: Array, size: int, rng: np.random.Generator) -> Array:
        """`size` points for each distribution over the nodes, with shape (..., size, d)."""
        totals = probabilities.reshape(-1, len(self.nodes)).cumsum(axis=1)[:, :-1]
        chosen = np.array(list(map(np.searchsorted, totals, rng.random((len(totals), size)))))
        return self.scatter(chosen.reshape(*probabilities.shape[:-1], size), rng)

    def scatter(self, chosen: Array, rng: np.random.Generator) -> Array:
        """A uniform point in the box of each chosen node."""
        widths = self.widths[chosen]
        return self.nodes[chosen] + widths * rng.uniform(-0.5, 0.5, widths.shape)


def resolvable(inputs: Inputs, shortest: float, typical: float) -> Inputs:
    """Default length scales near `typical` median distances, and no shorter than the nodes can see.

    Below that, θ could spike at each observation without raising the computed normaliser.
    """

    def lengthscale(distance: float) -> Hyper:
        return LogNormal(np.log(max(typical * distance, shortest)), 1.0, lower=shortest)

    return replace(inputs, lengthscale=lengthscale)


def normaliser_check(error: float) -> Check:
    detail = f"g differs by {error:.2g} on a finer set of nodes"
    if error > _TRUSTED_ERROR:
        detail += (
            f", more than {_TRUSTED_ERROR}, so the fit is not normalised well enough to trust; "
            "raise the family's `nodes`, or use fewer columns or a longer length scale"
        )
    return Check("normaliser", error <= _TRUSTED_ERROR, detail, convergence=False)
