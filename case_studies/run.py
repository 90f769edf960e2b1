"""Rerun the case studies, and fail on an error or a failed convergence check.

python case_studies/run.py            # rewrite every notebook's outputs
python case_studies/run.py --check    # run them and leave the files alone
python case_studies/run.py 3 5        # only those whose names start so
"""

import argparse
import os
import sys
import time
from pathlib import Path

import nbformat
from joblib import Parallel, cpu_count, delayed
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError

FOLDER = Path(__file__).parent
_STRICT = """
import warnings, bayes_kfam
warnings.simplefilter("error", bayes_kfam.ConvergenceWarning)
warnings.filterwarnings("ignore", "This fit will take")  # which depends on the machine
"""


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(_STRICT))
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TQDM_DISABLE": "1",
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",  # with Agg, figures vanish
    }
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    client.extra_arguments = ["--InteractiveShell.colors=nocolor"]
    client.execute(cwd=path.parent, env=environment)
    del notebook.cells[0]
    for cell in notebook.cells:
        for part in cell, *cell.get("outputs", []):
            if part.get("execution_count"):
                part["execution_count"] -= 1
    return notebook


def stderr_of(notebook: nbformat.NotebookNode) -> str:
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return "".join(output.text for output in outputs if output.get("name") == "stderr")


def rerun(path: Path, rewrite: bool) -> tuple[str, float]:
    """What went wrong, if anything, and the seconds taken."""
    started, fault = time.perf_counter(), ""
    try:
        notebook = execute(path)
    except (CellExecutionError, CellTimeoutError) as error:
        fault = str(error)
    else:
        if rewrite:
            fault = stderr_of(notebook)  # warnings hold this machine's paths, so are never saved
            if not fault:
                nbformat.write(notebook, path)
    return fault, time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description="Rerun the case studies.")
    parser.add_argument("names", nargs="*", help="how the notebooks' names start; all by default")
    parser.add_argument("--check", action="store_true", help="do not rewrite the notebooks")
    parser.add_argument("--jobs", type=int, default=cpu_count(), help="notebooks at a time")
    options = parser.parse_args()
    paths = []
    for start in options.names or [""]:
        paths += sorted(FOLDER.glob(f"{start}*.ipynb")) or parser.error(f"no notebook {start!r}")
    jobs = Parallel(n_jobs=min(options.jobs, len(paths)), return_as="generator")
    passed = True
    for path, (fault, seconds) in zip(
        paths, jobs(delayed(rerun)(path, not options.check) for path in paths), strict=True
    ):
        print(f"{path.name} ({seconds:.0f} s): {f'FAILED\n{fault}' if fault else 'ok'}", flush=True)
        passed &= not fault
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
