"""The PyMC model of a problem, which every solver is tested against. Importing this is slow."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_kfam._util.arrays import Array, Coords, Tensor
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.pymc_ops import Rows, Varying
from bayes_kfam.core.terms import Term
from bayes_kfam.data.observations import Data
from bayes_kfam.data.schema import Schema
from bayes_kfam.data.tables import TableLike, read_table
from bayes_kfam.families.base import OBSERVED, Family, row_data
from bayes_kfam.families.censoring import CENSORED_AT
from bayes_kfam.families.protocols import Likelihood


class TableModel(pm.Model):
    """A PyMC model whose `set_data` reads a new x as a fit does: by column name, text included.

    PyMC prefixes a named model's variables, but shares its dimensions with all models around it.
    Here the dimensions in `own_dims` are prefixed too, so that "obs" stands for "a::obs".
    """

    schema: Schema
    own_dims: frozenset[str] = frozenset()

    def _full_name(self, dim: str) -> str:
        return self.name_for(dim) if dim in self.own_dims else dim

    @property
    def dim_lengths(self) -> dict[str, Tensor]:
        lengths = super().dim_lengths
        return lengths | {dim: lengths[self.name_for(dim)] for dim in self.own_dims}

    def add_named_variable(self, var: Tensor, dims: str | tuple[str, ...] | None = None) -> None:
        dims = (dims,) if isinstance(dims, str) else dims
        super().add_named_variable(var, dims and tuple(map(self._full_name, dims)))

    def serve_parents(self) -> None:
        """Make each enclosing model's `set_data` pass this model's data on to this model's own."""
        parent = self.parent
        while parent is not None:
            parent.set_data = partial(self._set_data_for, parent, parent.set_data)
            parent = parent.parent

    def _set_data_for(
        self,
        parent: pm.Model,
        otherwise: Callable[[str, TableLike, Coords | None], None],
        name: str,
        values: TableLike,
        coords: Coords | None = None,
    ) -> None:
        own = parent[name] in self.data_vars
        (self._set_data if own else otherwise)(parent[name].name, values, coords)

    def set_data(self, name: str, values: TableLike, coords: Coords | None = None) -> None:
        """As PyMC's. A new x with another number of rows blanks the response."""
        coords = {self._full_name(dim): labels for dim, labels in (coords or {}).items()}
        self._set_data(self[name].name, values, coords)

    def _set_data(self, name: str, values: TableLike, coords: Coords | None) -> None:
        is_x, obs = name == self.name_for("x"), self.name_for("obs")
        given: Tensor = _as_numbers(self.schema, values) if is_x else values
        rows = len(np.atleast_1d(given))
        if self.named_vars_to_dims.get(name, ())[:1] == (obs,) and rows != len(self.coords[obs]):
            coords = {obs: np.arange(rows)} | (coords or {})
        if not is_x:
            super().set_data(name, given, coords)
            return
        super().set_data(name, np.nan_to_num(given), coords)
        self[name].set_value(given)  # PyMC would take a missing value for one to impute
        for own in map(self.name_for, (OBSERVED, "row_weight", CENSORED_AT)):
            if own in self.named_vars and len(old := self[own].get_value()) != rows:
                # No value that could be taken for an observation.
                blank = -1 if old.dtype.kind == "i" else np.nan
                blank = np.inf if own == self.name_for(CENSORED_AT) else blank
                self[own].set_value(np.full((rows, *old.shape[1:]), blank, old.dtype))


def _as_numbers(schema: Schema, X: TableLike) -> Array:
    """A table as the model's x holds it: with text coded, in the data's own units."""
    columns = schema.columns
    levels = [level for own in columns.levels for level in own]
    coded = any(isinstance(level, str) for level in levels) or "time" in "".join(columns.kinds)
    if coded and isinstance(X, np.ndarray) and X.dtype.kind in "iuf":  # as the model holds them
        return read_table(X, allow_nan=True).values
    data = schema.encode(X)
    if data.incomplete is not None:
        raise ValueError("x has missing values. Build the model with missing='keep' to use them.")
    return columns.decode(data.x)


def build_model(
    problem: Problem, transforms: Mapping[str, object] | None = None, name: str | None = None
) -> pm.Model:
    """The PyMC model of a problem that has its pivots.

    Parameters
    ----------
    problem : Problem
    transforms : mapping, optional
        PyMC transforms by variable name. They change the space that a sampler sees, and not the
        model.
    name : str, optional
        With one, even an empty one, the model is a part of any in whose context it is built.

    Returns
    -------
    pymc.Model
        Its free variables are those of `problem.dims`.
    """
    family, data = problem.family, problem.data
    coords = problem.coords | family.schema.observed(data)[2]
    if _has_input_rows(problem):
        coords["column"] = list(family.schema.columns.names)
    model = TableModel(model=None) if name is None else TableModel(name)
    model.add_coords({model.name_for(dim): labels for dim, labels in coords.items()})
    model.schema, model.own_dims = family.schema, frozenset(coords)
    model.serve_parents()
    with model:
        values = {free.name: free.to_pymc() for free, _ in problem.hyperparameters}
        rows = _rows(problem) if _has_input_rows(problem) else None
        theta = [_latent(term, values, problem, rows, transforms or {}) for term in problem.terms]
        if data.offset is not None:
            theta[0] += row_data("offset", data.offset)[:, None] / family.link_unit
        at_rows = family.theta_at_rows(theta, data, pt)
        pm.Deterministic("theta", at_rows, dims=(data.site_dim, *family.theta_coords(data)))
        observed = family.observe(theta, data)
        if data.weights is not None and isinstance(family, Likelihood):  # a loss weighs its own
            terms = pm.logp(observed, observed, warn_rvs=False)
            weights = pm.Data("row_weight", data.weights, dims="obs")
            pm.Potential("row_weighting", ((weights - 1) * terms).sum())
    return model


def _has_input_rows(problem: Problem) -> bool:
    """Whether the model has an x that `set_data` can replace."""
    schema = problem.family.schema
    return schema.conditional and not schema.sequences and problem.data.x.size > 0


def _rows(problem: Problem) -> Rows:
    """The inputs as `pm.Data`."""
    family, data, schema = problem.family, problem.data, problem.family.schema
    x = schema.columns.decode(data.x)
    tensors = [pm.Data("x", np.nan_to_num(x), dims=("obs", "column"))]
    tensors[0].set_value(x)
    if family.has_quadrature:  # whose sites hold y as well
        tensors.append(family.observed_data(data))
    training = [tensor.get_value() for tensor in tensors]
    return Rows(tensors, training, partial(_sites, family), len(problem.sites) // len(data))


def _sites(family: Family, x: Array, y: Array | None = None) -> Array:
    """The family's sites, from the model's data."""
    columns, response = family.schema.columns, family.schema.response
    if x.shape[1] != len(columns.names):
        raise ValueError(f"x has {x.shape[1]} column(s), but {len(columns.names)} are expected.")
    x = (x - columns.centre) / columns.scale
    if y is None or response is None:
        return family.sites(Data(x))
    return family.sites(Data(x, response.encode(np.resize(np.nan_to_num(y), len(x)), len(x))))


def _latent(
    term: Term,
    values: dict[str, Tensor],
    problem: Problem,
    rows: Rows | None,
    transforms: Mapping[str, object],
) -> Tensor:
    """Add a term's variables to the model, and return its θ (sites, width)."""
    latent = term.latent
    sites = len(problem.sites) if rows is None else rows.tensors[0].shape[0] * rows.sites_per_row
    theta = term.bind(values, pt).offset + pt.zeros((1 if latent.shared else sites, latent.width))

    def options(name: str) -> dict[str, object]:
        return {"dims": problem.dims[name] or None, "default_transform": transforms.get(name)}

    if term.intercept:
        theta += _intercept(term, **options(term.intercept_name))
    if term.size:
        weights = pm.Normal(term.weights_name, **options(term.weights_name))
        theta += Varying(term, weights, values, problem.sites).fitted(rows)
    return theta


def _intercept(term: Term, **options: object) -> Tensor:
    """Add a term's intercept to the model, with its normal, conjugate or flat prior."""
    name, latent = term.intercept_name, term.latent
    prior = latent.intercept_mean, latent.intercept_sd
    if not term.flat_intercept and latent.start is None:
        return pm.Normal(name, *prior, **options)
    start = np.zeros([latent.width] * len(latent.coords))
    start += latent.intercept_mean if latent.start is None else latent.start
    # A support point and not an `initval`, which `pm.compute_log_likelihood` refuses.
    options["support_point"] = lambda variable, *_: variable.zeros_like() + start
    if (conjugate := latent.law) is not None:
        return pm.CustomDist(
            name,
            start,
            logp=lambda value, _: conjugate.log_density(pt.atleast_1d(value), pt),
            random=lambda _, rng, size: conjugate.draw(1, rng).reshape(start.shape),
            signature="(j)->(j)" if latent.coords else "()->()",
            **options,
        )
    if term.flat_intercept:
        # Not quite flat: a hinge's slopes can cancel, and nutpie crashes on a gradient of zero.
        return pm.CustomDist(name, start, logp=lambda value, _: -1e-14 * value**2, **options)
    return pm.CustomDist(
        name, *prior, dist=lambda mean, sd, size: pm.Normal.dist(mean, sd, size=size), **options
    )
