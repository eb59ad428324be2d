"""Runs `tuneyard ui` or `tuneyard serve` as a fork of the warm Python, so that what it starts imports nothing again."""

import multiprocessing.util
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil

from .worker import eventually

_PRELUDES = [
    f"{__name__}:{name}"
    for name in ("_read_settings", "_fork_in_place_of_exec", "_fork_python_engines", "_fork_in_place_of_spawning")
]


@dataclass
class Service:
    out: Path
    err: Path


@contextmanager
def service(python, *arguments, folder):
    """From when the command asks for Ctrl-C. A SIGTERM must then end it well, and all that it started."""
    files = Service(folder / "service.out", folder / "service.err")
    files.err.write_text("")
    program = ("-c", f"from {__name__} import _tuneyard; _tuneyard()", files.out, files.err, *arguments)
    process = psutil.Process(python.start(*program, cwd=folder, preludes=_PRELUDES, patience=10))
    try:
        eventually(lambda: "Ctrl-C" in files.err.read_text() or not process.is_running())
        assert process.is_running(), files.err.read_text()
        yield files
    finally:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
            if psutil.wait_procs([process], timeout=60)[1]:
                process.kill()
        ended = python.wait()
    assert (ended.code, ended.left) == (0, []), ended.err + files.err.read_text()


def _tuneyard():
    from tuneyard.cli.main import main

    for number, name in enumerate(sys.argv[1:3], 1):
        with Path(name).open("w") as file:
            os.dup2(file.fileno(), number)
    main(sys.argv[3:])


def _read_settings():
    """A new process would read these from its own environment, as it imports the libraries."""
    from huggingface_hub import constants
    from prefect.context import refresh_global_settings_context

    refresh_global_settings_context()
    for name in os.environ.keys() & {"HF_HUB_OFFLINE", "HF_HUB_DISABLE_UPDATE_CHECK"}:
        setattr(constants, name, os.environ[name] == "1")


def _fork_in_place_of_exec():
    """Prefect's supervisor becomes the flow's process by an exec. Here it waits for a child, as it does on Windows."""

    def execvpe(program, arguments, env):
        child = subprocess.Popen(arguments, env=env)
        # The worker signals the whole group.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os._exit(child.wait())

    os.execvpe = execvpe


def _fork_python_engines():
    """Without the shell that watches an engine, which would start a new Python."""
    from tuneyard.launch import engines

    def popen(command, **options):
        return subprocess.Popen(command[command.index(sys.executable) if sys.executable in command else 0 :], **options)

    engines.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": popen})


def _fork_in_place_of_spawning():
    """`transformers serve` keeps its model in a process that `multiprocessing` spawns."""
    children = []  # a Popen that is dropped may take the exit code that `multiprocessing` waits for

    def spawn(program, arguments, files):
        children.append(subprocess.Popen([sys.executable, *arguments[arguments.index("-c") :]], pass_fds=files))
        return children[-1].pid

    multiprocessing.util.spawnv_passfds = spawn
