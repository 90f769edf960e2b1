"""Results as one netCDF file: a JSON description of the objects, beside their arrays.

Loading runs no code from the file. It only fills in classes that are already registered.
"""

import json
from pathlib import Path
from typing import Any

import xarray as xr

from bayes_kfam.storage.atomic import FilePath, atomic_path
from bayes_kfam.storage.codec import decode, encode

FORMAT_VERSION = 1


def save(result: Any, path: FilePath) -> None:
    groups: dict[str, xr.DataTree] = {}
    description = json.dumps(encode(result, groups))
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
        return decode(json.loads(tree.attrs["description"]), tree)
    except (KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: a part is missing ({error}).") from error
