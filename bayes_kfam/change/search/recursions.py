"""The search's loops over rows, compiled by numba on first use and then cached on disk.

`segments.py` and `kalman.py` give the models. Throughout, `gap[t]` numbers the matrices that lead
from row t − 1 to row t, `move` holds the transition matrices, and `gain` the Kalman gains.
"""

import math

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.compiled import compiled

# The lengths of `INNOVATIONS` and `PROCESSES` in `processes.py`. As constants they let the compiler
# vectorise, and they stand here because its cache watches only this file.
_INNOVATIONS, _PROCESSES = 3, 43
# The densities take most of the time, and are quicker in single precision.
_F = np.float32
# The newest starts, which are never merged. Too few would lose a change before its evidence comes,
# and more leave less room for older ones.
_NEWEST_STARTS = 3
# The normalising constants of Student's t, by its degrees of freedom.
_T_CONSTANTS = np.array(
    [0.0]
    + [math.exp(math.lgamma(d / 2 + 0.5) - math.lgamma(d / 2)) / math.pi**0.5 for d in range(1, 63)]
)


@compiled
def sum_over_segmentations(
    y: Array,
    gap: Array,
    move: Array,
    disturbance: Array,
    initial: Array,
    noise: Array,
    prior: Array,
    distributions: Array,
    floor: float,
    log_rate: Array,
    shortest: int,
    short: float,
    most_starts: int,
) -> tuple[Array, float, Array, Array, Array]:
    """The forward recursion over segmentations, with a Kalman filter for each start and process.

    It is the filter of Fearnhead and Liu (2007), with merging in place of their resampling.

    With P(s, t) the evidence of y[s:t] as one segment, and r(s) the prior odds of a change at row
    s, the evidence of y[:t] over all its segmentations is

        Q(t) = P(0, t) + Σₛ Q(s) r(s) P(s, t)

    P sums over the processes and the distributions of the innovations, with the scale integrated
    out under a conjugate prior that is worth one row. That is exact for normal innovations, up to
    the cap on the degrees of freedom, and a recursive approximation for the others.

    The cost is linear in the rows because only `most_starts` values of s are kept. To make room,
    one start gives its probability to a likelier neighbour: the one whose probability, times their
    distance over the later one's age, is least.

    Parameters
    ----------
    y, gap, log_rate : array, (rows,)
        The column, the number of each row's matrices, and log r.
    move, disturbance, initial, noise : array
        The members of a `StateSpace`.
    prior : array, (distributions, processes)
    distributions : array
        As `INNOVATIONS`.
    floor : float
        The least scale that a segment may have.
    shortest : int
        The fewest rows in a segment.
    short : float
        A segment of m rows has its prior multiplied by m / (m + short).
    most_starts : int
        The most values of s that are kept.
    Returns
    -------
    tuple
        The members of a `ForwardPass`.
    """
    assert prior.shape == (_INNOVATIONS, _PROCESSES)
    n = len(y)
    # Each slot holds one start: its filters' means and covariances (upper triangles), and by
    # (distribution, process) the weight, squared scale and GARCH variance. `log_mass` is its term
    # of Q, and `order` lists the `live` slots by start. Slot 0 is the segment from row 0.
    mean, cov = np.zeros((most_starts, 3, _PROCESSES), _F), np.zeros((most_starts, 6, _PROCESSES))
    weight = np.zeros((most_starts, _INNOVATIONS, _PROCESSES), _F)
    scales = np.zeros((most_starts, _INNOVATIONS, _PROCESSES), _F)
    volatility = np.zeros((most_starts, _INNOVATIONS, _PROCESSES), _F)
    gains = np.empty((n if len(move) == 1 < most_starts else 1, 3, _PROCESSES), _F)
    seen, a32 = np.zeros((2, _PROCESSES), _F), np.zeros((9, _PROCESSES), _F)
    lowest, least_variance = (1e-22 * prior).astype(_F), _F(floor**2)
    a, q = np.zeros((9, _PROCESSES)), np.zeros((6, _PROCESSES))
    start, log_mass = np.zeros(most_starts, np.int64), np.zeros(most_starts)
    norm, order = np.ones(most_starts), np.arange(most_starts)
    whole, parent = np.zeros(n), np.zeros(n + 1, np.int64)
    exact, factor = prior[0].copy(), np.zeros((_INNOVATIONS, _PROCESSES), _F)
    pairs = ((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2))
    live, loaded, total = 0, -1, 0.0
    for t in range(n + 1):
        # Sum the segments that may end before row t, which gives log Q(t) in `total`.
        if t == n or log_rate[t] > -np.inf:
            top, best, total, ended = -np.inf, 0.0, 0.0, 0
            for i in range(t == n, live):
                if t == n or i == 0 or t - start[order[i]] >= shortest:
                    top, ended = max(top, log_mass[order[i]]), i + 1
            for i in range(t == n, ended):
                rows = t - start[order[i]]
                term = math.exp(log_mass[order[i]] - top) * rows / (rows + short)
                total += term
                if term > best:
                    best, parent[t] = term, start[order[i]]
            total = top + np.log(total)
        if t == n:
            break
        # Begin a segment at row t, after merging two starts if every slot is taken.
        if t == 0 or log_rate[t] > -np.inf:
            if live == most_starts:
                least, at = np.inf, 1
                for i in range(1, live - _NEWEST_STARTS):
                    old, new = order[i], order[i + 1]
                    apart = (start[new] - start[old]) / (t - start[new])
                    loss = min(log_mass[old], log_mass[new]) + math.log(_F(apart))
                    if loss < least:
                        least, at = loss, i
                old, new = order[at], order[at + 1]
                if log_mass[old] > log_mass[new]:
                    order[at], order[at + 1] = new, old
                freed = order[at]
                log_mass[order[at + 1]] = np.logaddexp(log_mass[old], log_mass[new])
                for i in range(at, live - 1):
                    order[i] = order[i + 1]
                live -= 1
                order[live] = freed
            k = order[live]
            live += 1
            start[k], norm[k], log_mass[k] = t, 1.0, total + log_rate[t] if t else 0.0
            for s in range(_PROCESSES):
                for i in range(3):
                    mean[k, i, s] = 0.0
                for i in range(6):
                    cov[k, i, s] = initial[pairs[i][0], pairs[i][1], s]
                for distribution in range(_INNOVATIONS):
                    weight[k, distribution, s] = prior[distribution, s]
                    scales[k, distribution, s] = volatility[k, distribution, s] = 1.0
        if gap[t] != loaded:
            loaded = gap[t]
            for s in range(_PROCESSES):
                for i in range(9):
                    a[i, s] = a32[i, s] = move[loaded, i // 3, i % 3, s]
                a32[0, s] = noise[s]
                for i in range(6):
                    q[i, s] = disturbance[loaded, pairs[i][0], pairs[i][1], s]
        # Take each start's filters through row t, and weigh them by its predictive density.
        for slot in range(live):
            k = order[slot]
            rows = t - start[k]
            rise = _F(y[t] - y[t - 1] if rows else y[t])
            # On evenly spaced rows the gains depend on the lag alone: the first start's serve all.
            own, lag = k == 0 or len(move) > 1, rows % len(gains)
            # Written out, since loops over three states would keep the compiler from vectorising.
            for s in range(_PROCESSES if own and rows else 0):
                a1, a2, b1, b2, c1, c2 = a[1, s], a[2, s], a[4, s], a[5, s], a[7, s], a[8, s]
                p01, p02, p11 = cov[k, 1, s], cov[k, 2, s], cov[k, 3, s]
                p12, p22 = cov[k, 4, s], cov[k, 5, s]
                u0 = cov[k, 0, s] + a1 * p01 + a2 * p02
                u1, u2 = p01 + a1 * p11 + a2 * p12, p02 + a1 * p12 + a2 * p22
                v1, v2 = b1 * p11 + b2 * p12, b1 * p12 + b2 * p22
                cov[k, 0, s] = u0 + u1 * a1 + u2 * a2 + q[0, s]
                cov[k, 1, s] = u1 * b1 + u2 * b2 + q[1, s]
                cov[k, 2, s] = u1 * c1 + u2 * c2 + q[2, s]
                cov[k, 3, s] = v1 * b1 + v2 * b2 + q[3, s]
                cov[k, 4, s] = v1 * c1 + v2 * c2 + q[4, s]
                cov[k, 5, s] = c1 * c1 * p11 + 2 * c1 * c2 * p12 + c2 * c2 * p22 + q[5, s]
            for s in range(_PROCESSES if own else 0):
                p0, p1, p2 = cov[k, 0, s], cov[k, 1, s], cov[k, 2, s]
                f = 1 / (p0 + noise[s])
                gains[lag, 0, s], gains[lag, 1, s], gains[lag, 2, s] = f, p1 * f, p2 * f
                left = noise[s] * f
                cov[k, 0, s], cov[k, 1, s], cov[k, 2, s] = p0 * left, p1 * left, p2 * left
                cov[k, 3, s] -= p1 * p1 * f
                cov[k, 4, s] -= p1 * p2 * f
                cov[k, 5, s] -= p2 * p2 * f
            # The first mean is kept less the last value, so that single precision holds it.
            for s in range(_PROCESSES):
                m1, m2, f = mean[k, 1, s], mean[k, 2, s], gains[lag, 0, s]
                e = rise - (mean[k, 0, s] + a32[1, s] * m1 + a32[2, s] * m2)
                seen[0, s], seen[1, s] = e * e * f, f
                mean[k, 0, s] = -a32[0, s] * f * e
                mean[k, 1, s] = a32[4, s] * m1 + a32[5, s] * m2 + gains[lag, 1, s] * e
                mean[k, 2, s] = a32[7, s] * m1 + a32[8, s] * m2 + gains[lag, 2, s] * e
            mass, step = _F(0), _F(1 / (rows + 2))
            for distribution in range(_INNOVATIONS):
                most, arch, persistence = (
                    distributions[distribution, 1],
                    _F(distributions[distribution, 2]),
                    _F(distributions[distribution, 3]),
                )
                degrees = min(rows + 1, int(most))
                constant, nu = _F(_T_CONSTANTS[degrees] / norm[k]), _F(degrees)
                # Under heavy tails, an outlier counts for less in the scale.
                damped = _F((degrees + 1) / degrees if distribution and rows >= most else 0)
                plain, rest = _F(damped == 0), _F(1) - arch - persistence
                d0, d1, d2 = _F(~degrees & 1), _F(~degrees >> 1 & 1), _F(~degrees >> 2 & 1)
                d3, d4, d5 = _F(~degrees >> 3 & 1), _F(~degrees >> 4 & 1), _F(~degrees >> 5 & 1)
                for s in range(_PROCESSES):
                    usual, local = scales[k, distribution, s], volatility[k, distribution, s]
                    error, inverse = seen[0, s], seen[1, s]
                    scale = nu * max(usual * local, least_variance)
                    reciprocal = _F(1) / (scale + error)
                    # Student's density by repeated squaring, since `pow` is not vectorised.
                    x = scale * reciprocal
                    x2 = x * x
                    x4 = x2 * x2
                    x8 = x4 * x4
                    density = np.sqrt(inverse * reciprocal * max(x, d0)) * max(x, d1)
                    density *= max(x2, d2) * max(x4, d3) * max(x8, d4) * max(x8 * x8, d5)
                    factor[distribution, s] = density = density * constant
                    density = max(density * weight[k, distribution, s], lowest[distribution, s])
                    weight[k, distribution, s] = density
                    mass += density
                    square = error * (plain + damped * x) / (usual * local)
                    scales[k, distribution, s] = usual + usual * step * (square - _F(1))
                    volatility[k, distribution, s] = rest + (persistence + arch * square) * local
            for s in range(_PROCESSES if k == 0 else 0):
                exact[s] = exact[s] * factor[0, s] if exact[s] > 1e-250 else 0.0
            norm[k] = mass
            log_mass[k] += math.log(norm[k])
        whole[t] = log_mass[0]
    posterior = weight[0].astype(np.float64)
    return whole, total, parent, posterior / posterior.sum(), exact / posterior.sum()


@compiled
def backward_pass(
    innovations: Array, gap: Array, move: Array, gain: Array, variance: Array
) -> Array:
    """The backward pass of the Kalman smoother, as (rows, 4, 3).

    For a shock to the states at each row, the first three entries hold the log likelihood's
    curvature, and the last its gradient. They are N and r of Durbin and Koopman (2012), section
    4.4.
    """
    n = len(gap)
    result, carried, half = np.zeros((n + 1, 4, 3)), np.zeros((3, 3)), np.zeros((4, 3))
    for t in range(n - 1, -1, -1):
        g = gap[min(t + 1, n - 1)]
        for i in range(3):
            carried[i, 0], carried[i, 1], carried[i, 2] = (
                move[g, i, 0],
                move[g, i, 1],
                move[g, i, 2],
            )
            for j in range(3):
                carried[i, 0] -= move[g, i, j] * gain[t, j]
        for i in range(4):
            for j in range(3):
                half[i, j] = 0.0
                for u in range(3):
                    half[i, j] += result[t + 1, i, u] * carried[u, j]
        for j in range(3):
            result[t, 3, j] = half[3, j]
            for i in range(3):
                for u in range(3):
                    result[t, i, j] += carried[u, i] * half[u, j]
        result[t, 0, 0] += 1 / variance[t]
        result[t, 3, 0] += innovations[t] / math.sqrt(variance[t])
    return result[:n]


@compiled
def shock_scores(
    y: Array, gap: Array, move: Array, gain: Array, variance: Array, width: Array, floor: float
) -> Array:
    """Log Bayes factors for a shock to the level or the slope, by (process, row, kind).

    With S one plus the sum of squared standardised errors, r the smoother's gradient and w the
    shock's posterior variance (`width`), each is −(n + 1)/2 log(1 − w r² / S), since the scale is
    integrated out. Where the scale would be below `floor`, it is held there. The Occam factor is
    left to the caller.
    """
    n = len(y)
    result, errors = np.zeros((len(gain), n, 2)), np.zeros(n)
    for s in range(len(gain)):
        m0 = m1 = m2 = r0 = r1 = r2 = 0.0
        squares = 1.0
        for t in range(n):
            a, k = move[s, gap[t]], gain[s, t]
            expected = a[0, 0] * m0 + a[0, 1] * m1 + a[0, 2] * m2
            error = y[t] - expected
            m0, m1, m2 = expected + k[0] * error, m1 + k[1] * error, a[2, 2] * m2 + k[2] * error
            errors[t] = error / variance[s, t]
            squares += error * errors[t]
        least = (n + 1) * floor**2
        for t in range(n - 1, -1, -1):
            a, k = move[s, gap[min(t + 1, n - 1)]], gain[s, t]
            r1, r2 = a[0, 1] * r0 + r1, a[0, 2] * r0 + a[2, 2] * r2
            r0 += errors[t] - (k[0] * r0 + k[1] * r1 + k[2] * r2)
            for i, gradient in enumerate((r0, r1)):
                left = max(squares - gradient * gradient * width[s, t, i], 1.0)
                under = (min(squares, least) - min(left, least)) / least
                result[s, t, i] = (
                    (n + 1) / 2 * (under - math.log(max(left, least) / max(squares, least)))
                )
    return result


@compiled
def covariances(gap: Array, move: Array, disturbance: Array, initial: Array, noise: float) -> Array:
    """For one process, the states' covariance at each row, given the rows before it."""
    result, left = np.zeros((len(gap), 3, 3)), np.zeros((3, 3))
    for t in range(len(gap)):
        g = gap[t]
        for i in range(3):
            for j in range(3):
                total = disturbance[g, i, j] if t else initial[i, j]
                for u in range(3):
                    for v in range(3):
                        total += move[g, i, u] * left[u, v] * move[g, j, v]
                result[t, i, j] = total
        for i in range(3):
            for j in range(3):
                seen = result[t, 0, i] * result[t, 0, j] / (result[t, 0, 0] + noise)
                left[i, j] = result[t, i, j] - seen
    return result


@compiled
def run_filter(x: Array, gap: Array, move: Array, gain: Array, inverse: bool) -> Array:
    """Each column's errors of prediction; or, if `inverse`, the columns that have these errors."""
    result, mean = np.zeros(x.shape), np.zeros((3, x.shape[1]))
    for t in range(len(x)):
        a = move[gap[t]]
        for j in range(x.shape[1]):
            m0, m1, m2 = mean[0, j], mean[1, j], mean[2, j]
            expected = a[0, 0] * m0 + a[0, 1] * m1 + a[0, 2] * m2
            error = x[t, j] if inverse else x[t, j] - expected
            result[t, j] = expected + error if inverse else error
            for i in range(3):
                mean[i, j] = a[i, 0] * m0 + a[i, 1] * m1 + a[i, 2] * m2 + gain[t, i] * error
    return result


@compiled
def predicted_means(errors: Array, gap: Array, move: Array, gain: Array) -> Array:
    """The states' means at each row, given the rows before it."""
    result = np.zeros((len(gap), 3))
    for t in range(1, len(gap)):
        for i in range(3):
            for j in range(3):
                last = result[t - 1, j] + gain[t - 1, j] * errors[t - 1]
                result[t, i] += move[gap[t], i, j] * last
    return result


@compiled
def cluster_volatility(z: Array, arch: float, persistence: float) -> Array:
    """GARCH(1, 1) with unit variance, α = `arch` and β = `persistence`, from its innovations z."""
    result, variance = np.zeros(len(z)), 1.0
    for t in range(len(z)):
        result[t] = z[t] * math.sqrt(variance)
        variance = 1 - arch - persistence + arch * result[t] ** 2 + persistence * variance
    return result
