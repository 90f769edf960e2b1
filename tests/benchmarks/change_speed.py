"""Time and memory of the change tools: python -m tests.benchmarks.change_speed [PART ...]

Each part runs in a new process, so that its peak memory is its own. Run it on an idle machine.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import bayes_kfam as bk
from tests.benchmarks.change_scenarios import mixed_table


def timed(function, *arguments, **options):
    """The result, and the wall and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*arguments, **options)
    return result, time.perf_counter() - wall, time.process_time() - cpu


def small_test(rng):
    options = {"method": "map", "permutations": 999, "random_seed": 0}
    runs = [timed(bk.change_test, *rng.normal(size=(2, 50, 2)), **options) for _ in range(11)]
    wall, cpu = np.median([run[1:] for run in runs], axis=0)
    return (
        f"MAP test, 50 + 50 rows (target 0.1 s, without PyMC): {wall:.3f} s, CPU {cpu:.3f} s; "
        f"first call {runs[0][1]:.3f} s; PyMC imported: {'pymc' in sys.modules}"
    )


def large_test(rng):
    before, after = rng.normal(size=(2, 50_000, 5))
    after[:, 0] += 0.3
    test, wall, cpu = timed(bk.change_test, before, after, random_seed=0, n_jobs=1)
    kl = test.summary().loc["kl"]
    return (
        f"MCMC test, 50,000 + 50,000 rows x 5 (target 120 s, 2 GB): {wall:.0f} s, CPU {cpu:.0f} s; "
        f"KL {kl['low']:.4f} to {kl['high']:.4f} (truth 0.045); converged: {test.converged}"
    )


def wide_test(rng):
    def window():
        parts = [mixed_table(rng, 50_000).add_suffix(str(number)) for number in range(8)]
        return pd.concat(parts, axis=1).iloc[:, :50]

    def test_and_list(before, after):
        test = bk.change_test(before, after, method="map", missing="keep", random_seed=0)
        return test, test.columns()

    before, after = window(), window()
    after["score3"] += 0.1
    (test, _), wall, cpu = timed(test_and_list, before, after)
    return (
        f"MAP test, 50,000 + 50,000 rows x 50 mixed columns (target 60 s, 2 GB): {wall:.0f} s, "
        f"CPU {cpu:.0f} s; named {test.changed_columns} (truth ['score3'])"
    )


def many_columns(rng):
    options = {"method": "map", "random_seed": 0}
    runs = [timed(bk.change_test, *rng.normal(size=(2, 200, 384)), **options) for _ in range(5)]
    return (
        f"MAP test, 200 + 200 rows x 384 (target 1 s): {np.median([run[1] for run in runs]):.2f} s"
    )


def monitor(rng):
    rates = []
    for columns in 1, 5:
        watch = bk.Monitor(rng.normal(size=(1000, columns)), random_seed=0)
        seconds = sum(
            timed(watch.update, rows)[1] for rows in rng.normal(size=(100, 1000, columns))
        )
        rates.append(f"{100_000 / seconds:,.0f} rows a second with {columns} column(s)")
    return f"Monitor in batches of 1,000 (target 20,000): {', '.join(rates)}"


PARTS = {part.__name__: part for part in (small_test, large_test, wide_test, many_columns, monitor)}


def measure(name):
    text = PARTS[name](np.random.default_rng(0))
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{text}; peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f} GB"


def run(names):
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, name).result(), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    run(parser.parse_args().parts or PARTS)
