"""θ split into the summands of its kernel, each with its own uncertainty.

A fit has draws of the total f = Σ fⱼ, and the data say nothing more about the split. So each fⱼ is
drawn from its prior given that total, by Matheron's rule (Wilson and others 2021): with a prior
draw f̃ⱼ of every summand,

    fⱼ = f̃ⱼ + Cov(fⱼ, f) Cov(f, f)⁻¹ (f − Σ f̃ₖ).

That is done first at the pivots, and then at the rows asked for, where the terms so add up to
`fit.theta` in every draw. At the pivots, summand j has weights eⱼ in a basis Lⱼ of its own, and the
fit's weights are w = Σ Mⱼ eⱼ for Mⱼ = L⁻¹ Lⱼ. A sparse part has its own weights already.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy.linalg import lapack, solve_triangular

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.memory import require_memory
from bayes_kfam._util.parallel import blas_threads, progress
from bayes_kfam.core.terms import BoundTerm
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Numbers
from bayes_kfam.data.tables import refuse_rows
from bayes_kfam.families.base import Family
from bayes_kfam.kernels.base import kernel_matrix, summands_of
from bayes_kfam.kernels.basis import Basis
from bayes_kfam.kernels.names import summand_names
from bayes_kfam.kernels.sparse import Kriging
from bayes_kfam.results.draws import Draws
from bayes_kfam.results.imputation import unforeseen_gaps
from bayes_kfam.results.residual import neighbouring_order
from bayes_kfam.results.solution import Solution

#: Neighbouring rows that are split together, with fixed hyperparameters and with sampled ones. More
#: keep more of a term's correlation between distant new rows, at a cubic cost.
_BLOCKS = 400, 64
#: The share of the prior variance that is added to the covariances, to keep the solve stable.
_JITTER = 1e-7


def has_terms(family: Family) -> bool:
    """Whether θ at a row is a sum of functions of that row's columns."""
    by_rows = family.has_independent_sites or not family.has_quadrature
    return by_rows and not family.schema.sequences and bool(family.schema.columns.names)


def explained_latents(fit: Solution) -> list[int]:
    """The numbers of the latents that make up the link: all with a kernel but a noise's."""
    terms = fit.problem.terms
    own = [i for i, term in enumerate(terms) if term.kernel and not term.latent.smooth]
    if not (own and has_terms(fit.family)):
        raise ValueError(f"The {fit.family.name} family has no terms in the columns of one row.")
    return own


def additive_terms(fit: Solution, data: Data, coords: dict[str, object]) -> xr.Dataset:
    """See `Fit.terms`. `coords` labels the rows."""
    family, problem, latents = fit.family, fit.problem, explained_latents(fit)
    gaps = unforeseen_gaps(problem, data.x).any(axis=1)
    refuse_rows(gaps, "X", "row(s) with a gap in a column that had none", "Fill them in.")
    draws, sites = fit.draws(joint=True), family.sites(data)[: len(data)]
    count = sum(len(summands_of(problem.bind(fit.point_values)[i].kernel)) for i in latents)
    require_memory(
        (count + 3) * len(draws) * len(data) * sum(problem.widths),
        f"Keeping each term's draws at {len(data):,} rows",
        "Ask for fewer rows at a time.",
    )
    joined = draws.over_rows(
        lambda theta, rows: np.concatenate([theta[i][:, : len(rows)] for i in latents], axis=-1),
        data,
        family,
    )
    totals = np.split(joined, np.cumsum([problem.widths[i] for i in latents])[:-1], axis=-1)
    named: dict[str, Array] = {}
    for i, total in zip(latents, totals, strict=True):
        term = problem.terms[i]
        assert term.kernel is not None
        parts = summand_draws(draws, i, sites, total - constants(draws, i))
        for name, part in zip(summand_names(term.kernel, term.input_names), parts, strict=True):
            named[name] = named.get(name, 0.0) + on_link_scale(fit, data, {i: part})
    # A latent with no kernel may be an intercept too, as for a conjugate prior.
    kept = [i for i, term in enumerate(problem.terms) if not term.latent.smooth]
    rows = np.zeros((len(data), 1))
    intercept = on_link_scale(fit, data, {i: constants(draws, i) + rows for i in kept})
    if isinstance(response := family.schema.response, Numbers) and family.latent_is_mean:
        intercept = intercept + response.shift
    coords = coords | link_coords(fit)
    return xr.Dataset(
        {
            name: fit.with_draw_dims(values, coords)
            for name, values in (named | {"intercept": intercept}).items()
        }
    )


def link_coords(fit: Solution) -> dict[str, object]:
    """The link's dimension after the rows, if it has one, such as the classes."""
    return {} if fit.family.latent_is_mean else fit.family.theta_coords(fit.problem.data)


def on_link_scale(fit: Solution, data: Data, parts: dict[int, Array]) -> Array:
    """What some latents' values (draws, rows, width), by their numbers, add to the link."""
    family, shape = fit.family, next(iter(parts.values())).shape[:2]
    if family.latent_is_mean:
        return family.link_unit * parts[0][..., 0]
    theta = [parts.get(i, np.zeros((*shape, width))) for i, width in enumerate(fit.problem.widths)]
    return family.link_unit * family.theta_at_rows(theta, data)


def constants(draws: Draws, latent: int) -> Array:
    """A latent's prior mean plus its intercept, with shape (draws, 1, width)."""
    problem, term = draws.problem, draws.problem.terms[latent]
    values = term.intercept_unit * problem.split(draws.weights)[latent][..., term.size :].sum(
        axis=-1
    )
    for run in draws.runs():
        values[run] += term.at(draws.values[run.start, problem.own_values[latent]]).prior_mean
    return values[:, None]


def summand_draws(draws: Draws, latent: int, sites: Array, total: Array | None) -> list[Array]:
    """Each summand of a latent's kernel at these sites, with shape (draws, sites, width).

    If the draws of their `total` there are given, they add up to those.
    """
    problem, term = draws.problem, draws.problem.terms[latent]
    assert term.kernel is not None
    if total is not None and len(summands_of(term.kernel)) == 1:
        return [total]
    runs, rng = list(draws.runs()), np.random.default_rng([draws.seed or 0, 9, latent])
    categories = problem.family.schema.columns.categories
    order = neighbouring_order(sites, np.pad(categories, (0, sites.shape[1] - len(categories))))
    blocks = np.array_split(order, -(-len(order) // _BLOCKS[len(runs) > 1]))
    krigings = [term.krigings(sites[rows]) for rows in blocks]
    parts = np.empty((len(summands_of(term.kernel)), len(draws), len(sites), term.latent.width))
    with blas_threads(1):
        for run in progress(runs, "Splitting the draws"):
            bound = term.at(draws.values[run.start, problem.own_values[latent]])
            at_knots = draws.at_knots[latent][:, run] if term.sparse else np.empty(0)
            weights = problem.split(draws.weights[run])[latent]
            split = _Split(bound, weights, at_knots, None if draws.seed is None else rng)
            for rows, own in zip(blocks, krigings, strict=True):
                parts[:, run, rows] = split.at(
                    sites[rows], own, None if total is None else total[run, rows]
                )
    return list(parts)


@dataclass
class _Piece:
    """A summand at some sites: draws (draws, sites, width), and covariance with the total."""

    number: int
    draws: Array
    covariance: Array


class _Split:
    """The summands of one latent, for draws with the same hyperparameters. A MAP has no `rng`."""

    def __init__(
        self, bound: BoundTerm, weights: Array, at_knots: Array, rng: np.random.Generator | None
    ) -> None:
        self._bound, self._at_knots, self._rng, self._shape = (
            bound,
            at_knots,
            rng,
            weights.shape[:2],
        )
        term, summands = bound.term, summands_of(bound.kernel)
        self._bases = {j: Basis(summands[j], term.pivots) for j in term.low_rank_summands}
        self._maps = {
            j: solve_triangular(bound.basis.factor, basis.factor, lower=True, check_finite=False)
            for j, basis in self._bases.items()
        }
        drawn = {j: self._normals(term.rank) for j in self._bases}
        gap = weights[..., term.knots : term.size] - sum(
            drawn[j] @ m.T for j, m in self._maps.items()
        )
        self._weights = {j: drawn[j] + gap @ m for j, m in self._maps.items()}

    def _normals(self, size: int) -> Array:
        """(draws, width, size). The second half mirrors the first, as Laplace's draws do."""
        draws, width = self._shape
        if self._rng is None:
            return np.zeros((draws, width, size))
        half = self._rng.standard_normal(((draws + 1) // 2, width, size))
        return np.concatenate([half, -half])[:draws]

    def _errors(self, covariance: Array, prior_variance: float) -> Array:
        """Draws (draws, sites, width) with this covariance, down to the size of its rounding."""
        factor, order, rank, _ = lapack.dpstrf(
            covariance, tol=1e-3 * _JITTER * prior_variance, lower=1
        )
        rank = rank if covariance.diagonal().max() > 1e-3 * _JITTER * prior_variance else 0
        return np.tril(factor)[np.argsort(order), :rank] @ self._normals(rank).mT

    def _pieces(self, sites: Array, krigings: list[Kriging]) -> Iterator[_Piece]:
        bound, variance = self._bound, self._bound.sigma**2
        features = {j: basis.features(sites, bound.sigma) for j, basis in self._bases.items()}
        shared = {j: features[j] @ m.T for j, m in self._maps.items()}
        whole = np.sum([*shared.values()], axis=0)
        for j, basis in self._bases.items():
            prior = variance * kernel_matrix(basis.kernel, sites, sites)
            errors = self._errors(
                prior - features[j] @ features[j].T, size := prior.diagonal().mean()
            )
            covariance = prior - shared[j] @ whole.T + _JITTER * size * np.eye(len(sites))
            yield _Piece(j, features[j] @ self._weights[j].mT + errors, covariance)
        term = bound.term
        for part, summand, kriging, at in zip(
            term.sparse, bound.sparse_summands, krigings, term.knot_places, strict=True
        ):
            (means, sds), values = kriging.moments(summand, bound.sigma), self._at_knots[at]
            own = (means @ values.reshape(len(values), -1)).reshape(len(sites), *self._shape)
            root = np.zeros((len(sites), 1))
            if places := len(kriging.new_places):
                root = (
                    sds[:, None]
                    * kriging.correlated_normals(summand, np.eye(places))[kriging.which]
                )
            errors = root @ self._normals(root.shape[1]).mT
            covariance = root @ root.T + 1e-3 * _JITTER * variance * np.eye(len(sites))
            yield _Piece(part.summand, own.swapaxes(0, 1) + errors, covariance)

    def at(self, sites: Array, krigings: list[Kriging], total: Array | None) -> Array:
        """(summands, draws, sites, width), which add up to the `total` if that is given."""
        pieces = list(self._pieces(sites, krigings))
        parts = np.zeros((len(summands_of(self._bound.kernel)), *pieces[0].draws.shape))
        for piece in pieces:
            parts[piece.number] += piece.draws
        if total is not None:
            gap = np.moveaxis(total - parts.sum(axis=0), 1, 0)
            whole = np.sum([piece.covariance for piece in pieces], axis=0)
            solved = np.linalg.solve(whole, gap.reshape(len(sites), -1))
            for piece in pieces:
                parts[piece.number] += np.moveaxis(
                    (piece.covariance @ solved).reshape(gap.shape), 0, 1
                )
        return parts
