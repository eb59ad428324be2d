"""Keeps two runs on one host off the same GPU and port, by locks that end with their holder."""

import logging
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import TransientError

logger = logging.getLogger(__name__)

# Under the range from which Linux hands ports to outgoing connections.
_PORTS = range(29500, 30000)


@contextmanager
def leased_gpus(gpus: Mapping[str, str], count: int | None, wait: bool = True) -> Iterator[list[str]]:
    """`count` of `gpus`, or all that are free. It waits for them, holding none meanwhile."""
    waited = False
    while True:
        with ExitStack() as held:
            taken: list[str] = []
            for name, uuid in gpus.items():
                if len(taken) != count and _take(uuid, held):
                    taken.append(name)
            if not gpus or len(taken) >= (count or 1):
                yield taken
                return
        if not wait:
            raise TransientError("Other runs are using the GPUs. Try again when one has ended.")
        if not waited:
            logger.info("Waiting for a GPU that another run is using.")
        waited = True
        # Uneven, so that two waiting runs do not keep taking each other's share.
        time.sleep(1 + os.getpid() % 10 / 10)


@contextmanager
def leased_port() -> Iterator[int]:
    for port in _PORTS:
        with ExitStack() as held:
            if _take(f"port-{port}", held) and _is_unused(port):
                yield port
                return
    raise TransientError(f"Every port from {_PORTS[0]} to {_PORTS[-1]} is in use.")


def _take(name: str, held: ExitStack) -> bool:
    folder = Path(os.environ.get("TUNEYARD_LOCK_DIR") or Path(tempfile.gettempdir()) / "tuneyard-locks")
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # the host's users share its GPUs
    try:
        held.enter_context(FileLock(folder / re.sub(r"[^\w-]", "_", name), timeout=0, mode=0o666))
    except Timeout:
        return False
    return True


def _is_unused(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False
