"""The reference sampler: nutpie's NUTS (Hoffman and Gelman 2014) on the PyMC model.

nutpie cannot be given a mass matrix. So each term's weights, and its intercept, are sampled as z,
where w = m + L z. Here m and L Lᵀ are their mean and marginal covariance under Laplace's
approximation at the best hyperparameters.
"""

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array, Tensor, numbered
from bayes_kfam._util.interrupts import interruptible
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.inference.factors import DenseFactor
from bayes_kfam.inference.gaussian import Gaussian, PseudoLikelihood
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.inference.point import PointEstimate


def _whitenings(problem: Problem, gaussian: Gaussian) -> dict[str, object]:
    """A whitening transform for each variable of weights. Correlations between variables remain."""
    import pytensor.tensor as pt
    from pymc.logprob.transforms import Transform

    class AffineTransform(Transform):
        """value = mean + root · z, for a variable of any shape."""

        name = "whitened"

        def __init__(self, mean: Array, root: Array) -> None:
            self.mean, self.root = mean, root
            self.ndim_supp = mean.ndim

        def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
            z = pt.dot(np.linalg.inv(self.root), (value - self.mean).ravel())
            return z.reshape(self.mean.shape)

        def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
            return self.mean + pt.dot(self.root, value.ravel()).reshape(self.mean.shape)

        def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
            return pt.as_tensor(np.log(np.diagonal(self.root)).sum())

    if not isinstance(gaussian.factor, DenseFactor):  # a dense transform would be too large
        return {}
    inverse = np.linalg.inv(gaussian.factor.lower)
    positions = problem.split(np.arange(len(gaussian.mean)))
    means = problem.named_weights(gaussian.mean)
    transforms: dict[str, object] = {}
    for term, places in zip(problem.terms, positions, strict=True):
        parts = {term.weights_name: (places[:, : term.rank], 1.0)} if term.rank else {}
        if term.intercept:
            parts[term.intercept_name] = places[:, -1], term.intercept_unit
        for name, (place, unit) in parts.items():
            columns = unit * inverse[:, place.ravel()]
            transforms[name] = AffineTransform(
                np.asarray(means[name]), np.linalg.cholesky(columns.T @ columns)
            )
    return transforms


def sample_nuts(estimate: PointEstimate, options: RunOptions) -> tuple[Array, Array, xr.Dataset]:
    """Sample a problem's PyMC model by NUTS.

    Parameters
    ----------
    estimate : PointEstimate
        The MAP, which gives the start and the whitening.
    options : RunOptions

    Returns
    -------
    array (chain, draw, hyperparameters)
        Their constrained values.
    array (chain, draw, weights)
    xarray.Dataset
        NUTS's statistics.
    """
    import nutpie
    from joblib import effective_n_jobs

    from bayes_kfam.core.pymc_model import build_model

    problem, values, mode = estimate.problem, estimate.values, estimate.mode
    objective = Objective.at(problem, values)
    near = PseudoLikelihood(mode.theta, mode.gradient, objective.curvature(mode.theta))
    gaussian = near.posterior(objective)
    start = problem.named_values(values) | problem.named_weights(gaussian.mean)
    model = build_model(problem, _whitenings(problem, gaussian))
    compiled = nutpie.compile_pymc_model(
        model, initial_points=start, var_names=list(problem.dims), freeze_model=True
    )
    settings: dict[str, float] = {
        "draws": options.draws,
        "tune": options.tune,
        "chains": options.chains,
        "cores": effective_n_jobs(options.n_jobs),
        "seed": options.seed,
    }
    if problem.hyperparameters:
        # The whitening suits one η. At a larger σ the weights are tighter, and long steps diverge.
        # A loss with kinks never diverges, and would need tiny steps to be accepted as often.
        settings["target_accept"] = 0.99 if problem.family.is_smooth else 0.9
    with interruptible():
        trace = nutpie.sample(
            compiled, save_warmup=False, progress_bar=options.progressbar, **settings
        )
    posterior, count = trace["posterior"].to_dataset(), options.chains * options.draws
    values, weights = (
        flat(posterior, count).reshape(options.chains, options.draws, -1)
        for flat in (problem.flat_values, problem.flat_weights)
    )
    return values, weights, numbered(trace["sample_stats"].to_dataset())
