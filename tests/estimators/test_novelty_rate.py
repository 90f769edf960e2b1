"""The novelty detector's false-alarm rate, by simulation."""

import numpy as np
import pytest

from bayes_kfam.estimators import NoveltyDetector
from tests.rates import assert_mean_rate


@pytest.mark.calibration
@pytest.mark.parametrize("columns", [2, 30])
def test_false_alarms_on_heavy_tails(columns):
    rng = np.random.default_rng(0)

    def flagged():
        # 39 of 119 rows are held out, which makes the level exactly 5%.
        detector = NoveltyDetector(0.05, random_seed=rng).fit(rng.standard_t(3, (119, columns)))
        return np.mean(detector.predict(rng.standard_t(3, (200, columns))) == -1)

    assert_mean_rate([flagged() for _ in range(60)], 0.05)
