"""Bayesian kernel exponential families, after Canu and Smola."""

from importlib import import_module
from types import ModuleType

from bayes_kfam import datasets, families, gp, kernels
from bayes_kfam.change import Monitor, change_test, detect_changes
from bayes_kfam.checks import ConvergenceWarning
from bayes_kfam.families.conjugate import Conjugate
from bayes_kfam.model import KernelModel
from bayes_kfam.report import report
from bayes_kfam.sampling import sample
from bayes_kfam.storage import load
from bayes_kfam.workflow import compare, compare_models

__all__ = [
    "Conjugate",
    "ConvergenceWarning",
    "KernelModel",
    "Monitor",
    "change_test",
    "compare",
    "compare_models",
    "datasets",
    "detect_changes",
    "families",
    "gp",
    "kernels",
    "load",
    "report",
    "sample",
]


def __getattr__(name: str) -> ModuleType:
    if name == "estimators":  # on first use, since scikit-learn takes a second to import
        return import_module("bayes_kfam.estimators")
    raise AttributeError(f"module 'bayes_kfam' has no attribute {name!r}")
