"""A problem from the user's settings: defaults filled in, and no pivots yet."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.terms import Term
from bayes_kfam.data.observations import Data
from bayes_kfam.families.base import Family
from bayes_kfam.families.integrated import IntegratedFamily
from bayes_kfam.families.latent import Latent
from bayes_kfam.kernels.base import Kernel, free_parameters, kernel_diagonal, resolved, with_values
from bayes_kfam.kernels.inputs import default_lengthscale
from bayes_kfam.kernels.priors import Hyper, rescaled
from bayes_kfam.kernels.stationary import RBF

type Kernels = Kernel | Sequence[Kernel | None] | None
type Sigmas = Hyper | Sequence[Hyper]


def assemble(
    family: Family, data: Data, kernel: Kernels, sigma: Sigmas, intercept: bool
) -> Problem:
    """For a trained family. `kernel` and `sigma` serve all its latents, or hold one for each."""
    latents, inputs = family.latents(data), family.kernel_inputs(data)
    names = [latent.name for latent in latents if latent.sigma is not None]
    kernels, sigmas = _for_each(kernel, names, "kernel"), _for_each(sigma, names, "sigma")
    default = family.default_kernel() if isinstance(family, IntegratedFamily) else RBF()
    terms = []
    for latent in latents:
        suffix = f"_{latent.name}" if sum(not each.shared for each in latents) > 1 else ""
        own, scale = None, sigmas.get(latent.name)
        if latent.name in kernels:
            narrow = replace(inputs, lengthscale=partial(default_lengthscale, log_sd=0.5))
            own = resolved(kernels[latent.name] or default, narrow if latent.smooth else inputs)
            scale = _default_sigma(latent, own, inputs.x) if scale is None else scale
        constant = latent.shared or (intercept and latent.intercept_sd > 0)
        terms.append(Term(latent, suffix, own, scale, constant, inputs.names, inputs.x[:0]))
    return Problem(family, data, tuple(terms))


def _default_sigma(latent: Latent, kernel: Kernel, x: Array) -> Hyper:
    """A family's default is for k(x, x) = 1, which a dot-product kernel can be far from."""
    medians = [(leaf, name, prior.ppf(0.5)) for leaf, name, prior in free_parameters(kernel)]
    variance = kernel_diagonal(with_values(kernel, medians), x[spread_indices(len(x), 1000)]).mean()
    return rescaled(latent.sigma, variance**-0.5 if variance > 0 else 1.0)


def _for_each(setting: Kernels | Sigmas, latents: list[str], what: str) -> dict[str, Any]:
    if not isinstance(setting, list | tuple):
        if setting is not None and not latents:
            raise ValueError(f"This family has no latent function, so it takes no {what}.")
        return dict.fromkeys(latents, setting)
    if len(setting) != len(latents):
        raise ValueError(
            f"{what} has {len(setting)} entries, but the family's latents are {quoted(latents)}."
        )
    return dict(zip(latents, setting, strict=True))
