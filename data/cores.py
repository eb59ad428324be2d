"""How many cores this process may keep busy, and how much memory."""

from pathlib import Path

import psutil


def usable_cores() -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    try:
        from loky import cpu_count
    except ImportError:  # `tuneyard doctor` runs on hosts that have only the model libraries
        return psutil.cpu_count(logical=False) or 1
    return cpu_count(only_physical_cores=True)


def usable_memory() -> int:
    """In bytes: the machine's, or the container's if that is less."""
    limits = [psutil.virtual_memory().total]
    for file in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.exists() and (text := file.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits)
