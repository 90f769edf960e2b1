"""Kernels on the inputs. Combine them with `+` and `*`, or subclass `Kernel` for your own."""

from bayes_kfam.kernels.base import Constant, Kernel
from bayes_kfam.kernels.cliques import Cliques
from bayes_kfam.kernels.dot_product import Linear, Polynomial
from bayes_kfam.kernels.groups import Group
from bayes_kfam.kernels.joint import Joint
from bayes_kfam.kernels.stationary import RBF, B3Spline, Laplacian, Matern32, Matern52, Periodic
from bayes_kfam.kernels.stumps import Stumps

__all__ = [
    "RBF",
    "B3Spline",
    "Cliques",
    "Constant",
    "Group",
    "Joint",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern32",
    "Matern52",
    "Periodic",
    "Polynomial",
    "Stumps",
]
