"""`tuneyard serve`: the current release behind an OpenAI-compatible address."""

import logging
import os
import signal
import socket
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Thread

import uvicorn

from ..errors import UserError
from ..launch.following import Follower
from ..launch.gateway import LOOPBACK_NAMES, Gateway
from ..launch.serving import check_engine, serving
from ..store.runs import ReleaseLine, Run
from ..store.temporary import keep_log, temporary_log
from .run_reference import require_release_line
from .terminal import log_plainly

logger = logging.getLogger(__name__)

_KEY = "TUNEYARD_SERVE_API_KEY"
_SECONDS_BETWEEN_LOOKS = 2


def command(arguments: Namespace) -> None:
    log_plainly()
    # Taken out of the environment, so that no engine inherits it.
    api_key = os.environ.pop(_KEY, "").strip() or None
    if arguments.host not in LOOPBACK_NAMES and not api_key:
        raise UserError(f"--host {arguments.host} lets other machines in, so it needs an API key. Set {_KEY}.")
    releases = require_release_line(arguments.name)
    current = partial(_current_release, releases)
    check_engine(arguments.engine, current())
    gateway = Gateway(current().release_line.name, api_key)
    front = uvicorn.Server(uvicorn.Config(gateway.app, log_config=None, access_log=False, timeout_graceful_shutdown=10))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A closed terminal would leave the copy of the model in TMPDIR. Under nohup, the signal stays ignored.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with _listener(arguments.host, arguments.port) as listener, _engine_log() as log:
        logger.info("The engine's log is %s.", log)
        thread = Thread(target=front.run, args=([listener],), daemon=True)
        thread.start()
        with Follower(gateway, current, partial(serving, arguments.engine, log)) as follower:
            with suppress(KeyboardInterrupt):
                follower.start()
                host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
                print(f"http://{host}:{listener.getsockname()[1]}/v1", flush=True)
                logger.info("It follows releases and rollbacks until you press Ctrl-C.")
                while True:
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
                    follower.look()
            front.should_exit = True
            thread.join()


@contextmanager
def _engine_log() -> Iterator[Path]:
    """It outlasts the command only if that fails after an engine has written to it."""
    with temporary_log() as log:
        try:
            yield log
        except Exception:
            if log.is_file() and log.stat().st_size:
                keep_log(log)
            raise


def _current_release(releases: ReleaseLine) -> Run:
    if (current := releases.current_release()) is None:
        raise UserError(
            f"{releases.name} has no release yet. `tuneyard runs` lists its runs, and `promote` releases one."
        )
    return current


def _listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = str(error).rstrip(".")
        raise UserError(f"Cannot listen on {host}, port {port}: {cause}. Give another --host or --port.") from None
