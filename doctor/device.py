"""The checks of what computes: CUDA, Triton's compiler, the flash kernel, bitsandbytes and NCCL."""

import os
import shutil
import subprocess
import sysconfig
import time
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
from torch import distributed, multiprocessing

from ..models.cpu.products import linear
from ..models.devices import compute_dtype, cuda_fault, current_device, describe_hardware, memory_bytes
from ..models.sharing.varlen_attention import working_kinds
from ..patches import import_bitsandbytes
from ..recipes.base import ModelSettings
from .checks import REPORT
from .results import Finding

_ATTENTION_CALLS = {"causal", "windows", "stems"}
_REDUCED_VALUES = 2**24


def default_dtype() -> torch.dtype:
    return compute_dtype(ModelSettings(name="any"), current_device())


def gpu_count() -> int:
    return torch.cuda.device_count() if current_device().type == "cuda" else 0


@cache
def product_rate(dtype: torch.dtype) -> float:
    """The machine's best FLOP/s on a large square product, by any library at hand."""
    device = current_device()
    size = 2048 if device.type == "cpu" else 8192
    matrix, fastest = torch.randn(size, size, dtype=dtype, device=device), float("inf")
    for product in (torch.mm, linear) * 6:
        began = time.monotonic()
        product(matrix, matrix)[0, 0].item()
        fastest = min(fastest, time.monotonic() - began)
    return 2 * size**3 / fastest


def cuda(scratch: Path) -> Finding:
    if fault := cuda_fault():
        return Finding("failed", f"There is a GPU, but {fault[0]}", fault[1])
    device, dtype = current_device(), default_dtype()
    hardware, memory, rate = describe_hardware(device, gpu_count() or 1), memory_bytes(device), product_rate(dtype)
    precision = str(dtype).removeprefix("torch.")
    figures = {"hardware": hardware, "memory_bytes": memory, "dtype": precision, "matrix_flops": rate}
    detail = f"{hardware}, {memory / 2**30:.0f} GiB. Matrix products in {precision}: {rate / 1e12:,.2f} TFLOP/s."
    if device.type != "cuda":
        return Finding("skipped", f"Training uses no CUDA here: {detail}", figures=figures)
    figures |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return Finding("ok", f"CUDA {torch.version.cuda} on {detail}", figures=figures)


def compiler(scratch: Path) -> Finding:
    """Triton builds a Python extension in C before it runs its first kernel."""
    name, on_cuda = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"), gpu_count() > 0
    fault = _cannot_compile(name, scratch)
    if fault and not on_cuda:
        return Finding("skipped", f"{fault} Only training on a GPU needs one.")
    if fault:
        return Finding("failed", f"{fault} Triton's GPU kernels need one.")
    if not on_cuda:
        return Finding("ok", f"{name} builds a Python extension.")
    import triton

    triton.runtime.driver.active.get_current_target()
    return Finding("ok", f"{name} builds a Python extension, and Triton {triton.__version__} reaches the driver.")


def _cannot_compile(name: str | None, scratch: Path) -> str | None:
    if not name or not shutil.which(name):
        return f"There is no C compiler{f' called {name}' if name else ''}."
    source = scratch / "extension.c"
    source.write_text("#include <Python.h>\nint answer(void) { return PY_MAJOR_VERSION; }\n", encoding="utf-8")
    headers = f"-I{sysconfig.get_path('include')}"
    command = [name, "-shared", "-fPIC", headers, str(source), "-o", str(source.with_suffix(".so"))]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    said = next((line.partition("error: ")[2] for line in done.stderr.splitlines() if "error: " in line), "no message")
    return f"{name} is no compiler for Python extensions ({said})." if done.returncode else None


def attention(scratch: Path) -> Finding:
    device, dtype = current_device(), default_dtype()
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return Finding("skipped", "The flash kernel needs an Ampere GPU or a later one. Attention runs in blocks.")
    return flash_kernel(device, dtype)


def flash_kernel(device: torch.device, dtype: torch.dtype) -> Finding:
    """With the heads of Llama 8B."""
    if failing := sorted(_ATTENTION_CALLS - working_kinds(device, dtype, 32, 8, 128)):
        detail = f"The flash kernel fails its probe for {', '.join(failing)}. Training is correct, but slower."
        return Finding("warning", detail, f"Try another version of torch. {REPORT}", {"failing": failing})
    return Finding("ok", "The flash kernel agrees with plain attention on a tree of tokens, in both passes.")


def bitsandbytes(scratch: Path) -> Finding:
    device = current_device()
    if device.type == "mps":
        return Finding("skipped", "Apple's GPU trains no quantised model.")
    import_bitsandbytes()
    import bitsandbytes as library

    torch.manual_seed(0)
    weights = torch.randn(256, 256, dtype=default_dtype(), device=device)
    restored = library.functional.dequantize_4bit(*library.functional.quantize_4bit(weights, quant_type="nf4"))
    # NF4 loses 9% of normally distributed weights.
    if not (error := float((restored - weights).float().norm() / weights.float().norm())) < 0.12:
        return Finding("failed", f"4-bit weights come back {error:.0%} wrong.")
    trained = torch.nn.Parameter(weights.float())
    before, trained.grad = trained.detach().clone(), torch.ones_like(trained)
    if device.type == "cuda":
        library.optim.AdamW8bit([trained], lr=0.1, weight_decay=0).step()
        if not torch.allclose(trained, before - 0.1, atol=0.01):
            return Finding("failed", "8-bit AdamW takes a wrong step.")
    works = "4-bit weights and 8-bit AdamW work" if device.type == "cuda" else "4-bit weights work"
    return Finding("ok", f"Version {library.__version__}: {works}.")


def nccl(scratch: Path) -> Finding:
    if (count := gpu_count()) < 2:
        return Finding("skipped", "Only several GPUs need it.")
    return all_reduce(scratch, count, "nccl")


def all_reduce(scratch: Path, ranks: int, backend: str) -> Finding:
    multiprocessing.spawn(_reduce, (scratch, ranks, backend), ranks)
    # The bus bandwidth, as NVIDIA's own tests count it.
    rate = 4 * _REDUCED_VALUES * 2 * (ranks - 1) / ranks / float((scratch / "all-reduce").read_text())
    detail = f"{ranks} processes sum correctly, at {rate / 1e9:,.1f} GB a second."
    return Finding("ok", detail, figures={"bytes_per_second": rate})


def _reduce(rank: int, scratch: Path, ranks: int, backend: str) -> None:
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    meeting = (scratch / "all-reduce-meeting").as_uri()
    distributed.init_process_group(backend, meeting, timedelta(seconds=40), ranks, rank)
    fastest = float("inf")
    for _ in range(4):
        values = torch.full((_REDUCED_VALUES,), rank + 1.0, device=device)
        values[0].item()
        began = time.monotonic()
        distributed.all_reduce(values)
        values[0].item()
        fastest = min(fastest, time.monotonic() - began)
        if not (values == ranks * (ranks + 1) / 2).all():
            raise ArithmeticError(f"process {rank} got a wrong sum")
    if rank == 0:
        (scratch / "all-reduce").write_text(str(fastest))
    distributed.destroy_process_group()
