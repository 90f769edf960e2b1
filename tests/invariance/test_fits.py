"""Equivalent inputs give the same outputs, for every family.

Several equivalences are applied at once, so that few fits are needed. To find which of them a
failure comes from, run `pytest -m slow tests/invariance -k STUDY`.
"""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from tests.invariance import outputs
from tests.invariance.outputs import DRAWS, OUTPUTS, Fitted
from tests.invariance.studies import EQUIVALENTS, STUDIES, Form, together

REWRITTEN = "row order", "column order", "level names", "units of X", "units of y", "a save"
AT_ONCE = [(*REWRITTEN, "polars"), ("weights", "Arrow-backed pandas")]
every_study = pytest.mark.parametrize("study", STUDIES)

#: The outputs that are not compared for a study and an input, and why.
EXEMPT = {
    ("similar_classes", "weights"): (
        {"quartiles of draws", "spread of draws", "LOO"},
        "The counted labels are separable, so θ has an sd of 10, and two seeds differ as much.",
    ),
    ("own", "row order"): (
        {"importance's interval"},
        "Its mean has a heavy tail, so that the upper end runs from 1.5 to 2.3 with the seed.",
    ),
    ("censored_with_offset", "units of y"): (
        {"LOO"},
        "A censored row scores a probability and the others a density, so they scale unalike.",
    ),
    ("own", "batches"): (
        {"interval"},
        "A user's family gives no quantiles, so its intervals come from simulated responses.",
    ),
}


def exempt(study, equivalents):
    return set().union(*(EXEMPT.get((study, name), [()])[0] for name in equivalents))


def refusal(study, equivalents):
    """Why this study cannot be written in these ways, if it cannot."""
    family = STUDIES[study]().model.family
    if "weights" in equivalents and "weights" not in family.reader.row_arguments:
        return f"The {family.name} family refuses weights, by an error that says so."
    return None


@cache
def fitted(study, form, method=None):
    study = STUDIES[study]()
    method = method or ("laplace" if study.model.family.is_smooth else "map")
    short = {"draws": 50, "tune": 30, "chains": 2} if method == "mcmc" else {}
    return Fitted(study, form, form.fit(study, method=method, **short))


def differences(first, second, exact=False):
    """Each output that differs by more than its tolerance, with the share by which it does."""
    found = {}
    for name, output in OUTPUTS.items():
        if output.applies(first):
            ours, theirs = (np.asarray(output.value(each), float) for each in (first, second))
            assert ours.shape == theirs.shape, name
            gap = np.abs(ours - theirs).max(initial=0) / np.abs(ours).max(initial=1e-300)
            found |= {} if gap <= (1e-9 if exact else output.tolerance) else {name: gap}
    return found


@pytest.mark.parametrize(
    "equivalents",
    [
        AT_ONCE[0],
        pytest.param(AT_ONCE[1], marks=pytest.mark.long),
        *(pytest.param((name,), marks=pytest.mark.slow) for name in EQUIVALENTS),
    ],
    ids=lambda names: names[0] + " and more" * (len(names) > 1),
)
@every_study
def test_equivalent_inputs_give_the_same_outputs(study, equivalents):
    if reason := refusal(study, equivalents):
        with pytest.raises(ValueError, match="takes no weights"):
            fitted(study, together(*equivalents)[1])
        pytest.skip(reason)
    found = differences(*(fitted(study, form) for form in together(*equivalents)))
    assert set(found) <= exempt(study, equivalents), found


def test_chains_give_the_same_outputs_from_any_workers_and_container_and_after_a_save():
    forms = together("workers", "Arrow", "a save")
    assert not differences(
        *(fitted("groups_and_exposure", form, "mcmc") for form in forms), exact=True
    )


def test_the_comparison_notices_a_change_of_data():
    plain, counted = (fitted("poisson", Form(counted_by=by)) for by in ("", "weights"))
    assert {"prediction", "effect", "LOO", "quartiles of draws"} <= set(differences(plain, counted))


@every_study
def test_a_rows_results_are_the_same_in_any_batch(study):
    whole = fitted(study, Form())
    first, rest = (whole.at_rows(rows) for rows in (np.arange(1), np.arange(1, 6)))
    per_row = {
        "prediction": outputs.prediction,
        "interval": outputs.interval,
        "log density": outputs.log_density,
    }
    for name, output in per_row.items():
        if name in exempt(study, ["batches"]) or not OUTPUTS[name].applies(whole):
            continue
        np.testing.assert_allclose(
            np.concatenate([output(first), output(rest)]), output(whole), 1e-7
        )
    if outputs.has_draws(whole):
        parts = np.concatenate([outputs.spread(first), outputs.spread(rest)])
        np.testing.assert_allclose(parts, outputs.spread(whole), atol=0.1 * parts.max())


@every_study
def test_an_interval_holds_its_own_estimate(study):
    of = fitted(study, Form())
    if outputs.has_interval(of):
        low, high = outputs.interval(of).T
        assert ((low <= outputs.prediction(of)) & (outputs.prediction(of) <= high)).all()
    if outputs.explains(of) and outputs.has_draws(of):
        table = of.fit.importance()
        assert table["mean"].between(table["low"], table["high"]).all()
        X, column = of.study.X, of.study.X.columns[0]
        by_hand = of.fit.predict(
            X.assign(**{column: 2.0}), **outputs.before_y(of.study.sizes)
        ).median(DRAWS)
        low, high = of.fit.effect(column, at=[2.0]).quantile([0.05, 0.95], DRAWS)
        assert ((low < by_hand.mean("obs")) & (by_hand.mean("obs") < high)).all()
    elif not outputs.has_interval(of):
        pytest.skip("It has no numeric response, and no draws of an effect.")


@every_study
def test_draws_at_several_rows_are_draws_of_one_function(study):
    """Far from the data, equal rows agree in every draw, and rows far apart do not."""
    of = fitted(study, Form())
    if not (outputs.has_draws(of) and of.fit.rank):
        pytest.skip("It has no draws of a function.")
    one = of.study.take([0]).X
    rows = [Form(x_unit=unit).table(one) for unit in (40.0, -60.0, 40.0)]
    theta = of.fit.theta([row for (row,) in rows] if isinstance(one, list) else pd.concat(rows))
    first, other, again = np.split(theta.to_numpy(), 3, axis=2)
    assert np.std(first - again) < 0.01 * np.std(first - other)
    assert np.std(first - other) > 0.3 * np.std(first - first.mean(axis=(0, 1)))
