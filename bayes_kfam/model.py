"""The model that users write down: a family, a kernel and their hyperparameters."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_kfam import families
from bayes_kfam._util.arguments import check_count, check_fraction, choose, quoted, read_seed
from bayes_kfam._util.arrays import Seed, spread_indices
from bayes_kfam.checks import warn_of_failures
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.terms import Term
from bayes_kfam.families.base import Family, Latent
from bayes_kfam.inference.mcmc import Sampling
from bayes_kfam.inference.point import solve_point
from bayes_kfam.inference.run import METHODS, basis_limits, infer
from bayes_kfam.kernels import Kernel
from bayes_kfam.kernels.base import Inputs
from bayes_kfam.kernels.joint import JointKernel
from bayes_kfam.kernels.priors import Hyper, check_hyper, describe, is_prior, rescaled
from bayes_kfam.results.fit import Fit
from bayes_kfam.storage.registry import attributes, stored

if TYPE_CHECKING:
    import pymc as pm

    from bayes_kfam.workflow.predictive import PredictiveCheck


def _named_family(name: Any) -> Family:
    classes = [getattr(families, exported) for exported in families.__all__]
    named = {cls.name: cls for cls in classes if hasattr(cls, "name")}
    return named[choose(name, named, "family")]()


@stored("kernel_model")
class KernelModel:
    """A Gaussian-process prior θ ~ GP(0, σ² k) with an exponential family as the likelihood.

    Each hyperparameter is a number (fixed), a PreliZ distribution (its prior) or None (a prior
    scaled to the data).

    Parameters
    ----------
    family : str or family object
        A name such as "bernoulli", or an object from `bayes_kfam.families` with settings.
    kernel : Kernel, optional
        By default an RBF kernel. A family with several latents also takes one for each.
    sigma : float, PreliZ distribution or None
        The prior scale of θ. A family with several latents also takes one for each.
    intercept : bool
        Add a constant to θ, where the family has use for one.
    standardize : bool
        Centre and scale the columns, and a real-valued response. With this and `intercept` off,
        the MAP is exactly the estimator of Canu and Smola.
    tolerance : float, optional
        The variance, as a share of k(x, x), that the low-rank basis may leave out at a row.
    max_rank : int, optional
        The most features in the basis. A fit warns if that leaves out much.

    Examples
    --------
    >>> x = np.linspace(0, 1, 40)
    >>> fit = KernelModel("bernoulli").fit(x, x > 0.5, method="map")
    >>> fit.classify([0.1, 0.9])
    array([False,  True])
    """

    def __init__(
        self,
        family: str | Family,
        *,
        kernel: Kernel | Sequence[Kernel | None] | None = None,
        sigma: Hyper = None,
        intercept: bool = True,
        standardize: bool = True,
        tolerance: float | None = None,
        max_rank: int | None = None,
    ) -> None:
        self.family = family if isinstance(family, Family) else _named_family(family)
        for each in kernel if isinstance(kernel, list | tuple) else [kernel]:
            if not isinstance(each, Kernel | None):
                raise ValueError(
                    f"kernel must be an object such as bk.kernels.RBF(), not {each!r}."
                )
        for each in sigma if isinstance(sigma, list | tuple) else [sigma]:
            check_hyper(each, "sigma")
        self.kernel = kernel
        self.sigma = sigma
        self.intercept = bool(intercept)
        self.standardize = bool(standardize)
        self.tolerance = None if tolerance is None else check_fraction(tolerance, "tolerance")
        self.max_rank = None if max_rank is None else check_count(max_rank, "max_rank")

    def __repr__(self) -> str:
        settings = [
            f"{name}={describe(value) if is_prior(value) else repr(value)}"
            for name, value in attributes(self).items()
            if name != "family" and value is not None and value is not True
        ]
        return f"KernelModel({', '.join([repr(self.family), *settings])})"

    def build(
        self, X: Any, y: Any = None, *, weights: Any = None, exposure: Any = None
    ) -> "pm.Model":
        """The PyMC model, to sample or to extend. The arguments are those of `fit`.

        Its basis serves length scales down to the 2.5% quantile of their prior.
        """
        problem = self._problem(X, y, weights=weights, exposure=exposure)
        limits = basis_limits(problem, "mcmc", self.tolerance, self.max_rank)
        low, middle = problem.prior_quantile(0.025), problem.prior_quantile(0.5)
        problem = problem.with_pivots(np.where(problem.is_lengthscale, low, middle), *limits)
        if problem.family.has_free_margin:
            problem = solve_point(problem, middle).problem
        from bayes_kfam.core.pymc_model import build_model

        return build_model(problem)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        method: str = "mcmc",
        weights: Any = None,
        exposure: Any = None,
        draws: int | None = None,
        tune: int = 300,
        chains: int = 4,
        sampler: str = "transport",
        n_jobs: int | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> Any:
        """Fit the model, and warn of any check that fails.

        Parameters
        ----------
        X : table or array, (rows, columns)
            Numbers, booleans or times. One dimension is read as one column.
        y : (rows,), optional
            The response, for the families that have one.
        method : {"mcmc", "laplace", "map"}
            MAP and Laplace choose free hyperparameters by evidence times prior (by
            cross-validation for the hinge loss). MCMC samples them.
        weights : positive number or (rows,), optional
            Powers on the rows' likelihoods: a weight of 2 counts a row twice.
        exposure : positive number or (rows,), optional
            For the Poisson family.
        draws : int, optional
            For each chain. By default 250 for Laplace and 1,000 for MCMC, where chains that fail
            their checks are also run up to eight times as long, and thinned.
        tune, chains : int
            Warm-up draws for each chain, and the number of chains.
        sampler : {"transport", "nuts"}
            The package's own PyMC step method, or nutpie's NUTS, which is the slower reference.
        n_jobs : int, optional
            Workers for the chains, as in joblib. The draws do not depend on it.
        random_seed : int or Generator, optional
        progressbar : bool
            Show progress once the work has taken a few seconds.

        Returns
        -------
        Fit
            Of a subclass with the further methods that suit the family.
        """
        started = time.perf_counter()
        choose(method, METHODS, "method")
        default_draws = 1000 if method == "mcmc" else 250
        sampling = Sampling(
            choose(sampler, ("transport", "nuts"), "sampler"),
            check_count(default_draws if draws is None else draws, "draws", 4),
            check_count(tune, "tune", 0),
            check_count(chains, "chains"),
            n_jobs,
            read_seed(random_seed),
            progressbar,
            doublings=3 if draws is None else 0,
            default_tolerance=self.tolerance is None,
        )
        problem = self._problem(X, y, weights=weights, exposure=exposure)
        limits = basis_limits(problem, method, self.tolerance, self.max_rank)
        fields = infer(problem, method, *limits, sampling, any_rank=self.max_rank is None)
        fit: Fit = problem.family.result_type()(model=self, **fields)
        warn_of_failures(fit.checks)
        return replace(fit, seconds=time.perf_counter() - started)

    def check_prior(
        self,
        X: Any,
        y: Any = None,
        *,
        exposure: Any = None,
        draws: int = 500,
        random_seed: Seed = None,
    ) -> "PredictiveCheck":
        """Simulate data sets from the prior at these rows, and set the real one beside them.

        The result has a `table`, a `plot()` and an `idata` with the groups that ArviZ expects.
        """
        from bayes_kfam.workflow.prior import check_prior

        return check_prior(self, self._problem(X, y, exposure=exposure), draws, random_seed)

    def joint_kernel(self, X: Any, y: Any = None) -> JointKernel:
        """k((x, y), (x′, y′)), with the scaling and the classes of this data.

        All hyperparameters must be fixed. Otherwise use a fit's `joint_kernel`.
        """
        problem = self._problem(X, y)
        if problem.hyperparameters:
            names = quoted(free.name for free, _ in problem.hyperparameters)
            raise ValueError(f"Fix {names} to a number, or use the joint_kernel of a fit.")
        return problem.family.joint_kernel_type()(problem.family, problem.bind(np.empty(0)))

    def _problem(self, X: Any, y: Any, **rows: Any) -> Problem:
        """The model on this data, with its defaults filled in and no pivots yet."""
        family = self.family.learn(X, y, standardize=self.standardize)
        data = family.encode(X, y, **rows)
        latents = family.latents(data)
        names = [latent.name for latent in latents if latent.sigma is not None]
        kernels = _for_each(self.kernel, names, "kernel")
        sigmas = _for_each(self.sigma, names, "sigma")
        inputs = family.kernel_inputs(data)
        terms = []
        for latent in latents:
            suffix = f"_{latent.name}" if sum(not each.shared for each in latents) > 1 else ""
            kernel, sigma = kernels.get(latent.name), sigmas.get(latent.name)
            terms.append(self._term(family, latent, suffix, kernel, sigma, inputs))
        return Problem(family, data, tuple(terms))

    def _term(
        self,
        family: Family,
        latent: Latent,
        suffix: str,
        kernel: Kernel | None,
        sigma: Hyper,
        inputs: Inputs,
    ) -> Term:
        intercept = latent.shared or (self.intercept and latent.intercept_sd > 0)
        if latent.sigma is not None:
            kernel = (family.default_kernel() if kernel is None else kernel)._resolve(inputs)
        term = Term(latent, suffix, kernel, sigma, intercept, inputs.names, inputs.x[:0])
        if kernel is None or sigma is not None:
            return term
        # The default σ is for k(x, x) = 1, which a dot-product kernel can be far from.
        typical = kernel._bind([(n, name, prior.ppf(0.5)) for n, name, prior in kernel._free()])
        variance = typical._diagonal(inputs.x[spread_indices(len(inputs.x), 1000)]).mean()
        return replace(term, sigma=rescaled(latent.sigma, variance**-0.5 if variance > 0 else 1.0))


def _for_each(setting: Any, latents: list[str], what: str) -> dict[str, Any]:
    if not isinstance(setting, list | tuple):
        if setting is not None and not latents:
            raise ValueError(f"This family has no latent function, so it takes no {what}.")
        return dict.fromkeys(latents, setting)
    if len(setting) != len(latents):
        raise ValueError(
            f"{what} has {len(setting)} entries, but the family's latents are {quoted(latents)}."
        )
    return dict(zip(latents, setting, strict=True))
