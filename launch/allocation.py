"""The machines that Kubernetes or Slurm gave to one job, and this machine's place among them."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError

# Kubernetes tells a pod only its index, so the job's manifest sets these.
JOB_NAME, MACHINES, ADDRESS = "TUNEYARD_JOB", "TUNEYARD_MACHINES", "TUNEYARD_ADDRESS"
# Set by `tuneyard together`. Without it, a scheduler's variables mean nothing: its tasks may be separate runs.
_FOLDER = "TUNEYARD_TOGETHER"


@dataclass(frozen=True)
class Allocation:
    folder: Path  # shared by this job's machines, and by no other job or attempt
    machines: int
    rank: int
    address: str | None  # this machine's, where the others cannot resolve its host name


def enter_allocation(shared_folder: Path) -> Allocation:
    """From here on, this process and its children train on the job's machines."""
    allocation = _read(shared_folder.absolute())
    os.environ[_FOLDER] = str(shared_folder.absolute())
    return allocation


def current_allocation() -> Allocation | None:
    return _read(Path(os.environ[_FOLDER])) if _FOLDER in os.environ else None


def machines_to_use(wanted: int | None, default: int) -> int:
    """`wanted` is the recipe's. With fewer than the job has, GPUs would idle; with more, it would never start."""
    allocation = current_allocation()
    if allocation and wanted not in (None, allocation.machines):
        raise UserError(
            f"compute.machines is {wanted}, and this job has {allocation.machines}. Leave it out, or change the job: "
            "--machines of `tuneyard deploy`, or --nodes of Slurm."
        )
    return allocation.machines if allocation else wanted or default


def pod_address() -> str | None:
    allocation = current_allocation()
    return allocation.address if allocation else None


def _read(shared_folder: Path) -> Allocation:
    env = os.environ
    if "JOB_COMPLETION_INDEX" in env:
        name, machines, rank = _text(JOB_NAME), _number(MACHINES), _number("JOB_COMPLETION_INDEX")
    elif "SLURM_STEP_NUM_NODES" in env:
        # A requeued job keeps its id.
        name = f"slurm-{_text('SLURM_JOB_ID')}.{_text('SLURM_STEP_ID')}-{env.get('SLURM_RESTART_COUNT', 0)}"
        machines, rank = _number("SLURM_STEP_NUM_NODES"), _number("SLURM_NODEID")
        if _number("SLURM_STEP_NUM_TASKS") != machines:
            raise UserError("Tuneyard starts a process for each GPU itself. Give srun --ntasks-per-node=1.")
    else:
        raise UserError(
            "`tuneyard together` runs under Slurm's srun, or in a job of `tuneyard deploy --machines`. "
            "Elsewhere, set compute.machines and run `tuneyard join` on the other machines."
        )
    if rank >= machines:
        raise UserError(f"This is machine {rank + 1}, and {MACHINES} is {machines}. Deploy again with --machines.")
    return Allocation(shared_folder / ".together" / name, machines, rank, env.get(ADDRESS))


def _text(variable: str) -> str:
    if not os.environ.get(variable):
        raise UserError(f"`tuneyard together` needs the environment variable {variable}. Set it in the job.")
    return os.environ[variable]


def _number(variable: str) -> int:
    if not _text(variable).isdecimal():
        raise UserError(f"The environment variable {variable} must be a whole number.")
    return int(os.environ[variable])
