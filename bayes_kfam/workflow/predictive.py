"""Where the API reference has `PredictiveCheck`."""

from bayes_kfam.results.predictive import PredictiveCheck

__all__ = ["PredictiveCheck"]
