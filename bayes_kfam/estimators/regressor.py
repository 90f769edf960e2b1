"""Regression, with noise that may vary."""

from typing import Self

import numpy as np
from sklearn.base import RegressorMixin

from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam.data.tables import TableLike
from bayes_kfam.estimators.base import ModelAdapter, weighted_rows
from bayes_kfam.families.base import Family
from bayes_kfam.families.labels import LabelFamily
from bayes_kfam.kernels import Kernel
from bayes_kfam.kernels.priors import Hyper
from bayes_kfam.model import KernelModel
from bayes_kfam.results.fit import Fit


class KernelRegressor(RegressorMixin, ModelAdapter[Fit]):
    """Gaussian-process regression, by default with a noise level that depends on the inputs.

    Parameters
    ----------
    family : str or family object
        Any with a numeric response, such as "normal", "student_t" or "negative_binomial".
    kernel, sigma, standardize, max_rank
        As for `KernelModel`. Hyperparameters that are left out are chosen by the evidence.
    method : {"laplace", "map", "mcmc"}
    missing : {"error", "drop", "keep"}
        As for `KernelModel.fit`.
    random_seed : int, Generator or None

    Attributes
    ----------
    fit_ : Fit
        For a real-valued response, it also gives `noise` and predictive `interval`s.
    """

    def __init__(
        self,
        family: str | Family = "normal",
        *,
        kernel: Kernel | None = None,
        sigma: Hyper = None,
        standardize: bool = True,
        max_rank: int | None = None,
        method: str = "laplace",
        missing: str = "error",
        random_seed: Seed = 0,
    ) -> None:
        super().__init__(
            kernel=kernel,
            sigma=sigma,
            standardize=standardize,
            max_rank=max_rank,
            method=method,
            missing=missing,
            random_seed=random_seed,
        )
        self.family = family

    def fit(self, X: TableLike, y: TableLike, sample_weight: TableLike | None = None) -> Self:
        """Fit to rows and their responses. A weight is a power on a row's likelihood."""
        family = KernelModel(self.family).family
        if isinstance(family, LabelFamily) or not family.reader.response:
            raise ValueError(f"The {family.name} family has no numeric response to regress.")
        rows = weighted_rows(self._rows(X, training=True), self._response(y), sample_weight)
        self.fit_ = self._fit(family, *rows)
        return self

    def predict(self, X: TableLike, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The mean of y at each row and, on request, the standard deviation of a new y there."""
        rows, fit = self._rows(X), self.fit_
        mean = fit.predict(rows, average=True).to_numpy()
        if not return_std:
            return mean
        if not hasattr(fit, "noise"):
            raise ValueError(
                f"The {fit.model.family.name} family has no noise level. Use `fit_.sample`."
            )
        variances = (fit.predict(rows).to_numpy() - mean) ** 2 + fit.noise(rows).to_numpy() ** 2
        return mean, np.sqrt(variances.reshape(-1, len(mean)).mean(axis=0))
