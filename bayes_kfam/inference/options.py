"""How a fit is to be run: its method, and the number and length of its chains."""

from dataclasses import dataclass
from typing import Self

from bayes_kfam._util.arguments import check_count, check_flag, check_jobs, choose, read_seed
from bayes_kfam._util.arrays import Seed

METHODS = ("map", "laplace", "mcmc")


@dataclass(frozen=True)
class RunOptions:
    """The arguments of `KernelModel.fit` that are not data, checked and with defaults filled in."""

    method: str
    sampler: str
    draws: int
    tune: int
    chains: int
    n_jobs: int | None
    seed: int
    progressbar: bool
    #: Whether the user left `draws` out. Chains then run on until they pass, and are thinned to it.
    default_draws: bool = False
    #: Whether MAP and Laplace fail a check when they ignore a second mode of the hyperparameters.
    check_modes: bool = True

    @classmethod
    def read(
        cls,
        *,
        method: str = "mcmc",
        sampler: str = "transport",
        draws: int | None = None,
        tune: int = 300,
        chains: int = 4,
        n_jobs: int | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
        check_modes: bool = True,
    ) -> Self:
        """From the arguments of `KernelModel.fit`. Only with no `draws` are chains lengthened."""
        usual = 1000 if method == "mcmc" else 250
        return cls(
            choose(method, METHODS, "method"),
            choose(sampler, ("transport", "nuts"), "sampler"),
            check_count(usual if draws is None else draws, "draws", 4),
            check_count(tune, "tune", 0),
            check_count(chains, "chains"),
            check_jobs(n_jobs),
            read_seed(random_seed),
            check_flag(progressbar, "progressbar"),
            draws is None,
            check_modes,
        )
