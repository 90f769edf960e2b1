"""Results as one netCDF file: a JSON description of the objects, beside their arrays.

Loading runs no code from the file. It only fills in classes that are already registered.
"""

import datetime
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

FORMAT_VERSION = 1

type FilePath = str | os.PathLike[str]

_CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}


def stored[T: type](tag: str) -> Callable[[T], T]:
    """Let instances be saved, as their attributes less any cached properties.

    The tag and the attribute names are part of the file format. An attribute added later needs a
    class-level default, which then serves for older files.
    """

    def register(cls: T) -> T:
        _CLASSES[tag] = cls
        _TAGS[cls] = tag
        return cls

    return register


class StoredByName:
    """A base whose subclasses, users' included, are saved under their class names."""

    def __init_subclass__(cls) -> None:
        # The prefix keeps a user's class from standing in for one of ours with the same name.
        ours = cls.__module__.startswith("bayes_kfam.")
        stored(cls.__name__ if ours else f"user.{cls.__name__}")(cls)


def attributes(instance: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(instance).items()
        if not isinstance(getattr(type(instance), name, None), cached_property)
    }


def with_attributes[T](instance: T, **changes: Any) -> T:
    """A shallow copy with some attributes replaced, made without running the constructor."""
    return _assemble(type(instance), attributes(instance) | changes)


def _assemble(cls: type, state: dict[str, Any]) -> Any:
    instance: Any = object.__new__(cls)
    vars(instance).update(state)
    return instance


def is_preliz(value: Any) -> bool:
    """Told without importing PreliZ, which takes seconds."""
    return type(value).__module__.startswith("preliz.")


@contextmanager
def atomic_path(path: FilePath) -> Iterator[Path]:
    """A scratch path that replaces `path` only if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def save(result: Any, path: FilePath) -> None:
    groups: dict[str, xr.DataTree] = {}
    description = json.dumps(_encode(result, groups))
    tree = xr.DataTree(children=groups)
    tree.attrs = {"bayes_kfam_format": FORMAT_VERSION, "description": description}
    with atomic_path(path) as scratch:
        tree.to_netcdf(scratch, engine="h5netcdf")


def load(path: FilePath) -> Any:
    """Read a result written by its `save` method.

    A result that uses your own kernel or family loads once that class has been defined.

    Raises
    ------
    ValueError
        If the file is damaged, is not from this package or is from a newer format.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        tree = xr.load_datatree(path, engine="h5netcdf")
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a netCDF file: {error}") from error
    version = tree.attrs.get("bayes_kfam_format")
    if version is None:
        raise ValueError(f"{path} is a netCDF file, but it was not saved by bayes_kfam.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade bayes_kfam."
        )
    try:
        return _decode(json.loads(tree.attrs["description"]), tree)
    except (KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: a part is missing ({error}).") from error


def _encode(value: Any, groups: dict[str, xr.DataTree]) -> Any:
    """JSON for `value`. Scalars and lists stand as they are; all else is {kind: content}."""

    def inner(item: Any) -> Any:
        return _encode(item, groups)

    def group(kind: str, tree: xr.DataTree) -> dict[str, str]:
        name = f"{kind}_{len(groups)}"
        groups[name] = tree
        return {kind: name}

    if type(value) in _TAGS:
        state = {name: inner(item) for name, item in attributes(value).items()}
        return {"object": [_TAGS[type(value)], state]}
    if is_preliz(value):
        return {"preliz": [type(value).__name__, inner(_preliz_arguments(value))]}
    match value:
        case datetime.datetime() | np.datetime64():
            return {"first": inner(pd.DatetimeIndex([value]))}
        case datetime.timedelta() | np.timedelta64() | pd.Period():
            return {"first": inner(pd.Index([value]))}
        case datetime.date():
            return {"date": value.isoformat()}
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [inner(item) for item in value]
        case tuple():
            return {"tuple": [inner(item) for item in value]}
        case dict():
            return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
        case np.ndarray() if value.dtype.kind in "biuf" and value.size:
            return group("array", xr.DataTree(xr.Dataset({"values": xr.DataArray(value)})))
        case np.ndarray():
            items = value.astype("int64") if value.dtype.kind in "mM" else value
            return {"items": [inner(items.ravel().tolist()), value.dtype.str, value.shape]}
        case pd.Index():
            return {"index": inner(_index_parts(value))}
        case pd.DataFrame():
            return {
                "frame": inner(
                    [value.columns, [pd.Index(v) for _, v in value.items()], value.index]
                )
            }
        case xr.DataTree():
            return group("tree", value.copy())
    raise ValueError(
        f"Cannot save a {type(value).__name__}: only numbers, text, arrays and priors can be "
        "attributes of a saved kernel or family."
    )


def _decode(node: Any, tree: xr.DataTree) -> Any:
    def inner(item: Any) -> Any:
        return _decode(item, tree)

    if isinstance(node, list):
        return [inner(item) for item in node]
    match node:
        case {"object": [tag, state]}:
            if tag not in _CLASSES:
                raise ValueError(
                    f"This file needs the class {tag.removeprefix('user.')}. If it is your own "
                    "kernel or family, define or import it before loading."
                )
            return _assemble(_CLASSES[tag], {name: inner(item) for name, item in state.items()})
        case {"preliz": [name, arguments]}:
            import preliz.distributions

            cls = getattr(preliz.distributions, name, None)
            if not isinstance(cls, type):
                raise KeyError(name)
            return cls(**inner(arguments))
        case {"first": index}:
            return inner(index)[0]
        case {"date": text}:
            return datetime.date.fromisoformat(text)
        case {"tuple": items}:
            return tuple(inner(items))
        case {"dict": pairs}:
            return dict(inner(pairs))
        case {"array": name}:
            return tree[name]["values"].to_numpy()
        case {"items": [items, dtype, shape]}:
            return np.fromiter(inner(items), dtype=dtype).reshape(shape)
        case {"index": parts}:
            return _build_index(*inner(parts))
        case {"frame": parts}:
            names, columns, index = inner(parts)
            return pd.DataFrame(dict(zip(names, columns, strict=True)), index=index)
        case {"tree": name}:
            return tree[name].copy()
        case dict():
            raise KeyError(*node)
    return node


def _preliz_arguments(prior: Any) -> dict[str, Any]:
    name = type(prior).__name__
    if name in ("Truncated", "Censored"):
        return {"dist": prior.dist, "lower": prior.lower, "upper": prior.upper}
    if name == "Mixture":
        return {"dists": list(prior.dist), "weights": prior.weights}
    return dict(prior.params_dict)


def _index_parts(index: pd.Index) -> list[Any]:
    if isinstance(index, pd.RangeIndex):
        return ["range", index.name, [index.start, index.stop, index.step]]
    if isinstance(index, pd.MultiIndex):
        return ["levels", None, [index.get_level_values(i) for i in range(index.nlevels)]]
    if isinstance(index, pd.PeriodIndex):
        return ["periods", index.name, [index.asi8, index.freqstr]]
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        kind = "times" if isinstance(index, pd.DatetimeIndex) else "durations"
        zone = getattr(index, "tz", None)
        return [kind, index.name, [index.asi8, index.unit, None if zone is None else str(zone)]]
    return ["values", index.name, index.to_numpy()]


def _build_index(kind: str, name: Any, content: Any) -> pd.Index:
    if kind == "range":
        return pd.RangeIndex(*content, name=name)
    if kind == "levels":
        return pd.MultiIndex.from_arrays(content)
    if kind == "periods":
        return pd.PeriodIndex.from_ordinals(content[0], freq=content[1], name=name)
    if kind == "values":
        return pd.Index(content, name=name)
    ticks, unit, zone = content
    index = pd.Index(ticks.view(f"{'M' if kind == 'times' else 'm'}8[{unit}]"), name=name)
    return index if zone is None else index.tz_localize("UTC").tz_convert(zone)
