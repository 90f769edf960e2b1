"""What the estimators share: scikit-learn's conventions for data, and the call to the model."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from bayes_kfam._util.arrays import Seed
from bayes_kfam.data.tables import read_column, refuse_rows
from bayes_kfam.families.base import Family
from bayes_kfam.kernels import Kernel
from bayes_kfam.kernels.priors import Hyper
from bayes_kfam.model import KernelModel


class Adapter(BaseEstimator):
    """Frames go to the model as they are, since it matches columns by name and reads times."""

    def _training_rows(self, X: Any) -> Any:
        if isinstance(X, pd.DataFrame):
            return validate_data(self, X, skip_check_array=True)
        return validate_data(self, X, ensure_all_finite=False, ensure_min_samples=2)

    def _new_rows(self, X: Any) -> Any:
        check_is_fitted(self, "fit_")
        if isinstance(X, pd.DataFrame):
            return X
        return validate_data(self, X, ensure_all_finite=False, reset=False)

    def _response(self, y: Any) -> Any:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        return y if isinstance(y, pd.Series) else column_or_1d(y, warn=True)


class ModelAdapter(Adapter):
    """An estimator whose parameters are those of `KernelModel` and its `fit`."""

    def __init__(
        self,
        *,
        kernel: Kernel | None = None,
        sigma: Hyper = None,
        standardize: bool = True,
        max_rank: int | None = None,
        method: str = "laplace",
        random_seed: Seed = 0,
    ) -> None:
        self.kernel = kernel
        self.sigma = sigma
        self.standardize = standardize
        self.max_rank = max_rank
        self.method = method
        self.random_seed = random_seed

    def _fit(self, family: str | Family, X: Any, y: Any = None, weights: Any = None) -> Any:
        model = KernelModel(
            family,
            kernel=self.kernel,
            sigma=self.sigma,
            standardize=self.standardize,
            max_rank=self.max_rank,
        )
        return model.fit(X, y, weights=weights, method=self.method, random_seed=self.random_seed)


def weighted_rows(X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    """X, y and the weights, less the rows of weight zero, which scikit-learn treats as absent."""
    if sample_weight is None:
        return X, y, None
    weights = read_column(np.asarray(sample_weight), "sample_weight", len(X))
    refuse_rows(weights < 0, "sample_weight", "negative value(s)")
    if not weights.any():
        raise ValueError("Every sample_weight is zero, so there is nothing to fit.")
    if len(y) != len(X):
        raise ValueError(f"y has {len(y)} rows, but X has {len(X)}.")
    kept = weights > 0
    return X[kept], y[kept], weights[kept]
