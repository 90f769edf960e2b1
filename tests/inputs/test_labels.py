"""Awkward class labels."""

import numpy as np
import pandas as pd
import pytest

from tests.inputs.cases import CLASSIFIERS, X, fit, response

pytestmark = [
    pytest.mark.parametrize("family", CLASSIFIERS),
    pytest.mark.filterwarnings("error::RuntimeWarning", "error::bayes_kfam.ConvergenceWarning"),
]
LINE = np.linspace(0, 1, 20)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.where(LINE < 0.5, "zebra", "ant"), ["ant", "zebra"]),
        (LINE < 0.5, [False, True]),
        (pd.Categorical(np.where(LINE < 0.5, "b", "a"), ["unused", "b", "a"]), ["a", "b"]),
        (np.where(LINE < 0.5, 7, -1), [-1, 7]),
    ],
    ids=["text", "boolean", "categorical", "numbers"],
)
def test_predictions_use_the_original_labels(family, labels, classes):
    fitted = fit(family, LINE, labels)
    assert fitted.classes_.tolist() == classes
    found = fitted.classify([0.1, 0.9]).tolist()
    assert found == classes[::-1]
    assert type(found[0]) is type(classes[0])
    probabilities = fitted.predict([0.1])
    assert probabilities["class"].to_numpy().tolist() == classes
    assert probabilities[0, 1] > 0.5


def test_one_class_only_is_an_error_naming_it(family):
    with pytest.raises(ValueError, match="only one class, 'ok'"):
        fit(family, X, ["ok"] * len(X))


def test_a_class_with_one_member_is_named(family):
    others = (
        np.full(len(X), "a") if family == "bernoulli" else np.array(["a", "b"])[response("hinge")]
    )
    with pytest.warns(UserWarning, match="'rare' have only one member"):
        fitted = fit(family, X, np.where(X.index == 3, "rare", others))
    np.testing.assert_allclose(fitted.predict(X).sum("class"), 1)


def test_a_point_labelled_half_each_way_is_uncertain(family):
    x = np.repeat([-2.0, 0.0, 2.0], 10)
    fitted = fit(family, x, [0] * 10 + [0, 1] * 5 + [1] * 10)
    assert 0.4 <= fitted.predict([0.0])[0, 1] <= 0.6


def test_separable_classes_are_confident_but_finite(family):
    y = np.repeat([0, 1], 50)
    x = np.random.default_rng(0).normal(size=(100, 2)) + np.outer(y, [10, 0])
    fitted = fit(family, x, y)
    np.testing.assert_array_equal(fitted.classify(x), y)
    assert fitted.predict(x).to_numpy()[np.arange(100), y].mean() > 0.9
    assert np.isfinite(fitted.log_density(x, 1 - y)).all()


@pytest.mark.parametrize("rows", [4, 5, 9, 20])
def test_with_few_rows_the_label_is_the_most_probable_one(family, rows):
    rng = np.random.default_rng(rows)
    y, new = np.arange(rows) % 2, 2 * rng.normal(size=(200, 2))
    fitted = fit(family, rng.normal(size=(rows, 2)) + y[:, None], y)
    theta, labels = fitted.theta(new).to_numpy(), fitted.classify(new)
    np.testing.assert_array_equal(labels, fitted.predict(new).argmax("class"))
    np.testing.assert_array_equal(labels, theta > 0 if theta.ndim == 1 else theta.argmax(axis=1))
