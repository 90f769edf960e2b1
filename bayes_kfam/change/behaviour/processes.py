"""The Gaussian processes in time that a column may follow, and their likelihood.

Each is white noise plus an AR(1) process, which together are ARMA(1, 1), and may have a few more
autoregressive lags φ. With B the lag operator and e the innovations,

    φ(B) (1 − aB) u = (1 − mB) e,        f(ω) = var(e) |1 − m e^iω|² / |φ(e^iω) (1 − a e^iω)|²

where f is the spectrum. A grid of pairs (a, m) takes the place of a prior on them, so that the
posterior is a finite list. The likelihood is Whittle's (1953), on the cosine transform of each
window. That is free of the windows' means, and nearly exact even for a random walk.

`x` is (rows, series), and `bounds` holds the ends of the windows, from 0 to the number of rows.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import fft, signal, special, stats

from bayes_kfam._util.arrays import Array, logsumexp, softmax
from bayes_kfam.storage.registry import stored

# The values of a and of m. Their memories 1 / (1 − a) run from one row to 1,700, which stands for a
# random walk. A finer grid would pin down a long-run variance more closely, and take longer.
_ROOTS = np.r_[0, 0.2, 1 - 1.7 ** -np.arange(1.0, 15)]
#: The pairs (a, m) with m < a, after white noise, which comes first.
AR, MA = np.array([(0, 0), *((a, m) for a in _ROOTS for m in _ROOTS if m < a)]).T
#: A posterior probability of dependence below which a series counts as independent. Lower gives
#: fewer false alarms under faint dependence, and less power without any.
NEGLIGIBLE = 0.2
#: The root a from which a process is slow: its memory is over 20 rows.
SLOW = 0.95


def _prior() -> Array:
    """The prior of the pairs, given that there is dependence.

    For each a, half goes to the pure AR(1) process. Very slow processes are rarer, and so are those
    that are nearly all white noise, which short windows could never rule out.
    """
    ar, ma = AR[1:], MA[1:]
    share = (ar - ma) * (1 - ar * ma) / (ar * (1 + ma**2 - 2 * ar * ma))  # of the variance
    weights = np.where(ma == 0, 1, 1 / np.maximum(np.searchsorted(_ROOTS, ar) - 1, 1))
    weights *= np.where(ar > 0.98, 0.3, 1) * np.where(share < 0.12, 0.1, 1)
    return weights / weights.sum()


PRIOR = _prior()


class Periodogram(NamedTuple):
    """The squared cosine coefficients of each window, summed in bands of frequency.

    `frequencies` and the `counts` of coefficients are (bands,), and `power` is (series, bands).
    """

    frequencies: Array
    counts: Array
    power: Array

    @classmethod
    def of(cls, x: Array, bounds: Array) -> "Periodogram":
        parts = []
        for start, stop in pairwise(bounds):
            edges = _band_edges(int(stop - start))
            squares = fft.dct(x[start:stop], axis=0, norm="ortho") ** 2
            middles = np.pi * (edges[:-1] + edges[1:] - 1) / (2 * (stop - start))
            parts.append((middles, np.diff(edges), np.add.reduceat(squares, edges[:-1]).T))
        return cls(*(np.concatenate(part, axis=-1) for part in zip(*parts, strict=True)))

    def log_likelihoods(self) -> Array:
        """By (series, pair), at the best scale, less that of white noise."""
        spectra = arma_spectra(AR, MA, self.frequencies)
        squares = (self.power + 1e-12 * self.counts) @ (1 / spectra.T)
        fits = -(self.counts.sum() * np.log(squares) + np.log(spectra) @ self.counts) / 2
        return fits - fits[:, :1]


@lru_cache(64)
def _band_edges(rows: int) -> Array:
    """Single coefficients at the lowest frequencies, and at most about 200 bands in all."""
    edges = np.r_[np.geomspace(1, rows, 80), np.linspace(1, rows, 130)]
    return np.unique(edges.round().astype(int))


def arma_spectra(ar: Array, ma: Array, frequencies: Array) -> Array:
    """|1 − m e^iω|² / |1 − a e^iω|², as (pairs, frequencies)."""
    sines, ar, ma = 4 * np.sin(frequencies / 2) ** 2, ar[:, None], ma[:, None]
    return ((1 - ma) ** 2 + ma * sines) / ((1 - ar) ** 2 + ar * sines)


def window_scores(x: Array, bounds: Array) -> Array:
    """Ranks within each window, on a normal scale: free of a step, spikes and heavy tails."""
    ranks = [(stats.rankdata(x[a:b], axis=0) - 0.5) / (b - a) for a, b in pairwise(bounds)]
    return special.ndtri(np.concatenate(ranks))


def log_bayes_factors(fits: Array) -> Array:
    """For dependence against none, from the `log_likelihoods` of each series."""
    return logsumexp(fits[:, 1:] + np.log(PRIOR))


def given_dependence(fits: Array) -> Array:
    """The posterior of the pairs other than white noise, from `log_likelihoods`."""
    return softmax(fits[..., 1:] + np.log(PRIOR))


def inclusion_probabilities(log_factors: Array, prior: float) -> Array:
    """Each series' posterior probability of having some property, from its Bayes factor for that.

    With probability `prior` the table has it at all: in one series or so, in half of them or in
    nearly all. So series lend each other evidence, and many of them do not multiply the false
    findings (Scott and Berger 2010).
    """
    shares = np.array([1e-300, min(1 / max(len(log_factors), 1), 0.5), 0.5, 0.98])[:, None]
    present = np.log(shares) + np.minimum(log_factors, 500)
    either = np.logaddexp(present, np.log1p(-shares))
    weights = softmax(
        np.log([1 - prior, 0.15 * prior, 0.1 * prior, 0.75 * prior]) + either.sum(axis=1)
    )
    return weights @ np.exp(present - either)


@stored("whitening_filter")
@dataclass(frozen=True)
class WhiteningFilter:
    """The filter from a process to its innovations: the polynomials φ(B) (1 − aB) and 1 − mB."""

    ar: tuple[float, ...] = (1.0, 0.0)
    ma: tuple[float, float] = (1.0, 0.0)

    @property
    def is_identity(self) -> bool:
        return not any(self.ar[1:])

    @property
    def gain(self) -> float:
        """How far the innovations move for each unit of a lasting shift."""
        return sum(self.ar) / sum(self.ma)

    def __call__(self, x: Array, bounds: Array, *, anchored: bool = False) -> Array:
        """The innovations. Each window is taken to have stood before at its opening level.

        If `anchored`, its first row also holds that level over the process's sd, as in Prais and
        Winsten (1954). A regression needs that to tell a slope from a slow process's level.
        """
        parts = []
        for start, stop in pairwise(bounds):
            level = self._opening(stop - start) @ x[start:stop]
            moves = signal.lfilter(self.ar, self.ma, x[start:stop] - level, axis=0)
            moves[0] += self._anchor * level if anchored else 0
            parts.append(moves + self.gain * level)
        return np.concatenate(parts)

    def transposed(self, weights: Array, bounds: Array) -> Array:
        """The weights on a series that give the same sums as these on its anchored innovations."""
        parts = []
        for start, stop in pairwise(bounds):
            own = weights[start:stop]
            back = signal.lfilter(self.ar, self.ma, own[::-1], axis=0)[::-1]
            through_level = self.gain * own.sum(axis=0) - back.sum(axis=0) + self._anchor * own[0]
            parts.append(back + np.multiply.outer(self._opening(stop - start), through_level))
        return np.concatenate(parts)

    @property
    def _anchor(self) -> float:
        response = signal.lfilter(self.ma, self.ar, np.eye(1, 5000)[0])
        return 1 / float(np.linalg.norm(response)) - self.gain

    def _opening(self, rows: int) -> Array:
        weights = (-self.ma[1]) ** np.arange(rows)
        return weights / weights.sum()


@dataclass(frozen=True, eq=False)
class Processes:
    """A posterior over processes. Each array has one entry for each, and `lags` a row of φ."""

    weights: Array
    ar: Array
    ma: Array
    lags: Array
    variances: Array

    @classmethod
    def every(cls) -> "Processes":
        """All the pairs of the grid, with equal weights."""
        return cls.of_shapes(np.ones(len(AR)))

    @classmethod
    def of_shapes(cls, weights: Array, ar: Array = AR, ma: Array = MA) -> "Processes":
        """Processes with no more lags, of which only the ratios of variances will be asked."""
        return cls(weights, ar, ma, np.zeros((len(ar), 0)), np.ones(len(ar))).likely()

    @classmethod
    def given(cls, fits: Array, dependent: float) -> "Processes":
        """From one series' `log_likelihoods`, and its posterior probability of being dependent."""
        return cls.of_shapes(np.r_[1 - dependent, dependent * given_dependence(fits)])

    def likely(self) -> "Processes":
        """Without those whose weight is too small to matter."""
        return self.where(self.weights > 1e-7)

    def where(self, kept: Array) -> "Processes":
        """The posterior given that the process is one of those flagged."""
        weights = self.weights[kept] / self.weights[kept].sum()
        return Processes(weights, *(x[kept] for x in (self.ar, self.ma, self.lags, self.variances)))

    @property
    def dependent(self) -> float:
        """The probability that the series is not white noise."""
        return float(self.weights @ ((self.ar > 0) | self.lags.any(axis=1)))

    @property
    def gains(self) -> Array:
        """How far each process's innovations move for each unit of a lasting shift."""
        return (1 - self.ar) * np.abs(1 - self.lags.sum(axis=1)) / (1 - self.ma)

    def spectra(self, frequencies: Array) -> Array:
        """f(ω), as (processes, frequencies)."""
        turns = np.exp(1j * np.outer(np.arange(1, self.lags.shape[1] + 1), frequencies))
        shapes = arma_spectra(self.ar, self.ma, frequencies) / np.abs(1 - self.lags @ turns) ** 2
        return self.variances[:, None] * shapes

    def contrast_variances(self, contrasts: Array) -> Array:
        """The variance of each weighted sum of consecutive rows, as (processes, contrasts).

        `contrasts` is (rows, contrasts), and each must sum to zero.
        """
        frequencies, _, power = Periodogram.of(contrasts, np.array([0, len(contrasts)]))
        return self.spectra(frequencies) @ power.T

    def variance_ratios(self, contrast: Array, rows: int) -> Array:
        """By process, the variance of a contrast over what independent rows would give it.

        Those have the variance that the process shows within a stretch of this many `rows`.
        """
        independent = self._variances_within(rows) * (contrast @ contrast)
        return self.contrast_variances(contrast[:, None])[:, 0] / independent

    def inflation(self, rows: int) -> float:
        """The long-run variance factor f(0) / variance, as far as this many rows show it."""
        factors = self.spectra(np.array([np.pi / rows]))[:, 0] / self._variances_within(rows)
        return float(np.clip(np.exp(self.weights @ np.log(factors)), 1, max(rows / 4, 1)))

    def whitening(self) -> WhiteningFilter:
        """The filter of the likeliest process, with a lean towards persistent ones.

        Too much persistence costs a little power, and too little raises false alarms.
        """
        if self.dependent < 0.5:
            return WhiteningFilter()
        best = np.argmax(np.log(self.weights) - np.log(self.gains))
        ar = np.convolve([1, -self.ar[best]], np.trim_zeros(np.r_[1, -self.lags[best]], "b"))
        return WhiteningFilter(tuple(ar.tolist()), (1.0, -float(self.ma[best])))

    def _variances_within(self, rows: int) -> Array:
        frequencies, counts, _ = Periodogram.of(np.zeros((rows, 0)), np.array([0, rows]))
        return self.spectra(frequencies) @ counts / counts.sum()
