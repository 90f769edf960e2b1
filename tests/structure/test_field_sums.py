"""The ways to sum over a field's sets of labels, against a plain list of all the sets."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from bayes_kfam.families.markov_field.enumeration import Enumeration
from bayes_kfam.families.markov_field.gibbs import Gibbs, colours
from bayes_kfam.families.markov_field.relaxation import Relaxation
from tests.structure.cases import every_set


def random_field(size, rows, seed, strength=0.3, sd=0.7):
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.uniform(-strength, strength, (size, size)), 1)
    return rng.normal(0, sd, (rows, size)), upper + upper.T


def all_pairs(size):
    return np.transpose(np.triu_indices(size, 1))


def gibbs(fields, couplings):
    edges = np.argwhere(np.triu(couplings))
    return Gibbs(fields[None], couplings[None], colours(edges, len(couplings)))


@pytest.mark.parametrize("size", [2, 5, 8])
def test_enumeration_is_the_sum_over_all_sets(size):
    fields, couplings = random_field(size, 3, size, strength=2, sd=3)
    fields[0] *= 300
    spins, scores = every_set(fields, couplings)
    summed = Enumeration(fields, couplings)
    np.testing.assert_allclose(summed.log_partition, logsumexp(scores, axis=1))
    np.testing.assert_allclose(summed.means(), softmax(scores, axis=1) @ spins, atol=1e-12)
    np.testing.assert_array_equal(summed.mode(), spins[scores.argmax(axis=1)])


@pytest.mark.parametrize("method", ["enumeration", "gibbs"])
def test_draws_follow_the_field(method):
    fields, couplings = random_field(5, 1, 0, strength=0.6)
    (spins, scores), rng = every_set(fields, couplings), np.random.default_rng(0)
    many = np.tile(fields, (20_000, 1))
    solver = Enumeration if method == "enumeration" else gibbs
    drawn = solver(many, couplings).draw(rng).reshape(-1, 1, 5)
    shares = (drawn == spins).all(axis=-1).mean(axis=0)
    np.testing.assert_allclose(shares, softmax(scores[0]), atol=0.01)


def test_gibbs_sampling_finds_the_means_and_the_mode():
    fields, couplings = random_field(12, 20, 1)
    spins, scores = every_set(fields, couplings)
    sampler = gibbs(fields, couplings)
    assert np.abs(sampler.means(32, 0)[0] - softmax(scores, axis=1) @ spins).mean() < 0.02
    np.testing.assert_array_equal(sampler.mode()[0], spins[scores.argmax(axis=1)])


@pytest.mark.filterwarnings("error")
def test_gibbs_sampling_warns_only_where_it_is_stuck():
    fields, couplings = random_field(20, 2, 2, strength=0.1, sd=0.1)
    gibbs(fields, couplings).warn_if_stuck()
    with pytest.warns(UserWarning, match="has not converged"):
        gibbs(*random_field(20, 2, 2, strength=2, sd=0.1)).warn_if_stuck()


def test_the_relaxation_is_the_minimum_of_the_published_dual():
    fields, couplings = random_field(4, 1, 3, strength=0.8)
    R = np.block([[np.zeros((1, 1)), fields], [fields.T, couplings]])

    def dual(nu):
        values = np.linalg.eigvalsh(np.diag(nu) - R)
        return nu[0] + 4 / 3 * nu[1:].sum() - np.log(values).sum() if values[0] > 0 else np.inf

    options = {"xatol": 1e-8, "fatol": 1e-12, "maxfev": 10_000, "maxiter": 10_000}
    best = minimize(dual, np.full(5, 4.0), method="Nelder-Mead", options=options)
    relaxed = Relaxation(fields, couplings)
    bound = 2 * np.log(np.pi * np.e / 2) - 5 / 2 + best.fun / 2
    np.testing.assert_allclose(relaxed.log_partition, bound, atol=1e-8)
    np.testing.assert_allclose(relaxed.means()[0], np.linalg.inv(np.diag(best.x) - R)[0, 1:], 1e-4)


@pytest.mark.parametrize(("strength", "sd", "error"), [(0.3, 0.7, 0.03), (3, 10, 0.1)])
def test_the_relaxation_is_a_bound_with_probabilities_for_marginals(strength, sd, error):
    for seed in range(5):
        fields, couplings = random_field(12, 40, seed, strength, sd)
        (spins, scores), relaxed = every_set(fields, couplings), Relaxation(fields, couplings)
        assert (relaxed.log_partition > logsumexp(scores, axis=1)).all()
        shares = relaxed.probabilities()
        assert ((shares > 0) & (shares < 1)).all()
        assert np.abs(shares - softmax(scores, axis=1) @ (spins > 0)).mean() < error


@pytest.mark.parametrize("solver", [Enumeration, Relaxation])
def test_the_covariances_are_the_slopes_of_the_means(solver):
    (fields, couplings), edges = random_field(5, 12, 4, strength=0.5), all_pairs(5)
    (by_fields, by_couplings), weights = random_field(5, 12, 5), np.linspace(0.5, 2, 12)

    def moments(step):
        moved = solver(fields + step * by_fields, couplings + step * by_couplings)
        return np.append(weights[:, None] * moved.means(), moved.summed_products(weights, edges))

    rows, corner = solver(fields, couplings).covariances(weights, edges)
    along = by_couplings[*edges.T]
    slopes = np.append(
        np.einsum("ijk,ik->ij", rows, np.hstack([by_fields, np.tile(along, (12, 1))])),
        np.einsum("ijk,ij->k", rows[..., 5:], by_fields) + corner @ along,
    )
    np.testing.assert_allclose(slopes, (moments(1e-3) - moments(-1e-3)) / 2e-3, atol=1e-3)
