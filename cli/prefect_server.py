"""Finds out early, and in plain words, whether the configured Prefect server answers."""

import atexit
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from ..errors import TuneyardError

logger = logging.getLogger(__name__)


def require_server() -> None:
    from prefect.settings import get_current_settings

    from ..tasks.runtime.server import server_answers

    url = get_current_settings().api.url
    if not url:
        logger.info("Starting Prefect's embedded server. Set PREFECT_API_URL to use your own.")
        _start_watchdog()
        _start_embedded_server()
        return
    if not server_answers():
        raise TuneyardError(
            f"The Prefect server at {urlsplit(url).netloc.rpartition('@')[2]} does not answer. Start it with "
            "`prefect server start`, or unset PREFECT_API_URL to use an embedded one."
        )


def _start_embedded_server() -> None:
    """Prefect would start it at the first request, and let it print its tracebacks in our terminal."""
    import httpx
    from prefect.server.api.server import SubprocessASGIServer
    from prefect.settings import get_current_settings

    if not get_current_settings().server.ephemeral.enabled:
        raise TuneyardError("Prefect's embedded server is turned off. Set PREFECT_API_URL to a server of your own.")
    log = get_current_settings().home / "embedded-server.log"
    try:
        with _output_to(log), _out_of_reach_of_ctrl_c():
            SubprocessASGIServer().start()
    except (RuntimeError, httpx.HTTPError):
        raise TuneyardError(
            f"Prefect's embedded server did not start; see {log}. On a busy machine, run again or raise "
            "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS. Or set PREFECT_API_URL to a server of your own."
        ) from None


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """A process that is started in the block keeps `log` as its standard output and error."""
    log.parent.mkdir(parents=True, exist_ok=True)
    ours = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with log.open("ab") as file:
            for stream in ours:
                os.dup2(file.fileno(), stream)
        yield
    finally:
        for stream, copy in ours.items():
            os.dup2(copy, stream)
            os.close(copy)


@contextmanager
def _out_of_reach_of_ctrl_c() -> Iterator[None]:
    """A terminal sends Ctrl-C to our children too, but a flow needs its server to record that it stopped.

    A process that is started in the block inherits this thread's signal mask. Another thread takes ours meanwhile.
    """
    over = threading.Event()
    threading.Thread(target=over.wait, daemon=True).start()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        over.set()


def _start_watchdog() -> None:
    command = [sys.executable, "-P", "-m", f"{__package__}.watchdog"]
    watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    # Registered before Prefect's own handler, so it runs after that has stopped the server in good order.
    atexit.register(watchdog.communicate)
