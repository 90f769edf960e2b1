"""scikit-learn's own checks of its conventions."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import bayes_kfam as bk
from bayes_kfam.estimators import (
    DensityEstimator,
    KernelClassifier,
    KernelRegressor,
    MarginClassifier,
    NoveltyDetector,
)

# The checks' data is tiny and degenerate, and is meant to draw warnings.
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]

FIXED = {"kernel": bk.kernels.RBF(2.0), "sigma": 2.0}  # spares each fit the search
QUICK = [
    KernelClassifier(**FIXED),
    MarginClassifier(**FIXED),
    KernelRegressor(bk.families.Normal(constant_noise=True, noise=0.5), **FIXED),
    DensityEstimator(max_rank=30, method="map", **FIXED),
    NoveltyDetector(alpha=0.2),  # some checks have 10 rows, too few for a 5% level
    NoveltyDetector(alpha=0.2, statistic="one_class"),
]


def exemptions(estimator):
    if isinstance(estimator, KernelRegressor) and estimator.sigma == FIXED["sigma"]:
        return {}  # its means are exact
    return {
        "check_sample_weight_equivalence_on_dense_data": (
            "It wants agreement to 1e-7, which means over Laplace's draws have only within Monte "
            "Carlo error. The invariance suite compares weights with repeated rows."
        )
    }


@parametrize_with_checks(QUICK, expected_failed_checks=exemptions)
def test_with_fixed_hyperparameters(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [KernelClassifier(), MarginClassifier(), KernelRegressor(), DensityEstimator(max_rank=100)],
    expected_failed_checks=exemptions,
)
def test_with_hyperparameters_chosen_from_the_data(estimator, check):
    check(estimator)
