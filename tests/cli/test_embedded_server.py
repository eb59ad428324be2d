"""Prefect's embedded server shares the command's terminal."""

import signal
import subprocess
import sys

from prefect.server.api.server import SubprocessASGIServer
from prefect.settings import PREFECT_HOME, PREFECT_SERVER_EPHEMERAL_ENABLED, temporary_settings

from tuneyard.cli import prefect_server

# Like uvicorn, it sets a handler of its own, so ignoring the signal would not be handed on.
SERVER = "import signal, sys; signal.signal(signal.SIGINT, lambda *_: sys.exit(1)); print(flush=True); sys.stdin.read()"


def test_ctrl_c_reaches_the_command_and_not_its_server(monkeypatch, tmp_path):
    started = []

    def start(self):
        started.append(subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    monkeypatch.setattr(SubprocessASGIServer, "start", start)
    with temporary_settings({PREFECT_HOME: tmp_path, PREFECT_SERVER_EPHEMERAL_ENABLED: True}):
        prefect_server._start_embedded_server()
    with started[0] as server:
        server.stdout.readline()
        server.send_signal(signal.SIGINT)
    assert server.returncode == 0
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
