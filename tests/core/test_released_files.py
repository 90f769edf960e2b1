"""Files saved in every format version still open, and give the figures that they gave then."""

import json

import numpy as np
import pytest

import bayes_kfam as bk
from bayes_kfam.storage.archive import FORMAT_VERSION
from tests.fixtures.record import FOLDER, RESULTS, figures

FILES = sorted(FOLDER.glob("v*/*.nc"))


def test_every_version_and_kind_of_result_has_a_file():
    assert {path.parent.name for path in FILES} == {f"v{n + 1}" for n in range(FORMAT_VERSION)}
    assert {path.stem for path in FILES} >= set(RESULTS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_gives_the_same_figures(path):
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    result = bk.load(path)
    assert str(result)
    np.testing.assert_allclose(figures(path.stem, result), expected, rtol=1e-6, atol=1e-9)
