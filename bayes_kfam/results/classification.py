"""Fits whose response is a class."""

from typing import TYPE_CHECKING, cast

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam.data.schema import RowValues
from bayes_kfam.data.tables import TableLike
from bayes_kfam.families.boosting import Boosting
from bayes_kfam.families.labels import LabelFamily
from bayes_kfam.plots.fits import plot_classes
from bayes_kfam.results.fit import Fit
from bayes_kfam.results.grids import PLOTTED_DRAWS, grid_through
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@stored("classifier_fit")
class ClassifierFit(Fit[LabelFamily]):
    """A `Fit` of the bernoulli, categorical or ordinal family."""

    @property
    def classes_(self) -> Array:
        """The labels, sorted as along the "class" dimension. `idata` holds positions in this."""
        return self._problem.family.schema.classes

    def classify(self, X: TableLike, *, offset: RowValues = None) -> Array:
        """The most probable label for each row.

        Parameters
        ----------
        X : table or array
            Rows with the training data's columns. A table's are matched by name.
        offset : number or (rows,), optional
            If the fit had one.

        Returns
        -------
        numpy.ndarray
            Of shape (rows,), with the labels of the training y.
        """
        shares = self.predict(X, offset=offset, average=True).to_numpy()
        return self._labels(np.where(np.isnan(shares[:, 0]), np.nan, shares.argmax(axis=-1)))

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
        """One posterior predictive label at each row, for each draw of θ.

        Parameters
        ----------
        X, exposure, trials, offset, joint, random_seed
            As in `Fit.sample`.

        Returns
        -------
        xarray.DataArray
            On (chain, draw, obs), with the labels of the training y.
        """
        codes = super().sample(
            X, exposure=exposure, trials=trials, offset=offset, joint=joint, random_seed=random_seed
        )
        return codes.copy(data=self._labels(codes.to_numpy()))

    def _labels(self, codes: Array) -> Array:
        labels, gaps = self.classes_[np.nan_to_num(codes).astype(int)], np.isnan(codes)
        return np.where(gaps, np.array(None), labels) if gaps.any() else labels

    def plot(self, column: str | int | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the classes' regions for two columns, and otherwise probabilities along one.

        Parameters
        ----------
        column : name or position, optional
            By default, the one along which the prediction moves most.
        ax : matplotlib.axes.Axes, optional
            By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        grid = grid_through(self._solution, column, plane=True, margin=0.04)
        few = self._thinned(PLOTTED_DRAWS // (4 if grid.is_plane else 1))
        return plot_classes(
            grid,
            few.predict(grid.frame, **self._unit_sizes(), average=grid.is_plane, joint=False),
            ax,
        )


@stored("boosting_fit")
class BoostingFit(ClassifierFit):
    """A `ClassifierFit` of AdaBoost's loss."""

    @property
    def learning_rate(self) -> float:
        """The weight of the loss against the prior: as given, or as calibrated."""
        return cast(float, cast(Boosting, self._family).learning_rate)

    def _finding(self) -> str:
        return f"{super()._finding()} The loss has a learning rate of {self.learning_rate:.2g}."
