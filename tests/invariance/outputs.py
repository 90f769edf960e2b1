"""What a fit reports, put back into the study's own units, names and order.

An output joins by a line in `OUTPUTS`.
"""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import bayes_kfam as bk
from bayes_kfam.data.responses import Numbers
from bayes_kfam.families.protocols import Likelihood, Predictive
from bayes_kfam.results.effects import has_effects
from tests.invariance.studies import Form, Study

DRAWS = ("chain", "draw")


@dataclass(frozen=True)
class Fitted:
    """A study, a form, and the fit to the study in that form."""

    study: Study
    form: Form
    fit: bk.Fit
    #: The training rows beside which it is asked to predict.
    rows: tuple = tuple(range(6))

    def at_rows(self, rows):
        return replace(self, rows=tuple(rows))

    @cached_property
    def point(self):
        """The same with the MAP alone, whose results have no Monte Carlo error."""
        return replace(self, fit=replace(self.fit, method="map"))

    @cached_property
    def new(self):
        """X, y and the per-row arguments of a few rows between the training ones."""
        study = self.study.take(list(self.rows))
        return self.form.write(replace(study, X=Form(x_unit=0.99).table(study.X)))

    @property
    def family(self):
        return self.fit._problem.family

    @property
    def y_unit(self):
        return self.form.y_unit if self.study.has_unit else 1.0

    @property
    def volume(self):
        """The Jacobian: what a unit of the observed variable has become."""
        if self.study.y is not None:
            return self.y_unit
        return self.form.x_unit ** self.study.X.select_dtypes(float).shape[1]

    @property
    def prediction_unit(self):
        is_density = self.study.y is None and isinstance(self.family, Predictive)
        return 1 / self.volume if is_density else self.y_unit

    def restored(self, values):
        """A labelled array with its classes, labels or levels as the study names and sorts them."""
        for dim in {"class", "node", "clinic", "kind"} & set(values.dims):
            if dim != "node":
                names = [self.form.original_name(name) for name in values[dim].to_numpy().tolist()]
                values = values.assign_coords({dim: names})
            values = values.sortby(dim)
        return values


def before_y(sizes):
    """The per-row arguments that are known before the response is."""
    return {name: values for name, values in sizes.items() if name != "censored"}


def prediction(of, average=True):
    X, _, sizes = of.new
    return of.restored(of.fit.predict(X, **before_y(sizes), average=average)) / of.prediction_unit


def quartiles(of):
    return prediction(of, average=False).quantile([0.25, 0.5, 0.75], DRAWS)


def spread(of):
    return quartiles(of)[2] - quartiles(of)[0]


def interval(of):
    X, _, sizes = of.new
    return of.fit.interval(X, **before_y(sizes)) / of.y_unit


def log_density(of):
    X, y, sizes = of.new
    return np.exp(of.fit.log_density(X, y, **before_y(sizes))) * of.volume


def effects(of):
    """The mean of each column's effect at its default values."""
    each = [of.restored(of.fit.effect(column)) for column in of.study.X]
    means = [effect.mean([dim for dim in DRAWS if dim in effect.dims]) for effect in each]
    return np.concatenate([np.sort(mean, axis=0).ravel() for mean in means]) / of.y_unit


def importance(of):
    return of.fit.importance().sort_index().dropna(axis=1) / of.y_unit


def loo(of):
    """The median left-out density and, since totals follow from those, their number."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter")  # of so few rows
        result = of.fit.loo(pointwise=True)
    scores = result.elpd_i.to_numpy()
    np.testing.assert_allclose(
        [result.elpd, result.se], [scores.sum(), scores.std(ddof=1) * scores.size**0.5]
    )
    return [np.exp(np.median(scores)) * of.volume * scores.size]


def predictive_check(of):
    return np.sort(of.fit.check_predictions().table["tail probability"])


def summary(of):
    """Each length scale, σ or noise level, by a root, since the data say little of these."""
    values, is_list = of.fit.summary()["map"], isinstance(of.study.X, list)
    values = values[values.index.str.contains("lengthscale|sd of|noise|shape|dispersion")].copy()
    numeric = ["x0"] if is_list else list(of.study.X.select_dtypes(float))
    in_units_of_y = "noise", "lengthscale of y"
    for label in values.index:
        if label.partition("lengthscale of ")[2] in numeric:
            values[label] /= of.form.x_unit
        elif label in in_units_of_y or (label.startswith("sd of") and of.family.latent_is_mean):
            values[label] /= of.y_unit
    return np.sort(values) ** 0.25


def edges(of):
    return np.sort(of.fit.edges(), axis=0)


def headline(of):
    """The percentages in the report's opening."""
    opening = of.fit._repr_page_().finding
    return [1 + float(share) / 100 for share in re.findall(r"(-?\d+)%", opening)]


def checks(of):
    return [check.passed for check in of.fit.checks]


def has_draws(of):
    return of.fit.method != "map"


def has_interval(of):
    return isinstance(of.family.schema.response, Numbers)


def is_scored(of):
    return isinstance(of.family, Predictive) and not of.family.why_unscored


def explains(of):
    return has_effects(of.family)


def is_likelihood(of):
    return isinstance(of.family, Likelihood) and has_draws(of)


@dataclass(frozen=True)
class Output:
    value: Callable
    applies: Callable = lambda of: True
    #: The allowed difference, as a share of the largest entry. Draws have Monte Carlo error.
    tolerance: float = 0.01


def at_the_map(value):
    return lambda of: value(of.point)


OUTPUTS = {
    "prediction": Output(at_the_map(prediction)),
    "quartiles of draws": Output(quartiles, has_draws, 0.08),
    "spread of draws": Output(spread, has_draws, 0.2),
    "interval": Output(at_the_map(interval), has_interval),
    "log density": Output(at_the_map(log_density), is_scored),
    "effect": Output(at_the_map(effects), explains),
    "importance": Output(at_the_map(importance), explains, 0.05),
    "importance's interval": Output(importance, lambda of: explains(of) and has_draws(of), 0.2),
    "LOO": Output(loo, is_likelihood, 0.1),
    "predictive check": Output(predictive_check, is_likelihood, 0.2),
    "edges": Output(edges, lambda of: hasattr(of.fit, "edges"), 0.15),
    "summary": Output(at_the_map(summary)),
    "report": Output(at_the_map(headline)),
    "checks": Output(checks, tolerance=0),
}
