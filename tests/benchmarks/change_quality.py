"""Error rates, power and coverage of the change tools, with ruptures beside the search.

    python -m tests.benchmarks.change_quality DATA_FOLDER [--parts search tcpd] [--scale 0.2]

DATA_FOLDER holds `tcpd/`: the Turing Change Point Dataset as CSV files, with `annotations.json`.
"""

import argparse
import copy
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import ruptures

import bayes_kfam as bk
from bayes_kfam._util.parallel import progress
from bayes_kfam.datasets import load_nile
from tests.benchmarks import change_speed, change_tcpd
from tests.benchmarks.change_scenarios import BACKGROUNDS, DIFFERENCES, QUIET, arma, steps

TARGETS = dict(zip(QUIET, ["<= 0.07"] * 3 + ["<= 0.10"] * 2, strict=False))


def kernel_search(series, penalty=None):
    values = np.asarray(series, dtype=float).reshape(len(series), -1)
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    search = ruptures.KernelCPD(kernel="rbf", min_size=5).fit(values)
    return search.predict(pen=penalty or ruptures_penalty())[:-1]


@cache
def ruptures_penalty():
    """The lowest on a grid with at most 5% false alarms on 300 independent normal rows."""
    noise = np.random.default_rng(0).normal(size=(300, 300))
    return next(
        penalty
        for penalty in np.arange(2.5, 8, 0.25)
        if np.mean([bool(kernel_search(series, penalty)) for series in noise]) <= 0.05
    )


class Benchmark:
    def __init__(self, folder, scale, seed):
        self.folder, self.scale, self.rng = folder, scale, np.random.default_rng(seed)

    def runs(self, count):
        return progress(range(max(2, round(count * self.scale))), "Runs")

    def row(self, name, values, target="", peer=None):
        beside = "" if peer is None else f"ruptures {np.mean(peer):.3f}"
        runs = f"({len(values)} runs)" if np.ndim(values) else ""
        print(f"  {name:52}{np.mean(values):10.3f} {runs:12} {target:14} {beside}", flush=True)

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

    def quiet(self):
        """No change in 300 rows: the share of searches that report any"""
        for name, draw in QUIET.items():
            many = [draw(self.rng, 300) for _ in self.runs(500 if name in TARGETS else 200)]
            self._false_changes(name, many)
        for name, draw in BACKGROUNDS.items():
            many = [draw(self.rng, 300) + self.rng.normal(size=300) for _ in self.runs(100)]
            self._false_changes(name, many)

    def _false_changes(self, name, many):
        ours = [bk.detect_changes(series, random_seed=self.rng).changed for series in many]
        self.row(name, ours, TARGETS.get(name, ""), [bool(kernel_search(x)) for x in many])

    def search(self):
        """One change in 200 rows, at a row from 60 to 140"""
        cases = {
            "1.5-sd step": (0, 1.5, 1, ">= 0.90"),
            "3-sd step, AR(1) 0.5": (0.5, 3, 1, ">= 0.90"),
            "1-sd step": (0, 1, 1, ""),
            "1.5-sd step, AR(1) 0.5": (0.5, 1.5, 1, ""),
            "doubled spread": (0, 0, 2, ""),
        }
        for name, (rho, shift, scale, target) in cases.items():
            ours, theirs, covered = [], [], []
            for _ in self.runs(300):
                at = self.rng.integers(60, 141)
                series = arma(self.rng, 200, [rho]) * steps(200, [at], [1, scale])
                series += steps(200, [at], [0, shift])
                found = bk.detect_changes(series, random_seed=self.rng).to_frame()
                ours.append(((found.location - at).abs() <= 10).any())
                theirs.append(any(abs(row - at) <= 10 for row in kernel_search(series)))
                if len(found):
                    nearest = found.loc[(found.location - at).abs().idxmin()]
                    covered.append(nearest.location_low <= at <= nearest.location_high)
            self.row(f"{name}: found within 10 rows", ours, target, theirs)
            self.row("  90% interval covers", covered, "0.85 to 0.97")

    def tcpd(self):
        """The Turing Change Point Dataset"""
        methods = {
            "default": lambda x: bk.detect_changes(x, random_seed=0).locations,
            "independent": lambda x: (
                bk.detect_changes(x, dependence="none", random_seed=0).locations
            ),
            "ruptures": kernel_search,
            "no change": lambda x: [],
        }
        scores, simulated = {}, [f"quality_control_{number}" for number in range(1, 6)]
        for name in *change_tcpd.REAL, *simulated, "run_log":
            values, marks = change_tcpd.read(self.folder, name)
            found = {method: search(values) for method, search in methods.items()}
            print(f"  {name}: {found['default']}")
            scores[name] = {("F1", m): change_tcpd.f1(marks, rows) for m, rows in found.items()} | {
                ("covering", m): change_tcpd.covering(marks, rows, len(values))
                for m, rows in found.items()
            }
        table = pd.DataFrame(scores).T
        table.loc["mean of the 10 real"] = table.loc[change_tcpd.REAL].mean()
        print(table.round(3).to_string())
        print("  Targets: F1 0.70, covering 0.68; quality_control 1-3 at 146, 97, 179; none in 5")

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
        change_speed.run(["long_search", "monitor"])


PARTS = ["test", "size", "quiet", "search", "tcpd", "monitor", "scale_up"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of runs")
    parser.add_argument("--seed", type=int, default=2026)
    options = parser.parse_args()
    if "tcpd" in options.parts and not (options.folder / "tcpd" / "annotations.json").is_file():
        parser.error(f"{options.folder} has no tcpd/annotations.json")
    warnings.simplefilter("ignore", UserWarning)
    for name in options.parts:
        part = getattr(
            Benchmark(options.folder, options.scale, [options.seed, PARTS.index(name)]), name
        )
        print(part.__doc__, flush=True)
        part()
