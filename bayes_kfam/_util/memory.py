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
        container = Path("/sys/fs/cgroup/memory.max")
        if container.exists() and (text := container.read_text().strip()).isdigit():
            limits.append(int(text) - process.memory_info().rss)
    return min(limits)


def require_memory(floats: float, job: str, remedy: str) -> None:
    """Raise a ValueError with the estimate if `floats` 8-byte numbers do not fit."""
    needed = 8 * floats
    if needed > 5e7 and needed > (available := available_bytes()):
        raise ValueError(
            f"{job} needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is "
            f"free. {remedy}"
        )
