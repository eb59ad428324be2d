"""The warm process: it imports the model libraries once, and forks itself for each job that the flow asks for.

Its standard input is a socket. Each request on it hands over a connection, the job's log and the working directory.
The flow hears the fork's id on that connection, tells the fork its job, and at last hears the exit code.
"""

import ctypes
import gc
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module, invalidate_caches
from multiprocessing.connection import Connection
from pathlib import Path

from ..patches import import_trl_without_wandb

_IDLE_SECONDS = 300.0
_SECONDS_BETWEEN_LOOKS = 0.05
# What nearly every job needs. The other methods add little to SFT's libraries.
_MODULES = (".__main__", ".prepare", ".train", ".evaluate", "..methods.sft.method", "..methods.sft.encoding")
_ASK_THE_DRIVER = "PYTORCH_NVML_BASED_CUDA_CHECK"


def main() -> int:
    # A scheduler may signal every process. The trainer then saves, and the flow must still hear how it ended.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _import_libraries(requests)
    if cuda_has_started() or not (folder := _fork_on_request(requests)):
        os._exit(0)
    return import_module(".__main__", __package__).main(folder)


def _import_libraries(requests: socket.socket) -> None:
    imported = threading.Event()

    def end_with_the_flow() -> None:
        hang_up = select.poll()
        hang_up.register(requests, select.POLLHUP)
        while not imported.wait(0.2):
            if hang_up.poll(0):
                os._exit(0)

    (watcher := threading.Thread(target=end_with_the_flow, daemon=True)).start()
    # They make millions of objects as they load, and the collector would go through those again and again.
    gc.disable()
    # With this, torch can tell whether there is a GPU without starting CUDA.
    before, os.environ[_ASK_THE_DRIVER] = os.environ.get(_ASK_THE_DRIVER, "0"), "1"
    import_trl_without_wandb()
    for name in _MODULES:
        import_module(name, __package__)
    os.environ[_ASK_THE_DRIVER] = before
    gc.freeze()
    gc.enable()
    imported.set()
    watcher.join()


def cuda_has_started() -> bool:
    """A fork could then neither use CUDA nor choose its GPUs. The driver is asked, as any library may start it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0  # it fails until cuInit has been called


def _fork_on_request(requests: socket.socket) -> Path | None:
    """In a fork it returns the job's folder. Here it returns None, once no job is left and none is to come."""
    forks: dict[int, Connection] = {}
    listening = select.poll()
    listening.register(requests, select.POLLIN)
    while True:
        for pid in list(forks):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with forks.pop(pid) as connection, suppress(OSError):
                    connection.send(os.waitstatus_to_exitcode(status))
        if not forks and requests.fileno() < 0:
            return None
        if not listening.poll(1000 * (_SECONDS_BETWEEN_LOOKS if forks else _IDLE_SECONDS)):
            if forks:
                continue
            return None
        if not (files := socket.recv_fds(requests, 1, 3)[1]):
            listening.unregister(requests)
            requests.close()
            continue
        connection, (log, directory) = Connection(files[0]), files[1:]
        if not (pid := os.fork()):
            requests.close()
            for inherited in forks.values():
                inherited.close()
            return _become_a_job(connection, log, directory)
        forks[pid] = connection
        os.close(log)
        os.close(directory)
        with suppress(OSError):
            connection.send(pid)


def _become_a_job(connection: Connection, log: int, directory: int) -> Path | None:
    """Leaves the fork as a new process would be. Its secrets come only now, so the warm process never holds them."""
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.fchdir(directory)
    os.close(log)
    os.close(directory)
    with connection, suppress(EOFError, ConnectionError):
        folder, env = connection.recv()
        os.environ.update(env)
        invalidate_caches()
        import_module("numpy").random.seed()
        import_module("torch").default_generator.seed()
        return folder
    return None


if __name__ == "__main__":
    sys.exit(main())
