"""The exact MAP of a margin loss, by a semismooth Newton augmented Lagrangian method.

The loss of row i is the largest of a few functions f_ic(w), its *pieces*, which are affine in the
weights w. A hinge has two: 0 and ρ − the margin. So the MAP is the saddle point

    min over w, max over s, of    |w|² / 2 + Σᵢ Σ_c s_ic f_ic(w),

where each row's dual variables sᵢ lie on the simplex. The code calls them `shares`, with shape
(rows, pieces). With a penalty parameter t, and P the projection on the simplex, each round solves

    w + Σᵢ Σ_c P(sᵢ + t fᵢ(w))_c ∇f_ic = 0

for w by Newton's method, then sets s to that projection and raises t (Li, Sun and Toh 2018). Off
the support vectors, the sloping pieces' shares become exactly zero. Only rows with two or more
positive shares, which lie at a kink of the loss, enter the Hessian, so a step is cheap. The Hessian
jumps where a row reaches a kink, so the line search finds the root of the slope and does not
backtrack.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.linalg import cholesky, solve
from bayes_kfam.checks import Check
from bayes_kfam.core.objective import Objective
from bayes_kfam.families.margin import MarginFamily, Margins
from bayes_kfam.inference.mode import Mode

#: Rounds before giving up. About twenty suffice, so more only prolong a failure.
MAX_ROUNDS = 100


def project_on_simplex(points: Array) -> Array:
    """The nearest point to each row whose entries are at least 0 and sum to 1."""
    if points.shape[1] == 2:
        second = np.clip((1 + points[:, 1] - points[:, 0]) / 2, 0, 1)
        return np.column_stack([1 - second, second])
    points = points - points.max(axis=1, keepdims=True)
    ranked = -np.sort(-points, axis=1)
    shifts = (ranked.cumsum(axis=1) - 1) / np.arange(1, points.shape[1] + 1)
    return np.maximum(points - shifts.max(axis=1, keepdims=True), 0)


@dataclass(frozen=True)
class _Pieces:
    """The loss's pieces as a linear map of the unknowns: the weights, then any free margin."""

    margins: Margins
    design: Array

    def push(self, unknowns: Array) -> Array:
        """The change in the pieces (rows, pieces) that these unknowns make."""
        width = self.margins.slopes.shape[2]
        theta = self.design @ unknowns[: width * self.design.shape[1]].reshape(width, -1).T
        pieces = np.einsum("icj,ij->ic", self.margins.slopes, theta)
        if self.margins.price is not None:
            pieces[:, -1] += unknowns[-1]
        return pieces

    def pull(self, shares: Array) -> Array:
        """The loss's gradient in the unknowns, when the pieces have these shares."""
        pulled = -(self.margins.pull(shares).T @ self.design).ravel()
        if self.margins.price is None:
            return pulled
        return np.append(pulled, shares[:, -1].sum() - self.margins.price)

    def kinks(self, shares: Array, penalty: float) -> "_Kinks":
        """U, such that the smoothed loss has the Hessian Uᵀ U.

        Its rows are Helmert contrasts among the pieces that have a positive share in a row of data.
        """
        rows = np.flatnonzero(np.count_nonzero(shares, axis=1) > 1)
        tied = shares[rows] > 0
        earlier = tied.cumsum(axis=1) - tied
        row, piece = np.nonzero(tied & (earlier > 0))
        count = earlier[row, piece, None]
        position = np.arange(shares.shape[1])
        contrast = (tied[row] & (position < piece[:, None])) / count - (position == piece[:, None])
        contrast *= np.sqrt(penalty * count / (count + 1))
        slopes = np.einsum("rc,rcj->rj", contrast, self.margins.slopes[rows[row]])
        margin = contrast[:, :0] if self.margins.price is None else contrast[:, -1:]
        return _Kinks(slopes, self.design[rows[row]], margin)


@dataclass(frozen=True)
class _Kinks:
    """The matrix U whose row i is slopes[i] ⊗ design[i], followed by margin[i]."""

    slopes: Array
    design: Array
    margin: Array

    def push(self, vector: Array) -> Array:
        """U v."""
        size = len(vector) - self.margin.shape[1]
        theta = self.design @ vector[:size].reshape(self.slopes.shape[1], -1).T
        return (self.slopes * theta).sum(axis=1) + self.margin @ vector[size:]

    def pull(self, vector: Array) -> Array:
        """Uᵀ v."""
        return np.append((self.slopes.T * vector) @ self.design, vector @ self.margin)

    def solve(self, diagonal: Array, gradient: Array) -> Array:
        """(diag + Uᵀ U)⁻¹ gradient, factorising whichever side of U is smaller."""
        count, columns = self.design.shape
        if count == 0:
            return gradient / diagonal
        if count >= len(diagonal):
            whole = (self.slopes[:, :, None] * self.design[:, None]).reshape(count, -1)
            whole = np.hstack([whole, self.margin]) if self.margin.size else whole
            return solve(cholesky(whole.T @ whole + np.diag(diagonal)), gradient)
        design = self.design / np.sqrt(diagonal[:columns])
        gram = design @ design.T
        gram *= self.slopes @ self.slopes.T
        if self.margin.size:
            gram += (self.margin / diagonal[-1]) @ self.margin.T
        gram.reshape(-1)[:: count + 1] += 1
        factor = cholesky(gram)

        def inverse(vector: Array) -> Array:
            return (vector - self.pull(solve(factor, self.push(vector / diagonal)))) / diagonal

        # Woodbury's subtraction loses digits at a high penalty. Iterative refinement regains them.
        step = inverse(gradient)
        return step + inverse(gradient - diagonal * step - self.pull(self.push(step)))


def solve_margins(objective: Objective, tolerance: float = 1e-9) -> tuple[Mode, MarginFamily]:
    """Find the MAP of the weights under a margin loss.

    Parameters
    ----------
    objective : Objective
        Of a problem with one term, whose family is a `MarginFamily`.
    tolerance : float
        The relative duality gap at which to stop.

    Returns
    -------
    Mode
        With no Cholesky factor. Its gradient is the subgradient that the dual variables give.
    MarginFamily
        The family, with its margin ρ set if that was free, as in the ν-SVM.
    """
    problem = objective.problem
    family = problem.family
    assert isinstance(family, MarginFamily)
    margins = family.margins(problem.data)
    linear = _Pieces(margins, objective.dense_designs[0])
    precision = np.append(problem.precision, [] if margins.price is None else [0.0])
    flat = precision == 0
    unknowns = np.zeros(len(precision))
    pieces = margins.offsets.copy()
    shares = np.full(pieces.shape, 1 / pieces.shape[1])
    # The penalty starts low, which smooths the loss on the scale of θ, and rises in each round.
    variance = float(np.mean(np.einsum("ij,ij->i", linear.design, linear.design))) or 1.0
    penalty, largest_penalty = 0.3 / np.sqrt(variance), 1e7 / variance

    for rounds in range(1, MAX_ROUNDS + 1):  # noqa: B007
        # Unknowns with a flat prior get a proximal term, which makes each round strictly convex.
        diagonal, previous = np.where(flat, 1e-3 / variance, 1.0), unknowns * flat
        for _ in range(50):
            point = shares + penalty * pieces
            trial = project_on_simplex(point)
            shrinkage = diagonal * (unknowns - previous)
            gradient = shrinkage + linear.pull(trial)
            moved = np.sum((trial - shares) ** 2) / penalty
            if gradient @ gradient <= 0.1 * moved + 1e-20:
                break
            step = -linear.kinks(trial, penalty).solve(diagonal, gradient)
            change = linear.push(step)
            fixed = shrinkage @ step - (margins.price or 0.0) * step[-1]
            length = _line_search(point, penalty, change, fixed, (diagonal * step) @ step)
            if length == 0:
                break
            unknowns, pieces = unknowns + length * step, pieces + length * change
        shares = project_on_simplex(shares + penalty * pieces)
        imbalance = precision * unknowns + linear.pull(shares)
        slack = np.sum(shares * (pieces.max(axis=1, keepdims=True) - pieces))
        scale = pieces.max(axis=1).sum() + (precision * unknowns) @ unknowns / 2 + 1e-300
        gap = (slack + imbalance @ imbalance / 2 + np.abs(imbalance * unknowns)[flat].sum()) / scale
        if gap < tolerance:
            break
        penalty = min(4 * penalty, largest_penalty)

    weights = unknowns[: len(problem.precision)]
    if margins.price is not None:
        family = family.with_margin(float(unknowns[-1]))
    detail = f"relative duality gap {gap:.1g} after {rounds} rounds"
    check = Check("optimiser", bool(gap < max(tolerance, 1e-6)), detail)
    value = -pieces.max(axis=1).sum() - (precision * unknowns) @ unknowns / 2
    return Mode(weights, objective.theta(weights), [margins.pull(shares)], value, check), family


def _line_search(
    point: Array, penalty: float, change: Array, fixed: float, curvature: float
) -> float:
    """The best step length up to 1: the root of the objective's slope, which only rises.

    The prior's part of that slope is `fixed` + length × `curvature`.
    """

    def slope(length: float) -> float:
        shares = project_on_simplex(point + (length * penalty) * change)
        return fixed + length * curvature + float(np.vdot(shares, change))

    if slope(1.0) <= 0:
        return 1.0
    return brentq(slope, 0.0, 1.0, xtol=1e-14, rtol=1e-2, disp=False) if slope(0.0) < 0 else 0.0
