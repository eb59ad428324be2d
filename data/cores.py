"""How many cores this process may keep busy."""

import psutil


def usable_cores() -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    try:
        from loky import cpu_count
    except ImportError:  # `tuneyard doctor` runs on hosts that have only the model libraries
        return psutil.cpu_count(logical=False) or 1
    return cpu_count(only_physical_cores=True)
