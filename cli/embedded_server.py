"""Prefect's server for one command. It serves on the socket that it is handed, until its standard input closes."""

import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any

_SECONDS_TO_STOP = 5

_servers: list[Any] = []
_migrating = threading.Lock()


def main() -> None:
    """Standard input is a pipe from the command, which closes however that ends."""
    # A scheduler may signal every process, and a flow needs its server to record that it stopped.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Outside the main thread, uvicorn sets no signal handlers.
    threading.Thread(target=_serve_and_exit, args=(socket.socket(fileno=int(sys.argv[1])),), daemon=True).start()
    os.read(0, 1)
    with _migrating:
        for server in _servers:
            server.should_exit = True
        # A server that has started ends this process itself, once it has stored the last events.
        time.sleep(_SECONDS_TO_STOP if _servers else 0)
        os._exit(0)


def _serve_and_exit(listener: socket.socket) -> None:
    try:
        _serve(listener)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _serve(listener: socket.socket) -> None:
    gc.disable()
    import uvicorn
    from filelock import FileLock
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    from ..deployments.server import asking_again

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            # Two servers must not migrate one database at once, and none should leave it half migrated.
            with FileLock(get_current_settings().home / "embedded-server.lock"), _migrating:
                await super().startup(sockets)
                _servers.append(self)
            gc.freeze()
            gc.enable()

    app = asking_again(create_app(ephemeral=True))
    Server(uvicorn.Config(app, lifespan="on", log_level="error", interface="asgi3")).run([listener])


if __name__ == "__main__":
    main()
