"""Gibbs sampling and simulated annealing (Geman and Geman 1984), for too many labels to enumerate.

Given the others, a spin is +1 with the log odds 2β f, where f = hᵢ + Σⱼ Jᵢⱼ sⱼ is its local field
and β the inverse temperature. The graph is coloured, and the spins of one colour are updated
together. Labels that go together have two modes, between which single spins never pass, so each
sweep also tries to reverse every such cluster whole, by Metropolis's rule. Shapes are as in
`enumeration`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import warn
from bayes_kfam.families.markov_field.enumeration import coupled_score

#: β in each sweep of the warm-up. A slower rise would end in a wrong mode less often, and cost
#: more.
_WARM_UP = np.minimum(np.linspace(0.1, 1.9, 40), 1)
#: β in each sweep of the annealing, which ends greedily. A slower rise would find the mode more
#: often, and cost more.
_COOLING = np.append(np.geomspace(0.3, 10, 60), np.full(10, 1e6))
#: The sweeps that are averaged, and the runs of annealing. More lessen the error, and cost more.
_SWEEPS, _RESTARTS = 60, 8
#: The share of spins that may still remember their start. A smaller one would warn of milder cases.
_STUCK_SHARE = 0.1
#: The clusters that a sweep tries to reverse. Each costs about as much as a sweep of its spins.
_MOST_CLUSTERS = 30


def colours(edges: Array, size: int) -> list[Array]:
    """A greedy colouring of the graph, as groups of labels with no edge inside a group."""
    colour = np.full(size, -1)
    for label in range(size):
        taken = colour[edges[(edges == label).any(axis=1)]]
        colour[label] = np.setdiff1d(np.arange(size), taken)[0]
    return [np.flatnonzero(colour == each) for each in range(colour.max() + 1)]


@dataclass(frozen=True, eq=False)
class Gibbs:
    """A sampler for fields (draws, rows, m) and couplings (draws, m, m), given their `colours`.

    Except in `draw`, all rows share their random numbers, so that no row's result depends on which
    others are in its batch.
    """

    fields: Array
    couplings: Array
    groups: list[Array]

    def means(self, chains: int, stream: int) -> Array:
        """E[s] (draws, rows, m), Rao–Blackwellised as the mean of tanh f. `stream` is the seed."""
        rng = np.random.RandomState(stream)  # whose numbers NumPy promises never to change
        total = np.zeros((len(self.fields), chains, *self.fields.shape[1:]), np.float32)
        spins = total.copy()
        for _ in self._sweeps(spins, _WARM_UP, rng, 1):
            pass
        for group, local in self._sweeps(spins, np.ones(_SWEEPS), rng, 1):
            total[..., group] += np.tanh(local)
        return (total.mean(axis=1, dtype=float) / _SWEEPS).clip(-1 + 1e-7, 1 - 1e-7)

    def draw(self, rng: np.random.Generator) -> Array:
        """Random spins (draws, rows, m), each the end of a chain of its own."""
        spins = np.zeros_like(self.fields[:, None], np.float32)
        for _ in self._sweeps(spins, np.append(_WARM_UP, np.ones(_SWEEPS)), rng, spins.shape[2]):
            pass
        return spins[:, 0]

    def mode(self) -> Array:
        """The best spins (draws, rows, m) that several runs of simulated annealing find."""
        spins = np.zeros((len(self.fields), _RESTARTS, *self.fields.shape[1:]), np.float32)
        for _ in self._sweeps(spins, _COOLING, np.random.RandomState(0), 1):
            pass
        scores = np.vecdot(spins, self.fields[:, None])
        best = (scores + coupled_score(spins, self.couplings[:, None])).argmax(axis=1)
        return np.take_along_axis(spins, best[:, None, :, None], axis=1)[:, 0]

    def warn_if_stuck(self) -> None:
        """Warn unless coupled chains from all +1 and all −1 meet, as they do if they mix."""
        ends = np.ones((2, len(self.fields), 4, *self.fields.shape[1:]), np.float32)
        ends[1] = -1
        for spins in ends:
            for _ in self._sweeps(spins, np.ones(_SWEEPS), np.random.RandomState(0), 1):
                pass
        if np.mean(ends[0] != ends[1]) > _STUCK_SHARE:
            warn(
                "The couplings are so strong that Gibbs sampling has not converged: its chains "
                "remember their start. The probabilities and draws of the labels are rough."
            )

    def _sweeps(
        self,
        spins: Array,
        inverse_temperatures: Array,
        rng: np.random.RandomState | np.random.Generator,
        rows: int,
    ) -> Iterator[tuple[Array, Array]]:
        """Update `spins` (draws, chains, rows, m) in place, with one sweep for each β.

        It yields each group with its local fields. `rows` is 1 if the rows share their noise.
        """
        flat = spins.reshape(len(spins), -1, spins.shape[-1])
        parts = [
            (group, self.fields[:, None, :, group], self.couplings[..., group])
            for group in self.groups
        ]
        parts = [(group, h.astype(np.float32), J.astype(np.float32)) for group, h, J in parts]
        for beta in inverse_temperatures:
            for group, fields, couplings in parts:
                local = (flat @ couplings).reshape(*spins.shape[:3], -1) + fields
                noise = rng.logistic(0, 0.5 / beta, (*spins.shape[:2], rows, len(group)))
                spins[..., group] = np.sign(local + noise.astype(np.float32))
                yield group, local
            for cluster in self._clusters:
                outside = np.delete(flat, cluster, axis=-1) @ np.delete(
                    self.couplings[..., cluster], cluster, axis=1
                )
                local = outside.reshape(*spins.shape[:3], -1) + self.fields[:, None, :, cluster]
                loss = 2 * beta * np.vecdot(spins[..., cluster], local)
                reverse = loss < rng.exponential(size=(*spins.shape[:2], rows))
                spins[..., cluster] *= np.where(reverse, -1, 1)[..., None]

    @cached_property
    def _clusters(self) -> list[Array]:
        """The tightest groups of labels, by average linkage, whose couplings give them two modes.

        In mean-field theory, that is where the couplings' largest eigenvalue exceeds 1.
        """
        couplings, found = self.couplings.mean(axis=0), []
        distances = squareform(np.abs(couplings).max() - np.abs(couplings), checks=False)
        members = [np.array([label]) for label in range(len(couplings))]
        for left, right in linkage(distances, "average")[:, :2].astype(int):
            members.append(own := np.append(members[left], members[right]))
            strengths, shapes = np.linalg.eigh(couplings[np.ix_(own, own)])
            # Every member must take part in that mode.
            if strengths[-1] > 1 and np.abs(shapes[:, -1]).min() > 0.3 / np.sqrt(len(own)):
                found.append(own)
        return found[-_MOST_CLUSTERS:]
