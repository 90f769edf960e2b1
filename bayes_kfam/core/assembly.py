"""A problem from the user's settings: defaults filled in, and no pivots yet."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, logsumexp
from bayes_kfam.core.budget import NOISE_RANK
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.terms import Term
from bayes_kfam.data.observations import Data
from bayes_kfam.data.weights import representative_rows
from bayes_kfam.families.base import Family
from bayes_kfam.families.conjugate import Conjugate
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.kernels import tabular
from bayes_kfam.kernels.base import Kernel, free_parameters, kernel_diagonal, resolved, with_values
from bayes_kfam.kernels.groups import groups_in, with_amplitudes, without_groups
from bayes_kfam.kernels.inputs import default_lengthscale
from bayes_kfam.kernels.joint import Joint
from bayes_kfam.kernels.priors import FromPyMC, Hyper, is_prior, rescaled

type Kernels = Kernel | Sequence[Kernel | None] | None
type Sigmas = Hyper | Sequence[Hyper]


def assemble(
    family: Family,
    data: Data,
    kernel: Kernels,
    sigma: Sigmas,
    intercept: bool | Conjugate,
    standardize: bool,
) -> Problem:
    """Give each of a trained family's latents a term, with every default filled in.

    Parameters
    ----------
    family : Family
    data : Data
        As `families.base.train` returns them.
    kernel, sigma, intercept, standardize
        As for `KernelModel`. `kernel` and `sigma` serve all the latents, or hold one for each.

    Returns
    -------
    Problem
        With no pivots yet.
    """
    if isinstance(kernel, Joint):
        family, kernel = family.with_joint_kernel(kernel)
    if isinstance(intercept, Conjugate):
        family = intercept.as_intercept(family)
    latents, inputs = family.all_latents(data), family.kernel_inputs(data)
    if data.offset is not None and not (family.latent_is_mean or latents[0].law):
        latents[0] = replace(
            latents[0], intercept_mean=latents[0].intercept_mean - _typical_offset(family, data)
        )
    names = [latent.name for latent in latents if latent.sigma is not None]
    kernels, sigmas = _for_each(kernel, names, "kernel"), _for_each(sigma, names, "sigma")
    columns = _table_columns(family) if kernel is None and standardize else []
    terms = []
    for latent in latents:
        alone = latent.name == "theta" or sum(not each.shared for each in latents) == 1
        own, most_rank = kernels.get(latent.name), None
        unset = latent.name in kernels and (own is None or (latent.smooth and own is kernel))
        scale = FromPyMC.of(sigmas.get(latent.name), "sigma")
        if level := latent.level:
            latent = replace(latent, level=(level[0], FromPyMC.of(level[1], level[0])))
        if columns and latent.name in kernels and latent.smooth:
            own, most_rank = tabular.for_the_noise(inputs, columns), NOISE_RANK
        elif columns and latent.name in kernels:
            own = tabular.for_the_mean(
                inputs, columns, family.schema.has_classes, family.has_log_link
            )
        elif latent.name in kernels:
            own = own or family.default_kernel()
            if latent.smooth and isinstance(kernel, Kernel) and groups_in(kernel):
                own, most_rank = without_groups(kernel), NOISE_RANK
            elif scale is None or is_prior(scale):
                own = with_amplitudes(own, groups_only=latent.smooth)
            narrow = replace(inputs, lengthscale=partial(default_lengthscale, log_sd=0.5))
            own = own and resolved(own, narrow if latent.smooth else inputs)
        if own is not None and scale is None:
            scale = default_sigma(latent, own, inputs.x)
        constant = latent.shared or (bool(intercept) and latent.intercept_sd > 0)
        suffix = "" if alone else f"_{latent.name}"
        term = Term(latent, suffix, own, scale, constant, inputs.names, inputs.x[:0])
        terms.append(replace(term, most_rank=most_rank, tabular=bool(columns), is_default=unset))
    return Problem(family, data, tuple(terms))


def _typical_offset(family: Family, data: Data) -> float:
    """What the offsets add to θ overall. Under a log link they then act as exposures do."""
    offsets, weights = np.ravel(family.offset(data)), data.weighted(np.ones(len(data)))
    if family.has_log_link:
        return float(logsumexp(offsets + np.log(weights / weights.sum())))
    return float(np.average(offsets, weights=weights))


def _table_columns(family: Family) -> list[int]:
    """The columns for the default kernel for tables, or none if the family's own default applies.

    Its length scales are chosen by the gradient of the evidence, which needs independent rows.
    """
    schema = family.schema
    used = np.flatnonzero(~schema.columns.constant).tolist()
    by_rows = family.is_smooth and not family.has_quadrature
    mixed = len(used) > 2 or schema.columns.categories[used].any()
    suited = by_rows and schema.conditional and not schema.sequences
    return used if suited and mixed and len(used) <= tabular.MOST_COLUMNS else []


def default_sigma(latent: LatentFunction, kernel: Kernel, x: Array) -> Hyper:
    """The latent's default σ, divided by the square root of the mean of k(x, x) over the rows x.

    The default is meant for k(x, x) = 1, from which a dot-product kernel can be far.
    """
    medians = [(leaf, name, prior.ppf(0.5)) for leaf, name, prior in free_parameters(kernel)]
    rows = x[representative_rows(1000, None, x)]
    variance = kernel_diagonal(with_values(kernel, medians), rows).mean()
    return rescaled(latent.sigma, variance**-0.5 if variance > 0 else 1.0)


def _for_each(setting: Kernels | Sigmas, latents: list[str], what: str) -> dict[str, Any]:
    """The setting for each latent, by name, from one for all or a list with one for each."""
    if not isinstance(setting, list | tuple):
        if setting is not None and not latents:
            raise ValueError(f"This family has no latent function, so it takes no {what}.")
        return dict.fromkeys(latents, setting)
    if len(setting) != len(latents):
        raise ValueError(
            f"{what} has {len(setting)} entries, but the family's latents are {quoted(latents)}."
        )
    return dict(zip(latents, setting, strict=True))
