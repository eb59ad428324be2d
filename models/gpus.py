"""This host's NVIDIA GPUs, as the driver reports them. Loads no model library."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

_DEVICE_FILES = Path("/dev")


def asks_for_the_cpu(env: Mapping[str, str]) -> bool:
    return env.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def hides_the_gpus(env: Mapping[str, str]) -> bool:
    return asks_for_the_cpu(env) or env.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def ask_the_driver(*arguments: str) -> str:
    """What nvidia-smi prints, which may be a complaint. Empty where it is not installed."""
    if not shutil.which("nvidia-smi"):
        return ""
    done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=False)
    return (done.stdout or done.stderr).strip()


def visible_gpus(env: Mapping[str, str]) -> dict[str, str]:
    """The UUID of each GPU, by its name in CUDA_VISIBLE_DEVICES."""
    if hides_the_gpus(env):
        return {}
    present = dict(re.findall(r"^GPU (\d+):.*\(UUID: ([\w-]+)\)", ask_the_driver("--list-gpus"), re.MULTILINE))
    chosen = env.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not present:
        return {uuid: uuid for uuid in present.values()}
    names = [name.strip() for name in chosen.split(",") if name.strip() not in ("", "-1")]
    return {name: present.get(name, name) for name in names}


def expects_a_gpu(env: Mapping[str, str]) -> bool:
    """Also where a broken driver lists none. A scheduler that withholds a node's GPUs denies their device files."""
    if hides_the_gpus(env):
        return False
    files = _DEVICE_FILES.glob("nvidia[0-9]*")
    return bool(visible_gpus(env)) or any(os.access(file, os.R_OK | os.W_OK) for file in files)
