"""Runs a command in forks that stop at each write, step and request, and sends SIGKILL at one of those moments."""

import builtins
import json
import os
import re
import signal
import socket
import socketserver
import sys
import tempfile
import threading
import uuid
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from types import SimpleNamespace

import psutil

TUNEYARD = ("-c", "from tuneyard.cli.main import main; main()")
# Preludes for `Forks`.
NO_PREFECT, HUB = f"{__name__}:_leave_prefect_out", f"{__name__}:_use_the_hub_of_the_environment"
NO_DRAWING = f"{__name__}:without_drawing"
A_MINUTE_LATER = f"{__name__}:_let_leases_run_out"
_ADDRESS, _FOLDER = "TESTS_KILLER_ADDRESS", "TESTS_KILLER_FOLDER"
_WRITES = {"os.rename": "rename", "os.symlink": "link", "os.mkdir": "make", "os.remove": "delete", "os.rmdir": "delete"}
# What is named anew each time.
_RANDOM = re.compile(r"(?<=\.partial-)[0-9a-f]{8}-|[0-9a-f]{32}|[0-9a-f-]{36}|\d{12}(?=\.json)|(?<=\.tmp)\w{6}")


def without_prefects_engine(patch):
    """Flows and tasks become plain calls. Prefect writes nothing in a run's folder, and takes seconds for each flow."""
    from prefect import Flow, Task

    for kind in (Flow, Task):
        patch(kind, "__call__", lambda self, *args, **options: self.fn(*args, **options))


def without_a_server(patch):
    """No request goes to Prefect. Asking whether it answers takes longer than a rollback."""
    stand_ins = dict.fromkeys(("require_server", "has_server", "server_answers", "in_background"), lambda *_: False)
    stand_ins["starting_server"] = nullcontext
    # A module that is imported later would keep the stand-ins.
    for name in ("flows", "cli.run", "cli.eval", "cli.promote", "cli.rollback", "tasks.promote", "tasks.rollback"):
        import_module(f"tuneyard.{name}")
    ours = [module for name, module in sys.modules.items() if name.startswith("tuneyard.")]
    # Training has an `in_background` of its own.
    for module in [module for module in ours if not module.__name__.startswith("tuneyard.training")]:
        for name in stand_ins.keys() & vars(module).keys():
            patch(module, name, stand_ins[name])


def without_drawing(patch=setattr):
    """A report's charts are still written, each as an empty picture. Drawing them takes longer than a release."""
    patch(import_module("tuneyard.reports.charts"), "loss_chart", lambda *_: "<svg></svg>")


@dataclass(frozen=True)
class Blow:
    victim: str  # flow, job, parent (the job's launcher, or the process that forked it) or all
    delay: float = 0  # seconds after the moment, in which the work goes on


class Killer:
    """A moment is a text such as `rename runs/NAME/registry.json`, `step 3` or `Hub commit`."""

    def __init__(self, forks, folder, address):
        self._forks, self._folder, self._address = forks, folder, address
        self._turn = threading.RLock()
        self._flow = self._choose = self._timer = None
        self.struck = []  # (victim, moment) of the last command

    def run(self, arguments, choose=lambda moment: None, env=None, preludes=(NO_PREFECT,), **options):
        """`choose` is asked at each moment until the flow is killed, and may answer with a Blow."""
        env = (env or {}) | {_ADDRESS: self._address, _FOLDER: str(self._folder)}
        preludes = [HUB, *preludes, f"{__name__}:_stop_at_each_moment"]
        with self._turn:
            self.struck, self._choose = [], choose
            pid = self._forks.start(*TUNEYARD, *arguments, cwd=self._folder, env=env, preludes=preludes, **options)
            self._flow = psutil.Process(pid)
        ended = self._forks.wait()
        with self._turn:
            self._choose = self._timer = None
            if ended.code != -signal.SIGKILL:  # it had ended by itself
                self.struck = [blow for blow in self.struck if blow[0] not in ("flow", "all")]
        return ended

    def reach(self, moment, pid=None):
        """A process waits for this to return. A server calls it with no `pid`, as it takes a request."""
        with self._turn:
            moment = _RANDOM.sub("", moment)
            if self._choose is None or self._timer or not (blow := self._choose(moment)):
                return
            if blow.delay:
                self._timer = threading.Timer(blow.delay, self._strike_later, (self._flow, blow.victim, moment, pid))
                self._timer.start()
            else:
                self._strike(blow.victim, moment, pid)

    def _strike_later(self, flow, *blow):
        with self._turn:
            if self._choose and flow is self._flow:
                self._timer = None
                self._strike(*blow)

    def _strike(self, victim, moment, pid):
        """Where no job is at work, the flow takes the job's place."""
        target, others = self._flow, []
        if victim == "all":
            others = self._forks.processes()
        elif victim != "flow" and pid not in (None, target.pid):
            with suppress(psutil.NoSuchProcess):
                if (job := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    target = job.parent() if victim == "parent" else job
        if target == self._flow:
            victim, self._choose = "all" if others else "flow", None
        elif target not in self._forks.processes():  # the job is an orphan
            return
        self.struck.append((victim, moment))
        for process in (target, *others):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def is_a_write(moment):
    """A temporary file counts as it is renamed: a kill before it is opened leaves less to clear."""
    return moment != "start" and not re.fullmatch(r"write .*/\.partial-[^/]*", moment)


def at_write(number):
    """For `Killer.run`."""
    writes = count(1)
    return lambda moment: Blow("flow") if is_a_write(moment) and next(writes) == number else None


@contextmanager
def killer(forks, folder):
    """Commands run in `folder`, and only writes below it are moments."""

    class Listener(socketserver.BaseRequestHandler):
        def handle(self):
            if message := self.request.recv(4096):
                made.reach(*json.loads(message))

    made = Killer(forks, folder, address := f"{tempfile.gettempdir()}/killer-{uuid.uuid4().hex[:8]}")
    with socketserver.UnixStreamServer(address, Listener) as server:
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        try:
            yield made
        finally:
            server.shutdown()
            os.unlink(address)  # noqa: PTH108


def _stop_at_each_moment():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    address, folder, deleted = os.environ[_ADDRESS], f"{os.environ[_FOLDER]}/", 0

    def reach(moment):
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(address)
            line.sendall(json.dumps([moment, os.getpid()]).encode())
            line.recv(1)

    def before_a_write(event, arguments):
        nonlocal deleted
        if event not in _WRITES and not (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        path = str(arguments[1 if event in ("os.symlink", "os.rename") else 0])
        if _WRITES.get(event) == "delete" and arguments[1] not in (None, -1):
            path = os.readlink(f"/proc/self/fd/{arguments[1]}")  # noqa: PTH115
            # Inside a tree that is being deleted, every file is like the first two.
            if not path.startswith(folder) or (deleted := deleted + 1) > 2:
                return
        elif not path.startswith(folder) or path.endswith(".lock") or (event == "os.mkdir" and os.path.isdir(path)):  # noqa: PTH112
            return
        else:
            deleted = 0
        reach(f"{_WRITES.get(event, 'write')} {path.removeprefix(folder)}")

    def after_a_step(optimizer, *_):
        reach(f"step {int(next(iter(optimizer.state.values()), {}).get('step', 0))}")

    def before_a_result(*values, file=None, write=print, **options):
        if file is None:
            reach("print")
        write(*values, file=file, **options)

    builtins.print = before_a_result
    sys.addaudithook(before_a_write)
    register_optimizer_step_post_hook(after_a_step)
    reach("start")


def _leave_prefect_out():
    """A task is tried again as Prefect's engine would, without the wait."""
    from prefect import Task

    from tuneyard.errors import TransientError

    def with_retries(task, *args, **options):
        for _ in range(task.retries):
            with suppress(TransientError):
                return task.fn(*args, **options)
        return task.fn(*args, **options)

    without_prefects_engine(setattr)
    Task.__call__ = with_retries
    without_a_server(setattr)


def _let_leases_run_out():
    """A lost machine's lease on object storage lasts a minute."""
    from tuneyard.store.journal import Version

    Version.is_held = property(lambda version: False)


def _use_the_hub_of_the_environment():
    from .hub_server import HubServer

    if url := os.environ.get("HF_ENDPOINT"):
        patch = SimpleNamespace(setattr=setattr, setenv=lambda *_: None, delenv=lambda *_, **__: None)
        HubServer.connect(SimpleNamespace(url=url, env=os.environ), patch)
