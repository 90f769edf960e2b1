"""Importing this registers every kind of fit, so that `load` knows them all."""

from bayes_kfam.results import chain, classification, density, graphical, margin, regression

__all__ = ["chain", "classification", "density", "graphical", "margin", "regression"]
