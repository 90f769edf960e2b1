"""Modes of the hyperparameters that only the chains find."""

import numpy as np
import preliz as pz
import pytest

import bayes_kfam as bk
from bayes_kfam.inference import chains
from bayes_kfam.inference.sampler import choice, moves, new_modes, separation
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.new_modes import far_side
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.kernels import RBF
from bayes_kfam.model import problem_of
from tests.core.test_joint_moves import (
    assert_has_weighted_moments,
    assert_varying_noise_follows_importance_sampling,
    from_prior,
    table,
)
from tests.core.test_samplers import PAPER


@pytest.mark.parametrize("seed", range(5))
def test_only_a_cluster_that_lies_apart_counts_as_a_mode(seed):
    rng = np.random.default_rng(seed)
    shapes = rng.normal(size=2000), rng.uniform(size=2000), rng.exponential(size=2000)
    points = np.column_stack([*shapes, rng.standard_t(7, 2000)])
    assert far_side(points) is None
    moved = rng.random(2000) < 0.05
    points[moved, 0] = rng.normal(-7, 0.5, moved.sum())
    assert np.sum(far_side(points) == moved) <= 3  # the cut may miss the cluster's very edge


@pytest.mark.parametrize("seed", range(5))
def test_clusters_of_equal_size_count_even_if_they_touch(seed):
    rng = np.random.default_rng(seed)
    upper = rng.random(2000) < 0.5
    points = rng.normal(4.5 * upper)[:, None]
    assert np.mean(far_side(points) == upper) > 0.97


def test_a_chain_that_repeats_one_point_is_no_mode():
    points = np.random.default_rng(0).normal(size=(1000, 2))
    points[:200] = 9
    assert far_side(points) is None


@pytest.mark.parametrize("joint", [False, True])
def test_labels_are_split_only_if_metropolis_steps_move_their_hyperparameters(monkeypatch, joint):
    monkeypatch.setattr(separation, "_SEPARATING", 0 if joint else np.inf)
    X, y = table()
    problem = problem_of(bk.KernelModel("bernoulli"), X, y > 0, "keep")
    middle, rng = problem.prior_quantile(0.5), np.random.default_rng(0)
    space = ProblemSpace(problem.with_pivots(middle[None], 1e-6, 12, np.ones(1)))
    centre = problem.unconstrain(middle)
    points = rng.normal(centre, 0.1, (500, len(centre)))
    points[:100, 0] += 2
    weights = rng.normal(size=(500, len(space.precision)))
    draws = [space.draw(problem.constrain(p), w) for p, w in zip(points, weights, strict=True)]
    mixture = StudentMixture.at_modes(np.ones(1), centre[None], np.eye(len(centre))[None])
    split = new_modes.with_new_mode(choice.choose_sampler(space, draws[:1], mixture), draws)
    if joint:
        assert split is None
    else:
        assert split.mixture.centres[:, 0] - centre[0] == pytest.approx([0, 2], abs=0.05)
        assert split.mixture.weights == pytest.approx([0.8, 0.2])
        greater, lesser = split.mixture.covariances.diagonal(axis1=1, axis2=2).mean(axis=1)
        assert greater == pytest.approx(0.01, rel=0.15)
        assert 1.2 * greater < lesser < 2 * greater


@pytest.fixture
def splits(monkeypatch):
    """The samplers that a cut through the bulk gives, which the chains must cross all the time."""
    found = []

    def noted(*arguments):
        split = new_modes.with_new_mode(*arguments)
        found.extend([split] if split else [])
        return split

    for name, value in {"_MOST_MODES": 2, "_FEWEST": 200}.items():
        monkeypatch.setattr(new_modes, name, value)
    monkeypatch.setattr(new_modes, "far_side", lambda points: points[:, 0] > 0.4)
    monkeypatch.setattr(chains, "with_new_mode", noted)
    monkeypatch.setattr(choice, "_MOST_JUMPED", 0)
    return found


@pytest.fixture
def linked_by_paths_alone(splits, monkeypatch):
    for name in "swap_modes", "redraw_slow_hyperparameters":
        monkeypatch.setattr(moves, name, lambda chain: None)
    yield
    assert [len(split.metrics) for split in splits] == [2]


@pytest.mark.long
@pytest.mark.usefixtures("linked_by_paths_alone")
def test_joint_paths_cross_between_modes_and_keep_the_posterior_of_counts():
    rng, prior, y = np.random.default_rng(0), pz.LogNormal(0, 1), np.array([0, 4, 1, 2, 0])
    x = rng.normal(size=(5, 3))
    model = bk.KernelModel("poisson", kernel=RBF(prior, per_column=True), sigma=prior, **PAPER)
    posterior = model.fit(x, y, random_seed=0).idata["posterior"]
    lengths, sigma, covariance = from_prior(x, 400_000, rng)
    theta = (np.linalg.cholesky(covariance) @ rng.normal(size=(len(sigma), 5, 1)))[..., 0]
    first = np.log(posterior["lengthscale"][..., 0])
    pairs = [
        (first, lengths[:, 0]),
        (1.0 * (first > 0.4), lengths[:, 0] > 0.4),
        (np.log(posterior["sigma"]), sigma),
        (posterior["theta"][:, :, 1], theta[:, 1]),
    ]
    assert_has_weighted_moments(pairs, theta @ y - np.exp(theta.clip(max=50)).sum(axis=1))


@pytest.mark.calibration
@pytest.mark.usefixtures("linked_by_paths_alone")
def test_joint_paths_cross_between_modes_whose_noise_varies():
    assert_varying_noise_follows_importance_sampling()


@pytest.mark.long
@pytest.mark.parametrize("lengthscales", [3, 4], ids=["joint moves", "Metropolis steps"])
def test_chains_that_are_split_through_the_bulk_follow_importance_sampling(
    splits, monkeypatch, lengthscales
):
    monkeypatch.setattr(choice, "_MANY_LENGTHSCALES", lengthscales)
    rng, prior = np.random.default_rng(0), pz.LogNormal(0, 1)
    x = rng.normal(size=(8, 3))
    y = np.sin(x[:, 0])
    family = bk.families.Normal(constant_noise=True, noise=0.2)
    model = bk.KernelModel(family, kernel=RBF(prior, per_column=True), sigma=prior, **PAPER)
    posterior = model.fit(x, y, random_seed=0).idata["posterior"]
    (split,) = splits
    assert len(split.metrics) == (2 if lengthscales == 3 else 0)

    lengths, sigma, covariance = from_prior(x, 200_000, rng)
    covariance += 0.04 * np.eye(8)
    heights = -(np.linalg.solve(covariance, y) @ y + np.linalg.slogdet(covariance)[1]) / 2
    drawn = np.log(posterior["lengthscale_mean"])
    pairs = [(drawn[..., j], lengths[:, j]) for j in (0, 1)]
    assert_has_weighted_moments([*pairs, (np.log(posterior["sigma_mean"]), sigma)], heights)
