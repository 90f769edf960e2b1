"""One small data set, and a response for each family."""

from functools import cache

import numpy as np
import pandas as pd

import bayes_kfam as bk

# Coarse quadrature keeps these quick. Nothing tested here rests on its accuracy.
FAMILIES = {
    "bernoulli": "bernoulli",
    "categorical": "categorical",
    "hinge": "hinge",
    "normal": "normal",
    "natural_normal": "natural_normal",
    "conditional_density": bk.families.ConditionalDensity(nodes=16),
    "poisson": "poisson",
    "density": bk.families.Density(nodes=256),
    "point_process": bk.families.PointProcess(nodes=144),
    "one_class": "one_class",
}
CLASSIFIERS = ["bernoulli", "categorical", "hinge"]
REGRESSIONS = ["normal", "natural_normal", "conditional_density"]
DENSITIES = ["density", "point_process"]
CONDITIONAL = [*CLASSIFIERS, *REGRESSIONS, "poisson"]

_rng = np.random.default_rng(0)
X = pd.DataFrame({"t": _rng.integers(0, 1000, 40).astype(float), "u": _rng.normal(size=40)})
_signal = np.sin(X["t"] / 200) + X["u"] / 2
_noisy = _signal + _rng.normal(0, 0.4, 40)
_counts = pd.Series(_rng.poisson(3 * np.exp(_signal)))


def response(family):
    if family in REGRESSIONS:
        return _noisy.copy()
    if family in CLASSIFIERS:
        return pd.Series(np.digitize(_noisy, [-0.5, 0.5] if family == "categorical" else [0]))
    return _counts.copy() if family == "poisson" else None


def fit(family, X=X, y=None, method="map", **options):
    model = bk.KernelModel(FAMILIES[family])
    y = response(family) if y is None else y
    return model.fit(X, y, method=method, random_seed=0, **options)


@cache
def plain_fit(family):
    return fit(family)


def output(fit, X):
    """The prediction, or θ where that is only 0 or 1."""
    return (fit.theta(X) if fit.model.family.name == "one_class" else fit.predict(X)).to_numpy()


def assert_close(found, expected, tolerance):
    """Relative to the largest value, since densities and intensities have any size."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
