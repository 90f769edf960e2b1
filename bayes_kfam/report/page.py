"""What a report says, and its rendering as HTML."""

import base64
import io
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from bayes_kfam.checks import Check

_PACKAGES = ("bayes-kfam", "pymc", "arviz", "numpy", "scipy")


@dataclass(frozen=True)
class Page:
    """All text is plain and gets escaped. Figures are drawn only for a whole document.

    Attributes
    ----------
    finding
        The result in words. A blank line starts a new paragraph.
    tables
        (heading, frame) pairs.
    figures
        (caption, function that returns a matplotlib figure) pairs.
    conclusion
        Words to end on.
    expand
        Adds what is too slow for a notebook's display, for a whole document.
    """

    title: str
    finding: str
    tables: Sequence[tuple[str, pd.DataFrame]] = ()
    figures: Sequence[tuple[str, Callable[[], Any]]] = ()
    checks: Sequence[Check] = ()
    random_seed: int | None = None
    conclusion: str = ""
    expand: Callable[["Page"], "Page"] | None = None

    def fragment(self) -> str:
        """The words and tables, for a notebook."""
        return _render("body.html", page=self, images=[], h="h4")

    def document(self) -> str:
        page = self.expand(self) if self.expand else self
        images = [(caption, _png(draw())) for caption, draw in page.figures]
        versions = {"Python": platform.python_version()} | {p: version(p) for p in _PACKAGES}
        return _render("document.html", page=page, images=images, versions=versions, h="h2")


def _png(figure: Any) -> str:
    import matplotlib.pyplot as plt

    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    plt.close(figure)
    return base64.b64encode(buffer.getvalue()).decode()


def cell(value: Any) -> str:
    if not isinstance(value, float | np.floating):
        return "" if value is None else str(value)
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if 1e3 <= abs(float(value)) < 1e9 else f"{value:.4g}"


def _render(template: str, **context: Any) -> str:
    from jinja2 import Environment, PackageLoader

    environment = Environment(loader=PackageLoader("bayes_kfam.report", "."), autoescape=True)
    environment.filters["cell"] = cell
    return environment.get_template(template).render(**context)
