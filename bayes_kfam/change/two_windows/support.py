"""Canu and Smola's two statistics, from a one-class fit to each window.

θ₀ is fitted to the earlier window and θ₁ to the later one. The base measure is the pooled sample,
so g(θ) = log mean exp θ over both windows, and the sums run over the later window:

    glr = Σ [θ₁ − g(θ₁)] − [θ₀ − g(θ₀)]        novelty = −Σ [θ₀ − g(θ₀)]
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.ratio import FitOptions, quiet_fit
from bayes_kfam.change.score import in_value_order, log_mean_exp, typical_distance
from bayes_kfam.change.two_windows.permutation import Calibration, Shuffling
from bayes_kfam.checks import Check
from bayes_kfam.families import OneClass
from bayes_kfam.inference.diagnostics import convergence_checks
from bayes_kfam.kernels import RBF
from bayes_kfam.model import KernelModel
from bayes_kfam.results.fit import Fit
from bayes_kfam.storage.registry import stored

MOST_ROWS = 4000
NU = 0.1


def _kernel(x: Array) -> RBF:
    return RBF(typical_distance(in_value_order(x)))


def calibrate_support(x: Array, later: Array, name: str, shuffling: Shuffling) -> Calibration:
    statistic = partial(_refitted, _kernel(x).matrix(x, x, np), name)
    return Calibration.of(statistic(later[None])[0], shuffling.null(statistic, later, 100))


def _refitted(gram: Array, name: str, flags: Array) -> Array:
    """The statistic for each labelling. libsvm is used since it starts quickest on small fits."""
    from sklearn import config_context
    from sklearn.svm import OneClassSVM

    def normalised_theta(window: Array) -> Array:
        rows = np.flatnonzero(window)
        svm = OneClassSVM(kernel="precomputed", nu=NU, tol=1e-10).fit(gram[np.ix_(rows, rows)])
        theta = svm.dual_coef_[0] @ gram[rows[svm.support_]]
        return theta - log_mean_exp(theta)

    with config_context(assume_finite=True, skip_parameter_validation=True):
        values = np.array([-normalised_theta(~later) @ later for later in flags])
        if name == "glr":
            values += [normalised_theta(later) @ later for later in flags]
    return values


@stored("change_supports")
@dataclass(frozen=True, eq=False)
class Supports:
    fits: tuple[Fit, ...]
    idata: xr.DataTree
    checks: tuple[Check, ...]
    settings: dict[str, str]

    log_bayes_factor = None  # the loss is not a likelihood

    def log_ratio(self, x: Array, *, point: bool = False) -> xr.DataArray:
        first, second = (replace(fit, method="map") if point else fit for fit in self.fits)
        group = self.idata["point_estimate" if first.method == "map" else "posterior"]
        return second.theta(x) - first.theta(x) - group.to_dataset()["log_normaliser"]


def fit_supports(x: Array, later: Array, name: str, max_rank: int, options: FitOptions) -> Supports:
    kernel = _kernel(x)
    model = KernelModel(
        OneClass(nu=NU), kernel=kernel, sigma=1.0, standardize=False, max_rank=max_rank
    )
    seeds = np.random.SeedSequence(options["random_seed"]).generate_state(2).tolist()
    fits = tuple(
        quiet_fit(model, options | {"random_seed": seed}, x[rows])
        for rows, seed in zip((~later, later), seeds, strict=True)
    )
    modes = [replace(fit, method="map").theta(x) for fit in fits]
    groups = {"point_estimate": _sizes(modes, later, name)}
    checks = [check for fit in fits for check in fit.checks if check.convergence]
    if options["method"] == "mcmc":
        posterior = _sizes([fit.theta(x, joint=True) for fit in fits], later, name)
        posterior.attrs["kind"] = fits[0].idata["posterior"].attrs["kind"]
        first, second = (fit.idata["sample_stats"]["diverging"].astype(bool) for fit in fits)
        statistics = xr.Dataset({"diverging": first | second})
        groups |= {"posterior": posterior, "sample_stats": statistics}
        weights = {
            f"weights_{window}": fit.idata["posterior"]["weights"].rename(basis=window)
            for window, fit in zip(("before", "after"), fits, strict=True)
        }
        checks = convergence_checks(xr.Dataset(weights).assign(posterior.data_vars), statistics)
    settings = {
        "model": f"one_class with ν = {NU} on each window; RBF kernel on robustly scaled columns",
        "length scale and σ": f"fixed at {kernel.lengthscale:.3g} (the median distance) and 1",
    }
    return Supports(fits, xr.DataTree.from_dict(groups), tuple(checks), settings)


def _sizes(thetas: list[xr.DataArray], later: Array, name: str) -> xr.Dataset:
    g0, g1 = (xr.apply_ufunc(log_mean_exp, t, input_core_dims=[["obs"]]) for t in thetas)
    sum0, sum1 = (theta.isel(obs=later).sum("obs") for theta in thetas)
    return xr.Dataset(
        {
            "log_glr": sum1 - sum0 - later.sum() * (g1 - g0),
            "novelty": later.sum() * g0 - sum0,
            "raw_sum": sum1 - sum0 if name == "glr" else sum0,
            "log_normaliser": g1 - g0,
        }
    )
