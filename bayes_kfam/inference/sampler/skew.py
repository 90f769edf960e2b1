"""A change of variable that takes the skewness out of each hyperparameter's posterior.

The data bound a length scale sharply from below, and often hardly from above. Steps that are short
enough for the one side then take long to cross the other. So the joint move works in y, where

    η = y + s (√(w² + (y − m)²) − w).

The slope of η rises from 1 − s on the left to 1 + s on the right. This is the sinh–arcsinh
transformation of Jones and Pewsey (2009) with no change in kurtosis. m and w are the draws' mean
and sd. s minimises the variance of y times that of the log density's gradient in y. That product is
1 for a normal distribution, and more for any other (Stam 1959).
"""

from typing import NamedTuple, Self

import numpy as np

from bayes_kfam._util.arrays import Array

#: The values of s that are tried. The extremes make one side six times as long as the other.
_TILTS = np.tanh(np.linspace(-0.9, 0.9, 13))


class Skew(NamedTuple):
    """m, w and s, for each entry of η."""

    middle: Array
    width: Array
    tilt: Array

    @classmethod
    def none(cls, size: int) -> Self:
        """The identity."""
        return cls(np.zeros(size), np.ones(size), np.zeros(size))

    @classmethod
    def fitted(cls, points: Array, gradients: Array) -> Self:
        """To draws (n, η), and the log density's gradients at them."""
        middle, width = points.mean(axis=0), points.std(axis=0) + 1e-12
        each = cls(middle, width, _TILTS[:, None, None])
        y = each.unskewed(points)
        products = y.var(axis=1) * np.mean(each.pull(y, gradients) ** 2, axis=1)
        return cls(middle, width, _TILTS[products.argmin(axis=0)])

    def skewed(self, y: Array) -> Array:
        """η, from y."""
        return y + self.tilt * (np.hypot(self.width, y - self.middle) - self.width)

    def unskewed(self, point: Array) -> Array:
        """y, from η."""
        gap, rest = point - self.middle + self.tilt * self.width, 1 - self.tilt**2
        return self.middle + (gap - self.tilt * np.sqrt(gap**2 + rest * self.width**2)) / rest

    def log_jacobian(self, y: Array) -> float:
        """What the log density of y has beside that of η."""
        gap = y - self.middle
        return np.log1p(self.tilt * gap / np.hypot(self.width, gap)).sum()

    def pull(self, y: Array, gradient: Array) -> Array:
        """The gradient of the log density of y, from that of η."""
        radius = np.hypot(self.width, gap := y - self.middle)
        slope = 1 + self.tilt * gap / radius
        return gradient * slope + self.tilt * self.width**2 / (radius**3 * slope)
