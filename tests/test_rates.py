"""The calibration tests' bounds keep their promise."""

import numpy as np
import pytest
from scipy import stats

from tests.rates import assert_mean_rate, assert_rate, plan


@pytest.mark.parametrize("stated", [0.05, 0.1])
def test_the_stated_rate_passes_and_twice_that_fails(stated):
    runs, most = plan(stated)
    assert stats.binom.cdf(most, runs, stated) >= 0.99
    assert stats.binom.sf(most, runs, 2 * stated) >= 0.95
    rng = np.random.default_rng(0)
    assert_mean_rate(rng.binomial(100, stated, 50) / 100, stated)
    with pytest.raises(AssertionError, match="allowed"):
        assert_mean_rate(rng.binomial(100, 2 * stated, 50) / 100, stated)
    with pytest.raises(AssertionError, match="allowed"):
        assert_rate(lambda: rng.random() < 3 * stated, stated)


def test_a_mean_too_noisy_to_judge_fails():
    with pytest.raises(AssertionError, match="too few fits"):
        assert_mean_rate([0.0, 0.1], 0.05)
