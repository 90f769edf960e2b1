"""Our Gaussian processes, as parts of a PyMC model of your own."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import xarray as xr

from bayes_kfam._util.arguments import check_count, check_fraction, choose
from bayes_kfam._util.arrays import Array, Tensor
from bayes_kfam._util.memory import require_memory
from bayes_kfam.checks import Check, warn_of_failures
from bayes_kfam.core.additions import sparse_parts
from bayes_kfam.core.assembly import default_sigma
from bayes_kfam.core.budget import CHEAP_RANK, SAMPLED
from bayes_kfam.core.terms import Term
from bayes_kfam.data.schema import Reader, Reading, Schema
from bayes_kfam.data.tables import TableLike
from bayes_kfam.families import latent
from bayes_kfam.kernels import RBF, Kernel
from bayes_kfam.kernels.base import leaves_of, resolved
from bayes_kfam.kernels.groups import group_columns, groups_in, memberships, with_amplitudes
from bayes_kfam.kernels.inputs import Inputs
from bayes_kfam.kernels.priors import FromPyMC, Hyper, check_hyper, is_prior, is_symbolic

if TYPE_CHECKING:
    import pymc as pm

    from bayes_kfam.core.pymc_ops import Varying

__all__ = ["Latent"]

type Dims = str | tuple[str] | list[str] | None

#: The kernels that the basis serves on average: the length scales' prior quantile, that of the
#: other hyperparameters, and a weight. More weight on short length scales takes more features.
_SERVED = [(0.5, 0.5, 0.4), (0.2, 0.5, 0.2), (0.025, 0.5, 0.1), (0.9, 0.5, 0.2)]
_OTHER_SHAPES = [(0.5, level, 0.05) for level in (0.01, 0.15, 0.85, 0.99)]


class Latent:
    """f ~ GP(0, σ² k) on a low-rank basis, with the habits of `pymc.gp.Latent`.

    Each hyperparameter is a number, a PreliZ distribution, a PyMC variable, or None for a prior
    scaled to the data. The inputs are used as they are given, and are not standardised.

    Parameters
    ----------
    kernel : Kernel, optional
        By default an RBF kernel.
    sigma : float, PreliZ distribution, PyMC variable or None
        The prior scale of f. Left out, it has a log-normal prior with median 1.
    tolerance : float
        The share of the variance, averaged over the prior, that the basis may leave out at a row.
    max_rank : int, optional
        The number of features, where length scales are free and the rows need that many. By default
        as many as the prior needs, from 64 to 500, and one more for each group of a `Group`. Where
        that would be too few, a summand gets a sparse precision instead, unless this is set.

    Examples
    --------
    >>> import pymc as pm
    >>> x = np.linspace(0, 1, 20)
    >>> with pm.Model() as model:
    ...     f = Latent().prior("f", x)
    ...     y = pm.Poisson("y", pm.math.exp(f), observed=np.arange(20) // 5)
    >>> [variable.name for variable in model.free_RVs]
    ['f_lengthscale', 'f_sigma', 'f_weights']
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        sigma: Hyper | Tensor = None,
        tolerance: float = 1e-6,
        max_rank: int | None = None,
    ) -> None:
        if not isinstance(kernel, Kernel | None):
            raise ValueError(f"kernel must be an object such as bk.kernels.RBF(), not {kernel!r}.")
        check_hyper(sigma, "sigma")
        self.kernel, self.sigma = kernel or RBF(), sigma
        self.tolerance = check_fraction(tolerance, "tolerance")
        self.max_rank = None if max_rank is None else check_count(max_rank, "max_rank")
        self._given: tuple[pm.Model, Schema, Varying] | None = None

    def prior(
        self, name: str, X: TableLike | Tensor, *, dims: Dims = None, missing: str = "error"
    ) -> Tensor:
        """Add f at the rows of `X` to the current PyMC model.

        It also adds `{name}_weights` and, for each hyperparameter that has a prior but is no PyMC
        variable yet, a variable such as `{name}_lengthscale`.

        Parameters
        ----------
        name : str
        X : table, array or `pm.Data`, (rows, columns)
            A table may hold text.
        dims : str, optional
            The name of the rows' dimension, which is added to the model if it is new.
        missing : {"error", "keep"}
            As for `KernelModel.fit`.

        Returns
        -------
        TensorVariable, (rows,)
            A `pm.Deterministic` of that name.
        """
        import pymc as pm

        from bayes_kfam.core.pymc_ops import Rows, Varying

        model, table = pm.modelcontext(None), _current(X)
        choose(missing, ("error", "keep"), "missing")
        reading = Reading(False, missing, partial(group_columns, leaves_of(self.kernel)))
        schema, data = Reader(None).learn("gp", table, None, reading, {})
        term = self._term(Inputs.of(data.x, schema.columns, missing == "keep"))
        values = {}
        for free in term.hyperparameters:
            own = replace(free, name=f"{name}_{free.name}")
            if own.labels and not isinstance(own.prior, FromPyMC):
                model.add_coord(own.dims[0], list(own.labels))
            values[free.name] = own.to_pymc()
        varying = Varying(term, pm.Normal(f"{name}_weights", shape=term.size), values, data.x)
        self._given = model, schema, varying
        rows = Rows([X], [np.asarray(table)], partial(_sites, schema)) if is_symbolic(X) else None
        return _named(name, varying.fitted(rows)[:, 0], dims, len(data))

    def conditional(self, name: str, Xnew: TableLike | Tensor, *, dims: Dims = None) -> Tensor:
        """Add f at new rows, given the latest `prior`, for `pm.sample_posterior_predictive`.

        It includes the variance that the basis leaves out, through the variable `{name}_normals`.

        Parameters
        ----------
        name : str
        Xnew : table, array or `pm.Data`, (rows, columns)
            With the columns that `prior` was given.
        dims : str, optional
            The name of the new rows' dimension.

        Returns
        -------
        TensorVariable, (rows,)
            A `pm.Deterministic` of that name.
        """
        import pymc as pm

        from bayes_kfam.core.pymc_ops import JOINT_RANK, Rows

        _, schema, varying = self._prior()
        sites = _sites(schema, _current(Xnew))
        rows = Rows([sites], [], np.asarray)
        if is_symbolic(Xnew):
            rows = Rows([Xnew], [], partial(_sites, schema))
        normals = pm.Normal(f"{name}_normals", shape=JOINT_RANK + len(sites))
        f = varying.at(rows, np.empty((0, 1)), normals[:, None])
        return _named(name, f[:, 0], dims, len(sites))

    def check(self, idata: xr.DataTree) -> Check:
        """Check that the basis is fine enough for the length scales drawn, and warn if not.

        `bk.sample` does this itself, so it is for draws from another sampler.

        Parameters
        ----------
        idata : xarray.DataTree
            With a posterior of the model that `prior` was called in.

        Returns
        -------
        Check
        """
        from bayes_kfam.inference.pymc_sampling import basis_checks

        model, _, varying = self._prior()
        check = basis_checks(model, idata["posterior"].to_dataset()).get(varying.weights.name)
        if check is None:
            raise ValueError("The posterior lacks this Gaussian process's hyperparameters.")
        warn_of_failures([check])
        return check

    def _prior(self) -> tuple["pm.Model", Schema, "Varying"]:
        if self._given is None:
            raise ValueError("Call `prior` first.")
        return self._given

    def _term(self, inputs: Inputs) -> Term:
        """The term with its defaults filled in, and a basis that serves its whole prior."""
        own, x, sigma = latent.LatentFunction(), inputs.x, FromPyMC.of(self.sigma, "sigma")
        free_scale = sigma is None or is_prior(sigma)
        kernel = resolved(with_amplitudes(self.kernel) if free_scale else self.kernel, inputs)
        sigma = default_sigma(own, kernel, x) if sigma is None else sigma
        term = Term(own, "", kernel, sigma, False, inputs.names, x[:0])
        if not self.max_rank:
            short = term.at(_quantiles(term, 0.2, 0.5)).kernel
            term = replace(term, sparse=sparse_parts(term, x, short))
        dense = groups_in(term.low_rank(kernel)) if term.low_rank_summands else []
        groups = sum(int(memberships(group, x).max()) + 1 for group in dense)
        rank = min(self.max_rank or SAMPLED.rank + groups, len(x))
        require_memory(4 * rank * len(x), f"A basis of rank {rank:,}", "Lower `max_rank`.")
        shaped = any(attribute != "lengthscale" for _, attribute, _ in term.kernel_slots)
        served = _SERVED + _OTHER_SHAPES * shaped
        bound = [term.at(_quantiles(term, short, other)) for short, other, _ in served]
        shares = np.array(served)[:, 2]
        term = term.with_pivots(bound, x, self.tolerance, rank, shares)
        if term.sparse:
            return term
        # Features that are cheap, or were asked for, go to length scales that the prior doubts.
        wanted, shorter = min(self.max_rank or CHEAP_RANK, rank), _quantiles(term, 0.025, 0.5)
        for _ in range(6):
            if term.rank >= wanted or not term.is_lengthscale.any():
                break
            shorter = np.where(term.is_lengthscale, shorter / 2, shorter)
            bound, shares = [*bound, term.at(shorter)], np.append(shares, shares[-1] / 4)
            term = term.with_pivots(bound, x, self.tolerance, wanted, shares)
        return term


def _quantiles(term: Term, of_lengthscales: float, of_others: float) -> Array:
    """The hyperparameters at these prior quantiles. σ, which no basis depends on, is at 0.5."""
    levels = {
        free.name: of_lengthscales if attribute == "lengthscale" else of_others
        for _, attribute, free in term.kernel_slots
    }
    parts = [free.quantile(levels.get(free.name, 0.5)) for free in term.hyperparameters]
    return np.concatenate([np.empty(0), *parts])


def _current(X: TableLike | Tensor) -> TableLike:
    """The table itself, or the value that a symbolic one has now."""
    if not is_symbolic(X):
        return X
    from pymc.pytensorf import rvs_in_graph

    if rvs_in_graph(X):
        raise ValueError(
            "X must be data, since the basis is built on it. It holds random variables."
        )
    return cast(Tensor, X).eval(mode="FAST_COMPILE")


def _sites(schema: Schema, X: TableLike) -> Array:
    return schema.encode(X).x


def _named(name: str, f: Tensor, dims: Dims, rows: int) -> Tensor:
    """f as a variable of the current model, on a dimension of the right length."""
    import pymc as pm

    dim, model = dims if isinstance(dims, str | None) else dims[0], pm.modelcontext(None)
    if dim is not None and dim not in model.dim_lengths:
        model.add_coord(dim, length=rows)
    if dim is not None and (size := model.dim_lengths[dim].eval(mode="FAST_COMPILE")) != rows:
        raise ValueError(f"The dimension {dim!r} has length {size}, but there are {rows} rows.")
    return pm.Deterministic(name, f, dims=dims)
