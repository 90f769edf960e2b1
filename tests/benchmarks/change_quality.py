"""Error rates, power and coverage of the change test and the monitor.

python -m tests.benchmarks.change_quality [--parts test size] [--scale 0.2]
"""

import argparse
import copy
import warnings

import numpy as np
import pandas as pd

import bayes_kfam as bk
from bayes_kfam._util.parallel import progress
from bayes_kfam.datasets import load_nile
from tests.benchmarks import change_speed
from tests.benchmarks.change_scenarios import DIFFERENCES, QUIET, arma

TARGETS = dict(zip(QUIET, ["<= 0.07"] * 3 + ["<= 0.10"] * 2, strict=False))


class Benchmark:
    def __init__(self, scale, seed):
        self.scale, self.rng = scale, np.random.default_rng(seed)

    def runs(self, count):
        return progress(range(max(2, round(count * self.scale))), "Runs")

    def row(self, name, values, target=""):
        runs = f"({len(values)} runs)" if np.ndim(values) else ""
        print(f"  {name:52}{np.mean(values):10.3f} {runs:12} {target}", flush=True)

    def quick_test(self, before, after, **options):
        return bk.change_test(before, after, random_seed=self.rng, **{"method": "map"} | options)

    def test(self):
        """Two windows of 50 rows: false alarms and power at 5%"""
        rng = self.rng
        # The level is exact for any number of permutations, and the one-class refits are slow.
        for statistic, permutations in ("evidence", 999), ("glr", 19), ("novelty", 19):
            options = {"statistic": statistic, "permutations": permutations}
            tests = (
                self.quick_test(*rng.normal(size=(2, 50, 2)), **options) for _ in self.runs(1000)
            )
            self.row(f"no change, {statistic}", [test.changed for test in tests], "<= 0.07")
        powers = []
        for name, (columns, alter) in DIFFERENCES.items():
            pairs = (rng.normal(size=(2, 50, columns)) for _ in self.runs(400))
            powers.append([self.quick_test(a, alter(rng, b)).changed for a, b in pairs])
            self.row(f"power, {name}", powers[-1])
        self.row("mean power", np.mean(powers), ">= 0.60")
        for name, draw in list(QUIET.items())[3:]:
            halves = (
                np.split(draw(rng, 100), 2) for _ in self.runs(500 if name in TARGETS else 200)
            )
            tests = [self.quick_test(*pair) for pair in halves]
            self.row(f"no change, {name}", [t.changed for t in tests], TARGETS.get(name, ""))
            if name in TARGETS:
                self.row(
                    "  Bayes factor above 20", [t.log_bayes_factor > np.log(20) for t in tests]
                )

    def size(self):
        """A 1-sd shift, 200 + 200 rows: the KL divergence, whose true value is 0.5"""
        for method, rho, runs in ("mcmc", 0, 40), ("laplace", 0, 200), ("laplace", 0.5, 200):
            found = []
            for _ in self.runs(runs):
                windows = arma(self.rng, 200, [rho]), arma(self.rng, 200, [rho]) + 1
                draws = 500 if method == "mcmc" else None
                test = self.quick_test(*windows, method=method, chains=2, draws=draws)
                found.append(test.summary().loc["kl"])
            kl, name = pd.DataFrame(found), f"{method}, AR(1) {rho}" if rho else method
            self.row(f"{name}: posterior mean", kl["mean"], "0.4 to 0.6")
            self.row(f"{name}: 90% interval covers", (kl.low <= 0.5) & (kl.high >= 0.5), ">= 0.80")
        flow = load_nile()
        test = self.quick_test(flow.loc[:1898], flow.loc[1899:], method="mcmc")
        self.row(f"Nile at 1899: p (converged: {test.converged})", test.p_value, "<= 0.01")
        test = self.quick_test(flow.loc[1899:1934], flow.loc[1935:])
        self.row("Nile from 1899, split at 1935: p", test.p_value, "> 0.05")

    def monitor(self):
        """Run length 1,000 and a reference of 1,000 rows, with a new reference for each run"""
        changes = {
            "1-sd shift": (lambda x: x + 1, "<= 25"),
            "doubled spread": (lambda x: 2 * x, "<= 60"),
            "halved spread": (lambda x: x / 2, "<= 60"),
        }
        names = "normal", "Student t, 2 degrees", "Poisson counts", "AR(1) 0.5", "GARCH(0.2, 0.7)"
        for name in names:
            draw, alarms, delays = QUIET[name], [], {change: [] for change in changes}
            for _ in self.runs(50 if name == "normal" else 20):
                watch = bk.Monitor(draw(self.rng, 1000), random_seed=self.rng)
                alarms.append(len(copy.copy(watch).update(draw(self.rng, 30_000))))
                for change, (alter, _) in changes.items() if name == "normal" else ():
                    for _ in range(10):
                        running = copy.copy(watch)
                        running.update(draw(self.rng, 100))
                        first, *_ = running.update(alter(draw(self.rng, 1000)))
                        delays[change].append(first.position - 99)
            self.row(f"{name}: rows for each false alarm", 30_000 / np.mean(alarms), ">= 800")
            self.row("  references that reach 800", 800 * np.array(alarms) <= 30_000)
            for change, (_, target) in changes.items() if name == "normal" else ():
                self.row(f"  delay, {change}", delays[change], target)

    def scale_up(self):
        """Speed"""
        change_speed.run(["monitor"])


PARTS = ["test", "size", "monitor", "scale_up"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of runs")
    parser.add_argument("--seed", type=int, default=2026)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in options.parts:
        part = getattr(Benchmark(options.scale, [options.seed, PARTS.index(name)]), name)
        print(part.__doc__, flush=True)
        part()
