"""The optimiser of hyperparameters and Newton's method, on functions with known optima."""

import numpy as np
import pytest
from scipy import stats

from bayes_kfam._util.newton import newton
from bayes_kfam.inference.search import optimiser

CENTRES = np.array([[-3.0, 0.0], [3.0, 1.0]])
COVARIANCES = np.array([[[0.04, 0.03], [0.03, 0.09]], [[0.5, -0.2], [-0.2, 0.3]]])


class TwoModes(optimiser.SearchCriterion):
    """The log density of a mixture whose higher mode has only 30% of the mass."""

    warm_start = None

    def value(self, point, *, nearby=False):
        parts = zip([0.3, 0.7], CENTRES, COVARIANCES, strict=True)
        return np.logaddexp(
            *(np.log(w) + stats.multivariate_normal.logpdf(point, *p) for w, *p in parts)
        )


def search(criterion, *points, **options):
    starts = [criterion.evaluate(np.array(point), 0.15 * np.eye(2)) for point in points]
    return optimiser.maximise(criterion, starts, 1e-4, **options)


def test_several_starts_give_each_mode_once_with_its_mass_and_covariance():
    criterion = TwoModes()
    optima = search(criterion, [5.0, 3.0], [-3.5, 0.5], [1.0, 0.0], [-4.0, -1.0])
    np.testing.assert_allclose([each.point for each in optima], CENTRES, atol=0.02)
    optima = optimiser.by_mass(optimiser.with_curvature(criterion, each) for each in optima)
    np.testing.assert_allclose(optimiser.mass_shares(optima), [0.7, 0.3], atol=0.001)
    np.testing.assert_allclose([each.covariance for each in optima], COVARIANCES[::-1], atol=1e-4)


def test_a_search_stays_within_its_reach():
    (best,) = search(TwoModes(), [8.0, 1.0], reach=2.0)
    assert best.point[0] == pytest.approx(6)


@pytest.mark.parametrize("lattice", [None, np.arange(-6.0, 7)[:, None] * [1, 0.5]])
def test_a_rough_criterion_is_maximised_without_a_gradient(lattice):
    class Rounded(TwoModes):
        is_rough = True

        def value(self, point, *, nearby=False):
            return super().value(point).round(2)  # whose differences are all zero

    Rounded.lattice = lattice
    (best,) = search(Rounded(), [5.0, 2.5])
    np.testing.assert_allclose(best.point, CENTRES[1], atol=0.15 if lattice is None else 0)
    assert best.gain_left == 0


def test_newtons_method_stays_in_the_domain_where_a_full_step_would_leave_it():
    def evaluate(x):
        return (np.log(x[0]) - 4 * x[0] if x[0] > 0 else -np.inf), x

    def direction(x):
        return x - 4 * x**2, (1 - 4 * x[0]) ** 2

    result = newton(evaluate, direction, [np.array([-1.0]), np.array([30.0])], 1e-12)
    assert result.point == pytest.approx([0.25], abs=1e-12)
    with pytest.raises(np.linalg.LinAlgError, match="not finite"):
        newton(evaluate, direction, [np.array([-1.0])], 1e-12)


def test_newtons_method_settles_where_its_hessian_is_less_than_half_the_truth():
    def direction(x):
        return -x / 0.45, x @ x / 0.45

    result = newton(lambda x: (-x @ x / 2, x), direction, [np.ones(1)], 1e-12)
    assert result.steps < 20 and abs(result.point[0]) < 1e-3
