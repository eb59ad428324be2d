"""What the terminal shows when Prefect's server misbehaves."""

import logging
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prefect.server.api.server import SubprocessASGIServer
from prefect.settings import PREFECT_HOME, PREFECT_SERVER_EPHEMERAL_ENABLED, temporary_settings

from support.steps import tuneyard_process
from tuneyard.cli import prefect_server
from tuneyard.cli.terminal import log_plainly

RECIPE = "model: {name: ./none}\ndata: {train: none.csv}"
# Like uvicorn, it sets a handler of its own, so ignoring the signal would not be handed on.
SERVER = "import signal, sys; signal.signal(signal.SIGINT, lambda *_: sys.exit(1)); print(flush=True); sys.stdin.read()"


def run(tmp_path, **settings):
    (tmp_path / "a.yaml").write_text(RECIPE)
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    return tuneyard_process("run", "a.yaml", cwd=tmp_path, env=env | {"PREFECT_HOME": str(tmp_path)} | settings)


def test_an_embedded_server_that_never_comes_up_is_one_plain_line(tmp_path):
    (tmp_path / "prefect.db").write_text("not a database" * 100)
    outcome = run(tmp_path, PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS="2")
    assert (outcome.returncode, outcome.stdout, len(outcome.stderr.splitlines())) == (1, "", 2), outcome.stderr
    assert str(tmp_path / "embedded-server.log") in outcome.stderr


def test_a_server_that_answers_with_errors_is_one_plain_line(tmp_path):
    class Erring(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path.endswith("/health") else 500)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Erring) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        outcome = run(tmp_path, PREFECT_API_URL=f"http://127.0.0.1:{server.server_port}/api")
        server.shutdown()
    assert (outcome.returncode, len(outcome.stderr.splitlines())) == (1, 1), outcome.stderr
    assert "error 500" in outcome.stderr


def test_prefects_count_of_unsent_events_is_not_shown(monkeypatch, capsys):
    from prefect._internal.concurrency import services

    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    monkeypatch.setattr(logging, "raiseExceptions", True)
    log_plainly()
    for name, file in (("EventsWorker", services.__file__), ("other", __file__)):
        logging.getLogger(name).handle(logging.LogRecord(name, logging.WARNING, file, 1, f"from {name}", (), None))
    assert capsys.readouterr().err == "Warning: from other\n"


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
