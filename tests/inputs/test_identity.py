"""What a table says besides its values: the order of levels, exact labels, and the rows' index."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import bayes_kfam as bk
from bayes_kfam.estimators import KernelClassifier
from bayes_kfam.kernels import RBF, Group, Linear

PLAIN = bk.families.Normal(constant_noise=True)
QUICK = {"method": "map", "random_seed": 0}
LEVELS = ["low", "mid", "unused", "high"]
_rng = np.random.default_rng(0)
GRADES = pd.Series(pd.Categorical(_rng.choice(["low", "mid", "high"], 60), LEVELS, ordered=True))
Y = _rng.normal(GRADES.cat.codes)


def backed(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


def predicted(X, y=Y, kernel=None, new=None):
    fit = bk.KernelModel(PLAIN, kernel=kernel).fit(X, y, **QUICK)
    return fit.predict(X if new is None else new).to_numpy()


ORDERED = {
    "polars": lambda column: pl.Series(list(column), dtype=pl.Enum(LEVELS)),
    "arrow": pa.array,
    "arrow in pandas": lambda column: backed(pa.array(column)),
}
TEXT = {
    "dictionary": lambda words: backed(pa.array(words).dictionary_encode()),
    "string_view": lambda words: backed(pa.array(words, pa.string_view())),
    "arrow string_view": lambda words: pa.array(words, pa.string_view()),
    "polars": lambda words: pl.Series(words, dtype=pl.Categorical),
}


@pytest.mark.parametrize("convert", ORDERED.values(), ids=ORDERED)
def test_an_order_is_kept_from_any_library(convert):
    np.testing.assert_allclose(predicted(convert(GRADES)), predicted(GRADES.cat.codes), atol=1e-6)


@pytest.mark.parametrize("convert", TEXT.values(), ids=TEXT)
def test_arrow_text_is_read_as_text(convert):
    words = list(GRADES)
    np.testing.assert_allclose(predicted(convert(words)), predicted(words))
    fit = bk.KernelModel("categorical").fit(Y, convert(words), **QUICK)
    assert fit.classes_.tolist() == ["high", "low", "mid"]


@pytest.mark.parametrize("convert", [pd.Series, *ORDERED.values()], ids=["pandas", *ORDERED])
def test_classes_keep_their_declared_order(convert):
    model = bk.KernelModel("categorical", kernel=RBF(1.0), sigma=1.0)
    fit, sorted_fit = (model.fit(Y, y, **QUICK) for y in (convert(GRADES), list(GRADES)))
    assert fit.classes_.tolist() == ["low", "mid", "high"]
    expected = sorted_fit.predict(Y).sel({"class": fit.classes_})
    np.testing.assert_allclose(fit.predict(Y), expected, atol=1e-5)


def test_the_labels_of_sequences_keep_their_declared_order():
    paths = [GRADES[:30].to_numpy(), GRADES[30:].to_numpy()]
    paths = [pd.Categorical(path, dtype=GRADES.dtype) for path in paths]
    model = bk.KernelModel("chain", kernel=RBF(1.0), sigma=1.0)
    assert model.fit(np.split(Y, 2), paths, **QUICK).classes_.tolist() == ["low", "mid", "high"]


@pytest.mark.parametrize("convert", [pd.Series, *ORDERED.values()], ids=["pandas", *ORDERED])
def test_an_estimator_sorts_its_classes_as_the_metrics_expect(convert):
    fitted = KernelClassifier(kernel=RBF(1.0), sigma=1.0).fit(Y[:, None], convert(GRADES))
    assert fitted.classes_.tolist() == ["high", "low", "mid"]


GROUP = np.repeat(np.arange(12), 5)
LONG = {
    "int64": lambda ids: ids,
    "nullable": lambda ids: pd.array(ids, "Int64"),
    "beyond 64 bits": lambda ids: pd.Series([1000 * 10**17 + int(i) for i in ids], dtype=object),
    "decimal": lambda ids: [Decimal(int(i)) for i in ids],
}


@pytest.mark.parametrize("convert", LONG.values(), ids=LONG)
def test_long_identifiers_name_the_groups_that_short_ones_do(convert):
    short = pd.DataFrame({"id": GROUP, "x": Y})
    long, y = short.assign(id=convert(10**17 + GROUP)), np.sin(GROUP) + Y / 5 + np.cos(Y * 99) / 9
    kernel = Group(columns="id") + Linear(columns="x")
    # One row alone has no neighbour to collide with, and must still find its own group.
    found, expected = (predicted(X, y, kernel, X[17:18]) for X in (long, short))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_gap_does_not_round_long_identifiers():
    ids = [None, *(10**17 + GROUP[1:]).tolist()]
    model = bk.KernelModel(PLAIN, kernel=Group())
    fit = model.fit(pl.DataFrame({"id": ids}), Y, missing="drop", **QUICK)
    np.testing.assert_allclose(
        fit.predict(pl.DataFrame({"id": ids[1:]})), predicted(GROUP[1:], Y[1:], Group()), atol=1e-6
    )


def test_identifiers_that_are_rounded_already_are_refused():
    with pytest.raises(ValueError, match=r"'id'.*merged.*Int64"):
        predicted(pd.DataFrame({"id": 1e17 + 100 * GROUP}), kernel=Group())


def test_long_integers_are_numbers_where_floats_can_hold_their_differences():
    seconds = np.arange(60)
    nanoseconds = (1_700_000_000 + seconds) * 10**9
    np.testing.assert_allclose(
        predicted(nanoseconds), predicted(seconds), atol=1e-3
    )  # two searches
    np.testing.assert_allclose(RBF(1e9)(nanoseconds[:3]), RBF(1.0)(seconds[:3]), atol=1e-6)
    with pytest.warns(UserWarning, match="read as categories"):
        found = predicted(10**17 + GROUP)
    np.testing.assert_allclose(found, predicted(pd.Categorical(GROUP)), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Column 'id' holds long whole numbers")
def test_the_change_tools_tell_long_identifiers_apart():
    ids = 10**17 + np.random.default_rng(1).integers(np.repeat([0, 3], 100), np.repeat([3, 6], 100))
    table = pd.DataFrame({"id": ids})
    assert bk.change_test(table[:100], table[100:], **QUICK).p_value < 0.01
    alarm = bk.Monitor(table[:100], run_length=100, random_seed=0).update(table[100:])[0]
    assert alarm.position < 5
    assert set(alarm.after["id"]) <= set(ids[100:])


X = pd.DataFrame({"x": Y})
RESPONSE = np.sin(X["x"]) + np.cos(99 * X["x"]) / 5
DISAGREEING = {
    "shifted": (X[:-1], RESPONSE[1:]),
    "shuffled": (X, RESPONSE.sample(frac=1, random_state=0)),
    "other rows dropped": (X.drop(3), RESPONSE.drop(40)),
    "a dict of series": ({"x": X["x"]}, RESPONSE[::-1]),
    "xarray": (X, xr.DataArray(RESPONSE[::-1])),
    "repeated labels": (X.set_axis(GROUP), RESPONSE.set_axis(GROUP[::-1])),
}


@pytest.mark.parametrize(("inputs", "response"), DISAGREEING.values(), ids=DISAGREEING)
def test_indexes_that_disagree_are_refused_and_the_remedy_works(inputs, response):
    with pytest.raises(ValueError, match=r"indexes of X and y disagree.*y.to_numpy\(\)"):
        predicted(inputs, response)
    assert np.isfinite(predicted(inputs, response.to_numpy())).all()


def test_the_index_of_the_weights_is_held_to_that_of_y():
    with pytest.raises(ValueError, match="indexes of y and weights disagree"):
        bk.KernelModel(PLAIN).fit(Y, RESPONSE, weights=1 + RESPONSE[::-1] ** 2, **QUICK)


def test_indexes_with_no_label_in_common_pair_by_position():
    dated = RESPONSE.set_axis(pd.date_range("2024", periods=60))
    np.testing.assert_array_equal(predicted(X, dated), predicted(X, RESPONSE))
