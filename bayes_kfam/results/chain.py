"""The fit of a chain: marginals, best paths and sampled paths."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arguments import read_seed
from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam.families.chain_recursions import viterbi
from bayes_kfam.results.draws import RowFunction
from bayes_kfam.results.fit import Fit
from bayes_kfam.results.page import Page
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from bayes_kfam.families.chain import SequenceData


@stored("chain_fit")
class ChainFit(Fit):
    """A `Fit` of the chain family. `X` is always a list with one array for each sequence.

    Results for each position lie along "site", whose index has the levels "obs" (the sequence) and
    "position": `.sel(obs=3)` picks a sequence. `log_density` and LOO have one term a sequence.
    """

    @property
    def classes_(self) -> Array:
        """The labels, sorted as along the "class" dimension. `idata` holds positions in this."""
        return self._family._classes

    @property
    def transitions(self) -> xr.DataArray:
        """The log potential of each pair of labels, on (from, to), for each draw."""
        links = self._draws().over_rows(
            lambda theta, _: self._family.potentials(theta)[1],
            self._problem.data.take(slice(1)),
            self._family,
        )
        coords = {"from": self.classes_, "to": self.classes_}
        return self._with_draw_dims(links, coords, rows=()).rename("transitions")

    def theta(self, X: Any, *, joint: bool = False) -> xr.DataArray:
        """The node potentials θ(xₜ, class) at each site. `joint` is as for other fits."""
        family = self._family
        return self._at_sites("theta", family.theta_at_rows, family.encode(X), joint)

    def predict(
        self, X: Any, *, exposure: Any = None, average: bool = False, joint: bool = False
    ) -> xr.DataArray:
        """The marginal p(yₜ | whole sequence) at each site, for each draw or their `average`."""
        family, data = self._family, self._family.encode(X, exposure=exposure)
        if not average:
            return self._at_sites("prediction", family.expectation, data, joint)
        coords = _site_index(data).assign(family.expectation_coords())
        return xr.DataArray(self._marginals(data), coords, ("site", "class"), "prediction")

    def sample(
        self, X: Any, *, exposure: Any = None, joint: bool = False, random_seed: Seed = None
    ) -> xr.DataArray:
        """One posterior predictive path of labels for each sequence, for each draw of θ."""
        family, rng = self._family, np.random.default_rng(read_seed(random_seed))
        data = family.encode(X, exposure=exposure)
        codes = self._at_sites("y", lambda theta, rows: family.paths(theta, rows, rng), data, joint)
        return codes.copy(data=self.classes_[codes.to_numpy()])

    def classify(self, X: Any) -> list[Array]:
        """For each sequence, the most probable label at each position: the fewest wrong labels."""
        data = self._family.encode(X)
        return data.layout.split(self.classes_[self._marginals(data).argmax(axis=-1)])

    def viterbi(self, X: Any) -> list[Array]:
        """For each sequence, the most probable whole path.

        With draws, it is the path whose log probability has the highest posterior mean.
        """
        family, data = self._family, self._family.encode(X)

        def best(theta: list[Array], rows: Any) -> Array:
            nodes, links = family.potentials([part.mean(axis=0) for part in theta])
            return viterbi(nodes, links, rows.layout)

        return data.layout.split(self.classes_[self._draws().over_rows(best, data, family, axis=0)])

    def plot(self, X: Any = None, y: Any = None, *, ax: "Axes | None" = None) -> "Axes":
        """The marginals along the first few sequences, by default the training ones."""
        from bayes_kfam.plots.structure import plot_marginals

        return plot_marginals(
            self, self._problem.data if X is None else self._family.encode(X, y), ax
        )

    def plot_transitions(self, *, ax: "Axes | None" = None) -> "Axes":
        """The transitions' log potentials, averaged over any draws."""
        from bayes_kfam.plots.structure import plot_transitions

        return plot_transitions(self, ax)

    def _repr_page_(self) -> Page:
        page = super()._repr_page_()
        if not self._family.transition_sd:
            return page
        figure = "How strongly each label draws the next", lambda: self.plot_transitions().figure
        return replace(page, figures=[page.figures[0], figure, *page.figures[1:]])

    def _marginals(self, data: "SequenceData") -> Array:
        family = self._family
        return self._draws().over_rows(
            lambda theta, rows: family.expectation(theta, rows).mean(axis=0), data, family, axis=0
        )

    def _at_sites(
        self, name: str, function: RowFunction, data: "SequenceData", joint: bool
    ) -> xr.DataArray:
        values = self._draws(joint).over_rows(function, data, self._family)
        coords = self._family.expectation_coords() if values.ndim > 2 else {}
        array = self._with_draw_dims(values, coords, rows=("site",))
        return array.drop_vars("site").assign_coords(_site_index(data)).rename(name)


def _site_index(data: "SequenceData") -> xr.Coordinates:
    levels = data.layout.sequence, data.layout.position
    index = pd.MultiIndex.from_arrays(levels, names=["obs", "position"])
    return xr.Coordinates.from_pandas_multiindex(index, "site")
