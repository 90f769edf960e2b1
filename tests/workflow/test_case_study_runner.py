import shutil
import subprocess
import sys
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat", reason="needs the case-studies extra")
FOLDER = Path(__file__).parents[2] / "case_studies"
SHORT_CHAINS = "bk.KernelModel('poisson').fit(range(9), range(9), draws=5, tune=5, random_seed=0)"


def run(folder, source, *arguments):
    shutil.copy(FOLDER / "run.py", folder)
    cell = nbformat.v4.new_code_cell(f"import bayes_kfam as bk\n{source}")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), folder / "study.ipynb")
    command = [sys.executable, folder / "run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_a_failed_convergence_check_fails_the_run(tmp_path):
    result = run(tmp_path, SHORT_CHAINS, "--check")
    assert result.returncode == 1
    assert "ConvergenceWarning" in result.stdout


@pytest.mark.slow
def test_figures_still_show_after_one_from_arviz(tmp_path):
    source = """
model = bk.KernelModel('poisson')
model.check_prior(range(9), range(9), draws=100).plot()
model.fit(range(9), range(9), method='map').plot();"""
    assert run(tmp_path, source).returncode == 0
    outputs = nbformat.read(tmp_path / "study.ipynb", 4).cells[0].outputs
    assert ["image/png" in output.data for output in outputs] == [True, True]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_are_saved_with_figures_and_without_warnings(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
    assert not any(output.get("name") == "stderr" for output in outputs)
