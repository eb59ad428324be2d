"""Runs checks in subprocesses, and goes on in a new one when a check crashes or hangs."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ..launch.processes import ProcessTree
from .results import Check, Finding

_LOG_BYTES = 4000
_ENV = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}


@dataclass(frozen=True)
class Outcome:
    check: Check
    finding: Finding
    seconds: float = 0.0
    log: str = ""  # the end of what it printed


def supervise(
    checks: Sequence[Check],
    scratch: Path,
    gpus: Sequence[str],
    seconds: float,
    reason_to_skip: Callable[[Check], str | None] = lambda check: None,
) -> Generator[Outcome, None, None]:
    """An outcome for each check, as it comes, within `seconds` in all."""
    deadline, runner = time.monotonic() + seconds, None
    try:
        for check in checks:
            left = deadline - time.monotonic()
            if reason := reason_to_skip(check):
                yield Outcome(check, Finding("skipped", reason))
                continue
            if len(gpus) < check.least_gpus:
                yield Outcome(check, Finding("skipped", f"It needs {check.least_gpus} GPUs."))
                continue
            if left <= 0:
                yield Outcome(check, _out_of_time(check))
                continue
            visible = list(gpus[:1] if check.one_gpu else gpus)
            if runner is None or runner.kind != (visible, check.stock) or runner.tree.wait(0):
                if runner:
                    runner.tree.kill()
                runner = _Runner(scratch, visible, check.stock)
            yield runner.run(check, left)
    finally:
        if runner:
            runner.tree.kill()


class _Runner:
    """One subprocess. It reads a check from its input, and answers with a file."""

    def __init__(self, scratch: Path, gpus: list[str], stock: bool) -> None:
        self.kind, self._log, self._answer = (gpus, stock), scratch / "log", scratch / "answer.json"
        # The caller holds these GPUs' leases, which a check that launches training would wait for.
        env = os.environ | _ENV | {"TUNEYARD_LOCK_DIR": str(scratch / "locks")}
        env |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        with self._log.open("ab") as output:
            command = [sys.executable, "-m", str(__package__), str(self._answer)]
            process = subprocess.Popen(
                command, 0, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
        self.tree = ProcessTree(process)

    def run(self, check: Check, seconds_left: float) -> Outcome:
        began, logged = time.monotonic(), self._log.stat().st_size
        self._answer.unlink(missing_ok=True)
        assert self.tree.launcher.stdin
        with suppress(BrokenPipeError):
            self.tree.launcher.stdin.write(json.dumps(asdict(check)).encode() + b"\n")
        limit = began + min(check.seconds, seconds_left)
        while not self.tree.wait(0.1) and not self._answer.exists() and time.monotonic() < limit:
            self.tree.remember()
        code, usable = self.tree.launcher.returncode, False
        if self._answer.exists():
            answer = json.loads(self._answer.read_bytes())
            finding, usable = Finding(**answer["finding"]), answer["usable"]
        elif code is not None:
            finding = Finding("failed", _ending(code), check.fix)
        elif seconds_left < check.seconds:
            finding = _out_of_time(check)
        else:
            finding = Finding("failed", f"It did not end in {check.seconds:.0f} seconds.", check.fix)
        if not usable:
            self.tree.kill()
        log = self._log.read_bytes()[logged:][-_LOG_BYTES:].decode(errors="replace")
        return Outcome(check, finding, round(time.monotonic() - began, 1), log)


def _ending(code: int) -> str:
    if code == -signal.SIGKILL:
        return "It was killed, as happens when the host runs out of memory."
    return f"It crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})."


def _out_of_time(check: Check) -> Finding:
    return Finding("warning", "There was no time left for it.", f"Run it alone: tuneyard doctor {check.name}")
