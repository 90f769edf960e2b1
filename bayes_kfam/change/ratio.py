"""The log density ratio of two windows, by probabilistic classification (Qin 1998).

In an exponential family the log ratio of two densities is a difference of their θ (Canu and Smola
2006), so it is the `bernoulli` model with the window as the label. With f = 2θ the log odds of the
later window, p = expit(f), and sums over both windows unless stated, each draw gives

    Δ(x)    = f(x) − log(Σp / Σ(1 − p))        the log density ratio
    log_glr = Σ Δ over the later window
    kl      = Σ pΔ / Σ p                       KL(after ‖ before)

`x` is (rows, features) for both windows together, and `later` flags the rows of the second. Under
serial dependence each row's likelihood is raised to the power 1 / `inflation`.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NotRequired, TypedDict

import numpy as np
import xarray as xr
from scipy.special import expit

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.parallel import progress
from bayes_kfam.change.score import (
    LENGTHSCALE,
    LENGTHSCALES,
    SIGMA,
    SIGMAS,
    in_value_order,
    log_mean_exp,
    typical_distance,
    value_order,
)
from bayes_kfam.checks import Check, ColumnWarning
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.data.tables import TableLike
from bayes_kfam.inference.diagnostics import convergence_checks
from bayes_kfam.inference.gaussian import PseudoLikelihood
from bayes_kfam.inference.mode import Mode, find_mode
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.kernels import RBF, Kernel
from bayes_kfam.kernels.priors import Hyper
from bayes_kfam.model import KernelModel, fit_problem, problem_of
from bayes_kfam.results.fit import Fit, solution_of
from bayes_kfam.storage.registry import stored

# The share of the prior variance that the basis may leave out: accuracy against rank, and so time.
TOLERANCE = 1e-3
# Hyperparameters are sampled up to this many rows. Beyond, their uncertainty adds little to the
# effect size's, and fixing them saves time.
_SAMPLED_ROWS = 1000
# They are also fixed where rows × rank², the cost of one such draw, is above this. Higher samples
# them in more cases, slowly.
_SAMPLED_WORK = 2e7
# Rows beyond which the posterior is so near normal that shorter chains serve, and save minutes.
_LARGE = 20_000


class FitOptions(TypedDict):
    """Arguments of `RunOptions.read`."""

    method: str
    draws: int | None
    tune: NotRequired[int]
    chains: int
    n_jobs: int | None
    random_seed: int
    progressbar: bool
    check_modes: NotRequired[bool]


def default_rank(columns: int) -> int:
    """The most features in a basis. More would follow finer changes, in time that is quadratic."""
    return int(np.clip(15 * columns, 100, 300))


def _problem(
    model: KernelModel, x: TableLike, y: TableLike | None, weights: float | None, missing: str
) -> Problem:
    """The model bound to its data, with no warning about columns, which were checked on reading."""
    with warnings.catch_warnings(action="ignore", category=ColumnWarning):
        return problem_of(model, x, y, missing, weights=weights)


def quiet_fit(
    model: KernelModel,
    options: FitOptions,
    x: TableLike,
    y: TableLike | None = None,
    *,
    weights: float | None = None,
    missing: str = "error",
) -> Fit:
    """Fit without warning. The test raises its own warnings from the fit's checks."""
    problem = _problem(model, x, y, weights, missing)
    return fit_problem(model, problem, RunOptions.read(**options))


def _model(kernel: Kernel, sigma: Hyper, max_rank: int) -> KernelModel:
    return KernelModel(
        "bernoulli",
        kernel=kernel,
        sigma=sigma,
        standardize=False,
        tolerance=TOLERANCE,
        max_rank=max_rank,
    )


def _weights(inflation: float) -> float | None:
    return None if inflation == 1 else 1 / inflation


@dataclass(frozen=True, eq=False)
class LaplaceGrid:
    """Laplace fits over the 4 × 4 grid of hyperparameters in `score.py`.

    `log_bayes_factor` compares their average evidence with that of an intercept alone. `distance`
    is the rows' median distance, and the other members describe the fit with the most evidence.
    """

    log_bayes_factor: float
    converged: bool
    distance: float
    kernel: Kernel
    sigma: float
    objective: Objective
    mode: Mode

    @classmethod
    def fit(
        cls,
        x: Array,
        later: Array,
        inflation: float,
        max_rank: int,
        progressbar: bool = False,
        lengthscales: Array = LENGTHSCALES,
        kernel: Kernel | None = None,
    ) -> "LaplaceGrid":
        """Find the mode at each point of the grid, starting from the last one's.

        `lengthscales` are in median distances. Any of the grid's that are left out count as having
        zero evidence, so the Bayes factor is then a lower bound. A user's `kernel` replaces the
        RBF, with its free hyperparameters at four quantiles of their priors.
        """
        distance = typical_distance(in_value_order(x))
        model = _model(kernel or RBF(LENGTHSCALE), SIGMA, max_rank)
        problem = _problem(model, x, later, _weights(inflation), "error")
        evidences: list[float] = []
        near, converged = None, True
        grid, share = (
            lengthscales[:, None] * distance,
            min(len(lengthscales) / len(LENGTHSCALES), 1),
        )
        if kernel:
            quantiles = [problem.prior_quantile(q)[:-1] for q in (np.arange(4) + 0.5) / 4]
            grid, share = np.unique(quantiles, axis=0), 1.0
        for own in progress(grid, "Bayes factor", progressbar):
            values = np.append(own, 1.0)  # σ comes last
            problem = problem.with_pivots(values, TOLERANCE, max_rank)
            unit = Objective.at(problem, values)
            for sigma in SIGMAS:
                objective = _with_sigma(unit, sigma)
                mode = find_mode(objective, near, dense=True)
                near = PseudoLikelihood.at(problem, mode.theta)
                if mode.log_evidence > max(evidences, default=-np.inf):
                    best = problem.bind(values)[0].basis.kernel, float(sigma), objective, mode
                converged &= mode.check.passed
                evidences.append(mode.log_evidence)
        intercept_alone = find_mode(_with_sigma(unit, 0.0), dense=True).log_evidence
        log_bayes_factor = float(
            log_mean_exp(np.array(evidences)) + np.log(share) - intercept_alone
        )
        return cls(log_bayes_factor, bool(converged), distance, *best)

    def kl_draws(self, later: Array, count: int, rng: np.random.Generator) -> Array:
        """`count` draws of the KL divergence, from the best fit's Laplace approximation."""
        weights, design = self.mode.laplace.draw(count, rng), self.objective.dense_designs[0]
        chunks = (
            (weights @ design[start : start + 4096].T, later[start : start + 4096])
            for start in range(0, len(later), 4096)
        )
        return _effect_sizes(chunks)["kl"]


def grid_check(converged: bool) -> Check:
    """The check that every fit behind a Bayes factor converged."""
    detail = "all converged" if converged else "one stopped early, so do not rely on it"
    return Check("Bayes factor", converged, f"of the fits behind it, {detail}")


def _with_sigma(unit: Objective, sigma: float) -> Objective:
    """The objective at another σ, from that at σ = 1. The intercept's prior stays."""
    design = sigma * unit.dense_designs[0]
    design[:, -1] = unit.dense_designs[0][:, -1]  # the intercept
    return replace(unit, designs=[design])


def _effect_sizes(chunks: Iterable[tuple[Array, Array]]) -> dict[str, Array]:
    """The module's formulas for each draw, from chunks of θ (draws, rows) and the rows' labels.

    "raw_sum" is Σ f over the later window, and "log_normaliser" is log(Σp / Σ(1 − p)).
    """
    total = np.zeros(())
    rows = later_rows = 0
    for theta, later in chunks:
        f = 2 * theta
        p = expit(f)
        total = total + np.array([p.sum(axis=-1), np.einsum("...i,...i", p, f), f @ later])
        rows, later_rows = rows + len(later), later_rows + later.sum()
    mass, weighted, later_sum = total
    offset = np.log(mass / (rows - mass))
    return {
        "log_glr": later_sum - later_rows * offset,
        "kl": weighted / mass - offset,
        "raw_sum": later_sum,
        "log_normaliser": offset,
    }


def radius(x: Array) -> Array:
    """Each row's root mean square: its distance from the centre of scaled columns."""
    return np.sqrt((x**2).mean(axis=1))


@stored("change_view")
@dataclass(frozen=True, eq=False)
class FeatureSelection:
    """The features that a model sees or, if `radial`, only their distance from the centre."""

    features: Array
    radial: bool

    def __call__(self, x: Array) -> Array:
        return radius(x[:, self.features])[:, None] if self.radial else x[:, self.features]


@stored("change_ratio")
@dataclass(frozen=True, eq=False)
class DensityRatio:
    """A fit whose `idata` also holds the size of the change.

    `settings` describes the model for a report, and `view` picks the features that it was fitted
    to.
    """

    fit: Fit
    log_bayes_factor: float
    checks: tuple[Check, ...]
    settings: dict[str, str]
    view: FeatureSelection | None = None

    @property
    def idata(self) -> xr.DataTree:
        return self.fit.idata

    def log_ratio(self, x: Array, *, point: bool = False) -> xr.DataArray:
        """Δ at encoded rows: by (chain, draw, obs), or by obs for a MAP or with `point`."""
        fit = replace(self.fit, method="map") if point else self.fit
        group = self.idata["point_estimate" if fit.method == "map" else "posterior"]
        return (
            2 * fit.theta(self.view(x) if self.view else x) - group.to_dataset()["log_normaliser"]
        )


def fit_ratio(
    x: Array,
    later: Array,
    view: FeatureSelection,
    best: tuple[Kernel, float],
    free: Kernel,
    inflation: float,
    max_rank: int,
    options: FitOptions,
) -> tuple[Fit, list[Check], dict[str, str]]:
    """Fit the ratio by the method in `options`. Returns the fit, its checks and its settings.

    `view` picks the features of x to fit, and `best` holds the kernel and σ of the `LaplaceGrid`'s
    best point. Unless the data is large, MCMC samples σ and the hyperparameters of the `free`
    kernel.
    """
    (kernel, sigma), x = best, view(x)
    order = value_order(x, later)
    x, later = x[order], later[order]
    model = _model(kernel, sigma, max_rank)
    chosen = f"fixed at {kernel} and {sigma:.3g}, the best on a grid by evidence"
    if options["method"] == "mcmc":
        if len(x) <= _SAMPLED_ROWS and len(x) * min(len(x), max_rank) ** 2 <= _SAMPLED_WORK:
            model, chosen = _model(free, SIGMA, max_rank), f"sampled from {free} and {SIGMA}"
        else:
            chosen += "; with this much data they are not sampled"
        if len(x) > _LARGE:
            options = options | {"tune": 50, "draws": options["draws"] or 500}
    fit = quiet_fit(model, options, x, later, weights=_weights(inflation))

    idata, checks = fit.idata.copy(), [check for check in fit.checks if check.convergence]
    point = _effect_sizes([(idata["point_estimate"]["theta"].to_numpy(), later)])
    idata["point_estimate"] = idata["point_estimate"].to_dataset().assign(point)
    if fit.method != "map":
        posterior = _with_effect_sizes(fit, later)
        idata["posterior"] = posterior
        if fit.method == "mcmc":
            names = [*solution_of(fit).problem.dims, "log_glr", "kl"]
            checks = convergence_checks(posterior[names], idata["sample_stats"].to_dataset())
    settings = {
        "kernel and σ": chosen,
        "basis": f"rank {fit.rank}, which leaves out {fit.basis_error:.1%} of the prior variance",
    }
    return replace(fit, idata=idata.map_over_datasets(_unsorted, order)), checks, settings


def _unsorted(group: xr.Dataset, order: Array) -> xr.Dataset:
    """A group of the fit, with its rows back in the order that they came in."""
    if "obs" not in group.dims:
        return group
    return group.isel(obs=np.argsort(order)).assign_coords(obs=np.arange(len(order)))


def _with_effect_sizes(fit: Fit, later: Array) -> xr.Dataset:
    """The posterior, with the size of the change for each draw."""
    posterior = fit.idata["posterior"].to_dataset()
    if "theta" in posterior:
        sizes = _effect_sizes([(posterior["theta"].to_numpy(), later)])
    else:
        draws = solution_of(fit).draws(residual=False)
        chunks = draws.chunks(draws.problem.data, draws.problem.family)
        sizes = _effect_sizes((theta[0][..., 0], rows.y) for theta, rows in chunks)
    shape = posterior.sizes["chain"], posterior.sizes["draw"]
    return posterior.assign({k: (("chain", "draw"), v.reshape(shape)) for k, v in sizes.items()})
