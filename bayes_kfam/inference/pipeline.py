"""One fit from start to end: choose the hyperparameters, solve or sample, and check.

`infer` is the whole of it. Every method first optimises the hyperparameters. The MAP and Laplace
then hold them at the optimum (empirical Bayes), and MCMC starts its chains there.
`core/__init__.py` defines pivots, basis, weights and the other terms.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from bayes_kfam._util.memory import require_memory
from bayes_kfam._util.parallel import blas_threads
from bayes_kfam.checks import Check
from bayes_kfam.core.budget import Budget
from bayes_kfam.core.problem import Problem
from bayes_kfam.inference.diagnostics import basis_check
from bayes_kfam.inference.family_checks import ModeForChecks
from bayes_kfam.inference.growing_basis import at_short_scales
from bayes_kfam.inference.laplace import laplace_draws
from bayes_kfam.inference.learning_rate import with_learning_rate
from bayes_kfam.inference.mcmc import sample_posterior
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.inference.point import PointEstimate, solve_point
from bayes_kfam.inference.sampling_plan import SamplingPlan, plan_sampling
from bayes_kfam.inference.search.choice import Choice, choose_hyperparameters
from bayes_kfam.inference.search.evidence import cost_of_basis
from bayes_kfam.inference.search.residuals import residual_checks
from bayes_kfam.inference.support_vectors import solve_in_support_vectors
from bayes_kfam.inference.time_estimate import TimeEstimate

#: The values at knots in all of Laplace's default draws, and the fewest draws in a chain. More
#: draws steady an interval, and each holds every knot.
_DRAWN_KNOTS, _FEWEST_DRAWS = 50_000_000, 16
#: A basis that leaves out much still passes if it costs no more log likelihood than the first in
#: all, or than the second for each row.
_HARMLESS, _HARMLESS_A_ROW = 1.0, 0.002
#: The sites from which a fit may use several BLAS threads. On smaller matrices they mostly wait for
#: each other, and make it several times as slow.
_THREADED_FROM = 5000


@dataclass(frozen=True, eq=False)
class Inference:
    """The result of a fit. A MAP has no `posterior`, and only MCMC has sampler `statistics`."""

    estimate: PointEstimate
    checks: list[Check]
    posterior: xr.Dataset | None = None
    statistics: xr.Dataset | None = None
    #: The share of the prior variance that the basis leaves out.
    basis_error: float = 0.0

    @property
    def log_evidence(self) -> float | None:
        """Laplace's approximation to log p(y | X), where it is defined and was worked out."""
        problem, mode = self.estimate.problem, self.estimate.mode
        if not problem.family.has_evidence or mode.factor is None:
            return None
        # Laplace's integral has a factor √(2π) for each weight. A standard normal prior's constant
        # cancels it, but the prior of a conjugate intercept is already in the objective.
        conjugate = sum(term.latent.width for term in problem.terms if term.latent.law)
        return float(mode.log_evidence + conjugate * np.log(2 * np.pi) / 2)


def infer(problem: Problem, budget: Budget, options: RunOptions) -> Inference:
    """Fit a problem, whose terms have no pivots yet.

    Parameters
    ----------
    problem : Problem
    budget : Budget
        The limits on the basis.
    options : RunOptions
        The method, and the number and length of any chains.

    Returns
    -------
    Inference
        It holds any failed checks, of which nothing has warned.
    """
    _refuse_what_cannot_work(problem, budget, options)
    timer, sampled = TimeEstimate(options.method, options.progressbar), options.method == "mcmc"

    with _threads_for(problem):
        problem = with_learning_rate(problem, budget, timer)
        choice = choose_hyperparameters(problem, budget, timer, curvature=sampled)
        problem, budget = choice.problem, budget.beside_sparse_parts(choice.problem)
        options = _with_affordable_draws(problem, options)

        if sampled:
            plan = plan_sampling(choice, budget)
            budget = replace(budget, max_rank=plan.max_rank)
            inference = _sample(plan, options, timer)
        else:
            checks = choice.checks + (choice.mode_checks if options.check_modes else [])
            inference = _solve(problem, choice, checks, budget, options)

        return checked(inference, budget)


def _threads_for(problem: Problem) -> AbstractContextManager[object]:
    return blas_threads(1 if len(problem.sites) < _THREADED_FROM else None)


def _refuse_what_cannot_work(problem: Problem, budget: Budget, options: RunOptions) -> None:
    """Raise at once if the method does not suit the family, or the draws cannot be kept."""
    if options.method == "laplace" and not problem.family.is_smooth:
        raise ValueError(
            f"The {problem.family.name} loss is not a likelihood and has no curvature, so it has "
            "no Laplace approximation. Use method='map', or 'mcmc' for its generalised posterior."
        )
    if options.method != "map":
        size = min(budget.max_rank, len(problem.sites)) * sum(problem.widths)
        count = options.chains * options.draws
        require_memory(3 * count * size, f"Keeping {count:,} draws", "Lower `draws` or `chains`.")


def _with_affordable_draws(problem: Problem, options: RunOptions) -> RunOptions:
    """Fewer of Laplace's draws by default where each has very many knots, or else a refusal."""
    sites = problem.basis_sites
    knots = sum(t.latent.width * p.count_knots(sites) for t in problem.terms for p in t.sparse)
    if not knots or options.method == "map":
        return options
    if options.method == "laplace" and options.default_draws:
        draws = np.clip(_DRAWN_KNOTS // (knots * options.chains), _FEWEST_DRAWS, options.draws)
        options = replace(options, draws=int(draws))
    count, copies = options.chains * options.draws, 8 if options.method == "mcmc" else 3
    require_memory(
        copies * count * knots,
        f"Keeping {count:,} draws at {knots:,} places or groups",
        "Lower `draws`" + ", or use method='laplace'" * (options.method == "mcmc") + ".",
    )
    return options


def _solve(
    problem: Problem, choice: Choice, checks: list[Check], budget: Budget, options: RunOptions
) -> Inference:
    """The MAP at the chosen hyperparameters and, for Laplace, Gaussian draws about it."""
    values, laplace, posterior = choice.values, options.method == "laplace", None
    estimate = solve_in_support_vectors(problem, values, budget)
    if estimate is None:
        problem = problem.with_pivots(values, budget.tolerance, budget.max_rank)
        estimate = solve_point(problem, values, dense=laplace, near=choice.near)
    checks = [*checks, estimate.mode.check]
    if laplace:
        posterior, domain_checks = laplace_draws(estimate, options)
        checks += domain_checks
    return Inference(replace(estimate, objective=None), checks, posterior)  # its design is large


def _sample(plan: SamplingPlan, options: RunOptions, timer: TimeEstimate) -> Inference:
    """MCMC. The search only gave the chains their start, so its checks do not count."""
    estimate, samples = sample_posterior(plan, options, timer)
    posterior = samples.posterior.drop_vars("theta", errors="ignore")
    return Inference(estimate, samples.checks, posterior, samples.statistics)


def checked(inference: Inference, budget: Budget, remedy: str | None = None) -> Inference:
    """Add the checks of the basis and the residuals, and the family's own.

    A basis is least accurate at short length scales, so after MCMC it is checked at their posterior
    5% quantiles.

    Parameters
    ----------
    inference : Inference
    budget : Budget
        The limits under which the basis was chosen.
    remedy : str or None
        Replaces the usual advice for a basis that is too coarse.

    Returns
    -------
    Inference
        A copy, with those checks and its `basis_error`.
    """
    estimate, posterior, error = inference.estimate, inference.posterior, 0.0
    problem, values, checks = estimate.problem, estimate.values, list(inference.checks)
    if posterior is not None and inference.statistics is not None:
        drawn = problem.flat_values(posterior, posterior.sizes["chain"] * posterior.sizes["draw"])
        values = at_short_scales(estimate, drawn)
    if (rank := max(term.rank for term in problem.terms)) and not estimate.exact:
        error = float((errors := problem.basis_errors(values)).max())
        remedy = remedy or ("raise `max_rank`" if rank >= budget.max_rank else "lower `tolerance`")
        rows = problem.data.total(np.ones(len(problem.data)))
        cost = cost_of_basis(problem, estimate.mode, errors) if estimate.mode.factor else np.inf
        harmless = cost <= max(_HARMLESS, _HARMLESS_A_ROW * rows)
        checks.append(basis_check(rank, error, remedy, 1.0 if harmless else budget.tolerance))
    if budget.adapts:
        checks += residual_checks(problem, estimate.mode.theta, estimate.mode.gradient)
    checks += problem.family.checks(ModeForChecks(estimate, budget))
    return replace(inference, checks=checks, basis_error=error)


def plan_for_any_sampler(problem: Problem, budget: Budget, progressbar: bool) -> SamplingPlan:
    """Plan the basis of a PyMC model, which the user may extend.

    The extended model's posterior is unknown, so the basis is made accurate both where this
    problem's posterior lies and at the length scales' 2.5% prior quantiles.

    Parameters
    ----------
    problem : Problem
        With no pivots yet.
    budget : Budget
    progressbar : bool

    Returns
    -------
    SamplingPlan
        Its problem has any learning rate or free margin set.
    """
    timer = TimeEstimate("map", progressbar)
    with _threads_for(problem):
        problem = with_learning_rate(problem, budget, timer)
        choice = choose_hyperparameters(problem, budget, timer, curvature=True)
        problem = choice.problem
        plan = plan_sampling(choice, budget.beside_sparse_parts(problem))
    low, middle = problem.prior_quantile(0.025), problem.prior_quantile(0.5)
    plan = replace(
        plan,
        served=np.vstack([plan.served, np.where(problem.is_lengthscale, low, middle)]),
        shares=np.append(plan.shares, 1.0),
        tolerance=np.minimum(plan.tolerance, budget.tolerance),
    )
    if problem.family.has_free_margin:
        plan = replace(plan, problem=solve_point(plan.with_basis, choice.values).problem)
    return plan
