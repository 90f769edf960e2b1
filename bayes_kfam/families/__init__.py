"""The likelihoods. A model takes one by its name, or as an object with settings."""

from bayes_kfam.families.bernoulli import Bernoulli
from bayes_kfam.families.beta import Beta
from bayes_kfam.families.binomial import Binomial
from bayes_kfam.families.boosting import Boosting
from bayes_kfam.families.categorical import Categorical
from bayes_kfam.families.chain import Chain
from bayes_kfam.families.conditional_density import ConditionalDensity
from bayes_kfam.families.density import Density
from bayes_kfam.families.exponential import ExponentialFamily
from bayes_kfam.families.gamma import Gamma
from bayes_kfam.families.graphical import GaussianGraphical
from bayes_kfam.families.hinge import Hinge
from bayes_kfam.families.hurdle_gamma import HurdleGamma
from bayes_kfam.families.hurdle_negative_binomial import HurdleNegativeBinomial
from bayes_kfam.families.markov_field import MarkovField
from bayes_kfam.families.natural_normal import NaturalNormal
from bayes_kfam.families.negative_binomial import NegativeBinomial
from bayes_kfam.families.normal import Normal
from bayes_kfam.families.one_class import OneClass
from bayes_kfam.families.ordinal import Ordinal
from bayes_kfam.families.point_process import PointProcess
from bayes_kfam.families.poisson import Poisson
from bayes_kfam.families.student_t import StudentT
from bayes_kfam.families.weibull import Weibull

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Boosting",
    "Categorical",
    "Chain",
    "ConditionalDensity",
    "Density",
    "ExponentialFamily",
    "Gamma",
    "GaussianGraphical",
    "Hinge",
    "HurdleGamma",
    "HurdleNegativeBinomial",
    "MarkovField",
    "NaturalNormal",
    "NegativeBinomial",
    "Normal",
    "OneClass",
    "Ordinal",
    "PointProcess",
    "Poisson",
    "StudentT",
    "Weibull",
]
