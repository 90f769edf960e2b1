"""The models as scikit-learn estimators, for pipelines, grid searches and cross-validation.

Each holds its underlying fit, with the posterior, checks and plots, as `fit_`.
"""

from bayes_kfam.estimators.classifiers import KernelClassifier, MarginClassifier
from bayes_kfam.estimators.density import DensityEstimator
from bayes_kfam.estimators.novelty import NoveltyDetector
from bayes_kfam.estimators.regressor import KernelRegressor

__all__ = [
    "DensityEstimator",
    "KernelClassifier",
    "KernelRegressor",
    "MarginClassifier",
    "NoveltyDetector",
]
