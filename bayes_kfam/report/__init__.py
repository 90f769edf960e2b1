"""One self-contained HTML page for any result."""

from pathlib import Path
from typing import Any

from bayes_kfam.storage import FilePath, atomic_path


def report(result: Any, path: FilePath) -> Path:
    """Write a page with the finding, the model, plots, diagnostics, the seed and the versions.

    The page needs no network and runs no script. An earlier file at `path` is replaced only once
    the new one is whole.

    Parameters
    ----------
    result
        A fit, a comparison or a change result.
    path : str or path

    Returns
    -------
    pathlib.Path
    """
    if not hasattr(result, "_page"):
        raise ValueError(f"A report needs a result of bayes_kfam, not a {type(result).__name__}.")
    with atomic_path(path) as scratch:
        scratch.write_text(result._page().document(), encoding="utf-8")
    return Path(path)
