"""Type names, and the few operations that NumPy and PyTensor spell differently."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

type Array = np.ndarray
type Tensor = Any  # a NumPy array or a PyTensor variable; PyMC has no types
type Namespace = Any  # numpy or pytensor.tensor
type Seed = int | np.random.Generator | np.random.SeedSequence | None

type Coords = dict[str, Any]  # the labels along each named dimension


def logsumexp(a: Tensor, xp: Namespace = np) -> Tensor:
    """log Σ exp over the last axis. SciPy's costs too much per call for a sampler's inner loop."""
    if xp is not np:
        return xp.logsumexp(a, axis=-1)
    top = a.max(axis=-1)
    return top + np.log(np.exp(a - top[..., None]).sum(axis=-1))


def softmax(a: Array) -> Array:
    unnormalised = np.exp(a - a.max(axis=-1, keepdims=True))
    return unnormalised / unnormalised.sum(axis=-1, keepdims=True)


def draw_index(probabilities: Array, rng: np.random.Generator) -> Array:
    """One index from each distribution on the last axis."""
    below = probabilities.cumsum(axis=-1)[..., :-1]
    return (below < rng.random((*probabilities.shape[:-1], 1))).sum(axis=-1)


def spread_indices(length: int, most: int) -> Array:
    """At most `most` evenly spaced indices: a subsample that needs no seed."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


def is_constant(values: Array) -> Array:
    """For each column, whether it varies by no more than rounding."""
    return np.ptp(values, axis=0) <= 4 * np.finfo(float).eps * np.abs(values).max(axis=0)


def spread(values: Array, weights: Array | None = None) -> Array:
    """Standard deviations of the columns, safe from overflow and underflow of the squares."""
    unit = np.maximum(np.abs(values).max(axis=0), np.finfo(float).tiny)
    errors = (values - values[0]) / unit
    errors -= np.average(errors, axis=0, weights=weights)
    return unit * np.sqrt(np.average(errors**2, axis=0, weights=weights))


def labelled(values: Array, dims: tuple[str, ...], coords: Coords) -> xr.DataArray:
    """Dimensions with no labels in `coords` are numbered."""
    sizes = zip(dims, np.shape(values), strict=True)
    return xr.DataArray(values, {dim: coords.get(dim, np.arange(n)) for dim, n in sizes}, dims)


def numbered(draws: xr.Dataset) -> xr.Dataset:
    """With chains and draws counted from 0, whatever ArviZ's `data.index_origin` made of them."""
    return draws.assign_coords({dim: np.arange(draws.sizes[dim]) for dim in ("chain", "draw")})


def scalars(dataset: xr.Dataset | Mapping[str, xr.DataArray], names: list[str]) -> dict[str, Array]:
    """Each entry of each variable under a label such as "intercept[Gentoo]", with its draws."""
    entries = {}
    for name in names:
        variable = dataset[name]
        lead = [dim for dim in ("chain", "draw") if dim in variable.dims]
        dims = [dim for dim in variable.dims if dim not in lead]
        values = variable.transpose(*dims, *lead).to_numpy()
        for at in np.ndindex(values.shape[: len(dims)]):
            labels = [str(variable[dim].to_numpy()[i]) for dim, i in zip(dims, at, strict=True)]
            entries[f"{name}[{', '.join(labels)}]" if dims else name] = values[at]
    return entries
