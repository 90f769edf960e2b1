"""What a kernel is, and the algebra of kernels."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from scipy.spatial.distance import pdist

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, Namespace, Tensor, spread_indices
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.tables import read_table
from bayes_kfam.kernels.priors import Hyper, LogNormal, check_hyper, describe, is_prior
from bayes_kfam.storage.registry import StoredByName, attributes, with_attributes

type ColumnChoice = str | int | Sequence[str | int] | None


def median_distance(x: Array) -> float:
    """The median distance between distinct rows, of at most 1,000; 1 if all rows are equal."""
    distances = pdist(x[spread_indices(len(x), 1000)])
    if not distances.any():  # the subsample may have missed the few rows that differ
        distinct = np.unique(x, axis=0)
        distances = pdist(distinct[spread_indices(len(distinct), 1000)])
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


def default_lengthscale(distance: float) -> Hyper:
    return LogNormal(np.log(distance), 1.0)


@dataclass(frozen=True)
class Inputs:
    """What a kernel may learn from the data: the scaled rows, their names and their units.

    `lengthscale` gives the default for a length scale from the median distance between rows.
    """

    x: Array
    names: tuple[str, ...]
    scale: Array
    lengthscale: Callable[[float], Hyper] = default_lengthscale


class Kernel(StoredByName, ABC):
    """A positive-definite function k(x, x′).

    For a kernel of your own, subclass this and write `matrix`. Every attribute that holds a PreliZ
    distribution is a hyperparameter, and holds a value by the time `matrix` is called. An attribute
    `columns` limits the kernel to those columns, and an attribute `lengthscale` left as None gets
    the default prior.

    Examples
    --------
    >>> class Cauchy(Kernel):
    ...     def __init__(self, lengthscale=None):
    ...         self.lengthscale = lengthscale
    ...
    ...     def matrix(self, x, z, xp):
    ...         squared = ((x[:, None] - z[None]) ** 2).sum(axis=-1)
    ...         return 1 / (1 + squared / self.lengthscale**2)
    >>> Cauchy(1.0)([0.0, 1.0])
    array([[1. , 0.5],
           [0.5, 1. ]])
    """

    columns: ColumnChoice = None

    @abstractmethod
    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        """k between the rows of `x` (n, d) and `z` (m, d), with shape (n, m).

        Take functions such as `exp` from `xp`, which is `numpy`, or `pytensor.tensor` when the
        hyperparameters are PyMC variables. `x` and `z` are always NumPy arrays.
        """

    def __call__(self, X: Any, Z: Any = None) -> Array:
        """The matrix of k between the rows of `X` and `Z` (by default `X`), with no scaling."""
        table = read_table(X)
        columns = Columns.unscaled(table)
        kernel = self._resolve(Inputs(table.values, table.names, columns.scale))
        free = [name for _, name, _ in kernel._free()]
        if free:
            raise ValueError(f"To evaluate {self!r}, give {quoted(free)} a number.")
        z = table.values if Z is None else columns.match(read_table(Z, "Z"), "Z")
        return kernel._gram(table.values, z)

    def __add__(self, other: "Kernel | float") -> "Kernel":
        return Sum.of(self, other)

    def __radd__(self, other: float) -> "Kernel":
        return self if other == 0 else Sum.of(other, self)  # so that sum(kernels) works

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        return Product.of(self, other)

    def __rmul__(self, other: float) -> "Kernel":
        return Product.of(other, self)

    def __repr__(self) -> str:
        settings = [
            f"{name}={describe(value) if is_prior(value) else repr(value)}"
            for name, value in attributes(self).items()
            if value is not None and value is not False and not name.startswith("_")
        ]
        return f"{type(self).__name__}({', '.join(settings)})"

    def _gram(self, x: Array, z: Array, xp: Namespace = np) -> Tensor:
        return self.matrix(self._active(x), self._active(z), xp)

    def _diagonal(self, x: Array) -> Array:
        blocks = np.array_split(x, len(x) // 64 + 1)
        return np.concatenate([np.diagonal(self._gram(block, block)) for block in blocks])

    def _active(self, x: Array) -> Array:
        return x if self.columns is None else x[:, np.asarray(self.columns)]

    def _leaves(self) -> Iterator["Kernel"]:
        yield self

    def _rebuild(self, leaves: Iterator["Kernel"]) -> "Kernel":
        return next(leaves)

    def _resolve(self, inputs: Inputs) -> "Kernel":
        """A copy with its columns as positions and its defaults filled in."""
        located = with_attributes(self, columns=column_positions(self.columns, inputs.names))
        return with_attributes(located, **located._defaults(inputs))

    def _defaults(self, inputs: Inputs) -> dict[str, Any]:
        if getattr(self, "lengthscale", 1.0) is None:
            return {"lengthscale": inputs.lengthscale(median_distance(self._active(inputs.x)))}
        return {}

    def _free(self) -> list[tuple[int, str, Any]]:
        """(leaf number, attribute, prior) for each hyperparameter that is not fixed."""
        return [
            (number, name, value)
            for number, leaf in enumerate(self._leaves())
            for name, value in attributes(leaf).items()
            if is_prior(value)
        ]

    def _bind(self, values: Sequence[tuple[int, str, Tensor]]) -> "Kernel":
        """A copy with each (leaf number, attribute) set to its value."""
        leaves = list(self._leaves())
        for number, name, value in values:
            leaves[number] = with_attributes(leaves[number], **{name: value})
        return self._rebuild(iter(leaves))


def column_positions(columns: ColumnChoice, names: tuple[str, ...]) -> list[int] | None:
    if columns is None:
        return None
    chosen: list[Any] = [columns] if isinstance(columns, str | Integral) else list(columns)  # type: ignore[arg-type]
    unknown = [
        column
        for column in chosen
        if column not in (range(-len(names), len(names)) if isinstance(column, Integral) else names)
    ]
    if unknown or not chosen:
        raise ValueError(
            f"The kernel asks for column(s) {quoted(unknown) or '[]'}, but the columns are "
            f"{quoted(names)}."
        )
    return [int(c) % len(names) if isinstance(c, Integral) else names.index(c) for c in chosen]


class Constant(Kernel):
    """k = variance. As a factor, it gives one term of a sum its own variance.

    Parameters
    ----------
    variance : float, PreliZ distribution or None
        Left out, it has a log-normal prior with median 1.
    """

    def __init__(self, variance: Hyper = None) -> None:
        check_hyper(variance, "variance")
        self.variance = variance

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        return self.variance * np.ones((len(x), len(z)))

    def _diagonal(self, x: Array) -> Array:
        return np.full(len(x), float(self.variance))

    def _defaults(self, inputs: Inputs) -> dict[str, Any]:
        return {"variance": LogNormal(0.0, 2.0)} if self.variance is None else {}


class Combination(Kernel):
    """Kernels joined by an operation that keeps them positive definite."""

    _operation: ClassVar[Callable[[Any, Any], Any]]

    def __init__(self, parts: Sequence[Kernel]) -> None:
        self.parts = tuple(parts)

    @classmethod
    def of(cls, *operands: Kernel | float) -> Kernel:
        parts: list[Kernel] = []
        for operand in operands:
            if not isinstance(operand, Kernel | Real):
                raise ValueError(f"A kernel combines with kernels and numbers, not {operand!r}.")
            part = operand if isinstance(operand, Kernel) else Constant(operand)
            parts.extend(part.parts if isinstance(part, cls) else [part])
        return cls(parts)

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        return reduce(type(self)._operation, (part._gram(x, z, xp) for part in self.parts))

    def _diagonal(self, x: Array) -> Array:
        return reduce(type(self)._operation, (part._diagonal(x) for part in self.parts))

    def _resolve(self, inputs: Inputs) -> Kernel:
        return with_attributes(self, parts=tuple(part._resolve(inputs) for part in self.parts))

    def _leaves(self) -> Iterator[Kernel]:
        for part in self.parts:
            yield from part._leaves()

    def _rebuild(self, leaves: Iterator[Kernel]) -> Kernel:
        return with_attributes(self, parts=tuple(part._rebuild(leaves) for part in self.parts))


class Sum(Combination):
    _operation = operator.add

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class Product(Combination):
    _operation = operator.mul

    def __repr__(self) -> str:
        return " * ".join(f"({p!r})" if isinstance(p, Sum) else repr(p) for p in self.parts)
