"""A real Prefect server on loopback."""

import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

_SERVE = """
import gc, runpy
gc.set_threshold(200_000)
runpy.run_module("tuneyard.deployments.server", run_name="__main__")
"""
_UNUSED = ("FOREMAN", "LATE_RUNS", "REPOSSESSOR", "PAUSE_EXPIRATIONS", "CLEANUP_RECONCILER")
_LEAN = {
    **{f"PREFECT_SERVER_SERVICES_{service}_ENABLED": "false" for service in _UNUSED},
    # By default, each state of each task is a transaction of its own.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
}


def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def prefect_server_at(url, folder):
    """Yields the process of `prefect server start`, once it answers. Its log goes to `folder`."""
    arguments = ["-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(urlsplit(url).port)]
    return _server(arguments, {}, url, folder)


def lean_server_at(url, folder):
    """The same for the server of `tuneyard ui`, without the services that no test needs."""
    return _server(["-P", "-c", _SERVE, "127.0.0.1", str(urlsplit(url).port)], _LEAN, url, folder)


@contextmanager
def _server(arguments, settings, url, folder):
    log = folder / "server.log"
    with log.open("a") as output:
        env = os.environ | {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"} | settings
        server = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=subprocess.STDOUT, env=env)
    try:
        for _ in range(600):
            try:
                urllib.request.urlopen(f"{url}/health", timeout=5).close()
                break
            except OSError:
                assert server.poll() is None, log.read_text()
                time.sleep(0.3)
        yield server
    finally:
        server.terminate()
        server.wait()


@contextmanager
def line_to(url):
    """Yields another URL of the same server. After the block, that one is as dead as a stopped server's."""
    cut, server_port = threading.Event(), urlsplit(url).port

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", server_port)) as server:
                other = {self.request: server, server: self.request}
                while not cut.is_set():
                    for end in select.select(list(other), [], [], 0.1)[0]:
                        if not (data := end.recv(65536)):
                            return
                        other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield url.replace(str(server_port), str(relay.server_address[1]))
        finally:
            cut.set()
            relay.shutdown()
