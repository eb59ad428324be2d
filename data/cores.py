"""How many cores this process may keep busy."""

import math
import os
from pathlib import Path

import psutil


def usable_cores() -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = Path("/sys/fs/cgroup/cpu.max")
    if quota.exists() and not (text := quota.read_text()).startswith("max"):
        allowed, period = map(int, text.split())
        limits.append(math.ceil(allowed / period))
    return min(limits)
