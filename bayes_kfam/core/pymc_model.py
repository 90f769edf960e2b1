"""The PyMC model of a problem, which every solver is tested against. Importing this is slow."""

from collections.abc import Mapping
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
from bayes_kfam.families.base import OBSERVED, Family
from bayes_kfam.families.integrated import IntegratedFamily
from bayes_kfam.families.protocols import Likelihood


class TableModel(pm.Model):
    """Its `set_data` reads a new x as a fit's predictions do: by column name, text included."""

    schema: Schema

    def set_data(self, name: str, values: TableLike, coords: Coords | None = None) -> None:
        is_x = name == self.name_for("x")
        given: Tensor = _as_numbers(self.schema, values) if is_x else values
        rows = len(np.atleast_1d(given))
        if self.named_vars_to_dims.get(name, ())[:1] == ("obs",):
            resized = rows != len(self.coords["obs"])
            coords = ({"obs": np.arange(rows)} if resized else {}) | (coords or {})
        if not is_x:
            super().set_data(name, given, coords)
            return
        super().set_data(name, np.nan_to_num(given), coords)
        self[name].set_value(given)  # PyMC would take a missing value for one to impute
        for own in map(self.name_for, (OBSERVED, "row_weight")):
            if own in self.named_vars and len(old := self[own].get_value()) != rows:
                # No value that could be taken for an observation.
                blank = -1 if old.dtype.kind == "i" else np.nan
                self[own].set_value(np.full((rows, *old.shape[1:]), blank, old.dtype))


def _as_numbers(schema: Schema, X: TableLike) -> Array:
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
    """`transforms`, by variable name, change the space that a sampler sees and not the model.

    With a `name`, even an empty one, it is a part of any model in whose context it is built.
    """
    family, data = problem.family, problem.data
    coords = problem.coords | family.schema.observed(data)[2]
    model = TableModel(coords=coords, model=None) if name is None else TableModel(name, coords)
    model.schema = family.schema
    with model:
        values = {free.name: free.to_pymc() for free, _ in problem.hyperparameters}
        rows = _rows(problem, model)
        theta = [_latent(term, values, problem, rows, transforms or {}) for term in problem.terms]
        at_rows = family.theta_at_rows(theta, data, pt)
        pm.Deterministic("theta", at_rows, dims=(data.site_dim, *family.theta_coords(data)))
        observed = family.observe(theta, data)
        if data.weights is not None and isinstance(family, Likelihood):  # a loss weighs its own
            terms = pm.logp(observed, observed, warn_rvs=False)
            weights = pm.Data("row_weight", data.weights, dims="obs")
            pm.Potential("row_weighting", ((weights - 1) * terms).sum())
    return model


def _rows(problem: Problem, model: pm.Model) -> Rows | None:
    """The inputs as `pm.Data`, if the family conditions on rows."""
    family, data, schema = problem.family, problem.data, problem.family.schema
    if not schema.conditional or schema.sequences or not data.x.size:
        return None
    model.add_coord("column", list(schema.columns.names))
    x = schema.columns.decode(data.x)
    tensors = [pm.Data("x", np.nan_to_num(x), dims=("obs", "column"))]
    tensors[0].set_value(x)
    if isinstance(family, IntegratedFamily):  # whose sites hold y as well
        tensors.append(family.observed_data(data))
    training = [tensor.get_value() for tensor in tensors]
    return Rows(tensors, training, partial(_sites, family), len(problem.sites) // len(data))


def _sites(family: Family, x: Array, y: Array | None = None) -> Array:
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
    latent = term.latent
    sites = len(problem.sites) if rows is None else rows.tensors[0].shape[0] * rows.sites_per_row
    theta = term.bind(values, pt).offset + pt.zeros((1 if latent.shared else sites, latent.width))

    def options(name: str) -> dict[str, object]:
        return {"dims": problem.dims[name] or None, "default_transform": transforms.get(name)}

    if term.intercept:
        theta += _intercept(term, **options(term.intercept_name))
    if term.rank:
        weights = pm.Normal(term.weights_name, **options(term.weights_name))
        theta += Varying(term, weights, values, problem.sites).fitted(rows)
    return theta


def _intercept(term: Term, **options: object) -> Tensor:
    name, latent = term.intercept_name, term.latent
    prior = latent.intercept_mean, latent.intercept_sd
    if not term.flat_intercept and latent.start is None:
        return pm.Normal(name, *prior, **options)
    start = np.zeros([latent.width] * len(latent.coords))
    start += latent.intercept_mean if latent.start is None else latent.start
    # A support point and not an `initval`, which `pm.compute_log_likelihood` refuses.
    options["support_point"] = lambda variable, *_: variable.zeros_like() + start
    if (law := latent.law) is not None:
        return pm.CustomDist(
            name,
            start,
            logp=lambda value, _: law.log_density(pt.atleast_1d(value), pt),
            random=lambda _, rng, size: law.draw(1, rng).reshape(start.shape),
            signature="(j)->(j)" if latent.coords else "()->()",
            **options,
        )
    if term.flat_intercept:
        # Not quite flat: a hinge's slopes can cancel, and nutpie crashes on a gradient of zero.
        return pm.CustomDist(name, start, logp=lambda value, _: -1e-14 * value**2, **options)
    return pm.CustomDist(
        name, *prior, dist=lambda mean, sd, size: pm.Normal.dist(mean, sd, size=size), **options
    )
