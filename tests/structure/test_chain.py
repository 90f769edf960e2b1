"""The chain against enumeration, the categorical family and simulated truth."""

from itertools import product

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import bayes_kfam as bk
from bayes_kfam.data.sequences import Layout
from bayes_kfam.families.chain import moments as chain_moments
from bayes_kfam.families.chain import recursions
from bayes_kfam.inference import mode
from bayes_kfam.inference.search import choice
from bayes_kfam.inference.search.choice import evidence_is_too_costly
from tests.structure.cases import STICKY, hidden_markov

FIXED = {"kernel": bk.kernels.RBF(1.5), "sigma": 3.0}


def enumerate_paths(nodes, links):
    """Every path through one sequence, and its score."""
    paths = np.array(list(product(range(len(links)), repeat=len(nodes))))
    scores = nodes[np.arange(len(nodes)), paths].sum(axis=1)
    return paths, scores + links[paths[:, :-1], paths[:, 1:]].sum(axis=1)


def enumerated_marginals(nodes, links):
    paths, scores = enumerate_paths(nodes, links)
    return np.tensordot(softmax(scores), np.eye(len(links))[paths], axes=1)


@pytest.mark.parametrize("scale", [0.1, 3.0, 60.0, 2000.0])
@pytest.mark.parametrize("seed", range(4))
def test_the_recursions_agree_with_enumeration(scale, seed):
    rng = np.random.default_rng(seed)
    layout, classes = Layout(rng.integers(1, 7, 6)), 2 + seed % 3
    nodes = scale * rng.standard_normal((2, layout.lengths.sum(), classes))
    links = scale * rng.standard_normal((2, classes, classes))
    g, marginals = (
        f(nodes, links, layout) for f in (recursions.log_partition, recursions.marginals)
    )
    for draw in range(2):
        moments = chain_moments.ChainMoments.at(nodes[draw], links[draw], layout, None)
        best = recursions.viterbi(nodes[draw], links[draw], layout)
        for number, sites in enumerate(layout.split(np.arange(layout.lengths.sum()))):
            paths, scores = enumerate_paths(nodes[draw, sites], links[draw])
            expected = enumerated_marginals(nodes[draw, sites], links[draw])
            assert abs(g[draw, number] - logsumexp(scores)) < 1e-8
            assert np.abs(marginals[draw, sites] - expected).max() < 1e-8
            assert np.abs(moments.expected[layout.unpack[sites]] - expected).max() < 1e-8
            assert best[sites].tolist() == paths[scores.argmax()].tolist()


def test_a_fit_agrees_with_enumeration_of_its_own_potentials():
    fit = bk.KernelModel("chain").fit(*hidden_markov(30, 0), method="map")
    X, y = hidden_markov(8, 1)
    theta, marginals, links = fit.theta(X), fit.predict(X), fit.transitions.to_numpy()
    for number, (best, term) in enumerate(zip(fit.viterbi(X), fit.log_density(X, y), strict=True)):
        nodes = theta.sel(obs=number).to_numpy()
        paths, scores = enumerate_paths(nodes, links)
        observed = (fit.classes_[paths] == y[number]).all(axis=1)
        assert abs(term - (scores[observed].item() - logsumexp(scores))) < 1e-8
        assert np.abs(marginals.sel(obs=number) - enumerated_marginals(nodes, links)).max() < 1e-8
        assert best.tolist() == fit.classes_[paths[scores.argmax()]].tolist()


def test_sampled_paths_have_the_enumerated_frequencies():
    fit = bk.KernelModel("chain", **FIXED).fit(*hidden_markov(30, 0), method="map")
    x, count = np.array([0.0, 2.0, 1.0]), 20_000
    paths, scores = enumerate_paths(fit.theta([x]).to_numpy(), fit.transitions.to_numpy())
    # The short sequences in between must not disturb the others.
    drawn = fit.sample([x, x[:1]] * count, random_seed=0).to_numpy().reshape(count, 4)[:, :3]
    frequency = (drawn[:, None] == fit.classes_[paths]).all(axis=-1).mean(axis=0)
    p = softmax(scores)
    assert (np.abs(frequency - p) < 4 * np.sqrt(p * (1 - p) / count) + 2 / count).all()


@pytest.mark.parametrize("block_values", [1, 500_000])
def test_the_information_is_the_enumerated_covariance(block_values, monkeypatch):
    monkeypatch.setattr(chain_moments, "_BLOCK_VALUES", block_values)
    rng = np.random.default_rng(0)
    layout, weights = Layout(rng.integers(1, 5, 150)), rng.uniform(0.5, 2, 150)
    nodes, links = rng.standard_normal((layout.lengths.sum(), 3)), rng.standard_normal((3, 3))
    design, expected = rng.standard_normal((len(nodes), 2)), 0.0
    for sites, weight in zip(layout.split(np.arange(len(nodes))), weights, strict=True):
        paths, scores = enumerate_paths(nodes[sites], links)
        chosen = np.eye(3)[paths]
        parts = chosen.mT @ design[sites], 0.7 * chosen[:, :-1].mT @ chosen[:, 1:]
        statistic = np.hstack([part.reshape(len(paths), -1) for part in parts])
        expected += weight * np.cov(statistic.T, aweights=softmax(scores), bias=True)
    moments = chain_moments.ChainMoments.at(nodes, links, layout, weights)
    np.testing.assert_allclose(
        moments.gram([design, np.array([[0.7]])], [3, 9]), expected, atol=1e-9
    )


@pytest.mark.parametrize("settings", [FIXED, {}])
def test_with_no_transitions_it_is_the_categorical_model(settings):
    (X, y), (new, labels) = hidden_markov(30, 0), hidden_markov(10, 1)
    chain = bk.KernelModel(bk.families.Chain(transition_sd=0), **settings).fit(X, y, method="map")
    rows = bk.KernelModel("categorical", **settings).fit(np.vstack(X), np.hstack(y), method="map")
    if not settings:  # the two searches each stop once less than 0.001 is left to gain
        assert chain.log_evidence == pytest.approx(rows.log_evidence, abs=0.02)
        assert chain.hyperparameters == pytest.approx(rows.hyperparameters, rel=0.01)
        length, sigma = chain.hyperparameters.values()
        model = bk.KernelModel("categorical", kernel=bk.kernels.RBF(length), sigma=sigma)
        rows = model.fit(np.vstack(X), np.hstack(y), method="map")
    np.testing.assert_allclose(chain.predict(new), rows.predict(np.vstack(new)), atol=1e-6)
    terms = rows.log_density(np.vstack(new), np.hstack(labels))
    assert chain.log_density(new, labels).sum() == pytest.approx(float(terms.sum()), abs=1e-5)
    assert chain.log_evidence == pytest.approx(rows.log_evidence, abs=1e-6)
    assert not chain.transitions.any()


def test_a_weight_of_two_counts_a_sequence_twice():
    X, y = hidden_markov(10, 0)
    model = bk.KernelModel("chain", standardize=False, **FIXED)
    weighted = model.fit(X, y, weights=[2] * 3 + [1] * 7, method="map")
    repeated = model.fit(X + X[:3], y + y[:3], method="map")
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-6)


def test_the_map_is_a_sum_of_kernels_at_the_sites():
    X, y = hidden_markov(10, 0)
    model = bk.KernelModel("chain", standardize=False, intercept=False, tolerance=1e-12, **FIXED)
    fit = model.fit(X, y, method="map")
    gram = FIXED["kernel"](np.vstack(X))
    np.testing.assert_allclose(gram @ fit.alpha.to_numpy(), fit.theta(X), atol=1e-6)


def test_the_joint_kernel_sums_over_nodes_and_transitions():
    X, y = [np.array([1.0, 2.0, 3.0]), np.array([4.0, 5.0])], ["aab", "ab"]
    model = bk.KernelModel("chain", kernel=bk.kernels.Linear(), sigma=3.0, standardize=False)
    kernel = model.joint_kernel(X, y)
    nodes, same_labels, same_transitions = (1 + 2) * 4 + 3 * 5, 3, 1
    assert kernel(X, y)[0, 1] == nodes + same_transitions
    expected = 9 * nodes + 2 * 1.25**2 * same_labels + 4 * same_transitions
    assert kernel.covariance(X[:1], y[:1], X[1:], y[1:]).item() == pytest.approx(expected)


def test_a_long_sequence_neither_overflows_nor_loses_the_transitions():
    X, y = hidden_markov(1, 0, lengths=(3000, 3001))
    fit = bk.KernelModel("chain", kernel=bk.kernels.Linear(), sigma=3.0).fit(X, y, method="map")
    links = fit.transitions.to_numpy()

    def cross_ratios(a):  # what the node potentials cannot absorb
        return np.diag(a)[:, None] + np.diag(a) - a - a.T

    assert fit.converged
    np.testing.assert_allclose(cross_ratios(links), cross_ratios(np.log(STICKY)), atol=0.8)


def test_conjugate_gradients_reach_the_same_map(monkeypatch):
    X, y = hidden_markov(30, 0)
    dense = bk.KernelModel("chain", **FIXED).fit(X, y, method="map")
    monkeypatch.setattr(mode, "DENSE_LIMIT", 0)
    monkeypatch.delattr(chain_moments.ChainMoments, "_conditional_means")  # no Hessian may form
    free = bk.KernelModel("chain", **FIXED).fit(X, y, method="map")
    assert free.converged
    np.testing.assert_allclose(free.predict(X), dense.predict(X), atol=1e-6)


def test_the_held_out_search_predicts_as_well_as_the_evidence(monkeypatch):
    def wavy(count, seed):  # the default length scale is far too long for this
        rng = np.random.default_rng(seed)
        X = list(rng.uniform(0, 20, (count, 4)))
        return X, [np.sin(2 * x) + rng.normal(0, 0.3, 4) > 0 for x in X]

    train, test = wavy(120, 0), wavy(200, 1)
    evidence = bk.KernelModel("chain").fit(*train, method="map")
    assert not evidence_is_too_costly(evidence._problem, 500)
    monkeypatch.setattr(choice, "evidence_is_too_costly", lambda *_: True)
    held_out = bk.KernelModel("chain").fit(*train, method="map")
    assert held_out.converged
    assert "held-out" in held_out.checks[0].detail
    assert held_out.log_density(*test).mean() > evidence.log_density(*test).mean() - 0.1


@pytest.fixture(scope="module")
def posterior():
    return bk.KernelModel("chain", **FIXED).fit(*hidden_markov(150, 0), random_seed=0)


def calibration_error(probability, hits):
    """The mean gap between probability and frequency, over ten bins."""
    bins = np.minimum(probability * 10, 9).astype(int).ravel()
    return np.abs(np.bincount(bins, (probability - hits).ravel())).sum() / bins.size


@pytest.mark.long
def test_the_posterior_converges_and_its_marginals_are_calibrated(posterior):
    X, y = hidden_markov(400, 1)
    probability = posterior.predict(X, average=True).to_numpy()
    assert posterior.converged
    assert calibration_error(probability, np.hstack(y)[:, None] == posterior.classes_) < 0.03


@pytest.mark.long
def test_loo_has_a_term_for_each_sequence_and_prefers_transitions(posterior):
    model = bk.KernelModel(bk.families.Chain(transition_sd=0), **FIXED)
    independent = model.fit(*hidden_markov(150, 0), method="laplace", random_seed=0)
    loo = posterior.loo(pointwise=True)
    assert loo.elpd_i.shape == (150,)
    assert loo.elpd > independent.loo().elpd + 50


def test_the_laplace_fit_is_near_the_posterior(posterior):
    laplace = posterior.model.fit(*hidden_markov(150, 0), method="laplace", random_seed=0)
    gap = laplace.transitions.mean(("chain", "draw")) - posterior.transitions.mean(
        ("chain", "draw")
    )
    ratio = laplace.transitions.std(("chain", "draw")) / posterior.transitions.std(
        ("chain", "draw")
    )
    assert np.abs(gap).max() < 0.3
    assert np.abs(ratio - 1).max() < 0.15


def test_a_sequence_is_predicted_alike_in_any_batch(posterior):
    X = hidden_markov(5, 2)[0] + [np.array([[1e4], [2e4]])]
    together = posterior.predict(X, joint=False)
    for number in (2, 5):
        alone = posterior.predict([X[number]], joint=False)
        np.testing.assert_allclose(alone, together.sel(obs=number))
    np.testing.assert_allclose(
        posterior.predict(X).mean(("chain", "draw")), together.mean(("chain", "draw")), atol=0.03
    )
    assert np.hstack(posterior.classify(X)).tolist() == (
        together.mean(("chain", "draw")).idxmax("class").to_numpy().tolist()
    )
    near, far = (posterior.theta([x]).std(("chain", "draw")) for x in (X[0], X[5]))
    assert far.min() > near.max()


@pytest.mark.slow
def test_the_default_model_converges_and_is_calibrated_over_many_data_sets():
    probabilities, hits = [], []
    for seed in range(5):
        fit = bk.KernelModel("chain").fit(*hidden_markov(60, seed), random_seed=seed)
        X, y = hidden_markov(300, 100 + seed)
        assert fit.converged
        probabilities.append(fit.predict(X, average=True).to_numpy())
        hits.append(np.hstack(y)[:, None] == fit.classes_)
    error = calibration_error(np.vstack(probabilities), np.vstack(hits))
    print(f"calibration error {error:.4f}")
    assert error < 0.02
