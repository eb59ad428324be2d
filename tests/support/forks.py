"""Runs Python commands as forks of one process that has imported the libraries and done nothing else. Linux only.

A command's own Python subprocesses are such forks too. Each is a true child of the process that asked for it, and has
none of that process's memory, locks or files. So signals, exit codes and orphans are as they are after an exec.
"""

import atexit
import ctypes
import gc
import inspect
import io
import json
import os
import pkgutil
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import psutil

# Functions as module:name, with spaces between. Each fork calls them before its program.
PRELUDES = "TESTS_PRELUDES"
SECONDS_FOR_ORPHANS = 60
_SUBREAPER = 36  # prctl's PR_SET_CHILD_SUBREAPER
_LONGEST_MESSAGE = 2**17
# These are read as a library is imported, so every fork has what the first process had.
_QUIET = {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "PYTHONUNBUFFERED": "1",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}


@dataclass
class Ended:
    code: int
    out: str
    err: str
    left: list[str]  # the processes that outlived the command, and had to be killed
    cpu_seconds: float


class Forks:
    def __init__(self, process, line, folder):
        self._process, self._line, self._folder = psutil.Process(process.pid), line, folder

    def start(self, *arguments, cwd, env=None, preludes=(), patience=SECONDS_FOR_ORPHANS):
        """`arguments` are Python's own: -c CODE, -m MODULE or a script, and theirs. Returns the process's id."""
        env = {**os.environ, **_QUIET, **(env or {}), PRELUDES: " ".join(preludes)}
        request = {"arguments": list(map(str, arguments)), "cwd": str(cwd), "env": env, "patience": patience}
        with (self._folder / "out").open("w") as out, (self._folder / "err").open("w") as err:
            _send(self._line, request, {1: out.fileno(), 2: err.fileno()})
        return _receive(self._line)[0]["pid"]

    def wait(self):
        """Until the command and all that it started have ended."""
        answer = _receive(self._line)[0]
        return Ended(**answer, **{name: (self._folder / name).read_text(errors="replace") for name in ("out", "err")})

    def run(self, *arguments, **options):
        self.start(*arguments, **options)
        return self.wait()

    def processes(self):
        """The running command and all that it started, orphans too."""
        return self._process.children(recursive=True)


@contextmanager
def forks():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = os.environ | _QUIET | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder, ours:
        command = [sys.executable, "-P", "-c", f"import {__name__} as m; m._serve({theirs.fileno()}, {folder!r})"]
        with theirs:
            process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        server = Forks(process, ours, Path(folder))
        try:
            yield server
        finally:
            _kill(server.processes())
            process.kill()
            process.wait()


def _serve(descriptor, folder):
    line, imported = socket.socket(fileno=descriptor), Path(folder, "imported")
    _adopt_orphans()
    gc.disable()
    import_module("support.preloading").preload()
    while True:
        _import_what_forks_imported(imported)
        gc.freeze()
        request, files = _receive(line)
        if request is None:
            return
        before = _cpu_seconds_of_children()
        if not (pid := os.fork()):
            line.close()
            _become(request, files, imported)
        _close(files)
        _send(line, {"pid": pid})
        code = _exit_code(pid)
        left = _outlasting(request["patience"])
        _send(line, {"code": code, "left": left, "cpu_seconds": _cpu_seconds_of_children() - before})


def _import_what_forks_imported(imported):
    """The libraries load much of themselves on first use."""
    names = imported.read_text().split() if imported.exists() else []
    imported.write_text("")
    for name in dict.fromkeys(names):
        with suppress(Exception):
            import_module(name)
    assert threading.active_count() == 1, "a thread would be missing in the forks"


def _exit_code(pid):
    """Orphans are collected meanwhile, as init would."""
    while (ended := os.wait())[0] != pid:
        pass
    return os.waitstatus_to_exitcode(ended[1])


def _outlasting(seconds):
    deadline, left = time.monotonic() + seconds, []
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            if time.monotonic() > deadline:
                left += _kill(psutil.Process().children(recursive=True))
            time.sleep(0.01)
    return sorted(set(left))


def _kill(processes):
    killed = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            killed.append(f"{process.name()} {process.pid}")
            process.kill()
    return killed


def _become(request, files, imported):
    """Does what an exec of Python would, and never returns."""
    code, known = 1, set(sys.modules)
    try:
        if request.get("new_session"):
            os.setsid()
        if not any(argument.startswith("tuneyard.worker") for argument in request["arguments"][:3]):
            _fork_subprocesses(files, imported)
        _take_files(files)
        os.chdir(request["cwd"])
        os.environ.clear()
        os.environ.update(request["env"])
        sys.path += [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
        tempfile.tempdir = os.environ.get("TMPDIR")
        sys.modules["numpy"].random.seed()
        sys.modules["torch"].default_generator.seed()
        gc.enable()
        for prelude in os.environ.get(PRELUDES, "").split():
            pkgutil.resolve_name(prelude)()
        code = _run_program(request["arguments"])
        with imported.open("a") as file:
            file.write("".join(f"{name}\n" for name in list(sys.modules) if name not in known and _is_library(name)))
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _is_library(name):
    file = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None) or ""
    is_ours = name.startswith("tuneyard.")
    return (is_ours or file.startswith((sys.prefix, sys.base_prefix))) and not name.endswith("__main__")


def _run_program(arguments):
    first, *rest = arguments
    while first in ("-u", "-P"):
        first, *rest = rest
    try:
        if first == "-c":
            sys.argv = ["-c", *rest[1:]]
            exec(rest[0], {"__name__": "__main__"})
        elif first == "-m":
            sys.argv = rest
            sys.modules.pop(rest[0], None)
            sys.modules.pop(f"{rest[0]}.__main__", None)
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = [first, *rest]
            sys.path[:0] = [] if "-P" in arguments[:2] else [str(Path(first).parent)]
            runpy.run_path(first, run_name="__main__")
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    return 0


def _fork_subprocesses(files, imported):
    """Keeps a copy of this process from before its program. Its forks are orphaned, and become our children."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    _adopt_orphans()
    if not os.fork():
        ours.close()
        _close(files)
        _make_orphans(theirs, imported)
    theirs.close()
    # Out of the way of the numbers that the program was promised.
    with ours:
        line = socket.socket(fileno=os.dup2(ours.fileno(), 900, inheritable=False))
    execute, owner, turn = inspect.unwrap(subprocess.Popen._execute_child), os.getpid(), threading.Lock()

    def execute_child(popen, *values):
        given = inspect.signature(execute).bind(popen, *values).arguments
        program, *arguments = map(str, [given["args"]] if isinstance(given["args"], str) else given["args"])
        if program != sys.executable or given["preexec_fn"] or os.getpid() != owner:
            return execute(popen, *values)
        streams = enumerate(given[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        passed = {number: number if file == -1 else file for number, file in streams}
        request = {"arguments": arguments, "cwd": str(given["cwd"] or Path.cwd())}
        request |= {"env": dict(given["env"] or os.environ), "new_session": given["start_new_session"]}
        with turn:
            _send(line, request, passed | {file: file for file in given["pass_fds"]})
            popen.pid, popen._child_created = _receive(line)[0]["pid"], True
        popen._close_pipe_fds(*(given[end] for end in _PIPE_ENDS))

    execute_child.__wrapped__ = execute
    subprocess.Popen._execute_child = execute_child


_PIPE_ENDS = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")


def _make_orphans(line, imported):
    try:
        while (message := _receive(line))[0]:
            reading, writing = os.pipe()
            if not (parent := os.fork()):
                line.close()
                os.close(reading)
                if pid := os.fork():
                    os.write(writing, str(pid).encode())
                    os._exit(0)
                os.close(writing)
                _wait_to_be_adopted(message[0]["owner"])
                _become(*message, imported)
            os.waitpid(parent, 0)
            _send(line, {"pid": int(os.read(reading, 20))})
            _close(message[1] | {"reading": reading, "writing": writing})
    finally:
        os._exit(0)


def _wait_to_be_adopted(owner):
    while os.getppid() != owner and psutil.pid_exists(owner):
        time.sleep(0.002)


def _adopt_orphans():
    ctypes.CDLL(None).prctl(_SUBREAPER, 1, 0, 0, 0)


def _cpu_seconds_of_children():
    return sum(os.times()[2:4])


def _take_files(files):
    """Each gets the number that it had for the sender."""
    spare = {number: os.dup2(file, 800 + place) for place, (number, file) in enumerate(files.items())}
    _close(files)
    for number, file in spare.items():
        os.dup2(file, number)
    _close(spare)
    # Python's streams remember what kind of file they were opened on.
    for number, name in ((1, "stdout"), (2, "stderr")):
        setattr(sys, name, io.TextIOWrapper(io.FileIO(number, "w", closefd=False), "utf-8", write_through=True))


def _close(files):
    for file in files.values():
        os.close(file)


def _send(line, message, files=None):
    if files:
        message |= {"files": list(files), "owner": os.getpid()}
    socket.send_fds(line, [json.dumps(message).encode()], list((files or {}).values()))


def _receive(line):
    """A message, or None once the other end is closed, and the files that came with it."""
    text, files, *_ = socket.recv_fds(line, _LONGEST_MESSAGE, 16)
    message = json.loads(text) if text else None
    return message, dict(zip(message.get("files", ()), files, strict=True)) if message else {}
