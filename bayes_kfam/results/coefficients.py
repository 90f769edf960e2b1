"""The slopes and contrasts of a fit's linear terms, and the sds between its groups.

A slope is the difference of the linear terms between two rows that differ in one column alone.
"""

from collections.abc import Iterator
from typing import cast

import numpy as np
import pandas as pd

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.terms import Term
from bayes_kfam.data.observations import Data
from bayes_kfam.kernels.base import Constant, Kernel, factors_of, summands_of
from bayes_kfam.kernels.dot_product import Linear
from bayes_kfam.kernels.groups import Group
from bayes_kfam.kernels.names import columns_of, kernel_name
from bayes_kfam.plots.style import BAND
from bayes_kfam.results.draws import Draws
from bayes_kfam.results.solution import Solution
from bayes_kfam.results.terms import (
    explained_latents,
    has_terms,
    link_coords,
    on_link_scale,
    summand_draws,
)
from bayes_kfam.results.units import amplitude, column_unit

#: The step in a column, in its sds. On a curved scale the slope is that at the column's median.
_STEP = 0.1


def _varying(summand: Kernel) -> list[Kernel]:
    return [factor for factor in factors_of(summand) if not isinstance(factor, Constant)]


def _is_linear(summand: Kernel) -> bool:
    return [type(factor) for factor in _varying(summand)] == [Linear]


def has_own_coefficients(fit: Solution) -> bool:
    """Whether the user wrote a kernel with a linear term or with groups."""
    term = fit.problem.terms[0]
    if term.kernel is None or term.is_default or term.tabular or not has_terms(fit.family):
        return False
    summands = summands_of(term.kernel)
    return any(_is_linear(s) or any(isinstance(f, Group) for f in _varying(s)) for s in summands)


def coefficients(fit: Solution) -> pd.DataFrame:
    """See `Fit.coefficients`."""
    draws, rows = fit.draws(), dict[str, Array]()
    for latent in explained_latents(fit):
        rows |= _slopes(fit, draws, latent) | _group_sds(fit, draws, latent)
    if not rows:
        raise ValueError(
            "The kernel has no Linear or Group term, so the fit has no coefficients. Use `effect` "
            "or `terms` to read it, or add such a term."
        )
    table = {}
    for name, values in rows.items():
        ends = np.quantile(values, [(1 - BAND) / 2, (1 + BAND) / 2])
        table[name] = [values.mean(), *([values.std(), *ends] if np.ptp(values) else [np.nan] * 3)]
    frame = pd.DataFrame.from_dict(table, orient="index", columns=["mean", "sd", "low", "high"])
    return frame.rename_axis("column")


def _slopes(fit: Solution, draws: Draws, latent: int) -> dict[str, Array]:
    term = fit.problem.terms[latent]
    summands = summands_of(cast(Kernel, term.kernel))
    linear = [j for j, summand in enumerate(summands) if _is_linear(summand)]
    columns = dict.fromkeys(
        c for j in linear for c in columns_of(summands[j], len(term.input_names))
    )
    inputs = fit.family.kernel_inputs(fit.problem.data)
    base = np.nanmedian(inputs.x, axis=0)
    categories = fit.schema.columns.categories
    base[: len(categories)] *= categories == 0
    steps = [step for column in columns for step in _steps(fit, inputs.x, base, column)]
    if not steps:
        return {}
    sites = np.tile(base, (len(steps) + 1, 1))
    for site, (_, column, value, _) in zip(sites[1:], steps, strict=True):
        site[column] = value
    parts = summand_draws(draws, latent, sites, None)
    values = on_link_scale(fit, Data(sites), {latent: np.sum([parts[j] for j in linear], axis=0)})
    changes = (values[:, 1:] - values[:, :1]).reshape(len(draws), len(steps), -1)
    return {
        f"{prefix}{name}": changes[:, k] @ contrast / size
        for prefix, contrast in _contrasts(fit, term).items()
        for k, (name, _, _, size) in enumerate(steps)
    }


def _steps(
    fit: Solution, x: Array, base: Array, column: int
) -> Iterator[tuple[str, int, float, float]]:
    """A coefficient's name, its column, that column's value, and the step in the data's units."""
    columns = fit.schema.columns
    if column < len(columns.names) and columns.constant[column]:
        return
    name, unit = column_unit(fit.problem, column, per=True)
    if column < len(columns.names) and columns.categories[column]:
        name = columns.names[column]
        for code, level in list(enumerate(columns.levels_of(column)))[1:]:
            yield f"{name}[{'missing' if level is None else level}]", column, code, 1.0
        return
    step = _STEP * np.nanstd(x[:, column])
    if step:
        yield name, column, base[column] + step, step * unit
    if np.isnan(x[:, column]).any():  # against a row with the column's median
        yield f"{columns.names[column]}[missing]", column, np.nan, 1.0


def _contrasts(fit: Solution, term: Term) -> dict[str, Array]:
    """The combinations of the link's entries that get coefficients, by their names' prefix."""
    if not (coords := link_coords(fit)):
        return {"": np.ones(1)}
    ((dim, labels),) = cast(dict[str, list[object]], coords).items()
    identity = np.eye(len(labels))
    if dim == "class":  # the log odds against the first class
        return {
            f"{label}: ": row - identity[0]
            for label, row in zip(labels[1:], identity[1:], strict=True)
        }
    own = [term.latent.name] if dim == "latent" else labels
    return {f"{label}: ": row for label, row in zip(labels, identity, strict=True) if label in own}


def _group_sds(fit: Solution, draws: Draws, latent: int) -> dict[str, Array]:
    problem, term, rows = fit.problem, fit.problem.terms[latent], {}
    names, values = term.input_names, problem.named_values(draws.values)
    dim = next(iter(link_coords(fit)), "")
    prefix = f"{term.latent.name}: " if dim == "latent" else ""
    for number, summand in enumerate(summands_of(cast(Kernel, term.kernel))):
        groups, others = (
            [f for f in _varying(summand) if isinstance(f, Group) == g] for g in (True, False)
        )
        if not groups:
            continue
        sd = np.broadcast_to(amplitude(term, number, values), len(draws)) * fit.family.link_unit
        sd = sd * (2**0.5 if dim == "class" else 1.0)  # of the difference between two classes
        label = ", ".join(names[j] for group in groups for j in columns_of(group, len(names)))
        if [type(factor) for factor in others] == [Linear]:
            for column in columns_of(others[0], len(names)):
                name, unit = column_unit(problem, column, per=True)
                rows[f"{prefix}sd({label}: {name})"] = sd / unit
        else:
            what = "".join(f": {kernel_name(factor, names)}" for factor in others)
            rows[f"{prefix}sd({label}{what})"] = sd
    return rows
