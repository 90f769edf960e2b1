"""Fits whose response is a class."""

from typing import Any

import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam.results.fit import Fit
from bayes_kfam.storage.registry import stored


@stored("classifier_fit")
class ClassifierFit(Fit):
    """A `Fit` of the bernoulli or categorical family."""

    @property
    def classes_(self) -> Array:
        """The labels, sorted as along the "class" dimension. `idata` holds positions in this."""
        return self._problem.family._classes  # type: ignore[attr-defined]

    def classify(self, X: Any) -> Array:
        """The most probable label for each row."""
        return self.classes_[self.predict(X, average=True).to_numpy().argmax(axis=-1)]

    def sample(self, X: Any, **options: Any) -> xr.DataArray:
        """One posterior predictive label at each row, for each draw of θ."""
        codes = super().sample(X, **options)
        return codes.copy(data=self.classes_[codes.to_numpy()])

    def plot(self, column: str | int | None = None, *, ax: Any = None) -> Any:
        """Class regions for two columns, and otherwise probabilities along one `column`."""
        from bayes_kfam.plots.fits import plot_classes

        return plot_classes(self, column, ax)
