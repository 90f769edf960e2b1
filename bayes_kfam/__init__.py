"""Bayesian kernel exponential families, after Canu and Smola."""

from bayes_kfam import families, kernels
from bayes_kfam.checks import ConvergenceWarning
from bayes_kfam.model import KernelModel
from bayes_kfam.report import report
from bayes_kfam.storage import load

__all__ = ["ConvergenceWarning", "KernelModel", "families", "kernels", "load", "report"]
