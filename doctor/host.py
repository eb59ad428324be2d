"""The checks that need no model library: packages, disk, shared memory and the driver."""

import os
import platform
import shutil
import tempfile
import time
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from packaging.requirements import Requirement

from ..models.gpus import ask_the_driver, expects_a_gpu, hides_the_gpus, visible_gpus
from .results import Finding

GIB = 2**30
SHARED_MEMORY = Path("/dev/shm")
_LEAST_DISK, _ENOUGH_DISK = GIB, 30 * GIB  # the second holds an 8B model and an adapter's checkpoints
_ENOUGH_SHARED_MEMORY = GIB


def packages(scratch: Path) -> Finding:
    found, faults = {"python": platform.python_version(), "tuneyard": version("tuneyard")}, []
    for wanted in map(Requirement, requires("tuneyard") or []):
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            continue
        try:
            found[wanted.name] = version(wanted.name)
        except PackageNotFoundError:
            faults.append(f"{wanted.name} (missing)")
        else:
            if not wanted.specifier.contains(found[wanted.name], prereleases=True):
                faults.append(f"{wanted.name} ({found[wanted.name]}, not {wanted.specifier})")
    detail = ", ".join(f"{name} {found[name]}" for name in ("python", "torch", "transformers", "trl") if name in found)
    if faults:
        fix = "Run `pip install .` in Tuneyard's checkout. The checks below need only the model libraries."
        return Finding("warning", f"{detail}. Other commands may need {', '.join(faults)}.", fix, {"versions": found})
    return Finding("ok", f"{detail}.", figures={"versions": found})


def disk(scratch: Path) -> Finding:
    places = {
        "here": (Path.cwd(), "output_dir"),
        "for models": (Path(HF_HUB_CACHE).absolute(), "HF_HOME"),
        "for temporary files": (scratch, "TMPDIR"),
    }
    free = {
        name: shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
        for name, (path, _) in places.items()
    }
    detail = "Free: " + ", ".join(f"{size / GIB:,.0f} GiB {name}" for name, size in free.items()) + "."
    figures: dict[str, object] = {"free_bytes": free}
    fix = "Free some space, or set {} to a larger disk."
    if full := [places[name][1] for name, size in free.items() if size < _LEAST_DISK]:
        return Finding("failed", detail, fix.format(" and ".join(full)), figures)
    try:
        rate = figures["bytes_per_second"] = _writing_rate(Path.cwd())
    except OSError as error:
        elsewhere = "Work in another folder, or set output_dir."
        return Finding("warning", f"{detail} Nothing can be written here: {error.strerror}.", elsewhere, figures)
    detail += f" It writes {rate / 2**20:,.0f} MiB a second here."
    if small := [places[name][1] for name in ("here", "for models") if free[name] < _ENOUGH_DISK]:
        advice = f"An 8B model needs about {_ENOUGH_DISK // GIB} GiB. {fix.format(' and '.join(small))}"
        return Finding("warning", detail, advice, figures)
    return Finding("ok", detail, figures=figures)


def _writing_rate(folder: Path) -> float:
    content = os.urandom(32 * 2**20)
    with tempfile.TemporaryFile(dir=folder) as file:
        began = time.monotonic()
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        return len(content) / (time.monotonic() - began)


def shared_memory(scratch: Path) -> Finding:
    if not SHARED_MEMORY.is_dir():
        return Finding("skipped", f"This system has no {SHARED_MEMORY}.")
    free = shutil.disk_usage(SHARED_MEMORY).free
    detail, figures = f"{free / GIB:,.1f} GiB free in {SHARED_MEMORY}.", {"free_bytes": free}
    if free >= _ENOUGH_SHARED_MEMORY:
        return Finding("ok", detail, figures=figures)
    if len(visible_gpus(os.environ)) < 2:
        return Finding("ok", f"{detail} Several GPUs would need 1 GiB.", figures=figures)
    fix = "Start Docker with --shm-size=8g. In Kubernetes, mount an emptyDir with `medium: Memory` at /dev/shm."
    return Finding("warning", f"{detail} NCCL may fail with less than 1 GiB.", fix, figures)


def driver(scratch: Path) -> Finding:
    if not expects_a_gpu(os.environ):
        why = "The environment asks for the CPU." if hides_the_gpus(os.environ) else "No NVIDIA GPU is visible."
        return Finding("skipped", why)
    said = ask_the_driver("--query-gpu=driver_version,name", "--format=csv,noheader")
    if not said:
        fix = "Put nvidia-smi on PATH. In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        return Finding("warning", "There is a GPU but no nvidia-smi, so runs cannot share the GPUs out.", fix)
    if not said[0].isdecimal():
        return Finding("failed", f"nvidia-smi says: {said.splitlines()[0]}")
    rows = [line.partition(", ") for line in said.splitlines()]
    number, names = rows[0][0], [row[2] for row in rows]
    listed = ", ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
    return Finding("ok", f"Version {number}, for {listed}.", figures={"version": number, "gpus": names})
