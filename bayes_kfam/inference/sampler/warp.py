"""A change of scale for each hyperparameter, which takes the skew out of its posterior.

The data often bound a length scale from below and leave it the prior's long tail above. No one step
size suits both sides. With d = η − c, the joint move therefore works in

    t = d − b √(d² + w²),    |b| < 1,

whose slope passes from 1 + b to 1 − b within about w of c. Its inverse has a closed form too. The
three numbers minimise Var(t) Var(∂ log p / ∂t), which is 1 for a normal and more for any other.
That is the Fisher divergence from the nearest normal, by which nutpie fits its normalising flows.
"""

import itertools
from typing import NamedTuple, Self

import numpy as np

from bayes_kfam._util.arrays import Array

#: The candidates: c as a quantile of the draws, b, and w as a share of their sd.
_QUANTILES, _BENDS, _WIDTHS = (
    (0.1, 0.3, 0.5, 0.7, 0.85, 0.95),
    np.linspace(-0.75, 0.75, 11),
    (0.5, 1.0),
)
#: The cost of a bend, as a factor 1 + this × b² on the divergence, lest it follow chance.
_PENALTY = 0.3


class Warp(NamedTuple):
    """c, b and w, for each entry of η."""

    centre: Array
    bend: Array
    width: Array

    @classmethod
    def none(cls, size: int) -> Self:
        """t = η."""
        return cls(np.zeros(size), np.zeros(size), np.ones(size))

    @classmethod
    def fitted(cls, points: Array, gradients: Array) -> Self:
        """The best of the candidates, for draws (n, η) and the log density's gradients at them."""
        sds = points.std(axis=0) + 1e-12
        grid = itertools.product(np.quantile(points, _QUANTILES, axis=0), _BENDS, _WIDTHS)
        each = [cls(c, np.full(len(sds), b), w * sds) for c, b, w in grid]
        scores = [
            warp.forward(points).var(axis=0)
            * warp.pull(points, gradients).var(axis=0)
            * (1 + _PENALTY * warp.bend**2)
            for warp in each
        ]
        return cls(*np.array(each)[np.argmin(scores, axis=0), :, np.arange(len(sds))].T)

    def forward(self, point: Array) -> Array:
        """t, from η."""
        gap = point - self.centre
        return gap - self.bend * np.hypot(gap, self.width)

    def inverse(self, t: Array) -> Array:
        """η, from t."""
        rest = 1 - self.bend**2
        return self.centre + (t + self.bend * np.sqrt(t**2 + rest * self.width**2)) / rest

    def slope(self, point: Array) -> Array:
        """dt / dη."""
        gap = point - self.centre
        return 1 - self.bend * gap / np.hypot(gap, self.width)

    def pull(self, point: Array, gradient: Array) -> Array:
        """The gradient of t's log density, from that of η's."""
        slope, root = self.slope(point), np.hypot(point - self.centre, self.width)
        return (gradient + self.bend * self.width**2 / root**3 / slope) / slope
