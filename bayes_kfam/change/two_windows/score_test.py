"""The test of p(y | x): a score test of δ + δ(x) in the later window, under the no-change fit.

Under the alternative, the natural parameter θ(x) gains a constant δ and a smooth function δ(x) in
the later window. Window labels cannot be permuted, since x alone may tell the windows apart.

The fit has θ = Dw, with the design D (rows, weights) and standard normal weights w. Let u and W be
the log likelihood's gradient and information in θ, Z (rows, entries) the design of the change, and
A = (I + DᵀWD)⁻¹ DᵀWZ. The efficient score for the change is

    s = (Z − DA)ᵀ u + Aᵀ w

and its null distribution comes from new u under the fit and new w from the prior. The second term
is the uncertainty in θ, which grows where the later x lie beyond the earlier ones.

This is a variance-component score test (Lin 1997), with a parametric or residual bootstrap. Its
statistic is the Bayes factor of `score.py`, with s in place of the sums of features.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from scipy import linalg

from bayes_kfam._util.arrays import Array, draw_index, logsumexp
from bayes_kfam._util.parallel import progress
from bayes_kfam.change.score import ScoreFeatures, in_value_order, log_mean_exp, typical_distance
from bayes_kfam.change.two_windows.permutation import NullDistribution, Permutations
from bayes_kfam.core.objective import Objective
from bayes_kfam.data.observations import Data
from bayes_kfam.families import Normal, StudentT
from bayes_kfam.families.curvature import RowCurvature
from bayes_kfam.kernels import RBF
from bayes_kfam.results.solution import Solution

# Prior standard deviations of the change, in those of one row's noise. A wider range would suit
# more sizes, and each a little less.
_CHANGE_SDS = np.array([0.25, 0.5, 1.0, 2.0])
# The length scales of δ(x), in median distances: a local change and a broad one.
_LENGTHSCALES = (0.7, 2.0)
# The most features for each. More would follow finer changes, and slow each resample.
_RANK = 30
# The prior weight of a new noise level, against 1 for a change in the mean. More would take power
# from the mean.
_NOISE_WEIGHT = 0.25
# The prior sd of the log noise variance's intercept, wide because the fit chose it freely.
_NOISE_LEVEL_SD = 3.0


@dataclass(frozen=True, eq=False)
class LatentScore:
    """The score of a change in one latent function of the fit, such as the mean or the noise.

    `models` pairs each prior weight with flags for the entries of the score that the model uses.
    """

    scores: Array  # u, by (row, function)
    information: Array  # the diagonal of W, likewise
    leverage: Array  # by row; zero where there are several functions
    unexplained: Array  # Z − DA, by (row, function, entry)
    explained: Array  # A
    weights: Array  # w
    variance: Array  # of s under no change: ZᵀW(Z − DA)
    models: list[tuple[float, Array]]

    @classmethod
    def of(
        cls, design: Array, weights: Array, scores: Array, blocks: Array, changes: list[Array]
    ) -> "LatentScore":
        """From the fit's D, w and u, and W as `blocks` of shape (rows, functions, functions).

        `changes` holds the design of δ, and those of δ(x) at each length scale.
        """
        width, information = scores.shape[1], np.einsum("ijj->ij", blocks)
        change = np.hstack(changes) / np.sqrt(information.mean())
        gram = RowCurvature(blocks).gram([np.hstack([design, change])], [width])
        own = np.tile(np.arange(len(gram) // width) < design.shape[1], width)
        factor = linalg.cho_factor(gram[np.ix_(own, own)] + np.eye(own.sum()), lower=True)
        explained = linalg.cho_solve(factor, gram[np.ix_(own, ~own)])
        unexplained = -design @ explained.reshape(width, design.shape[1], -1)
        for j, entries in enumerate(np.split(np.arange(explained.shape[1]), width)):
            unexplained[j][:, entries] += change
        leverage = np.zeros(len(design))
        if width == 1:
            whitened = linalg.solve_triangular(factor[0], design.T, lower=True)
            leverage = information[:, 0] * np.einsum("ij,ij->j", whitened, whitened)
        kind = np.tile(np.repeat(range(len(changes)), [c.shape[1] for c in changes]), width)
        smooth = len(changes) - 1
        models = [(1.0, kind == 0)] + [
            (1 / smooth, np.isin(kind, (0, 1 + k))) for k in range(smooth)
        ]
        variance = gram[np.ix_(~own, ~own)] - gram[np.ix_(~own, own)] @ explained
        parts = unexplained.transpose(1, 0, 2), explained, weights.ravel(), variance
        return cls(scores, information, leverage, *parts, models)

    @property
    def residuals(self) -> Array:
        """Pearson residuals: each row's score over its standard deviation."""
        return self.scores / np.sqrt(np.maximum(self.information, 1e-12))

    def score(self, scores: Array, weights: Array) -> Array:
        """s for each of several sets of u and w, as (sets, entries)."""
        return np.tensordot(scores, self.unexplained, 2) + weights @ self.explained

    def log_masses(self, score: Array) -> list[Array]:
        """The log of each model's prior weight times its Bayes factor, for each row of `score`."""
        masses = []
        for weight, entries in self.models:
            variances, axes = np.linalg.eigh(self.variance[np.ix_(entries, entries)])
            gain = np.maximum(variances, 0)[:, None] * _CHANGE_SDS**2
            squares = (score[:, entries] @ axes) ** 2
            grid = squares @ (_CHANGE_SDS**2 / (1 + gain)) - np.log1p(gain).sum(axis=0)
            masses.append(np.log(weight) + log_mean_exp(grid / 2))
        return masses


class ScoreTest:
    """The score test from the `solution` of a fit to both windows together.

    `x` is the encoded other columns, as (rows, features), and `later` flags the second window.
    """

    def __init__(self, solution: Solution, x: Array, later: Array) -> None:
        problem, family, self._later = solution.problem, solution.family, later
        objective = Objective.at(problem, solution.point_values)
        flat = problem.flat_weights(solution.point, 1)[0]
        theta, weights = objective.theta(flat), problem.split(flat)
        scores, width = objective.likelihood(theta)[1], problem.widths[0]
        blocks = cast(RowCurvature, objective.curvature(theta)).blocks
        if isinstance(family, StudentT):
            # Its own score fades to nothing far out, and would take a huge step for outliers.
            # Huber's stops at the same height, and stays there.
            scale = family.scale(theta)[:, None]
            errors, peak = problem.data.y[:, None] - theta[0], np.abs(scores[0] * scale).max()
            scores[0] = np.clip(errors / scale, -peak, peak) / scale
        distance, flag = typical_distance(in_value_order(x)), 1.0 * later[:, None]
        changes = [flag] + [
            flag
            * ScoreFeatures.of(
                x, tolerance=1e-3, max_rank=_RANK, kernels=[RBF(s * distance)]
            ).features
            for s in _LENGTHSCALES
        ]
        mean = LatentScore.of(
            objective.dense_designs[0], weights[0], scores[0], blocks[:, :width, :width], changes
        )
        self._parts = [mean]
        if isinstance(family, Normal):
            # The noise's level was fitted as a hyperparameter, so it gets a column of the design.
            # The fitted mean shrinks each squared residual by its leverage, which is added back.
            design = np.broadcast_to(objective.dense_designs[1], (len(x), weights[1].shape[1]))
            noise = LatentScore.of(
                np.column_stack([design, np.full(len(x), _NOISE_LEVEL_SD)]),
                np.append(weights[1], 0),
                scores[1] + mean.leverage[:, None] / 2,
                blocks[:, 1:, 1:],
                [flag],
            )
            self._parts.append(replace(noise, models=[(2 * _NOISE_WEIGHT, noise.models[0][1])]))
        self._classes = None
        if family.schema.has_classes:
            labelled = (
                family.prepare(Data(problem.data.x, np.full(len(x), code)))
                for code in range(len(family.schema.classes))
            )
            each = [family.value_and_gradient(theta, data)[1][0] for data in labelled]
            self._classes = family.expectation(theta, problem.data), np.stack(each, axis=1)

    @property
    def residuals(self) -> Array:
        return self._parts[0].residuals

    def calibrate(self, resamples: Permutations, serial: tuple[float, float]) -> NullDistribution:
        """The log Bayes factor and its null distribution.

        Overdispersion is divided out of the observed score, and so are the `serial` factors on the
        variance of the scores for the mean and for the noise.
        """
        observed, factors = [], []
        for part, factor in zip(self._parts, serial, strict=False):
            if self._classes is None:
                factor *= max(1.0, part.residuals.var() / (1 - part.leverage.mean()))
            observed.append(part.score(part.scores[None], part.weights[None]) / np.sqrt(factor))
            factors.append(factor)
        rng, batch = np.random.default_rng(resamples.seed), 1 + 2_000_000 // self.residuals.size
        sizes = np.diff([*range(0, resamples.count, batch), resamples.count])
        null = [
            self._log_bayes_factor(self._resampled(size, factors, rng))
            for size in progress(sizes, "Resampling", resamples.progressbar)
        ]
        return NullDistribution.of(self._log_bayes_factor(observed)[0], np.concatenate(null))

    def _resampled(self, size: int, factors: list[float], rng: np.random.Generator) -> list[Array]:
        """`size` draws of s under no change, for each latent function.

        Classes are drawn from the fitted probabilities. For numbers, Pearson residuals are
        resampled.
        """
        n, found = len(self._later), []
        rows = rng.integers(n, size=(size, n))
        for part, factor in zip(self._parts, factors, strict=True):
            if self._classes is None:
                pool = part.residuals - part.residuals.mean()
                scores = pool[rows] / max(pool.std(), 1e-12) * np.sqrt(part.information)
            else:
                chances, each = self._classes
                drawn = draw_index(np.broadcast_to(chances, (size, *chances.shape)), rng)
                scores = each[np.arange(n), drawn]
            # The factor inflates the noise, and leaves the uncertainty in θ as it is.
            weights = rng.standard_normal((size, len(part.weights))) / np.sqrt(factor)
            found.append(part.score(scores, weights))
        return found

    def _log_bayes_factor(self, scores: list[Array]) -> Array:
        pairs = zip(self._parts, scores, strict=True)
        masses = np.column_stack([mass for part, score in pairs for mass in part.log_masses(score)])
        return logsumexp(masses) - np.log(sum(w for part in self._parts for w, _ in part.models))
