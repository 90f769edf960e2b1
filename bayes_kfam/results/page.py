"""What a result says about itself, in a notebook and in a report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayes_kfam._util.text import figure
from bayes_kfam.checks import Check

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

type Figures = list[tuple[str, Callable[[], "Figure | SubFigure"]]]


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
    figures: Sequence[tuple[str, Callable[[], "Figure | SubFigure"]]] = ()
    checks: Sequence[Check] = ()
    random_seed: int | None = None
    conclusion: str = ""
    expand: Callable[["Page"], "Page"] | None = None


def cell(value: object) -> str:
    """A table's cell as text: four significant figures, whole thousands, and a blank for NaN."""
    if not isinstance(value, float | np.floating):
        return "" if value is None else str(value)
    if np.isnan(value):
        return ""
    return figure(float(value), 4)


def render(package: str, template: str, **context: object) -> str:
    """Fill in a Jinja template of this package, escaping all text."""
    from jinja2 import Environment, PackageLoader

    environment = Environment(loader=PackageLoader(package, "."), autoescape=True)
    environment.filters["cell"] = cell
    return environment.get_template(template).render(**context)


def body(page: Page, heading: str, images: Sequence[tuple[str, str]] = ()) -> str:
    """The page as an HTML fragment. `images` are captions with base64 PNG data."""
    return render("bayes_kfam.results", "body.html", page=page, images=images, h=heading)


class Reportable(ABC):
    """A result that shows itself in a notebook, and that `report` accepts."""

    @abstractmethod
    def _repr_page_(self) -> Page: ...

    def _repr_html_(self) -> str:
        return body(self._repr_page_(), "h4")
