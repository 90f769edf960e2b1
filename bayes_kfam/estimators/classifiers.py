"""Kernel logistic regression and the support vector machine."""

from typing import Self, cast

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets

from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam.data.tables import TableLike, as_frame, as_pandas_or_numpy, read_labels
from bayes_kfam.estimators.base import ModelAdapter, Response, Rows, weighted_rows
from bayes_kfam.kernels import Kernel
from bayes_kfam.kernels.priors import Hyper
from bayes_kfam.results.classification import ClassifierFit
from bayes_kfam.results.margin import HingeFit
from bayes_kfam.results.markov_field import MarkovFieldFit


class Classifier[F: ClassifierFit | MarkovFieldFit](ClassifierMixin, ModelAdapter[F]):
    """What the two classifiers share: predictions, the score and the reading of labels."""

    classes_: Array

    def predict(self, X: TableLike) -> Array:
        """The most probable label for each row.

        Parameters
        ----------
        X : table or array, (rows, columns)

        Returns
        -------
        numpy.ndarray, (rows,)
        """
        rows = self._rows(X)
        return self.fit_.classify(rows)

    def predict_proba(self, X: TableLike) -> Array:
        """The probability of each class, in the order of `classes_`.

        Parameters
        ----------
        X : table or array, (rows, columns)

        Returns
        -------
        numpy.ndarray, (rows, classes)
        """
        rows = self._rows(X)
        shares = self.fit_.predict(rows, average=True)
        return (shares.sortby("class") if "class" in shares.dims else shares).to_numpy()

    def score(self, X: TableLike, y: TableLike, sample_weight: TableLike | None = None) -> float:
        """The share of the rows labelled right. With missing="drop", of those with no gap.

        Parameters
        ----------
        X : table or array, (rows, columns)
        y : (rows,)
        sample_weight : (rows,), optional
            A weight of 2 counts a row twice, and one of 0 leaves it out.

        Returns
        -------
        float
        """
        return super().score(*self._scored_rows(X, y, sample_weight))

    def _labelled_rows(self, X: TableLike, y: TableLike) -> tuple[Rows, Response]:
        X, y = self._rows(X, training=True), _unordered(self._response(y))
        if self.missing == "drop" and len(y) == len(X):
            check_classification_targets(read_labels(y[~pd.isna(y)], "y", pd.notna(y).sum()))
        else:
            check_classification_targets(read_labels(y, "y", len(X)))
        return X, y


def _unordered(y: Response) -> Response:
    """scikit-learn's metrics take the classes to be sorted, whatever order y declares."""
    if not isinstance(y, pd.Series):
        return y
    column = as_frame(y, "y")[0].iloc[:, 0].rename(y.name)
    return column.cat.as_unordered() if isinstance(column.dtype, pd.CategoricalDtype) else column


class KernelClassifier(Classifier[ClassifierFit | MarkovFieldFit]):
    """A Gaussian-process classifier: the bernoulli family, or the categorical for many classes.

    A y with several 0/1 columns gets the markov_field family. `predict` then gives the most
    probable set of labels, and `predict_proba` each label's probability, both as (rows, labels).

    Parameters
    ----------
    kernel, sigma, standardize, max_rank
        As for `KernelModel`. Hyperparameters that are left out are chosen by the evidence.
    method : {"laplace", "map", "mcmc"}
        Probabilities are averaged over the posterior, except for "map".
    missing : {"error", "drop", "keep"}
        As for `KernelModel.fit`.
    ordinal : bool
        Use the ordinal family, for a y that holds numbers or is an ordered categorical.
    random_seed : int, Generator or None

    Attributes
    ----------
    fit_ : ClassifierFit or MarkovFieldFit
    classes_ : array
        For several labels, their positions.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.linspace(0, 1, 40)[:, None]
    >>> KernelClassifier().fit(X, np.where(X[:, 0] > 0.5, "on", "off")).predict([[0.1], [0.9]])
    array(['off', 'on'], dtype='<U3')
    """

    def __init__(
        self,
        *,
        kernel: Kernel | None = None,
        sigma: Hyper = None,
        standardize: bool = True,
        max_rank: int | None = None,
        method: str = "laplace",
        missing: str = "error",
        ordinal: bool = False,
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
        self.ordinal = ordinal

    def fit(self, X: TableLike, y: TableLike, sample_weight: TableLike | None = None) -> Self:
        """Fit to rows and their labels.

        Parameters
        ----------
        X : table or array, (rows, columns)
        y : (rows,), or (rows, labels) of 0 and 1
        sample_weight : (rows,), optional
            A weight of 2 counts a row twice, and one of 0 leaves it out.

        Returns
        -------
        self
        """
        sets = as_pandas_or_numpy(y)
        sets = sets if isinstance(sets, pd.DataFrame) else np.asarray(sets, dtype=object)
        if sets.ndim == 2 and sets.shape[1] > 1:
            rows = weighted_rows(self._rows(X, training=True), sets, sample_weight)
            self.fit_, self.classes_ = self._fit("markov_field", *rows), np.arange(sets.shape[1])
            return self
        inputs, labels = self._labelled_rows(X, y)
        rows = weighted_rows(inputs, self._response(y) if self.ordinal else labels, sample_weight)
        family = "categorical" if pd.Series(rows[1]).nunique() > 2 else "bernoulli"
        self.fit_ = self._fit("ordinal" if self.ordinal else family, *rows)
        self.classes_ = np.sort(cast(ClassifierFit, self.fit_).classes_)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class MarginClassifier(Classifier[HingeFit]):
    """The support vector machine; for many classes, that of Crammer and Singer.

    Its probabilities are calibrated on held-out scores, and never contradict `predict`.

    Parameters
    ----------
    kernel, sigma, standardize, max_rank
        As for `KernelModel`. With two classes, the usual C is 4σ². Hyperparameters that are left
        out are chosen by cross-validation.
    method : {"map", "mcmc"}
    missing : {"error", "drop", "keep"}
        As for `KernelModel.fit`.
    random_seed : int, Generator or None

    Attributes
    ----------
    fit_ : HingeFit
    classes_ : array
    support_ : array
        The positions of the support vectors among the training rows.
    """

    def __init__(
        self,
        *,
        kernel: Kernel | None = None,
        sigma: Hyper = None,
        standardize: bool = True,
        max_rank: int | None = None,
        method: str = "map",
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

    def fit(self, X: TableLike, y: TableLike) -> Self:
        """Fit to rows and their labels.

        Parameters
        ----------
        X : table or array, (rows, columns)
        y : (rows,)

        Returns
        -------
        self
        """
        self.fit_ = self._fit("hinge", *self._labelled_rows(X, y))
        self.classes_, self.support_ = self.fit_.classes_, self.fit_.support_vectors
        return self

    def decision_function(self, X: TableLike) -> Array:
        """The scores from which labels are chosen. For "mcmc" they are posterior means.

        Parameters
        ----------
        X : table or array, (rows, columns)

        Returns
        -------
        numpy.ndarray
            With two classes 2θ, of shape (rows,), which is ±1 at the margins and positive for
            `classes_[1]`. With more, θ of shape (rows, classes).
        """
        rows = self._rows(X)
        theta = self.fit_.theta(rows, joint=False)
        scores = theta.mean([dim for dim in theta.dims if dim in ("chain", "draw")]).to_numpy()
        return 2 * scores if scores.ndim == 1 else scores
