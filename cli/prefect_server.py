"""Finds out early, and in plain words, whether the configured Prefect server answers. With none, it starts one."""

import atexit
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from ..errors import TuneyardError

logger = logging.getLogger(__name__)

_EMBEDDED = {
    "PYTHONUNBUFFERED": "1",
    # Whoever saves a block registers its type. With the memo on, Prefect would note the types as registered.
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
}


def require_server() -> None:
    with starting_server():
        pass


@contextmanager
def starting_server() -> Iterator[None]:
    """The server answers after the block. An embedded one starts up meanwhile, so import the flows in it."""
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if settings.api.url:
        yield
        _check_answer(settings.api.url)
        return
    if not settings.server.ephemeral.enabled:
        raise TuneyardError("Prefect's embedded server is turned off. Set PREFECT_API_URL to a server of your own.")
    log = settings.home / "embedded-server.log"
    url = _start_embedded_server(log)
    yield
    logger.info("Starting Prefect's embedded server. Set PREFECT_API_URL to use your own.")
    _use_embedded_server(url, settings.server.ephemeral.startup_timeout_seconds, log)


def _check_answer(url: str) -> None:
    from ..tasks.runtime.server import server_answers

    if not server_answers():
        raise TuneyardError(
            f"The Prefect server at {urlsplit(url).netloc.rpartition('@')[2]} does not answer. Start it with "
            "`prefect server start`, or unset PREFECT_API_URL to use an embedded one."
        )


def _start_embedded_server(log: Path) -> str:
    """Prefect would start it only at the first request, after importing the whole server in this process too."""
    log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("ab") as output:
        # In a session of its own, so that after Ctrl-C it is still there to hear how the flow ended.
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.embedded_server", str(listener.fileno())],
            env={**os.environ, **_EMBEDDED},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        # Prefect sends its last logs and events before any `atexit` handler runs.
        atexit.register(server.communicate)
        return f"http://127.0.0.1:{listener.getsockname()[1]}/api"


def _use_embedded_server(url: str, seconds: float, log: Path) -> None:
    import httpx
    from prefect.context import refresh_global_settings_context

    try:
        # The socket already listens, so the request waits until the server is ready or has ended.
        httpx.get(f"{url}/health", timeout=seconds, trust_env=False).raise_for_status()
    except httpx.HTTPError:
        raise TuneyardError(
            f"Prefect's embedded server did not start; see {log}. On a busy machine, run again or raise "
            "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS. Or set PREFECT_API_URL to a server of your own."
        ) from None
    os.environ["PREFECT_API_URL"] = url
    refresh_global_settings_context()
