"""Chains with unlabelled positions, against the sum over every way to fill them in."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import bayes_kfam as bk
from tests.structure.cases import hidden_markov, partly_labelled

X, y = hidden_markov(40, 0, (3, 7))
PARTLY = partly_labelled(y, 0.4, 1)
MODEL = bk.KernelModel("chain", kernel=bk.kernels.RBF(1.5), sigma=2.0, standardize=False)


def test_an_unlabelled_position_is_summed_over():
    fit, path = MODEL.fit(X, PARTLY, method="map"), [None, "mid", None, None, "top"]
    x = np.linspace(0, 3, 5)[:, None]
    filled = list(itertools.product(*(fit.classes_ if each is None else [each] for each in path)))
    total = logsumexp(fit.log_density([x] * len(filled), filled))
    np.testing.assert_allclose(fit.log_density([x, x], [path, [None] * 5]), [total, 0], atol=1e-10)


def test_with_no_transitions_the_unlabelled_rows_add_nothing():
    settings = {"kernel": MODEL.kernel, "sigma": 2.0, "standardize": False}
    known = pd.notna(labels := np.hstack(PARTLY))
    chain = bk.KernelModel(bk.families.Chain(transition_sd=0), **settings)
    fit = chain.fit(X, PARTLY, method="map")
    rows = bk.KernelModel("categorical", **settings)
    same = rows.fit(np.vstack(X)[known], labels[known], method="map")
    np.testing.assert_allclose(fit.predict(X), same.predict(np.vstack(X)), atol=1e-5)
    # The evidence holds the curvature, which must not count the labels that were never seen.
    np.testing.assert_allclose(fit.log_evidence, same.log_evidence, atol=1e-4)


def test_none_nan_and_masks_all_mean_unlabelled():
    codes = [pd.Series(path).map({"low": 0, "mid": 1, "top": 2}) for path in PARTLY]
    expected = MODEL.fit(X, PARTLY, method="map").transitions.to_numpy()
    masked = [np.ma.masked_invalid(path) for path in codes]
    for labels in codes, masked, [path.astype("Int64") for path in codes]:
        fit = MODEL.fit(X, labels, method="map")
        np.testing.assert_allclose(fit.transitions, expected)
        assert fit.classes_.tolist() == [0, 1, 2]


def test_the_workflow_leaves_out_the_unlabelled_positions(tmp_path):
    labels = [[None] * len(X[0]), *PARTLY[1:]]
    point, fit = (
        MODEL.fit(X, labels, method=m, draws=50, random_seed=0) for m in ("map", "laplace")
    )
    known = pd.notna(joined := np.hstack(labels))
    right = np.mean(np.hstack(fit.classify(X))[known] == joined[known])
    assert (
        bk.compare(point, fit, X_test=X, y_test=labels).table["laplace"]["held-out accuracy"]
        == right
    )
    assert fit.check_predictions().passed
    assert np.isfinite(fit.loo().elpd) and fit.loo().n_data_points < len(X)
    assert "of the training rows" in fit._repr_html_()
    assert np.nanmin(fit.plot().lines[-1].get_ydata()) == 0
    plt.close("all")
    with pytest.raises(ValueError, match="a label at every position"):
        fit.joint_kernel(X, labels)
