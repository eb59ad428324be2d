"""The list of checks, in the order in which they run."""

from .results import Check

REPORT = "Please report this, with the output of `tuneyard doctor --json`."
WORKLOADS = ("shared", "unshared", "dpo")
RACE = "race"

_SHARING_OFF = f"If the checks above pass, train with compute.share_prefixes: false. {REPORT}"
_COMPILER = "Install a C compiler and Python's headers (apt install gcc python3-dev), or name your compiler in CC."
_NCCL = "Run it with NCCL_DEBUG=INFO to see why. Try NCCL_P2P_DISABLE=1, and in Docker --shm-size=8g."


def _host(name: str, fix: str, module: str = "host", seconds: float = 120) -> Check:
    function = f"{__package__}.{module}:{name.replace('-', '_')}"
    return Check(name, function, fix=fix, seconds=seconds, one_gpu=False)


def _equality(name: str, fix: str, least_gpus: int = 0) -> Check:
    function = f"{__package__}.equality:against_plain_training"
    return Check(name, function, (name,), fix, least_gpus=least_gpus, one_gpu=not least_gpus)


def _race(side: str) -> list[Check]:
    function = f"{__package__}.{'race_stock' if side == 'stock' else 'race'}:run"
    return [Check(f"{RACE}-{name}", function, (name,), REPORT, 150, stock=side == "stock") for name in WORKLOADS]


# These say something even where CUDA does not work.
WITHOUT_A_DEVICE = [
    _host("packages", "Install Tuneyard again."),
    _host("disk", "Run it in a folder that you can write to."),
    _host("shared-memory", "Mount /dev/shm."),
    _host("driver", "Restart the host. If nvidia-smi still fails, install NVIDIA's driver again.", seconds=60),
    _host("cuda", "Install torch again, from https://pytorch.org/get-started/locally/.", "device"),
]
CHECKS = [
    *WITHOUT_A_DEVICE,
    _host("compiler", _COMPILER, "device"),
    _host("attention", REPORT, "device"),
    _host("bitsandbytes", "Only model.quantization needs it. `python -m bitsandbytes` tells what it lacks.", "device"),
    _host("nccl", _NCCL, "device", seconds=60),
    *(_equality(name, _SHARING_OFF) for name in ("sharing", "long-prompt", "all-weights", "dpo", "qlora")),
    Check("resume", f"{__package__}.equality:resume", fix=REPORT),
    Check("decoding", f"{__package__}.decoding:against_plain_decoding", fix=REPORT),
    *_race("ours"),
    *_race("stock"),
    *(_equality(name, f"Train with compute.processes: 1. {REPORT}", least_gpus=2) for name in ("ddp", "fsdp")),
]
