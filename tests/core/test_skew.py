"""The change of variable that takes out a hyperparameter's skewness."""

import numpy as np
import pytest
from scipy import stats

from bayes_kfam.inference.sampler.skew import Skew


@pytest.mark.parametrize("seed", range(3))
def test_its_inverse_jacobian_and_gradient_match_differences(seed):
    rng = np.random.default_rng(seed)
    skew = Skew(rng.normal(size=4), rng.lognormal(size=4), rng.uniform(-0.7, 0.7, 4))
    y, steps = rng.normal(0, 3, 4), 1e-6 * np.eye(4)

    def differences(function):
        return np.array([function(y + h) - function(y - h) for h in steps]) / 2e-6

    def log_density(y):
        return stats.norm.logpdf(skew.skewed(y)).sum() + skew.log_jacobian(y)

    np.testing.assert_allclose(skew.unskewed(skew.skewed(y)), y)
    volume = np.linalg.slogdet(differences(skew.skewed))[1]
    assert skew.log_jacobian(y) == pytest.approx(volume, abs=1e-6)
    np.testing.assert_allclose(skew.pull(y, -skew.skewed(y)), differences(log_density), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_it_straightens_a_tail_on_either_side_and_leaves_a_normal_alone(seed):
    rng = np.random.default_rng(seed)
    right, left, normal = *rng.gumbel(size=(2, 2000)), rng.normal(size=2000)
    points = np.column_stack([right, -left, normal])
    gradients = np.column_stack([np.exp(-right) - 1, 1 - np.exp(-left), -normal])
    skew = Skew.fitted(points, gradients)
    assert skew.tilt[2] == pytest.approx(0, abs=1e-12)
    assert np.abs(stats.skew(skew.unskewed(points))).max() < 0.35  # a Gumbel's is 1.14
