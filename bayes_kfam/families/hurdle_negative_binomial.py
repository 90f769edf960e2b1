"""Counts in which a zero has causes of its own, such as the visits of those who never go."""

from scipy import stats

from bayes_kfam._util.arrays import Tensor
from bayes_kfam.data.responses import Counts
from bayes_kfam.data.schema import Reader
from bayes_kfam.families.hurdle import Hurdle
from bayes_kfam.families.negative_binomial import NegativeBinomial


class HurdleNegativeBinomial(Hurdle):
    """y is zero, or else as in `NegativeBinomial` given that it is not zero.

    The latent "amount" is the log of that negative binomial's mean before its zeros are cut off,
    and "nonzero" the log odds of a positive y. For an exposure, pass its log as `offset`.

    Parameters
    ----------
    dispersion : float, PreliZ distribution or None
        As for `NegativeBinomial`.

    Examples
    --------
    >>> model = bk.KernelModel("hurdle_negative_binomial", kernel=bk.kernels.Linear(), sigma=0.01)
    >>> fit = model.fit(range(400), [0, 0, 7, 13] * 100, method="map")
    >>> fit.predict([200]).to_numpy().round()
    array([5.])
    """

    name = "hurdle_negative_binomial"
    reader = Reader(Counts, ("weights", "offset"))
    distribution = stats.nbinom

    def untrained_amounts(self) -> NegativeBinomial:
        return NegativeBinomial(dispersion=self.dispersion)

    def symbolic_amounts(self, mean: Tensor, shape: Tensor) -> Tensor:
        import pymc as pm

        return pm.NegativeBinomial.dist(mu=mean, alpha=shape)
