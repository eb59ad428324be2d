"""What the terminal shows when Prefect's server misbehaves."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil

from support.worker import eventually
from tuneyard.cli.terminal import log_plainly

RECIPE = "model: {name: ./none}\ndata: {train: none.csv}"
# No job will start, so the model libraries need not load meanwhile.
RUN = """
from tuneyard.cli.main import main
from tuneyard.launch import warm
warm.start_early = lambda recipe: None
main(["run", "a.yaml"])
"""
COMMAND = """
import signal, sys
from prefect.settings import get_current_settings
from tuneyard.cli.prefect_server import require_server
require_server()
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
print(get_current_settings().api.url, flush=True)
sys.stdin.read()
"""


def run(tmp_path, **settings):
    (tmp_path / "a.yaml").write_text(RECIPE)
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    env |= {"PREFECT_HOME": str(tmp_path)} | settings
    return subprocess.run([sys.executable, "-c", RUN], cwd=tmp_path, env=env, capture_output=True, text=True)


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


def test_a_signal_to_the_whole_group_spares_the_embedded_server_and_it_ends_with_its_command(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", COMMAND], env=env | {"PREFECT_HOME": str(tmp_path)}, **options) as one:
        url = one.stdout.readline().strip()
        (server,) = psutil.Process(one.pid).children()
        for number in (signal.SIGINT, signal.SIGTERM):
            os.killpg(one.pid, number)
        server.terminate()  # as Slurm and systemd do, to every process
        time.sleep(1)
        assert httpx.post(f"{url}/flow_runs/count", timeout=60).json() == 0
        one.kill()
    eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE, seconds=20)
