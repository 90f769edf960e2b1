"""Names for the summands of a kernel, such as "Group(patient) * Linear(day)"."""

from collections import Counter
from collections.abc import Sequence

from bayes_kfam.kernels.base import (
    Constant,
    Kernel,
    Sum,
    factors_of,
    leaves_of,
    positions_of,
    summands_of,
    with_leaves,
)
from bayes_kfam.storage.registry import with_attributes

_MOST_LISTED = 4  # columns in a name; more would crowd a table


def columns_of(kernel: Kernel, width: int) -> list[int]:
    """The positions of the columns on which a resolved kernel depends, in its own order."""
    leaves = [leaf for leaf in leaves_of(kernel) if not isinstance(leaf, Constant)]
    return list(dict.fromkeys(j for leaf in leaves for j in positions_of(leaf, width)))


def listed(names: Sequence[str]) -> str:
    """A few columns' names, or the number of many."""
    return ", ".join(names) if len(names) <= _MOST_LISTED else f"{len(names)} columns"


def kernel_name(kernel: Kernel, columns: Sequence[str]) -> str:
    """A resolved kernel by its kinds and columns, without its constant factors."""
    parts = []
    for factor in factors_of(kernel):
        if isinstance(factor, Sum):
            parts.append(f"({' + '.join(kernel_name(each, columns) for each in factor.parts)})")
        elif not isinstance(factor, Constant):
            own = [columns[j] for j in positions_of(factor, len(columns))]
            parts.append(f"{type(factor).__name__}({listed(own)})")
    return " * ".join(parts) or "Constant"


def summand_names(kernel: Kernel, columns: Sequence[str]) -> list[str]:
    """A name for each summand. Equal ones are numbered."""
    names, seen = [kernel_name(summand, columns) for summand in summands_of(kernel)], Counter[str]()
    for i, name in enumerate(list(names)):
        seen[name] += 1
        names[i] += f" {seen[name]}" * (seen[name] > 1)
    return names


def with_column_names(kernel: Kernel, columns: Sequence[str]) -> Kernel:
    """A resolved kernel with its columns by name, for display."""
    leaves = (
        leaf
        if leaf.columns is None
        else with_attributes(leaf, columns=[columns[j] for j in positions_of(leaf, len(columns))])
        for leaf in leaves_of(kernel)
    )
    return with_leaves(kernel, leaves)
