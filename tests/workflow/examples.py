"""One small data set and model for each family, with names that could break a page or a plot."""

import warnings
from functools import cache

import numpy as np
import pandas as pd

import bayes_kfam as bk

FIRST, SECOND = "<script>window.hacked=1</script>", "$\\bad{x$ \"é\" 'a/b'"
RESPONSE = '<img src=x onerror="window.hacked=1"> $y^^$'
LABELS = np.array(["</td><b>bold</b>", "$\\frac$ ü/ß", "_under"])

FAMILIES = [
    "bernoulli",
    "categorical",
    "hinge",
    "one_class",
    "density",
    "natural_normal",
    "normal",
    "poisson",
    "point_process",
    "conditional_density",
    "chain",
    "gaussian_graphical",
]


def methods(family):
    return ["map", "mcmc"] if family in ("hinge", "one_class") else ["map", "laplace", "mcmc"]


def data(family, rows=60, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(0, 10, (2, rows))
    line, plane = pd.DataFrame({SECOND: x}), pd.DataFrame({FIRST: x, SECOND: z})
    signal = np.sin(x / 2)
    noisy = signal + rng.normal(0, 0.4, rows)
    if family == "chain":
        cuts = np.arange(7, rows, 8)
        labels = LABELS[np.digitize(noisy, [-0.4, 0.5])]
        ends = zip([0, *cuts], [*cuts, rows], strict=True)
        return [line.iloc[a:b] for a, b in ends], np.split(labels, cuts)
    X, y = {
        "gaussian_graphical": (
            pd.DataFrame(rng.normal(size=(rows, 3)).cumsum(1), columns=LABELS),
            None,
        ),
        "bernoulli": (line, LABELS[(noisy > 0).astype(int)]),
        "hinge": (line, LABELS[(noisy > 0).astype(int)]),
        "categorical": (plane, LABELS[np.digitize(noisy, [-0.4, 0.5])]),
        "poisson": (line, rng.poisson(np.exp(1 + signal))),
        "one_class": (plane, None),
        "density": (line + rng.normal(size=(rows, 1)), None),
        "point_process": (line**2 / 10, None),
    }.get(family, (line, 100 + 10 * noisy))
    return X, None if y is None else pd.Series(y, name=RESPONSE)


def model(family):
    """A fixed kernel, so that the draws share one basis and the tests are quick."""
    if family == "gaussian_graphical":
        return bk.KernelModel(bk.families.GaussianGraphical([(0, 1), (1, 2)]))
    settings = {
        "point_process": bk.families.PointProcess(window=(0, 10), nodes=64),
        "conditional_density": bk.families.ConditionalDensity(nodes=24),
        "density": bk.families.Density(nodes=64),
        "normal": bk.families.Normal(constant_noise=True, noise=4.0),
    }
    return bk.KernelModel(
        settings.get(family, family), kernel=bk.kernels.RBF(1.0), sigma=1.5, tolerance=1e-4
    )


@cache
def fitted(family, method):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bk.ConvergenceWarning)  # the chains are kept short
        return model(family).fit(
            *data(family), method=method, draws=150, tune=100, chains=2, random_seed=0
        )
