"""Checks for `tuneyard doctor` that go wrong in each way that a real one can."""

import ctypes
import os
import signal
import subprocess
import sys
import time

from tuneyard.doctor.results import Finding


def passes(scratch):
    return Finding("ok", "Fine.", figures={"pid": os.getpid(), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")})


def raises(scratch):
    raise ValueError("a wrong value")


def runs_out_of_memory(scratch):
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


def crashes(scratch):
    ctypes.string_at(0)


def is_killed(scratch):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(scratch, pid_file):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with open(pid_file, "w") as file:  # noqa: PTH123
        print(os.getpid(), child.pid, file=file)
    time.sleep(600)
