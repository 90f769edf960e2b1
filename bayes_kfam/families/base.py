"""What the solvers, the PyMC model and the results ask of a family.

A family turns users' data into `Data`, declares its `Latent` functions and the sites at which they
are needed, and gives the log likelihood of their values there. Those values, `theta`, are a list
with one array (..., sites, width) for each latent; leading axes are posterior draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.checks import Check
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.tables import Table, check_same_order, read_positive, read_table
from bayes_kfam.families.curvature import Curvature, Latents
from bayes_kfam.kernels import RBF, Kernel
from bayes_kfam.kernels.base import Inputs
from bayes_kfam.kernels.basis import Basis
from bayes_kfam.kernels.joint import JointKernel
from bayes_kfam.kernels.priors import Hyper, LogNormal, describe, is_prior
from bayes_kfam.storage.registry import StoredByName, attributes, stored, with_attributes

if TYPE_CHECKING:
    from bayes_kfam.results.fit import Fit

type Coords = dict[str, Any]


@stored("data")
@dataclass(frozen=True, eq=False)
class Data:
    """Observations in model units. Every field has one entry for each, or is None."""

    x: Array
    y: Any = None
    weights: Any = None
    exposure: Any = None

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Array | slice) -> Self:
        fields = {name: part[rows] for name, part in attributes(self).items() if part is not None}
        return with_attributes(self, **fields)

    def total(self, terms: Tensor) -> Tensor:
        """The sum of one term for each observation, weighted."""
        return terms.sum() if self.weights is None else (terms * self.weights).sum()

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else (values.T * self.weights).T


@stored("latent")
@dataclass(frozen=True, eq=False)
class Latent:
    """θ(x) = centre + 2 log(level) + intercept + σ φ(x) · w, once for each label in `coords`.

    Attributes
    ----------
    coords
        At most one dimension, such as the classes. Its functions share a kernel and σ.
    sigma
        The default for σ, for a kernel with k(x, x) = 1. None if the latent has no kernel.
    intercept_sd
        Zero for no intercept, infinite for a flat prior.
    level
        The name and the value or prior of a scale, such as a noise level.
    shared
        A plain parameter vector with a single site. It is its intercept, which is always kept.
    start
        Where PyMC's samplers begin the intercept, if a jitter about its mean could leave the
        family's domain.
    """

    name: str = "theta"
    coords: Coords = field(default_factory=dict)
    centre: Any = 0.0
    sigma: Hyper = field(default_factory=lambda: LogNormal(0.0, 1.0))
    intercept_mean: Any = 0.0
    intercept_sd: float = 2.0
    level: tuple[str, Hyper] | None = None
    shared: bool = False
    start: Any = None

    @property
    def width(self) -> int:
        return int(np.prod([len(labels) for labels in self.coords.values()]))


class Family(StoredByName, ABC):
    """A likelihood for latent functions. Attributes with an underscore are learned from data."""

    name: ClassVar[str]
    #: Whether there is a response y.
    conditional: ClassVar[bool] = True
    #: Whether the likelihood is a probability, so that evidence and LOO have a meaning.
    normalised: ClassVar[bool] = True
    #: Whether `curvature` is the exact Hessian. If not, `hessian` is.
    natural: ClassVar[bool] = True
    #: Whether g sums exp θ over the sites of a single latent. See `convexity_offset`.
    exponentiates: ClassVar[bool] = False
    #: Whether the prior is proper and normalised, so that `log_evidence` has a meaning.
    has_evidence: ClassVar[bool] = True
    #: The dimension along which θ has its rows. For sequences it is not the observations.
    theta_dim: ClassVar[str] = "obs"
    #: The per-row arguments that `fit` and the predictions accept.
    row_arguments: ClassVar[tuple[str, ...]] = ("weights",)

    _columns: Columns
    _response: str = "y"

    def __repr__(self) -> str:
        settings = [
            f"{name}={describe(value) if is_prior(value) else repr(value)}"
            for name, value in attributes(self).items()
            if value is not None and not name.startswith("_")
        ]
        return f"{type(self).__name__}({', '.join(settings)})"

    @property
    def has_free_margin(self) -> bool:
        """Whether the loss has a setting that only the MAP can supply."""
        return False

    # From users' data to the model

    def learn(self, X: Any, y: Any, *, standardize: bool) -> Self:
        """A copy that knows the training data's columns, scales and classes."""
        table = read_table(X, min_rows=2)
        self.check_response(y)
        name = getattr(y, "name", None)
        family = with_attributes(
            self,
            _columns=self.learn_columns(table, standardize),
            _response="y" if name is None else str(name),
        )
        return with_attributes(family, **family.learn_more(table, y, standardize))

    def learn_columns(self, table: Table, standardize: bool) -> Columns:
        return Columns.learn(table, standardize=standardize, detector=not self.conditional)

    def learn_more(self, table: Table, y: Any, standardize: bool) -> dict[str, Any]:
        return {}

    def check_response(self, y: Any) -> None:
        if self.conditional and y is None:
            raise ValueError(f"The {self.name} family needs a response y.")
        if not self.conditional and y is not None:
            raise ValueError(f"The {self.name} family models X alone, and takes no y.")

    def encode(self, X: Any, y: Any = None, **rows: Any) -> Data:
        table = read_table(X)
        given = {name: value for name, value in rows.items() if value is not None}
        for name, value in ({"y": y} | given).items():
            check_same_order(X, value, name)
        self.check_row_arguments(given)
        return Data(
            self._columns.encode(table),
            None if y is None else self.encode_response(y, len(table)),
            **{name: read_positive(value, name, len(table)) for name, value in given.items()},
        )

    def check_row_arguments(self, given: dict[str, Any]) -> None:
        for name, value in given.items():
            if value is not None and name not in self.row_arguments:
                raise ValueError(f"The {self.name} family takes no {name}.")

    def encode_response(self, y: Any, rows: int) -> Array:
        raise NotImplementedError

    @abstractmethod
    def latents(self, data: Data) -> list[Latent]: ...

    def sites(self, data: Data) -> Array:
        """The kernel inputs at which the likelihood needs the latents."""
        return data.x

    def basis_sites(self, data: Data) -> Array:
        """The sites at which the basis must be accurate."""
        return self.sites(data)

    @property
    def largest_rank(self) -> float:
        """A cap on the default size of the basis."""
        return np.inf

    def kernel_inputs(self, data: Data) -> Inputs:
        return Inputs(data.x, self._columns.names, self._columns.scale)

    def default_kernel(self) -> Kernel:
        return RBF()

    # The likelihood

    @abstractmethod
    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        """The unweighted log likelihood of each observation, in the data's units."""

    @abstractmethod
    def value_and_gradient(self, theta: Latents, data: Data) -> tuple[float, Latents]:
        """The whole log likelihood and its gradient. Outside the domain the value is not finite."""

    @abstractmethod
    def curvature(self, theta: Latents, data: Data) -> Curvature:
        """The Fisher information, which is never indefinite."""

    def hessian(self, theta: Latents, data: Data) -> Curvature:
        """Minus the log likelihood's second derivative."""
        return self.curvature(theta, data)

    def convexity_offset(self, theta: Latents, spread: Array, data: Data) -> Array:
        """v / 2 at each site, where θ + spread · ε has variance v: E exp θ is exp(θ + v / 2)."""
        return np.einsum("ij,ij->i", spread, spread)[:, None] / 2

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        """Add the observed variable to the current PyMC model, and return it."""
        import pymc as pm
        import pytensor.tensor as pt

        name, value, coords = self.observed(data)
        # The observations reach `pointwise` through `data`, since the sites depend on them.
        shapes = ",".join(f"(s{i},j{i})" for i in range(len(theta)))

        def own(parameters: Any) -> list[Any]:
            return [part[(0,) * (part.ndim - 2)] for part in parameters[:-1]]

        def logp(_: Tensor, *parameters: Tensor) -> Tensor:
            terms = self.pointwise(own(parameters), data, pt)
            return pt.where(pt.isnan(terms), -np.inf, terms)

        def random(*parameters: Array, rng: np.random.Generator, size: Any) -> Array:
            return self.replicate(own(parameters), data, rng)

        return pm.CustomDist(
            name,
            *theta,
            np.zeros(value.shape[1:]),  # tells PyMC the shape of one observation
            logp=logp,
            random=random,
            signature=f"{shapes},(d)->(d)" if coords else f"{shapes},()->()",
            observed=value,
            dims=("obs", *coords),
        )

    def observed(self, data: Data) -> tuple[str, Array, Coords]:
        """The observed variable's name, its values, and its dimensions after "obs"."""
        if self.conditional:
            return "y", data.y, {}
        return "x", self._columns.decode(data.x), {"column": list(self._columns.names)}

    def constants(self, data: Data) -> dict[str, Array]:
        """What the model conditions on, by name, with one entry or row for each observation."""
        inputs = self._columns.decode(data.x) if self.conditional else None
        given = {"x": inputs, "row_weight": data.weights, "exposure": data.exposure}
        return {name: values for name, values in given.items() if values is not None}

    # Predictions

    def result_type(self) -> "type[Fit]":
        from bayes_kfam.results.fit import Fit

        return Fit

    def theta_at_rows(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        """What users see as θ: the latents at the observations, on dimensions `theta_coords`."""
        joined = xp.concatenate(theta, axis=-1)[..., : len(data), :]
        return joined if self.theta_coords(data) else joined[..., 0]

    def theta_coords(self, data: Data) -> Coords:
        latents = self.latents(data)
        return latents[0].coords if len(latents) == 1 else {"latent": [i.name for i in latents]}

    @abstractmethod
    def expectation(self, theta: Latents, data: Data) -> Array:
        """What `predict` returns, on dimensions `expectation_coords`."""

    def expectation_coords(self) -> Coords:
        return {}

    @abstractmethod
    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        """A draw of the observed variable for each draw of θ."""

    def log_probability(self, theta: Latents, data: Data) -> Array:
        """What `log_density` averages. It differs from `pointwise` only for a loss."""
        return self.pointwise(theta, data)

    def refined(self, variant: int = 1) -> Self:
        """A copy with a finer, different set of quadrature nodes, if the family has any."""
        return self

    def residual_pattern(self, sites: Array, basis: Basis) -> Array:
        """Rows A such that A ε, for a standard normal ε, stands in for what the basis leaves out.

        Unit rows give each site the right variance, whichever other sites are asked for.
        """
        return np.ones((len(sites), 1))

    def outside_domain(self, theta: Latents) -> Array | None:
        """Where (..., sites) the latents give no distribution; None if they always do."""
        return None

    def joint_kernel_type(self) -> type[JointKernel]:
        return JointKernel

    def joint_features(self, data: Data) -> tuple[Array, list[Array]]:
        """Kernel inputs and, for each latent, T(y) such that θ(x, y) = Σ T(y) · θ(x)."""
        if self.conditional:
            raise ValueError(
                f"The {self.name} family is not in natural form: it has no joint kernel."
            )
        return self.sites(data)[: len(data)], [np.ones((len(data), 1))]

    def checks(self, theta_at: Callable[[Array], Latents], data: Data) -> list[Check]:
        """Checks of the family's own approximations, given the point estimate as a function."""
        return []
