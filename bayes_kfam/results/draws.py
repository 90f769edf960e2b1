"""Evaluate draws of θ at any rows, in chunks of bounded size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.memory import require_memory
from bayes_kfam._util.parallel import blas_threads, progress
from bayes_kfam.checks import warn
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.terms import BoundTerm
from bayes_kfam.data.observations import Data
from bayes_kfam.families.base import Family
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.protocols import CoupledSites
from bayes_kfam.kernels.base import kernel_matrix

_CHUNK_VALUES = 8_000_000
_DISCARDED_MASS = 0.05  # warn when more of a row's draws than this fall outside the domain

type RowFunction = Callable[[Latents, Data], Array]


@dataclass(frozen=True, eq=False)
class Draws:
    """Hyperparameters and weights, one row for each draw. A point estimate is a single row.

    With a `seed`, θ regains the prior variance that the basis leaves out, without which points
    far from the data would look certain. With `joint`, it regains the whole covariance. With
    `as_fitted` it is neither, but just what the likelihood saw.
    """

    problem: Problem
    values: Array
    weights: Array
    seed: int | None = None
    joint: bool = False
    as_fitted: bool = False

    @classmethod
    def read(cls, problem: Problem, point: xr.Dataset, posterior: xr.Dataset | None) -> Self:
        values = problem.flat_values(point, 1)
        if posterior is None:
            return cls(problem, values, problem.flat_weights(point, 1))
        count = posterior.sizes["chain"] * posterior.sizes["draw"]
        if all(free.name in posterior for free, _ in problem.hyperparameters):
            values = problem.flat_values(posterior, count)
        values = np.broadcast_to(values, (count, values.shape[1]))
        return cls(problem, values, problem.flat_weights(posterior, count))

    def __len__(self) -> int:
        return len(self.weights)

    def runs(self) -> Iterator[slice]:
        """Stretches of draws with the same hyperparameters, which share their features."""
        changes = np.flatnonzero((self.values[1:] != self.values[:-1]).any(axis=1)) + 1
        return map(slice, [0, *changes], [*changes, len(self)])

    def _noise(self, term: int, size: int) -> Array:
        """Standard normals (draws, width, size), mirrored, and the same at every call."""
        width = self.problem.terms[term].latent.width
        # RandomState, since NumPy promises that its stream, and so a saved fit, never changes.
        stream = np.random.RandomState([(self.seed or 0) % 2**32, term])
        half = stream.standard_normal(((len(self) + 1) // 2, width, size))
        return np.concatenate([half, -half])[: len(self)]

    def theta(self, sites: Array, family: Family, on_progress: Callable[[int], object]) -> Latents:
        problem = self.problem
        theta = [
            np.empty((len(self), 1 if term.latent.shared else len(sites), term.latent.width))
            for term in problem.terms
        ]
        noise: dict[int, Array] = {}
        links = [term.interpolator(sites) if self.as_fitted else None for term in problem.terms]
        for run in self.runs():
            blocks = problem.split(self.weights[run])
            for i, bound in enumerate(problem.bind(self.values[run.start])):
                if (link := links[i]) is not None:
                    constant = (bound.term.intercept_unit * blocks[i][..., bound.term.rank :]).sum(
                        -1
                    )
                    theta[i][run] = _product(bound.at_pivots(blocks[i]), link) + bound.prior_mean
                    theta[i][run] += constant[:, None]
                    continue
                if self.seed is None and len(blocks[i]) == 1 and bound.term.kernel is not None:
                    theta[i][run] = bound.values(sites, blocks[i][0])
                    continue
                design = bound.design(sites)
                values = _product(blocks[i], design)
                if self.seed is not None and bound.term.kernel is not None:
                    root = self._residual_root(bound, sites, design, family)
                    if i not in noise:
                        noise[i] = self._noise(i, root.shape[1])
                    values += _product(noise[i][run], root)
                np.add(values, bound.prior_mean, out=theta[i][run])
            on_progress(run.stop - run.start)
        return theta

    def _residual_root(
        self, bound: BoundTerm, sites: Array, design: Array, family: Family
    ) -> Array:
        if not self.joint:
            sd = np.sqrt(bound.residual_variance(sites, design))
            if isinstance(family, CoupledSites):
                return sd[:, None] * family.residual_pattern(sites, bound.basis)
            return sd[:, None]
        features = design[:, : bound.term.rank]
        covariance = (
            bound.sigma**2 * kernel_matrix(bound.basis.kernel, sites, sites) - features @ features.T
        )
        variances, vectors = np.linalg.eigh(covariance)
        return vectors * np.sqrt(np.maximum(variances, 0))

    def chunks(self, data: Data, family: Family) -> Iterator[tuple[Latents, Data]]:
        """θ, inside the family's domain, for successive chunks of the rows."""
        terms = self.problem.terms
        per_site = max(
            len(self) * sum(term.latent.width for term in terms), *(t.rank for t in terms)
        )
        step = max(int(_CHUNK_VALUES / per_site / max(sites_per_row(family, data, 50), 1)), 1)
        if self.joint:
            step, size = len(data), len(family.sites(data))
            require_memory(4 * size**2 + 3 * size * per_site, "A joint draw", "Ask for fewer rows.")
        starts = range(0, len(data), step)
        discarded = []
        # With many small factorisations, a second BLAS thread only gets in the way.
        threads = 1 if len(list(self.runs())) > 1 else None
        with progress(None, "Evaluating draws", total=len(starts) * len(self)) as bar:
            for start in starts:
                chunk = data.take(slice(start, start + step))
                with blas_threads(threads):
                    theta = self.theta(family.sites(chunk), family, bar.update)
                discarded.append(self._condition_on_domain(theta, family))
                yield theta, chunk
        shares = np.concatenate(discarded)
        if (shares > _DISCARDED_MASS).any():
            warn(
                f"At {(shares > _DISCARDED_MASS).sum()} row(s), first at row "
                f"{np.argmax(shares > _DISCARDED_MASS)}, up to {shares.max():.0%} of the mass of θ "
                f"lies outside the {family.name} family's domain and was discarded. Predictions "
                "there are unreliable; where no mass was left, they are the prior's."
            )

    def _condition_on_domain(self, theta: Latents, family: Family) -> Array:
        """Replace each site's invalid draws by its valid ones, and return the share replaced."""
        outside = family.outside_domain(theta)
        if outside is None:
            return np.zeros(0)
        for site in np.flatnonzero(outside.any(axis=0)):
            bad, good = np.flatnonzero(outside[:, site]), np.flatnonzero(~outside[:, site])
            donors = good[np.arange(len(bad)) * len(good) // len(bad)] if len(good) else None
            for part, term in zip(theta, self.problem.terms, strict=True):
                prior = term.latent.centre + term.latent.intercept_mean
                part[bad, site] = prior if donors is None else part[donors, site]
        return outside.mean(axis=0)

    def over_rows(
        self, function: RowFunction, data: Data, family: Family, *, axis: int = 1
    ) -> Array:
        """The results of `function` on each chunk, joined along their axis of rows."""
        parts: list[Array] = []
        for theta, chunk in self.chunks(data, family):
            parts.append(function(theta, chunk))
            if len(parts) == 1:
                require_memory(
                    2 * parts[0].size * len(data) / len(chunk),
                    f"Keeping {len(self):,} draws for each of {len(data):,} rows",
                    "Ask for fewer rows at a time, or for `predict(X, average=True)`.",
                )
        return np.concatenate(parts, axis=axis)


def _product(weights: Array, design: Array) -> Array:
    """(draws, width, k) with (sites, k) gives (draws, sites, width), as one matrix product."""
    draws, width, size = weights.shape
    return (weights.reshape(draws * width, size) @ design.T).reshape(draws, width, -1).mT


def sites_per_row(family: Family, data: Data, probe: int) -> float:
    """More than 1 where each row brings quadrature nodes or a whole sequence."""
    probe = min(len(data), probe)
    added = len(family.sites(data.take(slice(probe)))) - len(family.sites(data.take(slice(1))))
    return max(added, 1) / max(probe - 1, 1)


def affordable_rows(family: Family, data: Data, most_rows: int, most_sites: int) -> int:
    return int(np.clip(most_sites / sites_per_row(family, data, 20), 10, most_rows))


def training_draws(draws: Draws) -> Iterator[tuple[float, Latents]]:
    """The whole log likelihood and θ at the training sites, draw by draw."""
    problem = draws.problem
    step = max(_CHUNK_VALUES // (len(problem.sites) * sum(problem.widths)), 1)
    with progress(None, "Evaluating draws", total=len(draws)) as bar:
        for start in range(0, len(draws), step):
            some = draws.values[start : start + step], draws.weights[start : start + step]
            with blas_threads(1):
                thetas = Draws(problem, *some, as_fitted=True).theta(
                    problem.sites, problem.family, bar.update
                )
            for theta in map(list, zip(*thetas, strict=True)):
                with np.errstate(all="ignore"):
                    value = problem.family.value_and_gradient(theta, problem.data)[0]
                yield value if np.isfinite(value) else -np.inf, theta
