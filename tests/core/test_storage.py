import json
import subprocess
import sys

import numpy as np
import pandas as pd
import preliz as pz
import pytest
import xarray as xr

import bayes_kfam as bk
from tests.contract.cases import CASES

HOSTILE = ["<script>alert(1)</script>", "$x$ \"a/b\" 'é'"]


@pytest.fixture(scope="module")
def fit():
    _, X, y = CASES["bernoulli"]()
    X = X.set_axis(HOSTILE, axis=1).assign(when=pd.date_range("2020", periods=len(X), tz="CET"))
    kernel = bk.kernels.Matern32(pz.Gamma(3, 1), per_column=True) + 0.5 * bk.kernels.Linear()
    labels = np.where(y == "yes", *HOSTILE)
    return bk.KernelModel("bernoulli", kernel=kernel).fit(X, labels, method="laplace"), X


def test_a_new_process_predicts_the_same(fit, tmp_path):
    fit, X = fit
    fit.save(tmp_path / "fit é.nc")
    X.iloc[:, ::-1].to_pickle(tmp_path / "new.pickle")
    script = """
import json, pandas as pd, bayes_kfam as bk
p = bk.load("fit é.nc").predict(pd.read_pickle("new.pickle"), average=True)
print(json.dumps([p.values.tolist(), p["class"].values.tolist()]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    probabilities, classes = json.loads(output)
    np.testing.assert_allclose(probabilities, fit.predict(X, average=True), atol=1e-10, rtol=0)
    assert classes == sorted(HOSTILE)


def test_a_loaded_fit_can_be_saved_over_its_file_and_refitted(fit, tmp_path):
    (fit, X), path = fit, tmp_path / "fit.nc"
    fit.save(path)
    bk.load(path).save(path)
    loaded = bk.load(path)
    assert repr(loaded.model) == repr(fit.model)
    labels = fit.classes_[fit.idata["observed_data"]["y"]]
    again = loaded.model.fit(X, labels, method="laplace", random_seed=loaded.random_seed)
    xr.testing.assert_allclose(again.theta(X), fit.theta(X))


def test_an_interrupted_save_leaves_the_earlier_file_whole(fit, tmp_path, monkeypatch):
    path = tmp_path / "fit.nc"
    fit[0].save(path)
    before = path.read_bytes()

    def interrupted(self, target, **options):
        target.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(xr.DataTree, "to_netcdf", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit[0].save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named_as_such(fit, tmp_path, share):
    path = tmp_path / "fit.nc"
    fit[0].save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match="truncated"):
        bk.load(path)


def test_foreign_and_newer_files_are_named_as_such(tmp_path):
    path = tmp_path / "other.nc"
    path.write_text("x,y\n1,2\n")
    with pytest.raises(ValueError, match="not a netCDF file"):
        bk.load(path)
    xr.Dataset({"x": [1]}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="not saved by bayes_kfam"):
        bk.load(path)
    xr.Dataset(attrs={"bayes_kfam_format": 999}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="Upgrade"):
        bk.load(path)


def test_a_missing_class_of_the_user_is_named(tmp_path):
    model, X, y = CASES["own"]()
    model.fit(X, y, method="map").save(tmp_path / "fit.nc")
    command = [sys.executable, "-c", "import bayes_kfam; bayes_kfam.load('fit.nc')"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "needs the class WaitingTime" in done.stderr
