"""Sample a PyMC model of your own."""

from dataclasses import replace
from typing import TYPE_CHECKING

import xarray as xr

from bayes_kfam._util.arguments import check_count, check_fraction
from bayes_kfam._util.arrays import Seed
from bayes_kfam.checks import warn_of_failures
from bayes_kfam.inference.options import RunOptions

if TYPE_CHECKING:
    import pymc as pm


def sample(
    draws: int | None = None,
    *,
    tune: int | None = None,
    chains: int = 4,
    model: "pm.Model | None" = None,
    sampler: str = "transport",
    random_seed: Seed = None,
    progressbar: bool = True,
    **options: object,
) -> xr.DataTree:
    """Draws from the model's posterior, exactly as it is written, with checks that warn.

    A model that holds `bk.gp.Latent` terms, or comes from `build`, gets the package's own sampler.
    Any other goes to `pm.sample`. So does one with discrete variables, one that uses the terms'
    weights directly, and one with over 3,000 unknowns.

    Parameters
    ----------
    draws : int, optional
        For each chain. By default 1,000, and our own chains that fail their checks run on until
        they pass, up to 32 times as long, and are thinned.
    tune : int, optional
        The most warm-up draws for each chain: by default 300, or 1,000 for `pm.sample`.
    chains : int
        The number of independent chains.
    model : pymc.Model, optional
        By default the one in whose context this is called.
    sampler : {"transport", "nuts"}
        "nuts" always uses `pm.sample`.
    random_seed : int or Generator, optional
    progressbar : bool
        Show progress once the work has taken a few seconds.
    **options
        Those of `pm.sample`. Our sampler takes `initvals`, `target_accept`, `var_names`, `quiet`
        and `cores`, which is the `n_jobs` of a fit. Any other option selects `pm.sample`.

    Returns
    -------
    xarray.DataTree
        Its attribute "checks" has a line for each check, and "converged" is 1 or 0. `report` takes
        it, and so does `arviz.loo`, since it has the log likelihood unless that is over 400 MB.

    See Also
    --------
    bayes_kfam.gp.Latent : The Gaussian process for such a model, with an example.
    """
    import pymc as pm

    from bayes_kfam.inference.pymc_sampling import ModelRun, basis_checks

    model = pm.modelcontext(model)
    if "target_accept" in options:
        check_fraction(options["target_accept"], "target_accept")
    cores = options.get("cores")
    sampling = RunOptions.read(
        sampler=sampler,
        draws=draws,
        tune=300 if tune is None else tune,
        chains=chains,
        n_jobs=None if cores is None else check_count(cores, "cores"),
        random_seed=random_seed,
        progressbar=progressbar and not options.get("quiet"),
    )
    run = ModelRun(model, sampling, options)
    idata, checks = run.sample(nuts_tune=1000 if tune is None else tune, scored=True)
    for weights, check in basis_checks(model, idata["posterior"].to_dataset()).items():
        checks.append(replace(check, detail=f"for {weights}, {check.detail}"))
    warn_of_failures(checks)
    idata.attrs["checks"] = "\n".join(map(str, checks))
    idata.attrs["random_seed"] = str(sampling.seed)
    idata.attrs["converged"] = int(all(check.passed for check in checks if check.convergence))
    return idata
