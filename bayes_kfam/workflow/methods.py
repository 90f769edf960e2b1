"""One model fitted by several methods: was the cheaper one enough?"""

from typing import cast

from bayes_kfam._util.arguments import quoted, read_seed
from bayes_kfam._util.arrays import Seed
from bayes_kfam.change import ChangeTest
from bayes_kfam.data.schema import RowValues
from bayes_kfam.inference.options import METHODS
from bayes_kfam.results.fit import Fit
from bayes_kfam.workflow.change_tests import compare_tests
from bayes_kfam.workflow.comparison import Comparison
from bayes_kfam.workflow.fits import compare_fits


def compare(
    *results: Fit | ChangeTest,
    X_test: RowValues = None,
    y_test: RowValues = None,
    exposure: RowValues = None,
    trials: RowValues = None,
    offset: RowValues = None,
    censored: RowValues = None,
    random_seed: Seed = None,
) -> Comparison:
    """Set a MAP or Laplace result beside the posterior, and say whether it was enough.

    Parameters
    ----------
    *results
        Two or three fits of one model to the same data, or change tests of the same windows, each
        by a different method. The reference is the MCMC result, or else the Laplace one.
    X_test, y_test, exposure, trials, offset, censored : optional
        Held-out rows, at which fits are then compared and scored. Without them the training rows
        serve, and those flatter a point estimate. Without `y_test` nothing is scored.
    random_seed : int or Generator, optional
        For the predictive draws. By default the reference's own, so that the result repeats.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> import bayes_kfam as bk, numpy as np
    >>> x = np.linspace(0, 1, 300)
    >>> y = np.random.default_rng(0).poisson(20 * np.exp(x))
    >>> model = bk.KernelModel("poisson")
    >>> fits = [model.fit(x, y, method=method, random_seed=0) for method in ("map", "laplace")]
    >>> bk.compare(*fits).enough
    {'map': True}
    """
    are_fits = all(isinstance(result, Fit) for result in results)
    if len(results) < 2 or not (are_fits or all(isinstance(each, ChangeTest) for each in results)):
        kinds = ", ".join(type(result).__name__ for result in results) or "nothing"
        raise ValueError(
            f"compare needs two or three fits, or two or three change tests, but was given "
            f"{kinds}. Pass held-out data as X_test= and y_test=."
        )
    methods = [result.method for result in results]
    if len(set(methods)) < len(methods):
        raise ValueError(
            f"compare needs one result for each method, but was given {quoted(methods)}. To rank "
            "different models, use compare_models."
        )
    ordered = {each: results[methods.index(each)] for each in METHODS if each in methods}
    rows = {"exposure": exposure, "trials": trials, "offset": offset, "censored": censored}
    if X_test is None and any(each is not None for each in (y_test, *rows.values())):
        raise ValueError("y_test, exposure, trials, offset and censored need X_test.")
    reference = list(ordered.values())[-1]
    seed = reference.random_seed if random_seed is None else read_seed(random_seed)
    if are_fits:
        return compare_fits(cast(dict[str, Fit], ordered), X_test, y_test, seed, **rows)
    if X_test is not None:
        raise ValueError("Change tests are compared on their own rows, and take no X_test.")
    return compare_tests(cast(dict[str, ChangeTest], ordered), seed)
