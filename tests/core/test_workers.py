"""Chains take the idle cores unasked, and their draws do not depend on where they run."""

import os
import sys
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from unittest.mock import Mock

import joblib
import pytest
import xarray as xr

from bayes_kfam._util import forked
from bayes_kfam.inference import mcmc, workers
from bayes_kfam.inference.sampler.space import Space
from tests.contract.cases import CASES

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks")


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(workers, "effective_n_jobs", lambda _: 2)


def processes(n_jobs=None, seconds=1.0):
    return set(workers.Workers(Space, 4, n_jobs).run(lambda _: os.getpid(), range(4), seconds))


@pytest.mark.long
@pytest.mark.usefixtures("two_cores")
def test_a_long_run_that_cannot_fork_starts_workers_and_gives_the_same_draws(monkeypatch):
    asked, run_tasks = [], workers.run_tasks

    def recorded(*arguments, n_jobs, **options):
        asked.append(n_jobs)
        return run_tasks(*arguments, n_jobs=n_jobs, **options)

    monkeypatch.setattr(workers, "run_tasks", recorded)
    monkeypatch.setattr(workers, "can_fork", lambda: False)
    monkeypatch.setattr(workers, "_STARTING_SECONDS", 0.0)
    monkeypatch.setattr(workers, "_LOST_SECONDS", 0.0)
    model, X, y = CASES["poisson"]()
    alone = model.fit(X, y, n_jobs=1, random_seed=0)
    with joblib.parallel_config(n_jobs=1):
        model.fit(X, y, random_seed=0)
    assert 2 not in asked
    spread = model.fit(X, y, random_seed=0)
    assert asked[-1] == 2
    xr.testing.assert_equal(alone.idata["posterior"], spread.idata["posterior"])


@on_linux
@pytest.mark.usefixtures("two_cores")
@pytest.mark.filterwarnings("ignore::bayes_kfam.ConvergenceWarning")
@pytest.mark.parametrize(("family", "basis_grows"), [("normal", True), ("categorical", False)])
def test_forked_chains_give_the_same_draws(monkeypatch, family, basis_grows):
    finished, starts = [], Mock(wraps=mcmc.first_states)

    def recorded(*arguments):
        finished.append(forked.run_forked(*arguments))
        return finished[-1]

    monkeypatch.setattr(workers, "run_forked", recorded)
    monkeypatch.setattr(workers, "_FORKED_FROM", 0.0)
    monkeypatch.setattr(mcmc, "first_states", starts)
    model, X, y = CASES[family]()
    options = {"draws": 30, "tune": 60, "chains": 3, "random_seed": 0}
    alone = model.fit(X, y, n_jobs=1, **options)
    assert not finished
    assert (starts.call_count > 1) == basis_grows
    spread = model.fit(X, y, **options)
    assert len(finished) > 3
    xr.testing.assert_equal(alone.idata["posterior"], spread.idata["posterior"])


@on_linux
@pytest.mark.usefixtures("two_cores")
def test_only_the_main_thread_forks_and_only_unasked_and_for_enough_work():
    here = {os.getpid()}
    assert not processes() & here
    assert processes(seconds=0.01) == processes(n_jobs=1) == here
    with joblib.parallel_config(n_jobs=1):
        assert processes() == here
    with ThreadPoolExecutor() as threads:
        assert threads.submit(processes).result() == here


@on_linux
@pytest.mark.usefixtures("two_cores")
def test_the_work_of_a_copy_that_dies_is_done_here():
    parent = os.getpid()

    def square(number):
        return number**2 if os.getpid() == parent else os._exit(1)

    assert workers.Workers(Space, 4, None).run(square, range(4), 1.0) == [0, 1, 4, 9]


@on_linux
def test_a_copy_that_hangs_ends_itself():
    with pytest.raises(BrokenExecutor):
        forked.run_forked(time.sleep, [100], 1, lifetime=0.2)


@on_linux
def test_an_error_in_a_copy_is_raised_here():
    with pytest.raises(ZeroDivisionError):
        forked.run_forked(lambda number: 1 / number, [1, 0], 2, lifetime=60)
