"""Any PyMC model that holds our terms, by its own compiled log density. Importing this is slow.

A term is one of this package's Gaussian processes. η holds the variables on which the terms' priors
depend, and a few other bounded scalars, such as a noise sd, since those set the likelihood's
curvature. u holds the terms' values at their knots and pivots, and then all other variables. The
"likelihood" is the model's whole log density but for the prior of the terms' weights.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_graph
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, ancestors, graph_replace
from scipy.linalg import block_diag

from bayes_kfam._util.arrays import Array, Tensor, spread_indices
from bayes_kfam.core.pymc_ops import AtPivots, marked_terms
from bayes_kfam.inference.sampler.roots import DiagonalRoot, SparseRoot, TermPrior
from bayes_kfam.inference.sampler.space import Draw, LatentPrior, Space, TaylorExpansion

#: The most bounded scalars that join η. There the whitening adapts to them, but Metropolis steps
#: slow down as η grows.
_MOST_SCALES = 8
#: Entries of u, beyond which NUTS is quicker than factorising a dense matrix for each draw.
_MOST_VALUES = 3000
#: The draws whose Hessians are always averaged with the centre's, and the gradients that may be
#: spent on more. A Hessian takes one for every unknown.
_FEWEST_HESSIANS, _HESSIAN_GRADIENTS = 2, 10_000


class UnsuitedModel(Exception):
    """The model needs a general sampler, and goes to `pm.sample`."""


@dataclass(frozen=True, eq=False)
class _ValueVector:
    """PyMC's value variables, laid end to end."""

    variables: list[Tensor]
    start: Mapping[str, Array]

    @cached_property
    def places(self) -> list[slice]:
        ends = np.cumsum([0, *(self.start[v.name].size for v in self.variables)]).tolist()
        return [slice(*ends[i : i + 2]) for i in range(len(self.variables))]

    def flat(self, point: Mapping[str, Array]) -> Array:
        return np.concatenate([np.empty(0), *(np.ravel(point[v.name]) for v in self.variables)])

    def within(self, vector: Tensor) -> dict[Tensor, Tensor]:
        return {
            variable: vector[place].reshape(self.start[variable.name].shape).astype(variable.dtype)
            for variable, place in zip(self.variables, self.places, strict=True)
        }


def terms_of(model: pm.Model) -> list[Apply]:
    """The nodes that mark our Gaussian processes in the model's graph."""
    return marked_terms([*model.basic_RVs, *model.potentials, *model.deterministics])


class ModelSpace(Space[Array]):
    """A PyMC model as the sampler sees it, given an initial point `start`.

    `outer` and `rest` lay out the model's variables in η and at the end of u. It raises
    `UnsuitedModel` if the model has discrete variables or too many others, or has no term that the
    sampler can whiten.
    """

    flat_precision = 0.0
    loading_seconds = 4.0  # to import PyMC, and to compile the model

    def __init__(self, model: pm.Model, start: Mapping[str, Array]) -> None:
        self.model, nodes = model, terms_of(model)
        self.marks: list[AtPivots] = [node.op for node in nodes]
        weights = [node.inputs[1] for node in nodes]
        if (
            not nodes
            or model.discrete_value_vars
            or any(each not in model.free_RVs for each in weights)
            or any(mark.term.low_rank_slots and not mark.term.reference for mark in self.marks)
        ):
            raise UnsuitedModel
        self._priors = [TermPrior(replace(mark.term, intercept=False)) for mark in self.marks]
        own = [model.rvs_to_values[each] for each in weights]
        hyperparameters = model.replace_rvs_by_values([node.inputs[2] for node in nodes])
        above = set(ancestors(hyperparameters))
        outer = [v for v in model.value_vars if v in above]
        rest = [v for v in model.value_vars if v not in {*outer, *own}]
        bounded = [v for v in rest if model.rvs_to_transforms[model.values_to_rvs[v]] is not None]
        outer += [v for v in bounded if start[v.name].size == 1][:_MOST_SCALES]
        self.outer, self._own = _ValueVector(outer, start), _ValueVector(own, start)
        self.rest = _ValueVector([v for v in rest if v not in set(outer)], start)

        shapes = [(mark.term.latent.width, mark.term.size) for mark in self.marks]
        self._first, others = self._own.places[-1].stop, len(self.rest.flat(start))
        self.places = list(zip(self._own.places, shapes, strict=True))
        self.places += [(slice(self._first, self._first + others), (1, others))] if others else []
        self.precision = np.repeat([1.0, 0.0], [self._first, others])
        self._blocks = self._own.places + [
            slice(self._first + place.start, self._first + place.stop) for place in self.rest.places
        ]
        if above & set(own) or len(self.precision) > _MOST_VALUES:
            raise UnsuitedModel

        self._inputs = point, u, w = pt.dvector(), pt.dvector(), pt.dvector()
        variables = [v for v in (*model.basic_RVs, *model.potentials) if v not in set(weights)]
        (logp,) = self._in_vectors([model.logp(variables) if variables else pt.zeros(())])
        if w in ancestors([logp]):  # the model has a use of its own for the weights
            raise UnsuitedModel
        gradient = pt.grad(logp, u, disconnected_inputs="ignore")
        options = {"on_unused_input": "ignore", "trust_input": True}
        with _reproducibly():
            self._logp = compile_graph([point, u], [logp, gradient], **options)
        values = self._in_vectors(hyperparameters)
        self._values = compile_graph([point], values, mode="FAST_COMPILE", **options)
        named = self._in_vectors(
            model.replace_rvs_by_values([model.values_to_rvs[v] for v in outer])
        )
        self._constrained = compile_graph([point], named, mode="FAST_COMPILE", **options)
        first = self.outer.flat(start)
        self.is_lengthscale = self._moves_lengthscales(first)
        somewhere = np.append(np.zeros(self._first), self.rest.flat(start))
        somewhere += 0.01 * np.sin(np.arange(1.0, len(somewhere) + 1))
        with np.errstate(all="ignore"):
            slopes = [self._logp(first + shift, somewhere)[1] for shift in (0.0, 0.3)]
        #: Whether η changes the likelihood, and not only the terms' priors.
        self._follows_point = not np.array_equal(*slopes)

    def __reduce__(self) -> tuple[Callable[[bytes], "ModelSpace"], tuple[bytes]]:
        """A worker is sent the space with each task, and compiles it only for the first."""
        return _unpickled, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def _in_vectors(self, graphs: list[Tensor]) -> list[Tensor]:
        """As functions of η, u and the weights, with the model's data as it now stands."""
        point, u, w = self._inputs
        constants: dict[Tensor, Tensor] = {
            v: pt.constant(v.get_value())
            for v in ancestors(graphs)
            if isinstance(v, SharedVariable) and isinstance(v.type, pt.TensorType)
        }
        graphs = rewrite_pregrad(graph_replace(graphs, constants, strict=False))
        new = self.outer.within(point) | self.rest.within(u[self._first :]) | self._own.within(w)
        for node in marked_terms(graphs):
            place, shape = self.places[self.marks.index(node.op)]
            new[node.outputs[0]] = u[place].reshape(shape)
        return graph_replace(graphs, new, strict=False)

    def _moves_lengthscales(self, point: Array) -> Array:
        flags = np.concatenate([mark.term.is_lengthscale for mark in self.marks])
        base = np.concatenate(self._values(point))[flags]
        moved = (np.concatenate(self._values(point + step))[flags] for step in np.eye(len(point)))
        return np.array([np.any(each != base) for each in moved], dtype=bool)

    def prior(self, point: Array) -> LatentPrior:
        roots = []
        for prior, values in zip(self._priors, self._values(point), strict=True):
            if not np.all(np.isfinite(values) & (values > 0)):
                raise np.linalg.LinAlgError("A hyperparameter is not positive.")
            roots.append(prior.root(values))
        roots += [DiagonalRoot(np.ones(shape[1])) for _, shape in self.places[len(roots) :]]
        return LatentPrior(point, point, 0.0, roots, [], np.empty(0))

    def prior_precision(self, prior: LatentPrior, term: int) -> Array:
        """It covers any knots too, since the curvature of such a model is a dense matrix."""
        dense, root = super().prior_precision(prior, term), prior.roots[term]
        if not isinstance(root, SparseRoot):
            return dense
        return block_diag(*(part.dense_precision() for part in root.bound.sparse_priors), dense)

    def likelihood(self, prior: LatentPrior, u: Array) -> tuple[float, Array]:
        value, gradient = self._logp(prior.point, np.ascontiguousarray(u))
        return float(value), gradient

    def gradient(self, slopes: Array) -> Array:
        return slopes

    def _hessian_times(self, point: Array, u: Array, slope: Array, direction: Array) -> Array:
        """Minus the Hessian times a direction, by differences, which every PyMC model allows."""
        step = 1e-6 * max(np.abs(u[direction != 0]).max(), 1.0)
        return (slope - self._logp(point, u + step * direction)[1]) / step

    def _log_curvatures(self, point: Array, u: Array, slope: Array) -> Array:
        """The log curvature along a fixed direction in each variable, repeated for its entries."""
        logs, signs = np.zeros(len(u)), np.sign(np.sin(np.arange(1.0, len(u) + 1) ** 2))
        for block in self._blocks if self._follows_point else []:
            direction = np.zeros(len(u))
            direction[block] = signs[block]
            logs[block] = np.log(
                abs(direction @ self._hessian_times(point, u, slope, direction)) + 1e-300
            )
        return logs

    def _mean_hessian(self, point: Array, centre: Array, draws: Sequence[Array]) -> Array:
        """Minus the Hessian, averaged over the centre and as many of the draws of u as it needs.

        An error E costs about ‖E‖² / 4 in Kullback–Leibler divergence, where ‖E‖² is the mean of
        (aᵀ E b)² over deviations a and b of the draws. So the number of Hessians is their variance
        in that norm, as a first few show it. It is large where classes separate.
        """

        def hessians(points: Sequence[Array]) -> list[Array]:
            units, slopes = np.eye(len(centre)), (self._logp(point, u)[1] for u in points)
            return [
                np.array([self._hessian_times(point, u, slope, unit) for unit in units])
                for u, slope in zip(points, slopes, strict=True)
            ]

        first = spread_indices(len(draws), _FEWEST_HESSIANS)
        found = hessians([centre, *(draws[i] for i in first)])
        if others := [u for i, u in enumerate(draws) if i not in first]:
            deviations = np.array(draws) - centre
            variance = np.var([deviations @ h @ deviations.T for h in found], axis=0, ddof=1).mean()
            more = int(np.fmin(variance, _HESSIAN_GRADIENTS / len(centre))) - len(found)
            found += hessians([others[i] for i in spread_indices(len(others), max(more, 0))])
        return _finite_mean(found)

    @np.errstate(all="ignore")
    def expansion(self, draws: Sequence[Draw], *, fisher: bool = False) -> TaylorExpansion:
        """Its `vectors` are the centre, what averaging adds to the gradient, and log curvatures."""
        point, centre = (np.mean([draw[i] for draw in draws], axis=0) for i in (0, 1))
        slope = self._logp(point, centre)[1]
        around = [draw.u for draw in draws] if len(draws) > 1 else []
        slopes = [self._logp(point, u)[1] for u in around]
        gram = self._mean_hessian(point, centre, around)
        # Where the log density is not concave, the size of its curvature still sets the scale.
        scale = np.sqrt(np.abs(np.diagonal(gram)) + 1e-9 * np.abs(gram).max(axis=0) + 1e-300)
        values, axes = np.linalg.eigh((gram + gram.T) / 2 / np.outer(scale, scale))
        root = scale[:, None] * axes * np.sqrt(np.abs(values) + 1e-9)
        bias = _finite_mean([slope, *slopes]) - slope
        vectors = np.vstack([centre, bias, self._log_curvatures(point, centre, slope)])
        return TaylorExpansion(vectors, root @ root.T)

    def slope_and_curvature(
        self, expansion: TaylorExpansion, prior: LatentPrior
    ) -> tuple[Array, Array]:
        centre, bias, log_curvatures = expansion.vectors
        slope = self._logp(prior.point, centre)[1]
        if not self._follows_point:
            return slope + bias, expansion.gram
        change = np.nan_to_num(self._log_curvatures(prior.point, centre, slope) - log_curvatures)
        scale = np.exp(change.clip(-12, 12) / 2)
        return slope + bias * scale, expansion.gram * np.outer(scale, scale)

    def hyperparameters(self, points: Array) -> dict[str, Array]:
        """The model's variables in η, by name, at some of these points (n, η)."""
        rows = [self._constrained(points[i]) for i in spread_indices(len(points), 200)]
        names = (self.model.values_to_rvs[value].name for value in self.outer.variables)
        return {name: np.array([row[i] for row in rows]) for i, name in enumerate(names)}

    def variables(
        self, names: Sequence[str], scored: bool
    ) -> Callable[[Array, Array, Array], list[Array]]:
        """A function from η, u and the weights to these variables of the model.

        If `scored`, each observed variable's pointwise log likelihood follows them.
        """
        graphs = self.model.replace_rvs_by_values([self.model[name] for name in names])
        graphs += self.model.logp(self.model.observed_RVs, sum=False) if scored else []
        return compile_graph(
            self._inputs, self._in_vectors(graphs), on_unused_input="ignore", trust_input=True
        )


def _reproducibly() -> AbstractContextManager[object]:
    """A context that compiles without fast math, whose rounding can differ in a worker."""
    return pytensor.config.change_flags(numba__fastmath=False)


@lru_cache(maxsize=1)
def _unpickled(attributes: bytes) -> ModelSpace:
    space = ModelSpace.__new__(ModelSpace)
    with _reproducibly():
        vars(space).update(cloudpickle.loads(attributes))
    return space


def _finite_mean(arrays: Sequence[Array]) -> Array:
    finite = [each for each in arrays if np.isfinite(each).all()]
    if not finite:
        raise np.linalg.LinAlgError("The model's gradient is not finite.")
    return np.mean(finite, axis=0)
