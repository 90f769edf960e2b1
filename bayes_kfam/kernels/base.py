"""The base class of kernels, and their sums and products.

A kernel is a tree whose inner nodes are sums and products, and whose leaves hold the
hyperparameters. As a user writes it, a leaf names its columns and may leave hyperparameters out.
`resolved` fills those in from the training data, and `with_values` puts numbers in place of the
priors, after which `kernel_matrix` can evaluate it. Both return copies.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from numbers import Real
from typing import ClassVar

import numpy as np

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.data.categories import with_long_numbers
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.tables import TableLike, read_table
from bayes_kfam.kernels.inputs import ColumnChoice, Inputs, column_positions, median_distance
from bayes_kfam.kernels.mixed import MixedColumns
from bayes_kfam.kernels.priors import (
    FromPyMC,
    Hyper,
    LogNormal,
    Prior,
    check_hyper,
    describe_settings,
    is_prior,
    is_symbolic,
)
from bayes_kfam.storage.registry import StoredByName, attributes, with_attributes


class Kernel(StoredByName, ABC):
    """A positive-definite function k(x, x′).

    For a kernel of your own, subclass this and write `matrix`. Every attribute that holds a PreliZ
    distribution is a hyperparameter, and holds a value by the time `matrix` is called. An attribute
    `columns` limits the kernel to those columns, and an attribute `lengthscale` left as None gets
    the default prior. Categories reach `matrix` one-hot encoded, and a missing number as
    the column's mean and an indicator.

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
    #: If its columns may hold categories or missing values, one of these is set: the first for a
    #: built-in kernel, and the second for a user's, which gets them one-hot encoded.
    _mixed: MixedColumns | None = None
    _spelled: MixedColumns | None = None
    _name: str = ""

    @abstractmethod
    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        """The kernel between each row of `x` and each row of `z`.

        Parameters
        ----------
        x, z : ndarray
            Rows in the kernel's own columns, with shapes (n, d) and (m, d). They are always NumPy
            arrays, and are standardised unless the model has `standardize=False`.
        xp : module
            Where to take functions such as `exp` from: `numpy`, or `pytensor.tensor` when the
            hyperparameters are PyMC variables.

        Returns
        -------
        ndarray or tensor
            The values of k, with shape (n, m).
        """

    def __call__(self, X: TableLike, Z: TableLike | None = None) -> Array:
        """Evaluate the kernel on data as it is, with no standardising.

        Parameters
        ----------
        X : table
            n rows. One dimension is read as one column.
        Z : table, optional
            m rows with the same columns. By default it is `X`.

        Returns
        -------
        ndarray
            k between each row of `X` and each row of `Z`, with shape (n, m).

        Raises
        ------
        ValueError
            If a hyperparameter is left out or has a prior. Each needs a number here.
        """
        table = with_long_numbers(read_table(X, "X", text=True))
        columns = Columns.unscaled(table)
        kernel = self._resolve(Inputs.of(table.values, columns, False))
        free = [name for _, name, _ in free_parameters(kernel)]
        if free:
            raise ValueError(f"To evaluate {self!r}, give {quoted(free)} a number.")
        z = table.values if Z is None else columns.match(read_table(Z, "Z", text=True), "Z")
        return kernel_matrix(kernel, table.values, z)

    def __add__(self, other: "Kernel | float") -> "Kernel":
        return Sum.of(self, other)

    def __radd__(self, other: float) -> "Kernel":
        return self if other == 0 else Sum.of(other, self)  # so that sum(kernels) works

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        return Product.of(self, other)

    def __rmul__(self, other: float) -> "Kernel":
        return Product.of(other, self)

    def __repr__(self) -> str:
        shown = {name: value for name, value in attributes(self).items() if value is not False}
        return f"{type(self).__name__}({', '.join(describe_settings(shown))})"

    def _diagonal(self, x: Array) -> Array:
        """k(x, x) at each row. This default takes it from small blocks of the matrix."""
        blocks = np.array_split(x, len(x) // 64 + 1)
        return np.concatenate([np.diagonal(kernel_matrix(self, block, block)) for block in blocks])

    def _resolve(self, inputs: Inputs) -> "Kernel":
        """A copy with its columns as positions, and with the priors that were left out."""
        positions = column_positions(self.columns, inputs.names)
        own = {name: FromPyMC.of(value, name) for name, value in attributes(self).items()}
        located = with_attributes(self, **own | {"columns": positions})
        if inputs.mixed is not None:
            ours = type(self).matrix.__module__.startswith("bayes_kfam.")
            mixed = inputs.mixed.select(positions or range(len(inputs.names)))
            located = with_attributes(located, **{"_mixed" if ours else "_spelled": mixed})
        return with_attributes(located, **located._defaults(inputs))

    def _defaults(self, inputs: Inputs) -> dict[str, Hyper]:
        """The attributes that the kernel takes from the training data, by name."""
        if getattr(self, "lengthscale", 1.0) is None:
            distance = median_distance(active_columns(self, inputs.x), self._mixed or self._spelled)
            return {"lengthscale": inputs.lengthscale(distance)}
        return {}


class Constant(Kernel):
    """k(x, x′) = variance. As a factor, it gives one term of a sum its own variance.

    Parameters
    ----------
    variance : float, PreliZ distribution or None
        Left out, it has a log-normal prior with median 1 and a log sd of 2.

    Examples
    --------
    >>> (Constant(4.0) * bk.kernels.Linear())([1.0, 2.0])
    array([[ 4.,  8.],
           [ 8., 16.]])
    """

    def __init__(self, variance: Hyper = None) -> None:
        check_hyper(variance, "variance")
        self.variance: Tensor = variance

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        return self.variance * np.ones((len(x), len(z)))

    def _diagonal(self, x: Array) -> Array:
        return np.full(len(x), float(self.variance))

    def _defaults(self, inputs: Inputs) -> dict[str, Hyper]:
        return {"variance": LogNormal(0.0, 2.0)} if self.variance is None else {}


class Combination(Kernel):
    """Kernels joined by an operation that keeps them positive definite."""

    _operation: ClassVar[Callable[[Tensor, Tensor], Tensor]]

    def __init__(self, parts: Sequence[Kernel]) -> None:
        self.parts = tuple(parts)

    @classmethod
    def of(cls, *operands: Kernel | float) -> Kernel:
        """The operands in one flat combination. A number becomes a `Constant`."""
        parts: list[Kernel] = []
        for operand in operands:
            if not (isinstance(operand, Kernel | Real) or is_symbolic(operand)):
                raise ValueError(f"A kernel combines with kernels and numbers, not {operand!r}.")
            part = operand if isinstance(operand, Kernel) else Constant(operand)
            parts.extend(part.parts if isinstance(part, cls) else [part])
        return cls(parts)

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        return reduce(type(self)._operation, (kernel_matrix(part, x, z, xp) for part in self.parts))

    def _diagonal(self, x: Array) -> Array:
        return reduce(type(self)._operation, (part._diagonal(x) for part in self.parts))

    def _resolve(self, inputs: Inputs) -> Kernel:
        return with_attributes(self, parts=tuple(part._resolve(inputs) for part in self.parts))


class Sum(Combination):
    """k₁ + k₂ + …, the kernel of a sum of independent functions."""

    _operation = operator.add

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class Product(Combination):
    """k₁ k₂ …, the kernel of an interaction."""

    _operation = operator.mul

    def __repr__(self) -> str:
        return " * ".join(f"({p!r})" if isinstance(p, Sum) else repr(p) for p in self.parts)


class Average(Kernel):
    """Σ sharesᵢ kᵢ, for kernels whose hyperparameters all have values."""

    def __init__(self, kernels: Sequence[Kernel], shares: Array) -> None:
        self.kernels, self.shares = tuple(kernels), shares

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        total = np.zeros((len(x), len(z)))
        for kernel, share in zip(self.kernels, self.shares, strict=True):
            total += share * kernel_matrix(kernel, x, z)
        return total

    def _diagonal(self, x: Array) -> Array:
        return self.shares @ np.array([kernel._diagonal(x) for kernel in self.kernels])


# What the package does with a kernel. These are not methods, whose names a user's subclass might
# already have a use for.


def active_columns(kernel: Kernel, x: Array) -> Array:
    """The columns of `x` that a resolved kernel uses."""
    return x if kernel.columns is None else x[:, np.asarray(kernel.columns)]


def positions_of(kernel: Kernel, width: int) -> list[int]:
    """The positions of the columns that a resolved kernel uses, among `width`."""
    return active_columns(kernel, np.arange(width)[None])[0].tolist()


def kernel_matrix(kernel: Kernel, x: Array, z: Array, xp: Namespace = np) -> Tensor:
    """A resolved kernel between rows `x` (n, d) and `z` (m, d) of all the model's columns."""
    x, z = active_columns(kernel, x), active_columns(kernel, z)
    if kernel._spelled is not None:
        x, z = kernel._spelled.one_hot(x), kernel._spelled.one_hot(z)
    return kernel.matrix(x, z, xp)


def mixed_columns(kernel: Kernel) -> MixedColumns | None:
    """Which of a built-in kernel's columns hold categories or missing values, if any do."""
    return kernel._mixed


def active_numbers(kernel: Kernel, x: Array) -> Array:
    """The `active_columns` as a built-in kernel sees them: filled in, transformed, levels as 0."""
    x = active_columns(kernel, x)
    return x if kernel._mixed is None else kernel._mixed.numbers(x)


def kernel_diagonal(kernel: Kernel, x: Array) -> Array:
    """k(x, x) at each row of `x`, for a resolved kernel."""
    return kernel._diagonal(x)


def resolved(kernel: Kernel, inputs: Inputs) -> Kernel:
    """A copy of the kernel with its columns as positions, and its default priors filled in."""
    return kernel._resolve(inputs)


def summands_of(kernel: Kernel) -> tuple[Kernel, ...]:
    """The terms of a sum, or else the kernel alone."""
    return kernel.parts if isinstance(kernel, Sum) else (kernel,)


def factors_of(kernel: Kernel) -> tuple[Kernel, ...]:
    """The factors of a product, or else the kernel alone."""
    return kernel.parts if isinstance(kernel, Product) else (kernel,)


def named(leaf: Kernel, name: str) -> Kernel:
    """A leaf that the package adds, whose hyperparameters take this name in place of a number."""
    return with_attributes(leaf, _name=name)


def name_of(leaf: Kernel) -> str:
    """The name that `named` gave a leaf, which is empty for one of the user's."""
    return leaf._name


def leaves_of(kernel: Kernel) -> list[Kernel]:
    """The kernels that are no sum or product, from left to right."""
    if isinstance(kernel, Combination):
        return [leaf for part in kernel.parts for leaf in leaves_of(part)]
    return [kernel]


def with_leaves(kernel: Kernel, leaves: Iterator[Kernel]) -> Kernel:
    """The same tree of sums and products, with other leaves."""
    if isinstance(kernel, Combination):
        return with_attributes(kernel, parts=tuple(with_leaves(p, leaves) for p in kernel.parts))
    return next(leaves)


def free_parameters(kernel: Kernel) -> list[tuple[int, str, Prior]]:
    """(leaf number, attribute, prior) for each hyperparameter that is not fixed."""
    return [
        (number, name, value)
        for number, leaf in enumerate(leaves_of(kernel))
        for name, value in attributes(leaf).items()
        if is_prior(value)
    ]


def with_values(kernel: Kernel, values: Sequence[tuple[int, str, Tensor]]) -> Kernel:
    """A copy with each (leaf number, attribute) set to its value."""
    leaves = leaves_of(kernel)
    for number, name, value in values:
        leaves[number] = with_attributes(leaves[number], **{name: value})
    return with_leaves(kernel, iter(leaves))


def same_values(first: Kernel, second: Kernel) -> bool:
    """Whether two results of `with_values` on one built-in kernel are the same."""
    pairs = zip(leaves_of(first), leaves_of(second), strict=True)
    return all(
        np.array_equal(getattr(a, name, 0), getattr(b, name, 0))
        for a, b in pairs
        for name in ("variance", "lengthscale")
    )
