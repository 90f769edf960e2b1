"""From a `Problem` to its estimate, draws and checks. Begin with `pipeline.py`.

    search/                            choose the hyperparameters
    point.py                           the MAP, by mode.py, dual.py or support_vectors.py
    laplace.py                         Gaussian draws about it
    sampling_plan.py, mcmc.py          MCMC for our own models, by chains.py and sampler/ or nuts.py
    workers.py                         where the chains run
    pymc_sampling.py                   the same chains for any PyMC model
    diagnostics.py, family_checks.py   checks
    learning_rate.py, sandwich.py      the width of a posterior whose loss is no likelihood
    gaussian.py                        Gaussian approximations
    factors.py, bordered.py            their Cholesky factors, dense or sparse
    varying_noise.py                   the mode of a noise latent, by REML
    options.py, time_estimate.py       the settings of a run, and the warning of a long one

`core/__init__.py` defines the symbols. Nothing here knows a concrete family, or warns of a failed
check: the public call does that.
"""
