"""Speed and memory beside plain PyMC and scikit-learn, with the same priors and one thread.

    python -m tests.benchmarks.speed DATA_FOLDER [WORK ...]

Every contender runs in a process of its own. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import numpy as np
import pandas as pd

from tests.benchmarks.speed_work import WORK

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"], "1")
MAX_RHAT = 1.01


def in_new_process(folder, work, contender):
    command = [sys.executable, "-m", "tests.benchmarks.speed_work", folder, work, contender]
    started = time.perf_counter()
    done = subprocess.run(command, env=os.environ | ONE_THREAD, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1]) | {"process s": time.perf_counter() - started}


def disagreement(ours, peer):
    """The largest gap in a posterior mean or sd, in Monte Carlo standard errors."""
    gaps = [
        np.abs(np.subtract(ours[moment], peer[moment]))
        / np.hypot(ours[f"mcse_{moment}"], peer[f"mcse_{moment}"])
        for moment in ("mean", "sd")
    ]
    return np.max(gaps)


def against(ours, peer):
    if "moments" in ours:
        gap = disagreement(ours["moments"], peer["moments"])
        counts = gap < 5 and max(ours["R-hat"], peer["R-hat"]) <= MAX_RHAT
        return {"gap in MCSE": gap, "speed-up": ours["ESS/s"] / peer["ESS/s"], "counts": counts}
    result = {"speed-up": peer["CPU s"] / ours["CPU s"]}
    if "latent" in ours:
        result["latent gap"] = np.abs(np.subtract(ours["latent"], peer["latent"])).max()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)}; by default all")
    arguments = parser.parse_args()
    for work in arguments.work or WORK:
        rows = {name: in_new_process(arguments.folder, work, name) for name in WORK[work]}
        ours, *peers = rows.values()
        for peer in peers:
            peer |= against(ours, peer)
        table = pd.DataFrame(rows).T.drop(columns=["moments", "latent"], errors="ignore")
        text = table.infer_objects().to_string(float_format="{:.4g}".format, na_rep="")
        print(f"\n{work} (speed-up: how many times faster the first row is)\n{text}", flush=True)


if __name__ == "__main__":
    main()
