"""Bayesian kernel exponential families, after Canu and Smola."""

from bayes_kfam import kernels
from bayes_kfam.storage import load

__all__ = ["kernels", "load"]
