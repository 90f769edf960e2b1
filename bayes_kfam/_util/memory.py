"""Refuse a job that cannot fit in memory before it starts."""

import sys
from pathlib import Path

import psutil


def available_bytes() -> float:
    """Free memory, within any limit on this process's address space or container."""
    limits = [float(psutil.virtual_memory().available)]
    if sys.platform == "linux":
        process = psutil.Process()
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space - process.memory_info().vms)
        limits.append(cgroup_limit() - process.memory_info().rss)
    return max(min(limits), 0)


def cgroup_limit(root: Path = Path("/")) -> float:
    """The least memory limit, in bytes, of this process's control group and its ancestors."""
    limits = [float("inf")]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
        # A container may see its own group mounted as the root, so absent folders are passed over.
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            text = _read(root / "sys/fs/cgroup" / controllers / folder / name)
            if text.isdigit():
                limits.append(int(text))
    return min(limits)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def require_memory(floats: float, job: str, remedy: str) -> None:
    """Raise a ValueError with the estimate if `floats` 8-byte numbers do not fit."""
    needed = 8 * floats
    if needed > 5e7 and needed > (available := available_bytes()):
        raise ValueError(
            f"{job} needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is "
            f"free. {remedy}"
        )
