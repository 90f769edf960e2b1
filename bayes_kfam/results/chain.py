"""The fit of a chain: marginals, best paths and sampled paths."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arguments import read_seed
from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam.data.observations import Prepared, SequenceData
from bayes_kfam.data.schema import RowValues
from bayes_kfam.data.tables import TableLike
from bayes_kfam.families.base import encoded
from bayes_kfam.families.chain import Chain
from bayes_kfam.families.chain.recursions import viterbi
from bayes_kfam.plots.structure import plot_marginals, plot_transitions
from bayes_kfam.results.draws import RowFunction
from bayes_kfam.results.fit import Fit
from bayes_kfam.results.grids import PLOTTED_DRAWS
from bayes_kfam.results.page import Page
from bayes_kfam.results.solution import Solution
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_PLOTTED_POSITIONS, _PLOTTED_SEQUENCES = 80, 8


@stored("chain_fit")
class ChainFit(Fit[Chain]):
    """A `Fit` of the chain family. `X` is always a list with one array for each sequence.

    Results for each position lie along "site", whose index has the levels "obs" (the sequence) and
    "position": `.sel(obs=3)` picks a sequence. `log_density` and LOO have one term a sequence.
    """

    @property
    def classes_(self) -> Array:
        """The labels, sorted as along the "class" dimension. `idata` holds positions in this."""
        return self._family.schema.classes

    @property
    def transitions(self) -> xr.DataArray:
        """The log potential of each pair of labels, on (from, to), for each draw."""
        links = self._solution.draws().over_rows(
            lambda theta, _: self._family.potentials(theta)[1],
            self._problem.data.take(slice(1)),
            self._family,
        )
        coords = {"from": self.classes_, "to": self.classes_}
        return self._solution.with_draw_dims(links, coords, rows=()).rename("transitions")

    def theta(self, X: TableLike, *, joint: bool = True) -> xr.DataArray:
        """The node potentials θ(xₜ, class) at each position.

        Parameters
        ----------
        X : list of arrays
            One (positions, columns) for each sequence.
        joint : bool
            As in `Fit.theta`.

        Returns
        -------
        xarray.DataArray
            On (chain, draw, site, class).
        """
        family = self._family
        return self._at_sites("theta", family.theta_at_rows, self._encode(X), joint)

    def predict(
        self,
        X: TableLike,
        *,
        exposure: RowValues = None,
        trials: RowValues = None,
        offset: RowValues = None,
        average: bool = False,
        joint: bool = True,
    ) -> xr.DataArray:
        """The marginal probability p(yₜ | whole sequence) of each label at each position.

        Parameters
        ----------
        X : list of arrays
            One (positions, columns) for each sequence.
        exposure, trials, offset, average, joint
            As in `Fit.predict`.

        Returns
        -------
        xarray.DataArray
            On (chain, draw, site, class), or on (site, class) for a MAP or an `average`.
        """
        family, data = (
            self._family,
            self._encode(X, exposure=exposure, trials=trials, offset=offset),
        )
        if not average:
            return self._at_sites("prediction", family.expectation, data, joint)
        coords = _site_index(data).assign(family.schema.class_coords)
        return xr.DataArray(
            _marginals(self._solution, data), coords, ("site", "class"), "prediction"
        )

    def sample(
        self,
        X: TableLike,
        *,
        exposure: RowValues = None,
        trials: RowValues = None,
        offset: RowValues = None,
        joint: bool = True,
        random_seed: Seed = None,
    ) -> xr.DataArray:
        """One posterior predictive path of labels for each sequence, for each draw of θ.

        Parameters
        ----------
        X : list of arrays
            One (positions, columns) for each sequence.
        exposure, trials, offset, joint, random_seed
            As in `Fit.sample`.

        Returns
        -------
        xarray.DataArray
            Labels on (chain, draw, site).
        """
        family, rng = self._family, np.random.default_rng(read_seed(random_seed))
        data = self._encode(X, exposure=exposure, trials=trials, offset=offset)
        codes = self._at_sites("y", lambda theta, rows: family.paths(theta, rows, rng), data, joint)
        return codes.copy(data=self.classes_[codes.to_numpy()])

    def classify(self, X: TableLike) -> list[Array]:
        """The most probable label at each position, which makes the fewest labels wrong.

        Parameters
        ----------
        X : list of arrays
            One (positions, columns) for each sequence.

        Returns
        -------
        list of numpy.ndarray
            The labels of each sequence.
        """
        data = self._encode(X)
        return data.layout.split(self.classes_[_marginals(self._solution, data).argmax(axis=-1)])

    def viterbi(self, X: TableLike) -> list[Array]:
        """The most probable whole path of labels, by Viterbi's algorithm.

        With draws, it is the path whose log probability has the highest posterior mean.

        Parameters
        ----------
        X : list of arrays
            One (positions, columns) for each sequence.

        Returns
        -------
        list of numpy.ndarray
            The labels of each sequence.
        """
        family, data = self._family, self._encode(X)

        def best(theta: list[Array], rows: Prepared) -> Array:
            nodes, links = family.potentials([part.mean(axis=0) for part in theta])
            return viterbi(nodes, links, rows.layout)

        return data.layout.split(
            self.classes_[self._solution.draws().over_rows(best, data, family, axis=0)]
        )

    def plot(self, X: RowValues = None, y: RowValues = None, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the labels' probabilities along the first few sequences.

        Parameters
        ----------
        X, y : lists of arrays, optional
            Sequences, and any labels to show with them. By default the training ones.
        ax : matplotlib.axes.Axes, optional
            By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        data = cast(SequenceData, self._problem.data) if X is None else self._encode(X, y)
        shown = np.clip((data.lengths.cumsum() <= _PLOTTED_POSITIONS).sum(), 1, _PLOTTED_SEQUENCES)
        data = data.take(slice(shown))
        marginals = _marginals(self._solution.thinned(PLOTTED_DRAWS), data)
        return plot_marginals(marginals, data, self.classes_, ax)

    def plot_transitions(self, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the transitions' log potentials, averaged over any draws.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return plot_transitions(self.transitions.to_numpy(), self.classes_, ax)

    def _repr_page_(self) -> Page:
        page = super()._repr_page_()
        if not self._family.transition_sd:
            return page
        figure = "How strongly each label draws the next", lambda: self.plot_transitions().figure
        return replace(page, figures=[page.figures[0], figure, *page.figures[1:]])

    def _encode(self, X: TableLike, y: RowValues = None, **rows: RowValues) -> SequenceData:
        return cast(SequenceData, encoded(self._family, X, y, **rows))

    def _at_sites(
        self, name: str, function: RowFunction, data: SequenceData, joint: bool
    ) -> xr.DataArray:
        values = self._solution.draws(joint=joint).over_rows(function, data, self._family)
        coords = self._family.schema.class_coords if values.ndim > 2 else {}
        array = self._solution.with_draw_dims(values, coords, rows=("site",))
        return array.drop_vars("site").assign_coords(_site_index(data)).rename(name)


def _site_index(data: SequenceData) -> xr.Coordinates:
    levels = data.layout.sequence, data.layout.position
    index = pd.MultiIndex.from_arrays(levels, names=["obs", "position"])
    return xr.Coordinates.from_pandas_multiindex(index, "site")


def _marginals(solution: Solution, data: SequenceData) -> Array:
    family = solution.family
    return solution.draws().over_rows(
        lambda theta, rows: family.expectation(theta, rows).mean(axis=0), data, family, axis=0
    )
