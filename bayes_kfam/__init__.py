"""Bayesian kernel exponential families, after Canu and Smola."""

from importlib import import_module
from typing import Any

from bayes_kfam import families, kernels
from bayes_kfam.checks import ConvergenceWarning
from bayes_kfam.model import KernelModel
from bayes_kfam.report import report
from bayes_kfam.results import chain, classification, density, graphical, margin, regression  # noqa
from bayes_kfam.storage import load as _load

__all__ = ["ConvergenceWarning", "KernelModel", "families", "kernels", "load", "report"]


def load(path: Any) -> Any:
    import_module("bayes_kfam.change")
    return _load(path)


def __getattr__(name: str) -> Any:
    if name in ("datasets", "estimators"):
        return import_module("bayes_kfam." + name)
    if name in ("change_test", "detect_changes", "Monitor"):
        return getattr(import_module("bayes_kfam.change"), name)
    if name in ("compare", "compare_models"):
        return getattr(import_module("bayes_kfam.workflow"), name)
    raise AttributeError(name)
