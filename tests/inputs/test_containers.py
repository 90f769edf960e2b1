"""Every kind of table gives the result that pandas gives, and a gap in any of them is noticed."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bayes_kfam as bk
from bayes_kfam.estimators import DensityEstimator, KernelRegressor, NoveltyDetector
from tests.inputs.cases import X, response

pytestmark = pytest.mark.long
Y = response("normal")
CONTAINERS = {
    "polars": (pl.from_pandas, pl.from_pandas),
    "lazy": (lambda frame: pl.from_pandas(frame).lazy(), pl.from_pandas),
    "arrow": (pa.Table.from_pandas, pa.array),
    # The masked cells hold a plausible number, which only the mask tells apart.
    "masked": (lambda a: np.ma.array(a.fillna(0.0).to_numpy(), mask=a.isna().to_numpy()),) * 2,
    "lists": (lambda a: a.to_numpy().tolist(),) * 2,
}
MODEL = bk.KernelModel(bk.families.Normal(constant_noise=True))
USES = {
    "model": lambda X, y: MODEL.fit(X, y, method="map").predict(X),
    "regressor": lambda X, y: KernelRegressor(method="map").fit(X, y).predict(X),
    "density": lambda X, y: DensityEstimator(method="map").fit(X).score_samples(X),
    "novelty": lambda X, y: NoveltyDetector(0.2, random_seed=0).fit(X).score_samples(X),
    "test": lambda X, y: bk.change_test(X, X, method="map", random_seed=0).statistic,
    "search": lambda X, y: bk.detect_changes(X, random_seed=0).p_value,
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("use", USES)
def test_the_container_does_not_matter(use, container):
    table, column = CONTAINERS[container]
    np.testing.assert_allclose(USES[use](table(X), column(Y)), USES[use](X, Y), rtol=1e-5)
    with pytest.raises(ValueError, match=r"NaN|missing"):
        USES[use](table(X.assign(u=X["u"].mask(X.index == 7))), column(Y))


def test_zoned_times_in_polars_are_the_same_instants():
    times = pd.DataFrame({"when": pd.date_range("2024-03-30", periods=40, freq="h", tz="CET")})
    fit = MODEL.fit(pl.from_pandas(times), Y, method="map")
    elsewhere = times.assign(when=times["when"].dt.tz_convert("Asia/Tokyo"))
    np.testing.assert_allclose(fit.predict(elsewhere), USES["model"](times, Y), rtol=1e-6)
