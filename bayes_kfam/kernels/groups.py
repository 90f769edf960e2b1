"""The kernel of a grouping factor, which gives random effects and so partial pooling."""

from contextlib import suppress
from itertools import count

import numpy as np

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.kernels.base import (
    Combination,
    Constant,
    Kernel,
    Product,
    Sum,
    active_columns,
    factors_of,
    leaves_of,
    named,
)
from bayes_kfam.kernels.inputs import ColumnChoice, column_positions
from bayes_kfam.kernels.priors import LogNormal
from bayes_kfam.storage.registry import with_attributes


class Group(Kernel):
    """δ(g, g′): 1 for rows of the same group, and otherwise 0.

    Added to a kernel, it gives each group an intercept; times `Linear`, a slope; times `RBF`, a
    curve. Unless the model's σ is fixed, each such term of a sum gets a variance of its own, which
    is how much the groups differ.

    Parameters
    ----------
    columns : names or positions
        Those that name the group, as text or as numbers. With several, all must match.

    Examples
    --------
    >>> Group(columns=0)(["a", "b", "a"])
    array([[1., 0., 1.],
           [0., 1., 0.],
           [1., 0., 1.]])
    """

    def __init__(self, *, columns: ColumnChoice = None) -> None:
        self.columns = columns

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        x, z = np.nan_to_num(x, nan=np.inf), np.nan_to_num(z, nan=np.inf)
        return 1.0 * np.all([a[:, None] == b for a, b in zip(x.T, z.T, strict=True)], axis=0)

    def _diagonal(self, x: Array) -> Array:
        return np.ones(len(x))


def groups_in(kernel: Kernel | None) -> list[Group]:
    """The leaves of a kernel that are `Group` kernels."""
    return [leaf for leaf in leaves_of(kernel) if isinstance(leaf, Group)] if kernel else []


def memberships(group: Group, x: Array) -> Array:
    """Each row's group, numbered from zero."""
    return np.unique(
        np.nan_to_num(active_columns(group, x), nan=np.inf), axis=0, return_inverse=True
    )[1]


def group_columns(leaves: list[Kernel], names: tuple[str, ...]) -> set[int]:
    """The columns that name groups, and that no other kernel asks for as numbers."""
    chosen: dict[bool, set[int]] = {True: set(), False: set()}
    for leaf in leaves:
        if isinstance(leaf, Group):
            chosen[True] |= set(column_positions(leaf.columns, names) or range(len(names)))
        else:
            with suppress(ValueError):  # it may ask for a response, which X does not hold
                chosen[False] |= set(column_positions(leaf.columns, names) or ())
    return chosen[True] - chosen[False]


def with_amplitudes(kernel: Kernel, groups_only: bool = False) -> Kernel:
    """The kernel with a free variance on each term of a sum that has none yet.

    The first term with no groups needs none, since it has the model's σ.
    """
    numbers = count(2)

    def scaled(kernel: Kernel) -> Kernel:
        if not isinstance(kernel, Combination):
            return kernel
        parts = list(map(scaled, kernel.parts))
        bare = [
            i
            for i, part in enumerate(parts)
            if not any(isinstance(f, Constant) for f in factors_of(part))
        ]
        bare = bare if isinstance(kernel, Sum) else []
        for i in [i for i in bare if not (groups_only or groups_in(parts[i]))][1:]:
            parts[i] *= named(Constant(LogNormal(0.0, 3.0)), f"term{next(numbers)}")
        for i in (i for i in bare if groups_in(parts[i])):
            parts[i] *= Constant()
        return with_attributes(kernel, parts=tuple(parts))

    return scaled(kernel)


def without_groups(kernel: Kernel) -> Kernel | None:
    """The terms of a kernel that all groups share, or None if there are none."""
    if not groups_in(kernel):
        return kernel
    parts = list(map(without_groups, kernel.parts)) if isinstance(kernel, Combination) else []
    kept = [part for part in parts if part is not None]
    if not kept or (isinstance(kernel, Product) and len(kept) < len(parts)):
        return None
    return kept[0] if len(kept) == 1 else with_attributes(kernel, parts=tuple(kept))
