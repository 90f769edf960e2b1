"""The draws that chains keep, as arrays. Those pass to and from workers far sooner than objects."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.space import Draw

#: What a chain reports of each draw, with its type.
STATISTICS = {"diverging": bool, "n_steps": int} | dict.fromkeys(
    ("acceptance_rate", "hyper_acceptance_rate", "step_size", "lp"), float
)


class Record(NamedTuple):
    """Each field has the shape (chain, draw, ...). The first three are those of a `Draw`."""

    points: Array
    u: Array
    levels: Array
    #: The constrained hyperparameters.
    values: Array
    weights: Array
    #: Of the moves that led to each draw, as `STATISTICS` names them.
    statistics: Array

    @classmethod
    def of_chain(cls, draws: Iterable[Sequence[Array]]) -> Self:
        """One chain, from the fields of each of its draws."""
        return cls(*(np.array([field]) for field in zip(*draws, strict=True)))

    @classmethod
    def side_by_side(cls, records: Sequence[Self]) -> Self:
        """All the chains of these records."""
        return cls(*map(np.concatenate, zip(*records, strict=True)))

    @classmethod
    def end_to_end(cls, records: Sequence[Self]) -> Self:
        """The same chains, through each of these records in turn."""
        return cls(*(np.concatenate(field, axis=1) for field in zip(*records, strict=True)))

    @property
    def length(self) -> int:
        """The number of draws in each chain."""
        return self.u.shape[1]

    def thinned(self, indices: Array) -> "Record":
        """The draws at these rising indices. Each takes on any divergence before the next one."""
        kept = Record(*(field[:, indices] for field in self))
        kept.statistics[..., 0] = np.maximum.reduceat(self.statistics[..., 0], indices, axis=1)
        return kept

    def later_half(self) -> "Record":
        """Of each chain."""
        return Record(*(field[:, self.length // 2 :] for field in self))

    def pooled(self) -> list[Draw]:
        """The draws of all the chains, one chain after another."""
        chains = zip(self.points, self.u, self.levels, strict=True)
        return [draw for chain in chains for draw in map(Draw, *chain)]
