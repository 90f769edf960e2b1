"""Memory limits and progress bars follow the place where the process runs."""

import io
import sys

import numpy as np
import pytest

import bayes_kfam as bk
from bayes_kfam._util import memory
from bayes_kfam._util.parallel import progress

V1, V2 = "memory.limit_in_bytes", "memory.max"
GROUPS = {
    "v2 own": ("0::/a/b", {f"a/b/{V2}": 100, f"a/{V2}": "max"}, 100),
    "v2 ancestor": ("0::/a/b", {f"a/b/{V2}": 300, f"a/{V2}": 200, f"a/c/{V2}": 1}, 200),
    "v2 container": ("0::/", {V2: 100}, 100),
    "v2 unlimited": ("0::/a", {f"a/{V2}": "max"}, float("inf")),
    "v1 own": ("5:cpu:/c\n4:memory:/a\n0::/", {f"memory/a/{V1}": 100, f"memory/c/{V1}": 1}, 100),
    "v1 ancestor": ("4:memory:/a/b", {f"memory/a/b/{V1}": 2**63, f"memory/a/{V1}": 200}, 200),
    "v1 container": ("4:memory:/docker/abc", {f"memory/{V1}": 100}, 100),
    "none": ("", {}, float("inf")),
}


@pytest.mark.parametrize("case", GROUPS)
def test_the_tightest_control_group_sets_the_limit(tmp_path, case):
    membership, limits, expected = GROUPS[case]
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.cgroup_limit(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
def test_a_job_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "cgroup_limit", lambda: 1e8)
    with pytest.raises(ValueError, match=r"needs about 0\.1 GB of memory, and 0\.\d GB is free"):
        memory.require_memory(1.3e7, "The job", "")


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream", "show", "shown"),
    [
        (io.StringIO, True, False),
        (Terminal, True, True),
        (Notebook, True, True),
        (Terminal, False, False),
    ],
)
def test_bars_show_only_where_someone_watches(monkeypatch, stream, show, shown):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setattr(sys, "stderr", stream())
    with progress(None, "Working", show) as bar:
        bar.refresh()
    assert ("Working" in sys.stderr.getvalue()) == shown


def test_free_memory_does_not_choose_the_solver(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 6))
    model = bk.KernelModel("hinge", kernel=bk.kernels.RBF(1.0), sigma=1.0)
    monkeypatch.setattr(memory, "cgroup_limit", lambda: 0.0)
    assert model.fit(x, x[:, 0] > rng.normal(size=700), method="map").basis_error == 0


@pytest.mark.parametrize("fault", ["damaged", "unreadable", "unwritable"])
def test_a_bad_numba_cache_costs_only_time(tmp_path, monkeypatch, fault):
    from numba import config

    from bayes_kfam._util.compiled import compiled

    def double(x):
        return 2 * x

    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    assert compiled(double)(1.5) == 3
    (path,) = tmp_path.rglob("*.nbc" if fault == "unwritable" else "*.nbi")
    path.unlink()
    if fault == "damaged":
        path.write_bytes(b"not a pickle")
    else:
        path.mkdir()  # which no user can read or write as a file
    if fault == "unwritable":
        next(tmp_path.rglob("*.nbi")).unlink()
    assert compiled(double)(2.5) == 5
