"""The kind of fit that suits each kind of family."""

from bayes_kfam import families
from bayes_kfam.families.base import Family
from bayes_kfam.families.gaussian import RealFamily
from bayes_kfam.families.labels import LabelFamily
from bayes_kfam.results.chain import ChainFit
from bayes_kfam.results.classification import BoostingFit, ClassifierFit
from bayes_kfam.results.density import ConditionalDensityFit, DensityFit, PointProcessFit
from bayes_kfam.results.fit import Fit
from bayes_kfam.results.graphical import GraphicalFit
from bayes_kfam.results.margin import HingeFit, OneClassFit
from bayes_kfam.results.markov_field import MarkovFieldFit
from bayes_kfam.results.regression import RegressionFit

# The first match counts.
_FITS: dict[type, type[Fit]] = {
    families.Chain: ChainFit,
    families.Hinge: HingeFit,
    families.Boosting: BoostingFit,
    families.MarkovField: MarkovFieldFit,
    LabelFamily: ClassifierFit,
    families.OneClass: OneClassFit,
    families.ConditionalDensity: ConditionalDensityFit,
    RealFamily: RegressionFit,
    families.PointProcess: PointProcessFit,
    families.Density: DensityFit,
    families.GaussianGraphical: GraphicalFit,
}


def fit_class(family: Family) -> type[Fit]:
    return next((fit for kind, fit in _FITS.items() if isinstance(family, kind)), Fit)
