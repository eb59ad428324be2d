"""Runs a real Prefect worker, and waits for what it does."""

import subprocess
import sys
import time
from contextlib import contextmanager

import psutil


def eventually(look, seconds=300):
    """The first true value that `look` returns."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"nothing came of it in {seconds} s"
        time.sleep(0.25)
    return found


def finished(client, run_id):
    return eventually(lambda: (run := client.read_flow_run(run_id)).state.is_final() and run)


@contextmanager
def tuneyard_ui(*arguments, folder):
    """`tuneyard ui` in `folder`, once it is ready. Yields the link that it prints for each deployment."""
    out, err = folder / "ui.out", folder / "ui.err"
    command = [sys.executable, "-c", "from tuneyard.cli.main import main; main()", "ui", *map(str, arguments)]
    with out.open("w") as stdout, err.open("w") as stderr:
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
    try:
        eventually(lambda: "Ctrl-C" in err.read_text() or process.poll() is not None)
        assert process.poll() is None, err.read_text()
        yield dict(line.split() for line in out.read_text().splitlines() if "/deployments/" in line)
    finally:
        family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.terminate()
        try:
            code = process.wait(60)
        finally:
            process.kill()
            for survivor in psutil.wait_procs(family, timeout=5)[1]:
                survivor.kill()
    assert code == 0, err.read_text()
