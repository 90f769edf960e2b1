"""The steps around a fit: predictive checks, sensitivity, and comparing methods and models."""

from bayes_kfam.workflow.methods import compare
from bayes_kfam.workflow.ranking import compare_models

__all__ = ["compare", "compare_models"]
