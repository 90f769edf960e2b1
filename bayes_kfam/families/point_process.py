"""Event times or places, as a log-Gaussian Cox process (Møller and others 1998).

Given θ, the n events are a Poisson process with the intensity exp θ, whose log likelihood is

    Σᵢ θ(xᵢ) − ∫ exp θ(x) dx − log n!

The integral over the window is the midpoint rule on K cells, so there are n + K sites.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, Tensor, is_constant, softmax
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.observations import Data
from bayes_kfam.data.schema import Reader, Reading, RowValues
from bayes_kfam.data.tables import Table, read_table, refuse_rows
from bayes_kfam.families.curvature import Curvature, Latents, RowCurvature
from bayes_kfam.families.integrated import IntegratedFamily
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.protocols import CoupledSites
from bayes_kfam.families.quadrature import Quadrature, resolvable
from bayes_kfam.kernels import RBF, Kernel, Linear
from bayes_kfam.kernels.basis import Basis
from bayes_kfam.kernels.inputs import Inputs
from bayes_kfam.kernels.priors import LogNormal
from bayes_kfam.storage.registry import with_attributes

#: (low, high), one such pair for each column, or pairs by the columns' names.
type Window = Sequence[object] | Mapping[str, Sequence[object]] | Array


def _select(table: Table, positions: list[int]) -> Table:
    """Some columns of a table of numbers."""
    names, kinds = (tuple(part[i] for i in positions) for part in (table.names, table.kinds))
    return replace(table, values=table.values[:, positions], names=names, kinds=kinds, levels=())


def read_window(window: Any, columns: Columns) -> Array:
    """A window's low and high corners as two rows, in the data's units."""
    if not isinstance(window, dict):
        pairs = list(window) if np.iterable(window) else []
        window = list(zip(*pairs, strict=True)) if pairs and np.ndim(pairs[0]) else pairs
    corners = columns.match(read_table(window, "window", min_rows=2), "window")
    if len(corners) != 2 or (corners[0] >= corners[1]).any():
        raise ValueError("A window is a pair (low, high) for each column, with low below high.")
    return corners


class PointProcess(IntegratedFamily, CoupledSites):
    """Events in an interval or a rectangle, at an intensity of exp θ(x) for each unit of x.

    X holds one event in each row. Times count in seconds.

    Parameters
    ----------
    window : (low, high), one such pair for each column, or a dict of pairs by name; optional
        Where events could have been seen. By default, the smallest window that holds them all.
    covariates : table, optional
        The columns of X on a grid that covers the window, and further columns with values there.
        Each place takes its nearest grid row. The kernel gets them after the columns of X, and the
        default kernel is linear in them.
    nodes : int, optional
        The number of cells for the integral. By default 256 in one dimension, and in two from 1,024
        to 4,096, at four for each event.

    Examples
    --------
    Forty events, evenly spread over ten units:

    >>> model = bk.KernelModel(PointProcess((0, 10)), kernel=bk.kernels.RBF(1.0), sigma=0.5)
    >>> fit = model.fit(np.arange(0.125, 10, 0.25), method="map")
    >>> fit.predict([5.0]).to_numpy().round(1)
    array([4.])
    """

    name, link_name = "point_process", "log intensity"
    has_independent_sites = True

    _corners: Array
    _events: int
    #: The covariates' grid and scaled values, in model units, and their columns.
    _places: Array | None = None
    _values: Array
    _covariate_columns: Columns
    #: The sides of the cells within which the intensity is constant, if it is.
    _cell: Array | None = None

    def __init__(
        self,
        window: Window | None = None,
        *,
        covariates: RowValues = None,
        nodes: int | None = None,
    ) -> None:
        super().__init__(nodes=nodes)
        self.window = window
        self.covariates = None if covariates is None else read_table(covariates, "covariates")

    def __repr__(self) -> str:
        names = "" if self.covariates is None else f", covariates=[{quoted(self.covariates.names)}]"
        return f"PointProcess(window={self.window!r}{names})"

    def _window(self, table: Table) -> Array:
        """The corners of the window in the data's units: as given, or else those of the events."""
        if len(table.names) > 2:
            raise ValueError(
                f"Events have one or two coordinates, but X has the columns {quoted(table.names)}. "
                "Pass other columns as the family's `covariates`."
            )
        if self.window is not None:
            return read_window(self.window, Columns.unscaled(table))
        if is_constant(table.values).any():
            raise ValueError("All events share a coordinate, so the family needs a `window`.")
        return np.array([table.values.min(axis=0), table.values.max(axis=0)])

    @property
    def reader(self) -> Reader:  # type: ignore[override]
        return Reader(None, (), columns=self._window_columns, mixed=False)

    @property
    def corners(self) -> Array:
        """The window's low and high corners, as two rows in model units."""
        return self._corners

    def _window_columns(self, table: Table, standardize: bool, weights: Array | None) -> Columns:
        """The columns, standardised by the window, since the events may fill only a part of it."""
        columns = Columns.learn(replace(table, values=self._window(table)), standardize=standardize)
        # The standard deviation of a uniform point in the window, not that of its two corners.
        return replace(columns, scale=columns.scale / np.sqrt(3)) if standardize else columns

    def learn(self, data: Data, reading: Reading) -> dict[str, object]:
        corners = np.array([data.x.min(axis=0), data.x.max(axis=0)])
        if self.window is not None:
            corners = self.corners_of(self.window)
        if self.covariates is None:
            return {"_corners": corners, "_events": len(data)}
        grid, names = self.covariates, self.schema.columns.names
        by_name = grid.named and self.schema.columns.named
        own = [i for i, n in enumerate(grid.names) if (n in names if by_name else i < len(names))]
        others = _select(grid, [i for i in range(len(grid.names)) if i not in own])
        if len(own) < len(names) or not others.names:
            raise ValueError(f"covariates needs the columns {quoted(names)} and at least one more.")
        columns = Columns.learn(others, standardize=reading.standardize)
        places = self.schema.columns.encode(_select(grid, own), "covariates")
        return {
            "_corners": corners,
            "_events": len(data),
            "_places": places,
            "_values": columns.encode(others),
            "_covariate_columns": columns,
        }

    def corners_of(self, window: Window) -> Array:
        """Any window's low and high corners, as two rows in model units."""
        columns = self.schema.columns
        return (read_window(window, columns) - columns.centre) / columns.scale

    def cells(self, corners: Array, count: int) -> Quadrature:
        """The midpoint rule on about `count` cells between corners, which are in model units.

        Its weights are areas in the data's units.
        """
        sides = corners[1] - corners[0]
        aspect = np.clip(sides / np.exp(np.log(sides).mean()), 0.5, 2)
        counts = np.ceil(aspect * count ** (1 / len(sides)) - 1e-9).astype(int)
        box = Quadrature.box(corners[0], corners[1], counts)
        return replace(box, log_weights=box.log_weights + np.log(self.schema.columns.scale).sum())

    def build_quadrature(self) -> Quadrature:
        usual = 256 if self._corners.shape[1] == 1 else min(max(4 * self._events, 1024), 4096)
        count = self.nodes or usual
        return self.cells(self._corners, count * (4 if self._refinement else 1))

    @cached_property
    def _covariate_index(self) -> tuple[KDTree, float]:
        """The grid as a tree, and the distance within which a place counts as covered by it."""
        assert self._places is not None
        tree = KDTree(self._places)
        widest_gap = [np.diff(np.unique(axis)).max(initial=0) for axis in self._places.T]
        neighbour = tree.query(self._places, k=2)[0][:, 1].max()
        return tree, 1.01 * max(float(np.linalg.norm(widest_gap)), 2 * neighbour)

    def with_covariates(self, x: Array) -> Array:
        """Places in model units, each followed by the covariates of its nearest grid row."""
        if self._places is None:
            return x
        tree, reach = self._covariate_index
        distance, nearest = tree.query(x)
        if distance.max() > reach:
            place = self.schema.columns.to_frame(x[[distance.argmax()]]).iloc[0].to_dict()
            raise ValueError(f"The covariates do not cover the place {place}.")
        return np.hstack([x, self._values[nearest]])

    def covariates_at(self, x: Array) -> pd.DataFrame:
        """Any covariates at these places, in their own units."""
        if self._places is None:
            return pd.DataFrame(index=range(len(x)))
        return self._covariate_columns.to_frame(self.with_covariates(x)[:, x.shape[1] :])

    def for_sparse_parts(self) -> Self:
        """With an intensity that is constant within each cell, since a sparse part lives on those.

        The other terms could otherwise rise between the nodes, at no cost in the integral.
        """
        return with_attributes(self, _cell=self.quadrature.widths[0])

    def sites(self, data: Data) -> Array:
        x, (low, high) = np.vstack([data.x, self.quadrature.nodes]), self._corners
        if self._cell is not None:
            cells = np.floor((x - low) / self._cell).clip(0, np.rint((high - low) / self._cell) - 1)
            x = np.where(self.outside(x)[:, None], x, low + self._cell * (cells + 0.5))
        return self.with_covariates(x)

    def latents(self, data: Data) -> list[LatentFunction]:
        log_area = np.logaddexp.reduce(self.quadrature.log_weights)
        return [
            LatentFunction(centre=np.log(len(data)) - log_area, sigma=LogNormal(np.log(0.7), 1.0))
        ]

    def default_kernel(self) -> Kernel:
        width = len(self.schema.columns.names)
        place = RBF(columns=list(range(width)), per_column=width > 1)
        if self._places is None:
            return place
        return place + Linear(columns=list(range(width, width + self._values.shape[1])))

    def kernel_inputs(self, data: Data) -> Inputs:
        names, scale = self.schema.columns.names, self.schema.columns.scale
        if self._places is not None:
            names += self._covariate_columns.names
            scale = np.append(scale, self._covariate_columns.scale)
        self.check_inside(data)
        nodes = self.with_covariates(self.quadrature.nodes)
        inputs = replace(Inputs.of(nodes, self.schema.columns, False), names=names, scale=scale)
        return resolvable(inputs, 1.2 * self.quadrature.widths.max(), typical=0.5)

    def outside(self, x: Array) -> Array:
        """Which places lie outside the window, by more than rounding error."""
        low, high = self._corners
        x, slack = x[:, : len(low)], 1e-9 * (high - low)
        return ((x < low - slack) | (x > high + slack)).any(axis=1)

    def check_inside(self, data: Data) -> None:
        """Refuse events that lie outside the window."""
        refuse_rows(self.outside(data.x), "X", "event(s) outside the window")

    def residual_pattern(self, sites: Array, basis: Basis) -> Array:
        # Inside the window, variance that the fit never saw would inflate every expected count.
        return self.outside(sites)[:, None].astype(float)

    def log_base(self, data: Data) -> Array:
        return np.zeros(len(data))

    # The likelihood is that of each event's place (`pointwise`) times a Poisson for their number.

    def value_and_gradient(self, theta: Latents, data: Data) -> tuple[float, Latents]:
        events = len(data)
        gradient = np.ones_like(theta[0])
        gradient[events:, 0] = -np.exp(theta[0][events:, 0] + self.quadrature.log_weights)
        return theta[0][:events].sum() + gradient[events:].sum() - math.lgamma(events + 1), [
            gradient
        ]

    def curvature(self, theta: Latents, data: Data) -> Curvature:
        expected = np.exp(self.node_terms(theta, data)[0])
        return RowCurvature(np.concatenate([np.zeros(len(data)), expected])[:, None, None])

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        pm.Poisson("count", pt.exp(self.log_normaliser(theta, data, pt)[0]), observed=len(data))
        return super().observe(theta, data)

    def log_probability(self, theta: Latents, data: Data) -> Array:
        self.check_inside(data)
        return self.pointwise(theta, data)

    def expectation(self, theta: Latents, data: Data) -> Array:
        return np.exp(theta[0][..., : len(data), 0])

    def draw(self, theta: Latents, data: Data, size: int, rng: np.random.Generator) -> Array:
        """`size` places from the intensity of each draw of θ, with shape (..., size, columns)."""
        probabilities = softmax(self.node_terms(theta, data))[..., 0, :]
        return self.schema.columns.decode(self.quadrature.draw(probabilities, size, rng))

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        return self.draw(theta, data, len(data), rng)
