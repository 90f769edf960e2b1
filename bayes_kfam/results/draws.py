"""Evaluate draws of θ at any rows, in chunks of bounded size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.memory import require_memory
from bayes_kfam._util.parallel import blas_threads, progress
from bayes_kfam.checks import warn
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.terms import BoundTerm
from bayes_kfam.families.base import Data, Family
from bayes_kfam.families.curvature import Latents

_CHUNK_VALUES = 8_000_000
_DISCARDED_MASS = 0.05  # warn when more of a row's draws than this fall outside the domain

type RowFunction = Callable[[Latents, Data], Array]


@dataclass(frozen=True, eq=False)
class Draws:
    """Hyperparameters and weights, one row for each draw. A point estimate is a single row.

    With a `seed`, θ regains the prior variance that the basis leaves out, without which points
    far from the data would look certain. With `joint`, it regains the whole covariance.
    """

    problem: Problem
    values: Array
    weights: Array
    seed: int | None = None
    joint: bool = False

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

    def _runs(self) -> Iterator[slice]:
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

    def theta(self, sites: Array, family: Family, on_progress: Callable[[int], Any]) -> Latents:
        problem = self.problem
        theta = [
            np.empty((len(self), 1 if term.latent.shared else len(sites), term.latent.width))
            for term in problem.terms
        ]
        noise: dict[int, Array] = {}
        for run in self._runs():
            blocks = problem.split(self.weights[run])
            for i, bound in enumerate(problem.bind(self.values[run.start])):
                design = bound.design(sites)
                values = _product(blocks[i], design)
                if self.seed is not None and bound.basis is not None:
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
            return sd[:, None] * family.residual_pattern(sites, bound.basis)
        features = design[:, : bound.term.rank]
        covariance = bound.sigma**2 * bound.basis.kernel._gram(sites, sites) - features @ features.T
        variances, vectors = np.linalg.eigh(covariance)
        return vectors * np.sqrt(np.maximum(variances, 0))

    def chunks(self, data: Data, family: Family) -> Iterator[tuple[Latents, Data]]:
        """θ, inside the family's domain, for successive chunks of the rows."""
        terms = self.problem.terms
        probe = min(len(data), 50)
        added = len(family.sites(data.take(slice(probe)))) - len(family.sites(data.take(slice(1))))
        per_site = max(
            len(self) * sum(term.latent.width for term in terms), *(t.rank for t in terms)
        )
        step = max(int(_CHUNK_VALUES / per_site / max(added / max(probe - 1, 1), 1)), 1)
        if self.joint:
            step, size = len(data), len(family.sites(data))
            require_memory(4 * size**2 + 3 * size * per_site, "A joint draw", "Ask for fewer rows.")
        starts = range(0, len(data), step)
        discarded = []
        # With many small factorisations, a second BLAS thread only gets in the way.
        threads = 1 if len(list(self._runs())) > 1 else None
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
