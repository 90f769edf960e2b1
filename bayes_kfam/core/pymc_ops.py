"""A low-rank Gaussian process, σ φ(x) · w, inside a PyTensor graph. Importing this is slow.

`Varying` builds it. `AtPivots` marks it in the graph, so that the default sampler can find it in
any PyMC model. `AtKnots` adds any sparse parts. `AtRows` evaluates it in NumPy at inputs that
`pm.set_data` may replace.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type, grad_not_implemented
from pytensor.graph import Apply, Constant, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.rewriting.basic import register_canonicalize, register_specialize

from bayes_kfam._util.arrays import Array, Tensor
from bayes_kfam._util.tensors import NumPyOp, Storage
from bayes_kfam.checks import warn
from bayes_kfam.core.sparsity import Design, whole_design
from bayes_kfam.core.terms import BoundTerm, Term
from bayes_kfam.kernels.base import kernel_diagonal, kernel_matrix
from bayes_kfam.kernels.basis import TRUSTED_ERROR

#: At new rows, the rank to which the part of θ outside the basis is drawn jointly. The rest is
#: drawn independently for each row. More gets its correlations closer, at a kernel column each.
JOINT_RANK = 100
#: The share of a row's prior variance that may be left out undrawn. Less draws at more rows.
_NEGLIGIBLE = 1e-6


class AtPivots(NumPyOp):
    """The identity on a term's values at its knots and pivots, by which `sample` finds the term.

    Its other inputs are the weights and the vector of free hyperparameters.
    """

    view_map = {0: [0]}  # noqa: RUF012

    def __init__(self, term: Term, sites: Array) -> None:
        self.term, self.sites = term, sites

    def make_node(self, *inputs: Tensor) -> Apply:
        return Apply(self, inputs, [inputs[0].type()])

    def perform(self, node: Apply, inputs: Sequence[Array], output_storage: Storage) -> None:
        output_storage[0][0] = inputs[0]

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return shapes[:1]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False], [False]]

    def pullback(self, inputs: Tensor, outputs: Tensor, cotangents: Tensor) -> list[Tensor]:
        return [cotangents[0], disconnected_type(), disconnected_type()]


@register_specialize
@node_rewriter([AtPivots])
def _unmarked(_: object, node: Apply) -> list[Tensor]:
    return node.inputs[:1]


def marked_terms(graphs: Iterable[Tensor]) -> list[Apply]:
    """The `AtPivots` nodes on which these graphs depend: one for each of our terms."""
    return [v.owner for v in ancestors(graphs) if v.owner and isinstance(v.owner.op, AtPivots)]


class AtKnots(NumPyOp):
    """A term's sparse parts at its knots (knots, width), by the triangular solve u = U⁻¹ w.

    The inputs are their weights (width, knots), and the vector of free hyperparameters. With a
    cotangent of u as a third, it gives the gradients in those two instead.
    """

    def __init__(self, term: Term) -> None:
        self.term = term

    def make_node(self, *inputs: Tensor) -> Apply:
        if len(inputs) > 2:
            return Apply(self, inputs, [each.type() for each in inputs[:2]])
        return Apply(self, inputs, [pt.tensor(shape=(self.term.knots, self.term.latent.width))])

    def perform(self, node: Apply, inputs: Sequence[Array], output_storage: Storage) -> None:
        weights, values, *cotangent = inputs
        try:
            bound = self.term.at(values)
            results = [u := bound.sparse_root(weights.T, inverse=True)]
            if cotangent:
                pulled = bound.sparse_root(cotangent[0], inverse=True, transposed=True)
                by_entries = [
                    -np.vecdot(pulled[at, None], u[at][part.neighbourhoods.members])
                    * (part.neighbourhoods.members >= 0)
                    for part, at in zip(self.term.sparse, self.term.knot_places, strict=True)
                ]
                results = [
                    np.ascontiguousarray(pulled.T),
                    bound.sparse_gradient(values, by_entries),
                ]
        except np.linalg.LinAlgError:  # a sampler takes NaN for a divergence
            results = [np.nan * weights, np.nan * values] if cotangent else [np.nan * weights.T]
        for storage, result in zip(output_storage, results, strict=True):
            storage[0] = result

    def pullback(self, inputs: Tensor, outputs: Tensor, cotangents: Tensor) -> list[Tensor]:
        return cast(list[Tensor], self(*inputs, cotangents[0]))


@dataclass(frozen=True, eq=False)
class Rows:
    """Inputs that `pm.set_data` may replace.

    `tensors` are the model's data and `training` their first values. `sites` maps such values to
    the kernel's inputs, of which each row has `sites_per_row`.
    """

    tensors: Sequence[Tensor]
    training: Sequence[Array]
    sites: Callable[..., Array]
    sites_per_row: int = 1


class AtRows(NumPyOp):
    """σ φ(x) · w at rows that may change, in NumPy, since a kernel takes its rows only as arrays.

    The inputs are its values at the training rows, the weights, the hyperparameters, standard
    normals, and the rows. At the training rows it returns the first. At other rows it adds a draw
    of the part of θ that the basis leaves out, made from the normals. If those are too few, more
    come from a generator seeded by a hash of them and the weights. So the number of rows may grow,
    and the model needs no free variables that the data says nothing about.
    """

    def __init__(self, term: Term, rows: Rows, fitted_sites: Array) -> None:
        self.term, self.training, self.sites = term, rows.training, rows.sites
        self.sites_per_row, self.fitted_sites = rows.sites_per_row, fitted_sites
        self._calls, self._warned = 0, False

    def make_node(self, *inputs: Tensor) -> Apply:
        output = pt.tensor(shape=(None, self.term.latent.width))
        return Apply(self, list(map(pt.as_tensor, inputs)), [output])

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [(shapes[4][0] * self.sites_per_row, self.term.latent.width)]

    def is_training(self, rows: Sequence[Array]) -> bool:
        """Whether these are the rows that the model was built on."""
        pairs = zip(rows, self.training, strict=False)
        return bool(self.training) and all(np.array_equal(*p, equal_nan=True) for p in pairs)

    def perform(self, node: Apply, inputs: Sequence[Array], output_storage: Storage) -> None:
        fitted, weights, values, normals, *rows = inputs
        if self.is_training(rows):
            output_storage[0][0] = fitted.copy()
            return
        bound, sites = self.term.at(values), self.sites(*rows)
        if self._calls % 100 == 0:
            self.check(bound, self.fitted_sites, "the length scales drawn. Raise `max_rank`")
        self._calls += 1
        if (lacking := JOINT_RANK + len(sites) - len(normals)) > 0:
            more = _generator(weights, normals).standard_normal((lacking, len(weights)))
            normals = np.vstack([normals, more]) if normals.size else more
        theta = _without_intercept(bound, sites) @ weights.T
        if self.term.rank:
            theta += bound.sigma * _left_out(bound, sites, bound.basis.features(sites), normals)
        if self.term.sparse:
            theta += _kriging_errors(bound, sites, _generator(weights, normals))
        output_storage[0][0] = theta

    def check(self, bound: BoundTerm, sites: Array, cause: str) -> None:
        """Warn, once, if the basis is far too coarse at these sites."""
        if self._warned or not self.term.rank:
            return
        if (error := bound.basis.error(sites)) > 10 * TRUSTED_ERROR:
            self._warned = True
            warn(f"The basis leaves out {error:.0%} of the prior variance for {cause}.")

    def pullback(self, inputs: Tensor, outputs: Tensor, cotangents: Tensor) -> list[Tensor]:
        slopes: Tensor = _AtRowsPullback(self)(cotangents[0], *inputs)
        return [*slopes, *(grad_not_implemented(self, i, v) for i, v in enumerate(inputs) if i > 2)]


@register_canonicalize
@node_rewriter([AtRows])
def _at_training_rows(_: object, node: Tensor) -> list[Tensor] | None:
    rows = node.inputs[4:]
    if all(isinstance(row, Constant) for row in rows) and node.op.is_training(
        [row.data for row in rows]
    ):
        return node.inputs[:1]
    return None


class _AtRowsPullback(NumPyOp):
    """The gradient of `AtRows`. At new rows it takes differences in the hyperparameters."""

    def __init__(self, op: AtRows) -> None:
        self.op = op

    def make_node(self, *inputs: Tensor) -> Apply:
        return Apply(self, inputs, [each.type() for each in inputs[1:4]])

    def perform(self, node: Apply, inputs: Sequence[Array], output_storage: Storage) -> None:
        cotangent, fitted, weights, values, _, *rows = inputs
        slopes = [np.zeros_like(each) for each in (fitted, weights, values)]
        if self.op.is_training(rows):
            slopes[0] += cotangent
        else:
            sites, term = self.op.sites(*rows), self.op.term
            self.op.check(term.at(values), sites, "these rows. To sample, build the model on them")

            def by_weights(at: Array) -> Array:
                return cotangent.T @ _without_intercept(term.at(at), sites)

            try:
                slopes[1] = by_weights(values)
                for i, step in enumerate(np.diag(1e-4 * values)):
                    change = by_weights(values + step) - by_weights(values - step)
                    slopes[2][i] = (change * weights).sum() / (2 * step[i])
            except np.linalg.LinAlgError:
                slopes[2] += np.nan
        for storage, slope in zip(output_storage, slopes, strict=True):
            storage[0] = slope


def _without_intercept(bound: BoundTerm, sites: Array) -> Design:
    return whole_design(replace(bound, term=replace(bound.term, intercept=False)), sites)


def _generator(*arrays: Array) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(b"".join(each.tobytes() for each in arrays)))


def _kriging_errors(bound: BoundTerm, sites: Array, rng: np.random.Generator) -> Array:
    """A draw (sites, width) of the sparse parts about their mean given the knots."""
    krigings, errors = bound.term.krigings(sites), np.zeros((len(sites), bound.term.latent.width))
    for kriging, summand, sds in zip(
        krigings, bound.sparse_summands, bound.kriged(krigings)[1], strict=True
    ):
        if count := len(kriging.new_places):
            normals = rng.standard_normal((count, errors.shape[1]))
            errors += sds[:, None] * kriging.correlated_normals(summand, normals)[kriging.which]
    return errors


def _left_out(bound: BoundTerm, sites: Array, features: Array, normals: Array) -> Array:
    """A draw (sites, width) from the process with the covariance k(x, x′) − φ(x) · φ(x′).

    It is by a partial pivoted Cholesky factor, with independent noise for the variance that
    remains.
    """
    kernel = bound.basis.kernel
    variance = kernel_diagonal(kernel, sites)
    left = variance - np.einsum("ij,ij->i", features, features)
    far = np.flatnonzero(left > _NEGLIGIBLE * variance)
    draw, rank = np.zeros((len(sites), normals.shape[1])), features.shape[1]
    sites, left, least = sites[far], left[far], _NEGLIGIBLE * variance[far]
    known = np.hstack([features[far], np.zeros((len(far), JOINT_RANK))])
    for column in range(rank, rank + JOINT_RANK):
        if not (left > least).any():
            break
        j = (left - least).argmax()
        covariance = kernel_matrix(kernel, sites, sites[j : j + 1])[:, 0] - known @ known[j]
        known[:, column] = covariance / np.sqrt(left[j])
        left -= known[:, column] ** 2
    draw[far] = known[:, rank:] @ normals[:JOINT_RANK]
    draw[far] += np.sqrt(left.clip(0))[:, None] * normals[JOINT_RANK + far]
    return draw


@dataclass(frozen=True, eq=False)
class Varying:
    """σ φ · w for a term, given its weights and free hyperparameters as PyMC variables."""

    term: Term
    weights: Tensor
    values: dict[str, Tensor]
    sites: Array

    def _inputs(self) -> tuple[Tensor, Tensor]:
        free = [pt.atleast_1d(self.values[each.name]) for each in self.term.hyperparameters]
        return pt.atleast_2d(self.weights), pt.concatenate([pt.zeros(0), *free])

    def fitted(self, rows: Rows | None = None) -> Tensor:
        """With shape (sites, width), at the training sites or at whatever the `rows` hold."""
        term, (weights, values) = self.term, self._inputs()
        design, u = self._low_rank(weights[:, term.knots :] if term.sparse else weights)
        if term.sparse:
            at_knots: Tensor = AtKnots(term)(weights[:, : term.knots], values)
            u = pt.concatenate([at_knots.T, u], axis=1)
        marked: Tensor = AtPivots(term, self.sites)(u, self.weights, values)
        varying = pt.as_tensor(design) @ marked.T[term.knots :]
        for part, at in zip(term.sparse, term.knot_places, strict=True):
            knots = at.start + part.nearest_knots(part.coordinates(self.sites))
            varying += part.multipliers(self.sites)[:, None] * marked.T[knots]
        return varying if rows is None else self.at(rows, varying, np.empty((0, 0)))

    def _low_rank(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A design and the values at the pivots, whose product is the basis's part at the sites."""
        term, bound = self.term, self.term.bind(self.values, pt)
        if (design := term.interpolator(self.sites)) is not None:
            weights = weights @ bound.basis.symbolic_factor(pt).T
        elif term.low_rank_slots:
            design = bound.basis.symbolic_features(self.sites, pt)
        else:
            design = bound.basis.features(self.sites) if term.rank else self.sites[:, :0]
        return design, bound.sigma * weights

    def at(self, rows: Rows, fitted: Tensor, normals: Tensor) -> Tensor:
        """With shape (sites, width), at the `rows`. `fitted` and `normals` are as for `AtRows`."""
        return AtRows(self.term, rows, self.sites)(fitted, *self._inputs(), normals, *rows.tensors)
