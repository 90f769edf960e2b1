"""Awkward inputs, for every family."""

import numpy as np
import pandas as pd
import pytest

import bayes_kfam as bk
from tests.inputs.cases import (
    CONDITIONAL,
    DENSITIES,
    FAMILIES,
    X,
    assert_close,
    fit,
    output,
    plain_fit,
    response,
)

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "error::bayes_kfam.ConvergenceWarning"
)
every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_duplicate_rows_with_conflicting_targets(family):
    doubled, y = pd.concat([X[:20], X[:20]], ignore_index=True), response(family)
    values = output(fit(family, doubled, y), doubled)
    assert np.isfinite(values).all()
    assert_close(values[:20], values[20:], 1e-10)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "point_process"])
def test_a_constant_column_is_named_and_changes_nothing(family):
    wider = X.assign(valve=0.1)
    with pytest.warns(UserWarning, match="Constant column.*'valve'"):
        fitted = fit(family, wider)
    assert_close(output(fitted, wider), output(plain_fit(family), X), 1e-6)
    if family in ("one_class", "density"):
        assert (fitted.predict(X.assign(valve=0.11)) == 0).all()


def test_events_with_a_constant_coordinate_need_a_window():
    with pytest.raises(ValueError, match="needs a `window`"):
        fit("point_process", X.assign(u=1.0))


@every_family
@pytest.mark.parametrize("step", [1, 86_400], ids=["seconds", "days"])
def test_unix_timestamps_are_as_good_as_times_from_zero(family, step):
    stamped = X.assign(t=1.7e9 + step * X["t"])
    found = output(fit(family, stamped), stamped) * (step if family in DENSITIES else 1)
    assert_close(found, output(plain_fit(family), X), 1e-4)


def as_times(seconds, unit, zone):
    times = (pd.Timestamp("2024-03-31 00:55") + pd.to_timedelta(seconds, unit="s")).dt.as_unit(unit)
    return times if zone is None else times.dt.tz_localize("UTC").dt.tz_convert(zone)


@every_family
@pytest.mark.parametrize(
    ("training", "new"),
    # Paris changes its clocks within these times.
    [(("s", None), ("ns", None)), (("ns", "Europe/Paris"), ("ms", "Asia/Tokyo"))],
    ids=["naive", "zoned"],
)
def test_datetimes_beside_numbers_are_elapsed_seconds(family, training, new):
    fitted = fit(family, X.assign(t=as_times(X["t"], *training)))
    found = output(fitted, X.assign(t=as_times(X["t"], *new)))
    assert_close(found, output(plain_fit(family), X), 1e-4)


@every_family
def test_datetimes_alone_are_elapsed_seconds(family):
    times = as_times(X["t"], "us", None)
    assert_close(output(fit(family, times), times), output(fit(family, X["t"]), X["t"]), 1e-4)


@every_family
def test_a_missing_time_names_its_column(family):
    with pytest.raises(ValueError, match=r"'t' of X has 1 missing time.*row 7"):
        fit(family, X.assign(t=as_times(X["t"], "s", None).mask(X.index == 7)))


@every_family
def test_the_columns_units_do_not_matter(family):
    scaled = X * [1e-3, 1e6]
    found = output(fit(family, scaled), scaled) * (1e3 if family in DENSITIES else 1)
    expected = output(plain_fit(family), X)
    assert_close(found, expected, 1e-4)
    if found.ndim == 2:
        np.testing.assert_array_equal(found.argmax(axis=1), expected.argmax(axis=1))


@every_family
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_missing_or_infinite_input_gives_column_count_and_row(family, bad):
    spoilt = X.assign(u=X["u"].mask(X.index.isin([5, 9]), bad))
    for call in lambda: fit(family, spoilt), lambda: plain_fit(family).predict(spoilt):
        with pytest.raises(ValueError, match=r"'u' of X has 2 missing or infinite.*row 5"):
            call()


def test_a_blank_level_is_called_blank():
    spoilt = X.assign(party=np.where(X.index == 5, "", np.where(X["u"] > 0, "left", "right")))
    with pytest.raises(ValueError, match=r"'party' of X has 1 missing or blank.*row 5"):
        fit("normal", spoilt)


@pytest.mark.parametrize("family", CONDITIONAL)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_missing_or_infinite_target_gives_count_and_row(family, bad):
    y = response(family).astype(float).mask(X.index.isin([5, 9]), bad)
    with pytest.raises(ValueError, match=r"y has 2 missing or infinite.*row 5"):
        fit(family, X, y)


@pytest.mark.parametrize("dtype", [object, "str", "category"])
def test_text_is_no_place_for_an_event(dtype):
    with pytest.raises(ValueError, match=r"'u' of X holds text.*encoding"):
        fit("point_process", X.assign(u=pd.Series(["red", "blue"] * 20, dtype=dtype)))


@every_family
def test_columns_are_matched_by_name(family):
    fitted = plain_fit(family)
    np.testing.assert_array_equal(output(fitted, X[["u", "t"]]), output(fitted, X))
    with pytest.raises(ValueError, match="Missing: 'u'"):
        fitted.predict(X[["t"]])
    with pytest.raises(ValueError, match="Unexpected: 'extra'"):
        fitted.predict(X.assign(extra=1.0))


def test_a_misspelt_name_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'bernouli'.*'bernoulli'.*'poisson'"):
        bk.KernelModel("bernouli")
    with pytest.raises(ValueError, match=r"'MAP'.*'map', 'laplace', 'mcmc'"):
        fit("bernoulli", method="MAP")
