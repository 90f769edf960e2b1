"""Amounts with zeros, such as claims or rainfall."""

from scipy import stats

from bayes_kfam._util.arrays import Tensor
from bayes_kfam.data.responses import AmountsWithZeros
from bayes_kfam.data.schema import Reader
from bayes_kfam.families.gamma import Gamma
from bayes_kfam.families.hurdle import Hurdle


class HurdleGamma(Hurdle):
    """y is zero, or else as in `Gamma`.

    The latent "amount" is the log of the mean of a positive y, and "nonzero" the log odds of one.

    Parameters
    ----------
    dispersion : float, PreliZ distribution or None
        As for `Gamma`.

    Examples
    --------
    >>> model = bk.KernelModel("hurdle_gamma", kernel=bk.kernels.Linear(), sigma=0.01)
    >>> fit = model.fit(range(400), [0, 0, 9.5, 10.5] * 100, method="map")
    >>> fit.predict([200]).to_numpy().round()
    array([5.])
    """

    name = "hurdle_gamma"
    reader = Reader(AmountsWithZeros, ("weights", "offset"))
    distribution = stats.gamma

    def untrained_amounts(self) -> Gamma:
        return Gamma(dispersion=self.dispersion)

    def symbolic_amounts(self, mean: Tensor, shape: Tensor) -> Tensor:
        import pymc as pm

        return pm.Gamma.dist(shape, shape / mean)
