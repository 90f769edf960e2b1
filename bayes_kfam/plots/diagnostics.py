"""ArviZ's diagnostic plots, as figures for a report."""

from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib as mpl
import xarray as xr
from cycler import cycler
from matplotlib.text import Text

from bayes_kfam.plots.style import COLOURS

_MOST_PANELS = 8


def arviz_figure(plot: str, tree: xr.DataTree, **options: Any) -> Any:
    """The matplotlib figure of an ArviZ plot, in our colours and with labels left as typed."""
    import arviz_plots

    with mpl.rc_context({"text.parse_math": False, "axes.prop_cycle": cycler(color=COLOURS)}):
        collection = getattr(arviz_plots, plot)(tree, backend="matplotlib", **options)
        figure = collection.viz["figure"].item()
        figure.set_layout_engine("constrained")
        for text in figure.findobj(Text):
            text.set_parse_math(False)
    return figure


def diagnostic_figures(
    idata: xr.DataTree, var_names: list[str]
) -> list[tuple[str, Callable[[], Any]]]:
    """Traces and rank plots of the first few scalars in `var_names`, or else of the posterior."""
    posterior = idata["posterior"].to_dataset()
    scalars = {}
    for name in var_names or list(posterior.data_vars)[-1:]:
        draws = posterior[name]
        entries = draws.to_numpy().reshape(draws.sizes["chain"], draws.sizes["draw"], -1)
        for i in range(min(entries.shape[2], 3)):
            # Positions, not labels: a label may hold a slash, which a DataTree does not allow.
            scalars[f"{name}[{i}]" if draws.ndim > 2 else str(name)] = (
                ("chain", "draw"),
                entries[..., i],
            )
    shown = xr.Dataset(
        dict(list(scalars.items())[:_MOST_PANELS]), {d: posterior[d] for d in ("chain", "draw")}
    )
    tree, count = xr.DataTree.from_dict({"posterior": shown}), len(shown.data_vars)
    traces = {"figure_kwargs": {"figsize": (9, 0.3 + 1.5 * count)}}
    ranks = {"col_wrap": 3, "figure_kwargs": {"figsize": (3 * min(count, 3), 2.4 * -(-count // 3))}}
    return [
        (
            "Each chain's distribution and trace. The chains should overlap and look like noise.",
            partial(arviz_figure, "plot_trace_dist", tree, **traces),
        ),
        (
            "Rank plots. Chains that have mixed stay near zero.",
            partial(arviz_figure, "plot_rank", tree, **ranks),
        ),
    ]
