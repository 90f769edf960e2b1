"""Successes out of trials, where each row's own probability scatters about the mean.

With the mean p and the precision c = 1 / dispersion, let a = c p and b = c (1 − p). A row's
likelihood is C(n, y) B(y + a, n − y + b) / B(a, b).
"""

import numpy as np
from scipy import special, stats

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam._util.compiled import compiled
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Counts
from bayes_kfam.data.schema import Reader
from bayes_kfam.families.base import row_data
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.parametric import Dispersed, constant, log_gamma, trigamma
from bayes_kfam.families.trials import checked_trials, half_log_odds, trials_of
from bayes_kfam.kernels.priors import LogNormal

#: The most probabilities that are summed for one value of the distribution function.
_MOST_TERMS = 200


class BetaBinomial(Dispersed):
    """The binomial family with beta-distributed noise in each row. The log odds of p are 2θ(x)."""

    name, link_name = "beta_binomial", "log odds"
    reader = Reader(Counts, ("weights", "trials", "offset"))
    distribution = stats.betabinom
    link_scale = 2.0

    def prepare(self, data: Data) -> Data:
        return checked_trials(data)

    def latents(self, data: Data) -> list[LatentFunction]:
        return [half_log_odds(), constant("dispersion", LogNormal(np.log(0.05), 2.0, lower=1e-7))]

    def _shapes(self, half_odds: Tensor, level: Tensor, xp: Namespace = np) -> tuple[Tensor, ...]:
        """a and b, from θ and twice the log of the dispersion."""
        return tuple(xp.exp(-level / 2 - xp.logaddexp(0, sign * half_odds)) for sign in (-2, 2))

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        (a, b), y, n = self._shapes(theta[0][..., 0], theta[1][..., 0], xp), data.y, trials_of(data)
        rises = (log_gamma(at + by, xp) - log_gamma(at, xp) for at, by in ((a, y), (b, n - y)))
        total = log_gamma(a + b + n, xp) - log_gamma(a + b, xp)
        return sum(rises) - total - np.log1p(n) - special.betaln(y + 1, n - y + 1)

    def _changes(self, theta: list[Array], data: Data, order: int) -> tuple[Array, ...]:
        """p, and xᵏ times the rise in the k-th derivative of log Γ, for x = a, b and a + b."""
        (a, b), y, n = self._shapes(*theta), data.y, trials_of(data)
        f = special.digamma if order == 1 else trigamma
        pairs = (a, y), (b, n - y), (a + b, n)
        return a / (a + b), *(x**order * (f(x + by) - f(x)) for x, by in pairs)

    def slopes(self, theta: list[Array], data: Data) -> list[Array]:
        p, a, b, both = self._changes(theta, data, 1)
        return [2 * ((1 - p) * a - p * b), (both - a - b) / 2]

    def information(self, theta: list[Array], data: Data) -> Array:
        """That of a quasi-binomial with the same variance."""
        (a, b), n = self._shapes(*theta), trials_of(data)
        return 4 * n * a * b / (a + b) ** 2 * (a + b + 1) / (a + b + n)

    def second_derivatives(self, theta: list[Array], data: Data) -> list[list[Array]]:
        (p, a, b, both), (_, aa, bb, total) = (self._changes(theta, data, k) for k in (1, 2))
        own = 4 * ((1 - p) ** 2 * aa + p**2 * bb + (1 - 2 * p) * ((1 - p) * a - p * b))
        cross = p * (b + bb) - (1 - p) * (a + aa)
        return [[own], [cross, (a + aa + b + bb - both - total) / 4]]

    def expectation(self, theta: Latents, data: Data) -> Array:
        return trials_of(data) * special.expit(2 * theta[0][..., 0])

    def parameters(self, theta: Latents, data: Data) -> tuple[Array, ...]:
        shapes = self._shapes(theta[0][..., 0], theta[1][..., 0])
        return trials_of(data).astype("int64"), *(each.clip(1e-100) for each in shapes)

    def cdf(self, y: Array, *parameters: Array) -> Array:
        """Summed from the nearer end or, far from both, that of a beta with the same moments."""
        y, n, a, b = np.broadcast_arrays(np.floor(y), *parameters)
        upper = 2 * y >= n
        terms, a, b = np.where(upper, n - y, y + 1), np.where(upper, b, a), np.where(upper, a, b)
        first, far = np.exp(special.betaln(a, n + b) - special.betaln(a, b)), terms > _MOST_TERMS
        flat = (np.ravel(each).astype(float) for each in (np.where(far, 0, terms), first, n, a, b))
        tail = _sums(*flat).reshape(y.shape)
        terms, n, a, b = (each[far] for each in (terms, n, a, b))
        scale = (n - 1) / (a + b + n)
        tail[far] = special.betainc(a * scale, b * scale, (terms - 0.5) / n)
        return np.where(upper, 1 - tail, tail)

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        trials, *shapes = self.parameters(theta, data)
        return rng.binomial(trials, rng.beta(*shapes))

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        a, b = self._shapes(theta[0][:, 0], theta[1][:, 0], pt)
        trials = row_data("trials", trials_of(data).astype("int64"))
        return pm.BetaBinomial("y", trials, a, b, observed=self.observed_data(data), dims="obs")


@compiled
def _sums(terms: Array, first: Array, n: Array, a: Array, b: Array) -> Array:
    """The sum of so many probabilities from that of zero, each found from the one before."""
    totals = np.zeros(len(terms))
    for i in range(len(terms)):
        term = first[i]
        for k in range(int(terms[i])):
            totals[i] += term
            term *= (n[i] - k) * (k + a[i]) / ((k + 1) * (n[i] - k - 1 + b[i]))
    return totals
