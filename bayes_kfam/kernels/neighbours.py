"""An order of points from coarse to fine, and each point's nearest earlier ones.

Vecchia's approximation is far more accurate if every prefix of the order covers the whole region
(Guinness 2018). Points have shape (n, d), and a missing neighbour has the index −1.
"""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.compiled import compiled

#: Points at least this far apart are never neighbours. Separate groups are placed so.
APART = 1e6


def coarse_to_fine(points: Array) -> Array:
    """The points' positions, by the van der Corput sequence along the leaves of a k-d tree."""
    bits = (len(points) - 1).bit_length()
    counter = np.arange(2**bits)
    mirrored = sum((((counter >> bit) & 1) << (bits - 1 - bit) for bit in range(bits)), 0 * counter)
    return KDTree(points, leafsize=1).indices[pd.unique(mirrored * len(points) >> bits)]


def nearest(tree: KDTree, points: Array, count: int) -> Array:
    """The `count` points of the tree that are nearest to each of these."""
    distances, found = tree.query(points, range(1, count + 1), distance_upper_bound=APART)
    return np.where(np.isfinite(distances), found, -1).astype(np.int32)


def nearest_earlier(points: Array, count: int) -> Array:
    """For each point, the `count` nearest among those before it.

    Each search is in a tree of a few more points, of which the later ones are then dropped.
    """
    neighbours, start = np.full((len(points), count), -1, np.int32), 1
    while count and start < len(points):
        end = min(int(1.3 * start) + 1, len(points))
        found = nearest(KDTree(points[:end], balanced_tree=False), points[start:end], 2 * count + 2)
        found[found >= np.arange(start, end)[:, None]] = -1
        first = np.argsort(found < 0, axis=1, kind="stable")[:, :count]
        neighbours[start:end], start = np.take_along_axis(found, first, axis=1), end
    return neighbours


def either_side(points: Array, count: int) -> Array:
    """For each point on a line, the `count` / 2 nearest earlier ones on each side of it.

    The first coordinate is along the line, and any others name the point's group. One neighbour on
    each side makes a Markov process exact.
    """
    along = np.lexsort(points.T)
    same = (points[along[1:], 1:] == points[along[:-1], 1:]).all(axis=1)
    links = np.full((2, len(points)), -1, np.int32)
    links[0, along[1:][same]], links[1, along[:-1][same]] = along[:-1][same], along[1:][same]
    return _follow_links(links, count // 2)


@compiled
def _follow_links(links: Array, reach: int) -> Array:
    """From the last point back: note its neighbours in a doubly linked list, and take it out."""
    neighbours = np.full((links.shape[1], 2 * reach), -1, np.int32)
    for i in range(links.shape[1] - 1, -1, -1):
        for side in range(2):
            other = links[side, i]
            if other >= 0:
                links[1 - side, other] = links[1 - side, i]
            for step in range(reach):
                if other >= 0:
                    neighbours[i, side * reach + step], other = other, links[side, other]
    return neighbours


def without_repeats(neighbours: Array) -> Array:
    """Each row's distinct neighbours."""
    ranked = -np.sort(-neighbours, axis=1)
    ranked[:, 1:][ranked[:, 1:] == ranked[:, :-1]] = -1
    return ranked
