"""The interface between a likelihood and the solvers, the PyMC model and the results.

A family declares its latent functions and their sites, which are the kernel inputs at which the
likelihood needs them: usually the rows, and for a density also the nodes of its integral. It then
gives the log likelihood of the latent values, with its gradient and its information matrix.

Those values, `theta`, are a list with one array (..., sites, width) for each latent. The width is
the number of functions that share its kernel, such as one for each class. Leading axes are
posterior draws. `xp` is `numpy`, or `pytensor.tensor` in a PyMC model. What only some families can
do is in `protocols.py`.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Protocol, Self, cast

import numpy as np

from bayes_kfam._util.arrays import Array, Coords, Namespace, Tensor
from bayes_kfam.checks import Check
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Numbers
from bayes_kfam.data.schema import Reader, Reading, RowValues, Schema
from bayes_kfam.data.tables import TableLike
from bayes_kfam.data.weights import expanded
from bayes_kfam.families.curvature import Curvature, Latents
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.kernels.base import Kernel
from bayes_kfam.kernels.inputs import Inputs
from bayes_kfam.kernels.joint import Joint
from bayes_kfam.kernels.priors import describe_settings
from bayes_kfam.kernels.stationary import RBF
from bayes_kfam.storage.registry import StoredByName, attributes, with_attributes

#: The `pm.Data` that holds the observations.
OBSERVED = "y_observed"


class FittedMode(Protocol):
    """What a family may ask of a fit's point estimate, in order to check it."""

    @property
    def data(self) -> Data:
        """The training data."""

    @property
    def theta(self) -> Latents:
        """The latents at the training sites."""

    def theta_at(self, sites: Array) -> Latents:
        """The latents at any other sites."""

    def effective_parameters(self) -> float:
        """The degrees of freedom that the fit uses, or 0 if it formed no Hessian."""

    def evidence_gain(self, rival: "Family") -> float:
        """The log evidence that another family gains over this one, with the same kernel.

        Its further latents must be constants. It is −∞ if the fit has no free hyperparameter.
        """


class Family(StoredByName, ABC):
    """A likelihood or a loss. `schema` and the attributes with an underscore come from data."""

    name: ClassVar[str]
    schema: Schema

    #: Whether it has second derivatives, as Newton's method needs. If not, it is a `MarginFamily`.
    is_smooth: ClassVar[bool] = True
    #: Whether the log likelihood is concave in θ. If not, the family overrides `hessian`.
    is_concave: ClassVar[bool] = True
    #: Whether a Hessian costs many gradients, so that Newton's method should spare it.
    has_costly_hessian: ClassVar[bool] = False
    #: Whether g sums exp θ over the sites of one latent, whose mean then has a closed form.
    sums_exponentials: ClassVar[bool] = False
    #: Whether the sites include the nodes of an integral, and so are not just the rows.
    has_quadrature: ClassVar[bool] = False
    #: Whether the log likelihood is a sum over the sites, so that it has a `RowCurvature`.
    has_independent_sites: ClassVar[bool] = False
    #: Whether E[y] is the exponential of the first latent.
    has_log_link: ClassVar[bool] = False
    #: What the link is, in words, and what θ is multiplied by to give it.
    link_name: ClassVar[str] = "θ"
    link_scale: ClassVar[float] = 1.0
    #: Whether the first latent is the mean of the standardised y, and so has y's units.
    latent_is_mean: ClassVar[bool] = False
    #: Whether y is θ plus a Student t error, with latents θ, log(s² − floor) and 2 log ν.
    has_student_errors: ClassVar[bool] = False
    #: Whether the log likelihood is a sum of parts, of which each has one latent function.
    has_separate_latents: ClassVar[bool] = False

    def __repr__(self) -> str:
        settings = describe_settings(attributes(self) | {"schema": None})
        return f"{type(self).__name__}({', '.join(settings)})"

    @classmethod
    def from_older_state(cls, state: dict[str, Any]) -> dict[str, Any]:
        """The attributes of a family saved in format 1, which had no `schema` of its own."""
        if "_columns" not in state:
            return state
        reader, name = object.__new__(cls).reader, state.pop("_response", "y")
        parts = [state.pop(k) for k in ("_classes", "_shift", "_unit", "_spread") if k in state]
        response = reader.response(name, *parts) if reader.response else None
        columns = state.pop("_columns")
        schema = Schema(cls.name, columns, response, reader.row_arguments, reader.sequences)
        return state | {"schema": schema}

    @property
    @abstractmethod
    def reader(self) -> Reader:
        """The form of the data that the family takes."""

    def learn(self, data: Data, reading: Reading) -> dict[str, object]:
        """The attributes that the likelihood takes from the training data."""
        return {}

    def suited_to(self, data: Data) -> "Family":
        """This family, or a subclass where the training data decides what it can do."""
        return self

    def prepare(self, data: Data) -> Data:
        """The data with whatever the likelihood computes only once, such as T(y)."""
        return data

    @abstractmethod
    def latents(self, data: Data) -> list[LatentFunction]:
        """The latent functions and their default priors, in their order in `theta`."""

    def all_latents(self, data: Data) -> list[LatentFunction]:
        """The latents as the solvers see them, which a mixing of them may add to."""
        return self.latents(data)

    def default_kernel(self) -> Kernel:
        """The kernel where the user gives none, and the default for tables does not apply."""
        return RBF()

    def with_joint_kernel(self, kernel: Joint) -> "tuple[Family, Kernel | None]":
        """The family and the kernel on its sites that together give this kernel on (x, y)."""
        raise ValueError(
            f"The {self.name} family has its own kernel on y. A Joint kernel is for the "
            "categorical family, or for conditional_density if y is a number."
        )

    def surrogate_for_search(self) -> "Family":
        """The family whose evidence chooses the hyperparameters. It has the same latents."""
        return self

    def after_search(self, surrogate: "Family") -> "Family":
        """The family with anything that the search has changed in its surrogate."""
        return self

    @property
    def link_unit(self) -> float:
        """What a unit of the first latent is on the scale of the link, or in the units of y."""
        return cast(Numbers, self.schema.response).unit if self.latent_is_mean else self.link_scale

    def offset(self, data: Data) -> Array | float:
        """What the rows' offsets add to the first latent, with shape (rows, 1)."""
        return 0.0 if data.offset is None else data.offset[:, None] / self.link_unit

    def with_offset(self, theta: Latents, data: Data) -> Latents:
        """The latents at these rows, with their offsets added."""
        return theta if data.offset is None else [theta[0] + self.offset(data), *theta[1:]]

    def is_normal(self, data: Data) -> bool:
        """Whether each y is exactly normal, with the first latent as its mean.

        The second latent then sets its variance.
        """
        return False

    def given_constant_noise(self, theta: Latents, data: Data) -> "Family":
        """The family with anything that it takes from a first fit with constant, normal noise."""
        return self

    @property
    def noise_floor(self) -> float:
        """What Student's errors add to the exponential of the second latent, to give s²."""
        return 0.0

    def with_varying_noise(self, theta: Latents) -> "Family | None":
        """The family for a second latent with a kernel, if that is now a constant log variance.

        `theta` is from a fit with that constant.
        """
        return None

    def with_row_noise(self, data: Data) -> "Family | None":
        """The family with noise of its own in each row, if its variance is otherwise fixed.

        That has the same first latent, and its others are constants.
        """
        return None

    def for_sparse_parts(self) -> Self:
        """The family as it must be once its kernel has a part with a sparse precision."""
        return self

    def for_sampling(self) -> Self:
        """The family with quadrature nodes fine enough to draw from, if it has any."""
        return self

    @property
    def has_free_margin(self) -> bool:
        """Whether the loss has a setting that only the MAP can supply."""
        return False

    @property
    def has_evidence(self) -> bool:
        """Whether its objective and its prior are normalised, so that they define log p(y | X)."""
        return False

    def sites(self, data: Data) -> Array:
        """The kernel inputs at which the likelihood needs the latents."""
        return data.x

    def basis_sites(self, data: Data) -> Array:
        """Where the basis must be accurate."""
        return self.sites(data)

    @property
    def largest_rank(self) -> float:
        """A cap on the default size of the basis."""
        return np.inf

    def kernel_inputs(self, data: Data) -> Inputs:
        """The rows to which the default priors of the kernel are scaled."""
        rows = expanded(data.x, data.site_weights)
        return Inputs.of(rows, self.schema.columns, self.schema.missing == "keep")

    @abstractmethod
    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        """The unweighted log likelihood (..., rows) of each observation, in the data's units."""

    @abstractmethod
    def value_and_gradient(self, theta: Latents, data: Data) -> tuple[float, Latents]:
        """The weighted log likelihood of one draw of θ, and its gradient in the shapes of θ.

        Outside the family's domain the value is not finite.
        """

    @abstractmethod
    def curvature(self, theta: Latents, data: Data) -> Curvature:
        """A positive semidefinite information matrix at one draw of θ: as a rule, Fisher's."""

    def hessian(self, theta: Latents, data: Data) -> Curvature:
        """Minus the log likelihood's second derivative. In natural form it is the `curvature`."""
        return self.curvature(theta, data)

    def unseen_height(self, theta: Latents, data: Data) -> float:
        """How far θ rises above all the values that its normaliser sees; −∞ if it sees all."""
        return -np.inf

    def checks(self, fitted: FittedMode) -> list[Check]:
        """The family's own checks of a fit, which follow those of the solver."""
        return []

    def outside_domain(self, theta: Latents) -> Array | None:
        """Where (..., sites) the latents give no distribution; None if they always do."""
        return None

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        """Add the likelihood or the loss to the current PyMC model, and return its variable."""
        import pymc as pm
        import pytensor.tensor as pt

        # A loss is a Potential on purpose: ArviZ must find no log likelihood to run LOO on.
        return pm.Potential("negative_loss", data.total(self.pointwise(theta, data, pt)))

    def observed_data(self, data: Data) -> Tensor:
        """The response as `pm.Data` of the current PyMC model."""
        _, values, coords = self.schema.observed(data)
        return row_data(OBSERVED, values, *coords)

    @abstractmethod
    def expectation(self, theta: Latents, data: Data) -> Array:
        """E[y | θ], the classes' probabilities, or a density."""

    def mixed(self, theta: list[Tensor], xp: Namespace = np) -> Tensor:
        """The latents side by side, (..., sites, functions), after any mixing of them."""
        return theta[0] if len(theta) == 1 else xp.concatenate(theta, axis=-1)

    def theta_at_rows(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        """θ(x, y) at the observations, on dimensions `theta_coords`."""
        joined = self.mixed(theta, xp)
        return joined if self.theta_coords(data) else joined[..., 0]

    def theta_coords(self, data: Data) -> Coords:
        """The dimensions of `theta_at_rows` after the rows, with their labels."""
        latents = self.latents(data)
        return latents[0].coords if len(latents) == 1 else {"latent": [i.name for i in latents]}


def row_data(name: str, values: Array, *dims: str) -> Tensor:
    """The current PyMC model's `pm.Data` of this name, which is made if need be."""
    import pymc as pm

    model = pm.modelcontext(None)
    if model.name_for(name) in model.named_vars:
        return model[model.name_for(name)]
    return pm.Data(name, values, dims=("obs", *dims))


def train[F: Family](
    family: F, X: TableLike, y: RowValues, reading: Reading, **rows: RowValues
) -> tuple[F, Data]:
    """A copy of the family that has learned from training data, and that data in model units."""
    schema, data = family.reader.learn(family.name, X, y, reading, rows)
    family = with_attributes(family, schema=schema)
    family = cast(F, with_attributes(family, **family.learn(data, reading)).suited_to(data))
    return family, family.prepare(data)


def encoded(family: Family, X: TableLike, y: RowValues = None, **rows: RowValues) -> Data:
    """New data in model units, for a family that `train` returned."""
    return family.prepare(family.schema.encode(X, y, **rows))
