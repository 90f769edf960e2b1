"""A fit's hyperparameters and intercepts in the data's units, named by column and term."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Tensor, spread_indices
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.terms import Term
from bayes_kfam.data.axes import Axis
from bayes_kfam.data.responses import Numbers
from bayes_kfam.kernels.base import (
    Constant,
    Kernel,
    factors_of,
    free_parameters,
    kernel_diagonal,
    leaves_of,
    mixed_columns,
    name_of,
    positions_of,
    summands_of,
)
from bayes_kfam.kernels.hyperparameters import Hyperparameter
from bayes_kfam.kernels.inputs import Inputs
from bayes_kfam.kernels.names import kernel_name, listed, summand_names
from bayes_kfam.kernels.priors import is_prior
from bayes_kfam.kernels.stationary import Periodic

_DAY = 86400.0
_MOST_COLUMNS = 12  # that one shared length scale is restated for


def in_data_units(problem: Problem, variables: xr.Dataset) -> dict[str, xr.DataArray]:
    """Every free variable but the weights, once each, by labels such as "lengthscale of age".

    `variables` holds the point estimate or draws. What it lacks is left out.
    """
    named: dict[str, xr.DataArray] = {}
    peers = sum(bool(term.kernel) and not term.latent.smooth for term in problem.terms)
    inputs = problem.family.kernel_inputs(problem.data) if peers else None
    for i, term in enumerate(problem.terms):
        prefix = "log noise variance: " if term.latent.smooth else ""
        prefix = f"{term.latent.name}: " if term.kernel and peers > 1 else prefix
        unit = 1.0 if term.latent.smooth else problem.family.link_unit
        has_values = all(free.name in variables for free in term.hyperparameters)
        if term.intercept and term.intercept_name in variables:
            intercept = unit * (variables[term.intercept_name] + term.latent.centre)
            if problem.family.latent_is_mean and not i:
                intercept = intercept + cast(Numbers, problem.family.schema.response).shift
            named[prefix + "intercept" if term.kernel else term.intercept_name] = intercept
        if term.latent.level and term.latent.level[0] in variables:
            named[term.latent.level[0]] = variables[term.latent.level[0]]
        if inputs and term.kernel and has_values:
            own = dict(_of_kernel(problem, inputs, term, variables, unit))
            named |= {prefix + label: values for label, values in own.items()}
    return named


def _scaling(term: Term, summand: int) -> dict[int, Tensor]:
    """The variance of each constant factor of a summand, by the number of its leaf."""
    whole = summands_of(cast(Kernel, term.kernel))[summand]
    leaves, first = leaves_of(whole), term.summand_of_leaf.index(summand)
    own = [factor for factor in factors_of(whole) if isinstance(factor, Constant)]
    return {
        first + k: leaf.variance
        for k, leaf in enumerate(leaves)
        if isinstance(leaf, Constant) and leaf in own
    }


def amplitude(term: Term, summand: int, values: Mapping[str, Tensor] | xr.Dataset) -> Tensor:
    """σ times the root of a summand's constant factors, given the free hyperparameters by name."""
    variances = _scaling(term, summand)
    variances |= {
        leaf: values[free.name] for leaf, _, free in term.kernel_slots if leaf in variances
    }
    sigma = values[f"sigma{term.suffix}"] if is_prior(term.sigma) else term.sigma
    return sigma * math.prod(variances.values()) ** 0.5


def _of_kernel(
    problem: Problem, inputs: Inputs, term: Term, variables: xr.Dataset, unit: float
) -> Iterator[tuple[str, xr.DataArray]]:
    """Each summand's sd over the rows, and then its other hyperparameters."""
    kernel, names = cast(Kernel, term.kernel), term.input_names
    leaves, x = leaves_of(kernel), inputs.x[spread_indices(len(inputs.x), 1000)]
    uses = Counter(
        j
        for leaf, attribute, _ in term.kernel_slots
        if attribute == "lengthscale" and not name_of(leaves[leaf])
        for j in positions_of(leaves[leaf], len(names))
    )
    for number, title in enumerate(summand_names(kernel, names)):
        if isinstance(sd := amplitude(term, number, variables), xr.DataArray):
            factors = factors_of(summands_of(kernel)[number])
            fixed = [k for k in factors if not (isinstance(k, Constant) or free_parameters(k))]
            size = np.mean(math.prod(kernel_diagonal(factor, x) for factor in fixed))
            yield f"sd of {title}", unit * size**0.5 * sd
        for leaf, attribute, free in term.kernel_slots:
            if term.summand_of_leaf[leaf] != number or leaf in _scaling(term, number):
                continue
            own, values = leaves[leaf], variables[free.name]
            if attribute != "lengthscale" or isinstance(own, Periodic):
                yield f"{attribute} of {kernel_name(own, names)}{_place(own, title, names)}", values
                continue
            is_clear = not name_of(own) and all(uses[j] == 1 for j in positions_of(own, len(names)))
            for label, restated in _lengthscales(problem, inputs, term, own, free, values):
                yield f"lengthscale of {label}{'' if is_clear else f' in {title}'}", restated


def _place(leaf: Kernel, title: str, names: tuple[str, ...]) -> str:
    """What tells a summand from others with the same leaf: nothing if the leaf is all of it."""
    return "" if kernel_name(leaf, names) == title else f" in {title}"


def _lengthscales(
    problem: Problem,
    inputs: Inputs,
    term: Term,
    leaf: Kernel,
    free: Hyperparameter,
    values: xr.DataArray,
) -> Iterator[tuple[str, xr.DataArray]]:
    """One length scale, or one for each column, in the columns' units."""
    positions = positions_of(leaf, len(inputs.names))
    units = [_model_unit(problem, inputs, leaf, place, j) for place, j in enumerate(positions)]
    if free.dims and free.size == len(units):
        parts = [values.isel({free.dims[0]: i}, drop=True) for i in range(free.size)]
    elif free.size == 1 and getattr(leaf, "same_units", False):
        yield listed([inputs.names[j] for j in positions]), units[0][1] * values
        return
    elif free.size == 1 and len(units) <= (1 if term.latent.smooth else _MOST_COLUMNS):
        parts = [values] * len(units)
    else:
        yield f"{listed([inputs.names[j] for j in positions])}, in sds", values
        return
    yield from (
        (label, unit * part)
        for (label, unit), part in zip(units, parts, strict=True)
        if unit < np.inf
    )


def column_unit(problem: Problem, column: int, per: bool = False) -> tuple[str, float]:
    """A column's name, with any unit that it has been given, and one model unit's worth of that."""
    columns, names = problem.family.schema.columns, problem.terms[0].input_names
    if column >= len(columns.names):  # a family has added it
        return names[column], float(problem.family.kernel_inputs(problem.data).scale[column])
    name, unit, kind = names[column], float(columns.scale[column]), columns.kinds[column]
    if "time" in kind:
        return f"{name}, {'per day' if per else 'in days'}", unit / _DAY
    if kind == "ordered category":
        return f"{name}, {'per rank' if per else 'in ranks'}", unit
    if kind == "category" and not per:
        return f"{name}, in levels", 0.5**0.5
    return name, np.inf if kind == "identifier" else unit


def _model_unit(
    problem: Problem, inputs: Inputs, leaf: Kernel, place: int, column: int
) -> tuple[str, float]:
    """As `column_unit`, as this kernel sees it. On a curved scale, that is at the median."""
    (name, unit), mixed = column_unit(problem, column), mixed_columns(leaf)
    axis = mixed.axes[place] if mixed else Axis()
    middle = np.nanmedian(inputs.x[:, column], keepdims=True)
    if inputs.axes:  # the family has warped the column already
        axis = inputs.axes[column]
        middle = axis.unwarp(middle)
    stretch = 1.0 if mixed is None or mixed.stretch is None else mixed.stretch[place]
    return name, float(unit * np.exp(-axis.log_slope(middle)[0]) / stretch)
