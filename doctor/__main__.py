"""The doctor's subprocess: `python -m tuneyard.doctor ANSWER_FILE` runs each check that its input names."""

import gc
import json
import logging
import os
import signal
import sys
import threading
import traceback
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name
from queue import SimpleQueue

from ..errors import TuneyardError, is_out_of_memory
from .results import Check, Finding


def main(answer: Path) -> None:
    gc.set_threshold(100_000)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tuneyard").setLevel(logging.INFO)
    checks: SimpleQueue[Check] = SimpleQueue()
    threading.Thread(target=_listen, args=(os.dup(0), checks), daemon=True).start()
    while True:
        finding = _run(checks.get(), answer.parent)
        partial = answer.with_suffix(".partial")
        partial.write_text(json.dumps({"finding": asdict(finding), "usable": _tidy_up()}), encoding="utf-8")
        partial.replace(answer)


def _listen(descriptor: int, checks: SimpleQueue[Check]) -> None:
    """The input ends when the command does, however it does. A check that hangs must not keep the GPU then."""
    for line in os.fdopen(descriptor):
        checks.put(Check(**json.loads(line)))
    os.killpg(os.getpid(), signal.SIGKILL)


def _run(check: Check, scratch: Path) -> Finding:
    try:
        finding = resolve_name(check.function)(scratch, *check.arguments)
    except Exception as error:
        traceback.print_exception(error)
        if is_out_of_memory(error):
            return Finding("failed", "It ran out of memory.", "Stop other programs that use the device, and try again.")
        text = str(error).strip().partition("\n")[0][:400]
        finding = Finding("failed", text if isinstance(error, TuneyardError) else f"{type(error).__name__}: {text}")
    return replace(finding, fix=check.fix) if finding.status == "failed" and not finding.fix else finding


def _tidy_up() -> bool:
    """Frees the GPU's memory. False after a CUDA error that every later call in this process would repeat."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return True
    gc.collect()
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    main(Path(sys.argv[1]))
