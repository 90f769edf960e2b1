"""The model that users write down: a family, a kernel and their hyperparameters."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack, cast, overload

import numpy as np

from bayes_kfam import families
from bayes_kfam._util.arguments import check_count, check_flag, check_fraction, choose, quoted
from bayes_kfam._util.arrays import Seed
from bayes_kfam.checks import warn_of_failures
from bayes_kfam.core.additions import with_sparse_parts
from bayes_kfam.core.assembly import Kernels, Sigmas, assemble
from bayes_kfam.core.budget import Budget
from bayes_kfam.core.copies import with_plausible_weights
from bayes_kfam.core.joint import ModelKernel
from bayes_kfam.core.problem import Problem
from bayes_kfam.data.schema import Reading, RowValues
from bayes_kfam.data.tables import TableLike
from bayes_kfam.families.base import Family, train
from bayes_kfam.families.bernoulli import Bernoulli
from bayes_kfam.families.boosting import Boosting
from bayes_kfam.families.categorical import Categorical
from bayes_kfam.families.chain import Chain
from bayes_kfam.families.conditional_density import ConditionalDensity
from bayes_kfam.families.conjugate import Conjugate
from bayes_kfam.families.density import Density
from bayes_kfam.families.gaussian import GaussianFamily
from bayes_kfam.families.graphical import GaussianGraphical
from bayes_kfam.families.hinge import Hinge
from bayes_kfam.families.markov_field import MarkovField
from bayes_kfam.families.one_class import OneClass
from bayes_kfam.families.ordinal import Ordinal
from bayes_kfam.families.parametric import ParametricFamily
from bayes_kfam.families.point_process import PointProcess
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.inference.pipeline import infer, plan_for_any_sampler
from bayes_kfam.kernels import Kernel
from bayes_kfam.kernels.base import leaves_of
from bayes_kfam.kernels.groups import group_columns
from bayes_kfam.kernels.joint import Joint, JointKernel
from bayes_kfam.kernels.priors import (
    FromPyMC,
    check_hyper,
    describe_settings,
)
from bayes_kfam.kernels.stationary import Periodic
from bayes_kfam.results.chain import ChainFit
from bayes_kfam.results.classification import BoostingFit, ClassifierFit
from bayes_kfam.results.density import ConditionalDensityFit, DensityFit, PointProcessFit
from bayes_kfam.results.extension import Extend, infer_extended
from bayes_kfam.results.fit import Fit, solution_of
from bayes_kfam.results.fit.state import new_fit
from bayes_kfam.results.graphical import GraphicalFit
from bayes_kfam.results.kinds import fit_class
from bayes_kfam.results.margin import HingeFit, OneClassFit
from bayes_kfam.results.markov_field import MarkovFieldFit, with_matched_shares
from bayes_kfam.results.predictive import PredictiveCheck
from bayes_kfam.results.prior import check_prior
from bayes_kfam.results.regression import RegressionFit
from bayes_kfam.results.tree import build_tree
from bayes_kfam.storage.registry import attributes, stored

if TYPE_CHECKING:
    import pymc as pm


def _named_family(name: object) -> Family:
    classes = [getattr(families, exported) for exported in families.__all__]
    named = {cls.name: cls for cls in classes if hasattr(cls, "name")}
    return named[choose(name, named, "family")]()


class ModelSettings(TypedDict, total=False):
    kernel: Kernels
    sigma: Sigmas
    intercept: bool | Conjugate
    standardize: bool
    tolerance: float | None
    max_rank: int | None


@stored("kernel_model")
class KernelModel[R: Fit]:
    """A Gaussian-process prior θ ~ GP(0, σ² k) with an exponential family as the likelihood.

    Each hyperparameter is a number (fixed), a PreliZ distribution (its prior) or None (a prior
    scaled to the data). For `build` it may also be a PyMC variable.

    Parameters
    ----------
    family : str or family object
        A name such as "bernoulli", or an object from `bayes_kfam.families` with settings.
    kernel : Kernel, optional
        By default an RBF kernel for one or two numeric columns. For a table with more, or with
        categories, a Matérn 5/2 kernel with a length scale for each column, plus a linear one.
        A family with several latents also takes one for each. `Joint` sets the kernel on y too.
    sigma : float, PreliZ distribution or None
        The prior scale of θ. A family with several latents also takes one for each.
    intercept : bool or Conjugate
        Add a constant to θ, where the family has use for one. Its prior is normal, or this one.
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

    # For editors and type checkers: the kind of fit that each family gives.
    # fmt: off
    @overload
    def __init__(self: "KernelModel[ClassifierFit]", family: Literal["bernoulli", "categorical", "ordinal"] | Bernoulli | Categorical | Ordinal, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[BoostingFit]", family: Literal["boosting"] | Boosting, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[MarkovFieldFit]", family: Literal["markov_field"] | MarkovField, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[HingeFit]", family: Literal["hinge"] | Hinge, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[OneClassFit]", family: Literal["one_class"] | OneClass, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[RegressionFit]", family: Literal["normal", "natural_normal", "student_t", "gamma", "poisson", "negative_binomial", "binomial", "beta", "weibull", "hurdle_gamma", "hurdle_negative_binomial"] | GaussianFamily | ParametricFamily, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[ConditionalDensityFit]", family: Literal["conditional_density"] | ConditionalDensity, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[DensityFit]", family: Literal["density"] | Density, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[PointProcessFit]", family: Literal["point_process"] | PointProcess, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[ChainFit]", family: Literal["chain"] | Chain, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[GraphicalFit]", family: Literal["gaussian_graphical"] | GaussianGraphical, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    @overload
    def __init__(self: "KernelModel[Fit]", family: str | Family, **settings: Unpack[ModelSettings]) -> None: ...  # noqa: E501
    # fmt: on
    def __init__(
        self,
        family: str | Family,
        *,
        kernel: Kernels = None,
        sigma: Sigmas = None,
        intercept: bool | Conjugate = True,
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
        self.intercept = (
            intercept if isinstance(intercept, Conjugate) else check_flag(intercept, "intercept")
        )
        self.standardize = check_flag(standardize, "standardize")
        self.tolerance = None if tolerance is None else check_fraction(tolerance, "tolerance")
        self.max_rank = None if max_rank is None else check_count(max_rank, "max_rank")

    def __repr__(self) -> str:
        shown = {k: v for k, v in attributes(self).items() if k != "family" and v is not True}
        return f"KernelModel({', '.join([repr(self.family), *describe_settings(shown)])})"

    def build(
        self,
        X: TableLike,
        y: RowValues = None,
        *,
        weights: RowValues = None,
        exposure: RowValues = None,
        trials: RowValues = None,
        offset: RowValues = None,
        censored: RowValues = None,
        missing: str = "error",
        name: str = "",
    ) -> "pm.Model":
        """Build the PyMC model, to sample or to extend.

        Its basis serves the posterior that `fit` samples, whose modes are searched for first, and
        length scales down to the 2.5% quantile of their prior.

        Parameters
        ----------
        X, y, weights, exposure, trials, offset, censored, missing
            As for `fit`.
        name : str
            A prefix for its variables, for when it is built inside another model, as a part of it.

        Returns
        -------
        pymc.Model
            With the free hyperparameters, the weights and any intercept as its free variables, and
            the latent at the rows as "theta".

        Examples
        --------
        >>> model = KernelModel("poisson").build([0.0, 1.0, 2.0, 3.0], [1, 0, 4, 6])
        >>> [variable.name for variable in model.free_RVs]
        ['lengthscale', 'sigma', 'intercept', 'weights']
        """
        from bayes_kfam.core.pymc_model import build_model

        rows = {"weights": weights, "exposure": exposure, "trials": trials}
        rows |= {"offset": offset, "censored": censored}
        problem = with_plausible_weights(_assembled(self, X, y, missing, rows))
        problem, budget = _budgeted(self, problem, "mcmc", adapts=True)
        plan = plan_for_any_sampler(problem, budget, progressbar=True)
        return build_model(plan.with_basis, name=name)

    def fit(
        self,
        X: TableLike,
        y: RowValues = None,
        *,
        method: str = "mcmc",
        weights: RowValues = None,
        exposure: RowValues = None,
        trials: RowValues = None,
        offset: RowValues = None,
        censored: RowValues = None,
        missing: str = "error",
        extend: Extend | None = None,
        draws: int | None = None,
        tune: int = 300,
        chains: int = 4,
        sampler: str = "transport",
        n_jobs: int | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> R:
        """Fit the model, and warn of any check that fails.

        Parameters
        ----------
        X : table or array, (rows, columns)
            Numbers, booleans, times, text or categoricals. One dimension is read as one column.
        y : (rows,), optional
            The response, for the families that have one.
        method : {"mcmc", "laplace", "map"}
            MAP and Laplace choose free hyperparameters by evidence times prior (by
            cross-validation for the hinge loss). MCMC samples them.
        weights : positive number or (rows,), optional
            Powers on the rows' likelihoods: a weight of 2 counts a row twice, in the fit and in all
            that it reports. Divide survey weights by their mean.
        exposure : positive number or (rows,), optional
            For the poisson and negative_binomial families.
        trials : positive whole number or (rows,), optional
            For the binomial family, whose y counts the successes.
        offset : number or (rows,), optional
            A known part that is added on the scale of the link: as log odds, as a log, or for
            normal and student_t in the units of y. Give it to the predictions too.
        censored : (rows,) of bool, optional
            True where y is only a lower bound. For the weibull, gamma and normal families.
        missing : {"error", "drop", "keep"}
            For rows with a missing value. "keep" makes it a level of its own or, for a number, the
            column's mean plus an indicator; y may have none. Predictions follow this choice, and
            after "drop" are NaN at such rows.
        extend : function, optional
            Is given the built PyMC model, inside its context, and adds to it. The posterior is then
            the extended model's. It needs MCMC, and is called again if the basis must grow.
        draws : int, optional
            For each chain. By default 250 for Laplace and 1,000 for MCMC, where chains that fail
            their checks run on until they pass, up to 32 times as long, and are thinned.
        tune, chains : int
            The most warm-up draws for each chain, and the number of chains.
        sampler : {"transport", "nuts"}
            The package's own sampler, or nutpie's NUTS, which is the slower reference.
        n_jobs : int, optional
            Workers for the chains, as in joblib. By default they take all the cores if that saves
            time, unless the fit is itself in a worker. The draws do not depend on it.
        random_seed : int or Generator, optional
        progressbar : bool
            Show progress once the work has taken a few seconds.

        Returns
        -------
        Fit
            Of a subclass with the further methods that suit the family.
        """
        started = time.perf_counter()
        options = RunOptions.read(
            method=method,
            sampler=sampler,
            draws=draws,
            tune=tune,
            chains=chains,
            n_jobs=n_jobs,
            random_seed=random_seed,
            progressbar=progressbar,
        )
        if extend is not None and not (callable(extend) and method == "mcmc"):
            raise ValueError(
                "`extend` must be a function of the PyMC model, and needs method='mcmc': the other "
                "methods never evaluate that model, and would ignore what it adds."
            )
        rows = {"weights": weights, "exposure": exposure, "trials": trials}
        problem = problem_of(self, X, y, missing, **rows, offset=offset, censored=censored)
        fit = fit_problem(self, with_plausible_weights(problem), options, extend, adapts=True)
        warn_of_failures(fit.checks)
        return replace(fit, seconds=time.perf_counter() - started)

    def check_prior(
        self,
        X: TableLike,
        y: RowValues = None,
        *,
        exposure: RowValues = None,
        trials: RowValues = None,
        offset: RowValues = None,
        missing: str = "error",
        draws: int = 500,
        random_seed: Seed = None,
    ) -> PredictiveCheck:
        """Simulate data sets from the prior at these rows, and set the real one beside them.

        Parameters
        ----------
        X, y, exposure, trials, offset, missing
            As for `fit`.
        draws : int
            The number of data sets.
        random_seed : int or Generator, optional

        Returns
        -------
        PredictiveCheck
            With a `table`, a `plot()`, and an `idata` with the groups that ArviZ expects.

        Examples
        --------
        >>> x = np.linspace(0, 1, 20)
        >>> check = KernelModel("poisson").check_prior(x, np.arange(20) // 4, random_seed=0)
        >>> check.idata["prior_predictive"]["y"].shape
        (1, 500, 20)
        """
        problem = problem_of(self, X, y, missing, exposure=exposure, trials=trials, offset=offset)
        return check_prior(problem, self.tolerance, self.max_rank, draws, random_seed)

    def joint_kernel(self, X: TableLike, y: RowValues = None) -> JointKernel:
        """The joint kernel k((x, y), (x′, y′)), with the scaling and the classes of this data.

        All hyperparameters must be fixed. Otherwise use a fit's `joint_kernel`.

        Parameters
        ----------
        X, y
            As for `fit`.

        Returns
        -------
        JointKernel
            Call it on rows and their responses for the matrix.

        Examples
        --------
        >>> model = KernelModel("bernoulli", kernel=bk.kernels.RBF(1.0), sigma=1.0)
        >>> x, y = [0.0, 1.0, 0.0, 1.0], ["no", "yes", "no", "yes"]
        >>> model.joint_kernel(x, y)(x[:2], y[:2]).round(2)
        array([[ 1.  , -0.14],
               [-0.14,  1.  ]])
        """
        problem = problem_of(self, X, y)
        if problem.hyperparameters:
            names = quoted(free.name for free, _ in problem.hyperparameters)
            raise ValueError(f"Fix {names} to a number, or use the joint_kernel of a fit.")
        return ModelKernel(problem.family, problem.bind(np.empty(0)))


def fit_problem[R: Fit](
    model: KernelModel[R],
    problem: Problem,
    options: RunOptions,
    extend: Extend | None = None,
    *,
    adapts: bool = False,
) -> R:
    """Fit the `problem_of` this model, and warn of nothing.

    It is for callers that judge the result's `checks` themselves. inference/pipeline.py does the
    work. Unless it `adapts`, it is of the model as given, on a low-rank basis alone.
    """
    (problem, budget), extension = _budgeted(model, problem, options.method, adapts), None
    if extend is None:
        found = infer(problem, budget, options)
        idata = build_tree(found.estimate, found.posterior, found.statistics, options.seed)
    else:
        found, idata, extension = infer_extended(problem, extend, budget, options)
    fit = new_fit(fit_class(problem.family), model, options, found, idata, extension)
    return cast(R, replace(fit, _problem=with_matched_shares(solution_of(fit))))


def _budgeted(
    model: KernelModel, problem: Problem, method: str, adapts: bool
) -> tuple[Problem, Budget]:
    """The problem with the sparse parts that it needs at any hyperparameters, and its budget."""
    problem = with_sparse_parts(problem) if adapts and not model.max_rank else problem
    budget = Budget.of(problem, method, model.tolerance, model.max_rank)
    return problem, replace(budget, adapts=adapts)


def problem_of(
    model: KernelModel, X: TableLike, y: RowValues, missing: str = "error", **rows: RowValues
) -> Problem:
    """The model bound to its training data, as `fit_problem` takes it."""
    problem = _assembled(model, X, y, missing, rows)
    names = [free.name for free, _ in problem.hyperparameters if isinstance(free.prior, FromPyMC)]
    if names:
        raise ValueError(
            f"PyMC variables, as for {quoted(names)}, belong to a model of your own. Call `build` "
            "inside it and then `bk.sample`, or give a PreliZ distribution."
        )
    return problem


def _assembled(
    model: KernelModel, X: TableLike, y: RowValues, missing: str, rows: dict[str, RowValues]
) -> Problem:
    """Read the user's table as the kernels need it, and bind the model to it."""
    kernels = model.kernel if isinstance(model.kernel, Sequence) else [model.kernel]
    kernels = [kernel.x if isinstance(kernel, Joint) else kernel for kernel in kernels]
    leaves = [leaf for kernel in kernels if kernel for leaf in leaves_of(kernel)]
    periodic = any(isinstance(leaf, Periodic) for leaf in leaves)  # which a warp would spoil
    reading = Reading(
        model.standardize,
        missing,
        partial(group_columns, leaves),
        model.standardize and not periodic,
    )
    family, data = train(model.family, X, y, reading, **rows)
    return assemble(family, data, model.kernel, model.sigma, model.intercept, model.standardize)
