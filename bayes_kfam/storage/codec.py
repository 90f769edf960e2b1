"""Objects as JSON, with their arrays set aside as groups of a DataTree."""

import datetime
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam.storage.registry import CLASSES, TAGS, attributes, is_preliz, restore


def encode(value: Any, groups: dict[str, xr.DataTree]) -> Any:
    """JSON for `value`. Scalars and lists stand as they are; all else is {kind: content}."""

    def inner(item: Any) -> Any:
        return encode(item, groups)

    def group(kind: str, tree: xr.DataTree) -> dict[str, str]:
        name = f"{kind}_{len(groups)}"
        groups[name] = tree
        return {kind: name}

    if type(value) in TAGS:
        state = {name: inner(item) for name, item in attributes(value).items()}
        return {"object": [TAGS[type(value)], state]}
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


def decode(node: Any, tree: xr.DataTree) -> Any:
    def inner(item: Any) -> Any:
        return decode(item, tree)

    if isinstance(node, list):
        return [inner(item) for item in node]
    match node:
        case {"object": [tag, state]}:
            if tag not in CLASSES:
                raise ValueError(
                    f"This file needs the class {tag.removeprefix('user.')}. If it is your own "
                    "kernel or family, define or import it before loading."
                )
            return restore(CLASSES[tag], {name: inner(item) for name, item in state.items()})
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
