"""Observations in model units."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np

from bayes_kfam._util.arrays import Array, Tensor
from bayes_kfam.data.sequences import Layout
from bayes_kfam.storage.registry import attributes, stored, with_attributes

# None, typed as an array: only rows to predict lack y, and no likelihood is taken of those.
_ABSENT = cast(Array, None)


@stored("data")
@dataclass(frozen=True, eq=False)
class Data:
    """Observations in model units: inputs `x` (rows, columns), and fields with one entry a row.

    A field that does not apply is None.
    """

    x: Array
    y: Array = _ABSENT
    weights: Array | None = None
    exposure: Array | None = None
    trials: Array | None = None
    #: Rows to predict that have no answer, since the fit dropped rows with missing values.
    incomplete: Array | None = None
    #: On the scale of the link, and true where y is only a lower bound.
    offset: Array | None = None
    censored: Array | None = None

    #: The dimension along which θ has its rows.
    site_dim: ClassVar[str] = "obs"

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Array | slice) -> Self:
        """Some of the observations."""
        fields = {name: part[rows] for name, part in attributes(self).items() if part is not None}
        return with_attributes(self, **fields)

    def total(self, terms: Tensor) -> Tensor:
        """The sum of one term for each observation, weighted."""
        return terms.sum() if self.weights is None else (terms * self.weights).sum()

    @property
    def row_values(self) -> list[Array]:
        """What tells the observations apart, as arrays with an entry or a row for each."""
        parts = self.x, self.exposure, self.trials, self.offset, self.censored, self.y
        return [part for part in parts if part is not None]

    @property
    def is_exact(self) -> Array | float:
        """1 where y is not censored, and otherwise 0."""
        return 1.0 if self.censored is None else 1.0 - self.censored

    @property
    def copies(self) -> Array:
        """The rows that each observation counts as, when one of them is left out: at least 1."""
        return np.ones(len(self)) if self.weights is None else self.weights.clip(1)

    @property
    def site_weights(self) -> Array | None:
        """The weight of each row of `x`."""
        return self.weights

    @property
    def informative(self) -> Array:
        """The positions of the observations that have something to leave out in a validation."""
        return np.arange(len(self))

    def weighted(self, values: Array) -> Array:
        """An array with one row for each observation, times their weights."""
        return values if self.weights is None else (values.T * self.weights).T


#: The subclass of `Data` that a family's own `prepare` or schema gives it.
type Prepared = Any


@stored("sequence_data")
@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceData(Data):
    """An observation is a sequence. `x` and `y` hold the positions of all of them, end to end."""

    lengths: Array
    #: Kept by `take`, so that all parts of the data pad to one width.
    longest: int

    site_dim = "site"

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, rows: Array | slice) -> Self:
        part, sites = self.layout.take(rows)
        return replace(
            self,
            x=self.x[sites],
            y=_ABSENT if self.y is None else self.y[sites],
            weights=None if self.weights is None else self.weights[rows],
            lengths=part.lengths,
        )

    @cached_property
    def layout(self) -> Layout:
        """Where each sequence's positions lie in `x` and `y`."""
        return Layout(self.lengths)

    @property
    def row_values(self) -> list[Array]:
        starts = np.cumsum(self.lengths) - self.lengths
        parts = [part for part in (self.x, self.y) if part is not None]
        return [self.lengths, *(np.add.reduceat(part, starts) for part in parts)]

    @property
    def site_weights(self) -> Array | None:
        return None if self.weights is None else self.weights[self.layout.sequence]

    @property
    def informative(self) -> Array:
        return np.unique(self.layout.sequence[self.y >= 0])

    def pair_counts(self, classes: int) -> Array:
        """How often each sequence makes each transition, as (sequences, from × to)."""
        if (self.y < 0).any():
            raise ValueError("The joint kernel needs a label at every position.")
        later = np.flatnonzero(self.layout.position)
        cells = (self.layout.sequence[later] * classes + self.y[later - 1]) * classes + self.y[
            later
        ]
        return np.bincount(cells, minlength=len(self) * classes**2).reshape(len(self), -1)
