"""Evaluate draws of θ at any rows, in chunks of bounded size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from typing import Self, cast

import numpy as np
import xarray as xr
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam._util.memory import require_memory
from bayes_kfam._util.parallel import blas_threads, progress
from bayes_kfam.checks import warn
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.terms import BoundTerm
from bayes_kfam.data.observations import Data
from bayes_kfam.families.base import Family
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.protocols import CoupledSites
from bayes_kfam.kernels.basis import Basis
from bayes_kfam.results.imputation import DONORS, imputations, unforeseen_gaps
from bayes_kfam.results.residual import EXACT_SITES, ResidualProcess, neighbouring_order
from bayes_kfam.storage.registry import with_attributes

_CHUNK_VALUES = 8_000_000  # of θ at a time; more would save a little time, and take more memory
#: The most values of the hyperparameters at which the residual's correlation is worked out, and the
#: most sites over all of them. Each costs as much as a joint draw with fixed hyperparameters.
_CORRELATIONS, _CORRELATED_SITES = 32, 4000
_KRIGING_VALUES = 500  # that a sparse part holds for each new place
_DISCARDED_MASS = 0.05  # warn when more of a row's draws than this fall outside the domain

type RowFunction = Callable[[Latents, Data], Array]
#: Standard normals (draws, sites, width), by the number of their latent and of its sparse part.
#: The basis counts as part −1.
type Residuals = dict[tuple[int, int], Array]


@dataclass(frozen=True, eq=False)
class Draws:
    """Hyperparameters and weights, one row for each draw. A point estimate is a single row.

    With a `seed`, θ regains the prior variance that the basis leaves out, without which points
    far from the data would look certain. With `joint`, it regains the covariance too. Without, all
    rows share one normal, which suits only a result for each row alone, but makes that the same in
    any batch of rows. With `as_fitted`, θ is just what the likelihood saw.
    """

    problem: Problem
    values: Array
    weights: Array
    seed: int | None = None
    joint: bool = False
    as_fitted: bool = False
    #: The values (knots, draws, width) of each latent that has sparse parts, by its number. They
    #: follow from the weights, by a solve that is too slow to repeat.
    at_knots: dict[int, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.at_knots or not self.problem.is_sparse:
            return
        for i, term in enumerate(self.problem.terms):
            if term.sparse:
                self.at_knots[i] = np.empty((term.knots, len(self), term.latent.width))
        most = max(_CHUNK_VALUES // self.weights.shape[1], 1)
        for run in self.runs():
            bound = self.problem.bind(self.values[run.start])
            for start, (i, values) in product(
                range(run.start, run.stop, most), self.at_knots.items()
            ):
                some = slice(start, min(start + most, run.stop))
                own = self.problem.split(self.weights[some])[i][..., : len(values)]
                solved = bound[i].sparse_root(own.reshape(-1, len(values)).T, inverse=True)
                values[:, some] = solved.reshape(len(values), *own.shape[:2])

    @classmethod
    def read(cls, problem: Problem, point: xr.Dataset, posterior: xr.Dataset | None) -> Self:
        """From a fit's groups. Hyperparameters with no draws stay at the point estimate."""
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
        """Runs of draws with the same hyperparameters, which share their features."""
        changes = np.flatnonzero((self.values[1:] != self.values[:-1]).any(axis=1)) + 1
        return map(slice, [0, *changes], [*changes, len(self)])

    def _noise(self, term: int, size: int) -> Array:
        """Standard normals (draws, width, size), mirrored, and the same at every call."""
        width = self.problem.terms[term].latent.width
        # RandomState, since NumPy promises that its stream, and so a saved fit, never changes.
        stream = np.random.RandomState([(self.seed or 0) % 2**32, term])
        half = stream.standard_normal(((len(self) + 1) // 2, width, size))
        return np.concatenate([half, -half])[: len(self)]

    def theta(
        self,
        sites: Array,
        family: Family,
        on_progress: Callable[[int], object] = lambda _: None,
        residuals: Residuals | None = None,
    ) -> Latents:
        """Each latent's draws (draws, sites, width). With no `residuals`, sites share a normal."""
        problem = self.problem
        theta = [
            np.empty((len(self), 1 if term.latent.shared else len(sites), term.latent.width))
            for term in problem.terms
        ]
        normals = cache(self._noise)
        links = [term.interpolator(sites) if self.as_fitted else None for term in problem.terms]
        krigings = [term.krigings(sites, snap=self.as_fitted) for term in problem.terms]
        for run in self.runs():
            blocks = problem.split(self.weights[run])
            for i, bound in enumerate(problem.bind(self.values[run.start])):
                values, sds = self._dense_part(bound, blocks[i], sites, links[i])
                if krigings[i]:
                    means, more = bound.kriged(krigings[i])
                    at_knots = self.at_knots[i][:, run]
                    own = means @ at_knots.reshape(len(at_knots), -1)
                    values = values + own.reshape(len(sites), *at_knots.shape[1:]).swapaxes(0, 1)
                    sds |= dict(enumerate(more))
                if self.seed is not None and sds:
                    pattern = np.ones((len(sites), 1))
                    if isinstance(family, CoupledSites):
                        pattern = family.residual_pattern(
                            sites, Basis(bound.kernel, bound.term.pivots)
                        )
                    if residuals is None:
                        root = np.linalg.norm([*sds.values()], axis=0)[:, None] * pattern
                        values += _product(normals(i, root.shape[1])[run], root)
                    for part, sd in sds.items() if residuals else ():
                        size = sd * np.linalg.norm(pattern, axis=1)
                        values += size[:, None] * cast(Residuals, residuals)[i, part][run]
                np.add(values, bound.prior_mean, out=theta[i][run])
            on_progress(run.stop - run.start)
        return theta

    def _dense_part(
        self, bound: BoundTerm, weights: Array, sites: Array, link: Array | None
    ) -> tuple[Array, dict[int, Array]]:
        """What the basis and the intercept add to θ, and the sd that the basis leaves out."""
        term, weights = bound.term, weights[..., bound.term.knots :]
        if link is not None:
            intercepts = term.intercept_unit * weights[..., term.rank :].sum(axis=-1)
            return _product(bound.at_pivots(weights), link) + intercepts[:, None], {}
        if self.seed is None and len(weights) == 1 and term.rank:
            return bound.values(sites, weights[0])[None], {}
        design = bound.design(sites)
        regained = self.seed is not None and term.rank
        sds = {-1: np.sqrt(bound.residual_variance(sites, design))} if regained else {}
        return _product(weights, design), sds

    def chunks(self, data: Data, family: Family) -> Iterator[tuple[Latents, Data]]:
        """θ, inside the family's domain, for successive chunks of the rows."""
        terms, sites_each = self.problem.terms, max(sites_per_row(family, data, 50), 1)
        per_site = max(
            len(self) * sum(term.latent.width for term in terms),
            *(t.rank + _KRIGING_VALUES * len(t.sparse) for t in terms),
        )
        step = max(int(_CHUNK_VALUES / per_site / sites_each), 1)
        starts = range(0, len(data), step)
        discarded, joint = [], None
        # With many small factorisations, a second BLAS thread only gets in the way.
        threads = 1 if len(list(self.runs())) > 1 else None
        if self.joint and self.seed is not None and len(data) * sites_each > 1:
            some = data.take(spread_indices(len(data), int(10 * EXACT_SITES / sites_each) + 1))
            with blas_threads(threads):
                joint = JointResiduals(self, family.sites(some), len(data) * sites_each)
                if self.problem.is_sparse:
                    joint.add_sparse_parts(family.sites(data))
        with progress(None, "Evaluating draws", total=len(starts) * len(self)) as bar:
            for start in starts:
                chunk = data.take(slice(start, start + step))
                sites = family.sites(chunk)
                with blas_threads(threads):
                    residuals = joint.at(sites) if joint else None
                    theta = self.theta(sites, family, bar.update, residuals)
                    if unforeseen_gaps(self.problem, chunk.x).any():
                        self._impute(theta, chunk, family, residuals)
                discarded.append(self._condition_on_domain(theta, family))
                yield family.with_offset(theta, chunk), chunk
        shares = np.concatenate(discarded)
        if (shares > _DISCARDED_MASS).any():
            warn(
                f"At {(shares > _DISCARDED_MASS).sum()} row(s), up to {shares.max():.0%} of the "
                f"mass of θ lies outside the {family.name} family's domain and was discarded. "
                "Predictions there are unreliable; where no mass was left, they are the prior's."
            )

    def take(self, draws: Array | slice) -> Self:
        at_knots = {i: np.ascontiguousarray(each[:, draws]) for i, each in self.at_knots.items()}
        values, weights = self.values[draws], self.weights[draws]
        return replace(self, values=values, weights=weights, at_knots=at_knots)

    def _impute(
        self, theta: Latents, data: Data, family: Family, residuals: Residuals | None
    ) -> None:
        """Overwrite θ where a gap is unforeseen. A point estimate gets its mean over the donors."""
        filled = [
            family.sites(with_attributes(data, x=x)) for x in imputations(self.problem, data.x)
        ]
        at = np.flatnonzero((np.isnan(family.sites(data)) != np.isnan(filled[0])).any(axis=1))
        turns = np.random.default_rng(0).permutation(len(self)) % DONORS
        varying = [i for i, term in enumerate(self.problem.terms) if not term.latent.shared]
        for i in varying:
            theta[i][:, at] = 0
        for turn, sites in enumerate(filled):
            own = np.flatnonzero((turns == turn) | (len(self) == 1))
            if not len(own):
                break
            seed = None if self.seed is None else self.seed + 1 + turn
            normals = residuals and {i: part[np.ix_(own, at)] for i, part in residuals.items()}
            parts = replace(self.take(own), seed=seed).theta(sites[at], family, residuals=normals)
            for i in varying:
                theta[i][np.ix_(own, at)] += parts[i] / (DONORS if len(self) == 1 else 1)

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
        order = None
        if self.joint and self.seed is not None and not family.schema.sequences:
            order = neighbouring_order(data.x, family.schema.columns.categories)
        for theta, chunk in self.chunks(data if order is None else data.take(order), family):
            parts.append(function(theta, chunk))
            if len(parts) == 1:
                require_memory(
                    2 * parts[0].size * len(data) / len(chunk),
                    f"Keeping {len(self):,} draws for each of {len(data):,} rows",
                    "Ask for fewer rows at a time, or for `predict(X, average=True)`.",
                )
        joined = np.concatenate(parts, axis=axis)
        parts.clear()
        return joined if order is None else joined.take(np.argsort(order), axis=axis)


class JointResiduals:
    """For each latent with a kernel, standard normals with the correlation of its residual.

    That correlation depends on the hyperparameters. Where these vary, a few draws' values stand for
    all, and each draw takes the nearest. Its variances are always its own.
    """

    def __init__(self, draws: Draws, sites: Array, all_sites: float) -> None:
        self._draws, scores = draws, rankdata(draws.values, axis=0) - len(draws) / 2
        others = spread_indices(len(draws), int(min(_CORRELATIONS, _CORRELATED_SITES / all_sites)))
        chosen = np.append(np.vecdot(scores, scores).argmin(), others[1:])
        nearest = cdist(scores, scores[chosen]).argmin(axis=1)
        rng = np.random.default_rng([draws.seed or 0, 8])
        self._processes = [
            (i, own, ResidualProcess(bound.basis, sites, len(own) * bound.term.latent.width, rng))
            for which in np.unique(nearest)
            for own in [np.flatnonzero(nearest == which)]
            for i, bound in enumerate(draws.problem.bind(draws.values[chosen[which]]))
            if bound.term.rank
        ]
        self._typical, self._rng = draws.values[chosen[0]], rng
        self._sparse: list[tuple[tuple[int, int], KDTree, Array]] = []

    def add_sparse_parts(self, sites: Array) -> None:
        """Draw the sparse parts' normals for all the sites at once, at typical hyperparameters."""
        count = len(self._draws)
        for i, bound in enumerate(self._draws.problem.bind(self._typical)):
            for j, kriging in enumerate(bound.term.krigings(sites)):
                places, width = kriging.new_places, bound.term.latent.width
                if not len(places):
                    continue
                require_memory(
                    3 * len(places) * count * width,
                    f"Drawing {count:,} functions at {len(places):,} new places",
                    "Pass `joint=False`, or ask for `predict(X, average=True)`.",
                )
                half = self._rng.standard_normal((len(places), (count + 1) // 2 * width))
                half = kriging.correlated_normals(bound.sparse_summands[j], half)
                half = half.reshape(len(places), -1, width)
                normals = np.concatenate([half, -half], axis=1)[:, :count]
                self._sparse.append(((i, j), KDTree(places), normals))

    def at(self, sites: Array) -> Residuals:
        """The normals at these sites, which follow those that it was last given."""
        terms, count = self._draws.problem.terms, len(self._draws)
        normals = {
            (i, part): np.zeros((count, len(sites), term.latent.width))
            for i, term in enumerate(terms)
            for part in range(-bool(term.rank), len(term.sparse))
        }
        for i, own, process in self._processes:
            normals[i, -1][own] = process.at(sites).reshape(len(sites), len(own), -1).swapaxes(0, 1)
        for (i, j), places, drawn in self._sparse:
            which = places.query(terms[i].sparse[j].coordinates(sites))[1]
            normals[i, j] = drawn[which].swapaxes(0, 1)
        return normals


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
    """How many rows stay within both limits, and at least 10."""
    return int(np.clip(most_sites / sites_per_row(family, data, 20), 10, most_rows))


def training_draws(draws: Draws) -> Iterator[tuple[float, Latents]]:
    """The whole log likelihood and θ at the training sites, draw by draw."""
    problem = draws.problem
    step = max(_CHUNK_VALUES // (len(problem.sites) * sum(problem.widths)), 1)
    with progress(None, "Evaluating draws", total=len(draws)) as bar:
        for start in range(0, len(draws), step):
            some = replace(draws.take(slice(start, start + step)), seed=None, as_fitted=True)
            with blas_threads(1):
                thetas = some.theta(problem.sites, problem.family, bar.update)
            thetas = problem.family.with_offset(thetas, problem.data)
            for theta in map(list, zip(*thetas, strict=True)):
                with np.errstate(all="ignore"):
                    value = problem.family.value_and_gradient(theta, problem.data)[0]
                yield value if np.isfinite(value) else -np.inf, theta
