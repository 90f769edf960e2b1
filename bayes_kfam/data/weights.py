"""Row weights, which count observations: a weight of 3 stands for three copies of its row.

Whatever is computed from a subsample takes it from here, so that it is the same for counted and for
repeated rows, and in any order of the rows.
"""

import numpy as np

from bayes_kfam._util.arrays import Array

#: The most rows to which counted ones are expanded for a quantile or a default prior. More would
#: follow light rows more closely, and take longer.
EXPANDED_ROWS = 20_000


def are_whole(weights: Array) -> bool:
    """Whether every weight is a whole number, but for rounding."""
    return bool(np.allclose(weights, weights.round(), rtol=1e-9, atol=0))


def sorted_rows(*tables: Array) -> Array:
    """An order of the rows that depends on their values alone, with earlier tables first."""
    keys = []
    for table in tables:
        values = np.nan_to_num(table.reshape(len(table), -1), nan=np.pi)
        # The plain sum is the same in any order of the columns. The other breaks its ties.
        keys.append(values.sum(axis=1).round(9))
        keys.append((values * np.sin(np.arange(1.0, values.shape[1] + 1))).sum(axis=1))
    return np.lexsort(keys[::-1])


def shuffled_rows(seed: int, categories: Array, x: Array, *others: Array) -> Array:
    """A random order of the rows that depends on no order of the rows, columns or levels.

    `categories` is each column's number of levels in x, or 0. A level counts by how common it is.
    """
    nameless = x.copy()
    for j in np.flatnonzero(categories):
        _, which, counts = np.unique(x[:, j], return_inverse=True, return_counts=True)
        nameless[:, j] = counts[which] / len(x)
    return np.random.default_rng(seed).permutation(sorted_rows(nameless, x, *others))


def systematic_sample(order: Array, weights: Array | None, size: int) -> Array:
    """The positions of `size` rows, each as often as its share of the weight (Madow 1949).

    They are taken at equal steps of the cumulative weight along `order`, so there is no seed.
    """
    ends = np.arange(1.0, len(order) + 1) if weights is None else np.cumsum(weights[order])
    return np.sort(order[np.searchsorted(ends, (np.arange(size) + 0.5) * ends[-1] / size)])


def representative_rows(most: int, weights: Array | None, *tables: Array) -> Array:
    """The positions of at most `most` equally weighted rows that stand for these.

    Whole weights that sum to no more than `most` give exactly the repeated rows.
    """
    count = len(tables[0])
    if weights is None and count <= most:
        return np.arange(count)
    size = min(round(weights.sum()), most) if weights is not None and are_whole(weights) else most
    return systematic_sample(sorted_rows(*tables), weights, size)


def expanded(values: Array, weights: Array | None) -> Array:
    """The rows of `values`, repeated in proportion to their weights."""
    if weights is None:
        return values
    return values[representative_rows(max(EXPANDED_ROWS, len(values)), weights, values)]


def distinct_rows(*tables: Array) -> tuple[Array, Array]:
    """The position of the first copy of each distinct row, and which of those each row is."""
    values = np.nan_to_num(np.column_stack(tables), nan=np.inf)
    if values.shape[1] == 1:  # which is many times as quick
        return np.unique(values[:, 0], return_index=True, return_inverse=True)[1:]
    return np.unique(values, axis=0, return_index=True, return_inverse=True)[1:]
