"""A small process that ends Prefect's embedded server when the command that started it is killed."""

import os
import select
import sys
from contextlib import suppress

import psutil


def main() -> None:
    """Standard input is a pipe from the command, which closes however that ends."""
    command, servers = psutil.Process(os.getppid()), list[psutil.Process]()
    while not select.select([sys.stdin], [], [], None if servers else 0.1)[0]:
        with suppress(psutil.Error):
            servers = [child for child in command.children() if "uvicorn" in child.cmdline()]
    for server in servers:
        with suppress(psutil.Error):
            server.kill()


if __name__ == "__main__":
    main()
