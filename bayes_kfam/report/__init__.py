"""One self-contained HTML page for any result."""

import base64
import io
import platform
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import xarray as xr

from bayes_kfam.report.sampled import sampled_page
from bayes_kfam.results.page import Reportable, body, render
from bayes_kfam.storage.atomic import FilePath, atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

_PACKAGES = ("bayes-kfam", "pymc", "arviz", "numpy", "scipy")


def report(result: Reportable | xr.DataTree, path: FilePath) -> Path:
    """Write a page with the finding, the model, plots, diagnostics, the seed and the versions.

    The page needs no network and runs no script. An earlier file at `path` is replaced only once
    the new one is whole.

    Parameters
    ----------
    result
        A fit, a comparison, a change or novelty result, or the draws of `bk.sample`.
    path : str or path

    Returns
    -------
    pathlib.Path
    """
    if isinstance(result, xr.DataTree) and "posterior" in result.children:
        page = sampled_page(result)
    elif isinstance(result, Reportable):
        page = result._repr_page_()
    else:
        raise ValueError(f"A report needs a result of bayes_kfam, not a {type(result).__name__}.")
    page = page.expand(page) if page.expand else page
    content = body(page, "h2", [(caption, _png(draw())) for caption, draw in page.figures])
    versions = {"Python": platform.python_version()} | {p: version(p) for p in _PACKAGES}
    document = render(__name__, "document.html", page=page, body=content, versions=versions)
    with atomic_path(path) as scratch:
        scratch.write_text(document, encoding="utf-8")
    return Path(path)


def _png(drawn: "Figure | SubFigure") -> str:
    import matplotlib.pyplot as plt

    figure, buffer = drawn.figure, io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    plt.close(figure)
    return base64.b64encode(buffer.getvalue()).decode()
