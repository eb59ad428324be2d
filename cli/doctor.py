"""`tuneyard doctor`: whether this host trains correctly, and how fast."""

import argparse
import os
import signal
import sys
import tempfile
import textwrap
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..doctor.checks import CHECKS, RACE, WITHOUT_A_DEVICE
from ..doctor.results import Check
from ..doctor.supervision import Outcome, supervise
from ..errors import TuneyardError, UserError
from ..launch.leases import leased_gpus
from ..models.gpus import visible_gpus
from .terminal import print_json, printable

SECONDS = 460
_SEVERITY = ("skipped", "ok", "warning", "failed")
_INDENT = 24


def command(arguments: argparse.Namespace) -> None:
    checks, results = _chosen(arguments.checks), dict[str, dict[str, Any]]()

    def reason_to_skip(check: Check) -> str | None:
        broken = results.get("cuda", {}).get("status") == "failed" and check not in WITHOUT_A_DEVICE
        return "It needs CUDA to work." if broken else None

    # As an exception, so that the subprocess is ended and the scratch folder removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with (
        leased_gpus(visible_gpus(os.environ), None, wait=False) as gpus,
        tempfile.TemporaryDirectory(prefix="tuneyard-doctor-", ignore_cleanup_errors=True) as scratch,
        closing(supervise(checks, Path(scratch), gpus, SECONDS, reason_to_skip)) as outcomes,
    ):
        for outcome in map(_without_blame_for_stock, outcomes):
            print(_lines(outcome), file=sys.stderr if arguments.json else sys.stdout, flush=True)
            results[outcome.check.name] = _entry(outcome, results.get(outcome.check.name))
    if arguments.json:
        race = [entry for name, entry in results.items() if name.startswith(RACE)]
        print_json({"checks": [entry for entry in results.values() if entry not in race], "race": race})
    if failed := [name for name, entry in results.items() if entry["status"] == "failed"]:
        raise TuneyardError(f"These checks failed: {', '.join(failed)}.")


def _chosen(names: list[str]) -> list[Check]:
    known = [*dict.fromkeys(check.name for check in CHECKS), RACE]
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"There is no check {unknown[0]}. Choose from {', '.join(known)}.")
    return [check for check in CHECKS if not names or {check.name, check.name.partition("-")[0]} & set(names)]


def _without_blame_for_stock(outcome: Outcome) -> Outcome:
    """That stock TRL cannot run says nothing against this host."""
    finding = outcome.finding
    if not outcome.check.stock or finding.status != "failed" or finding.figures:
        return outcome
    return replace(outcome, finding=replace(finding, status="warning", detail=f"Stock TRL: {finding.detail}"))


def _lines(outcome: Outcome) -> str:
    finding = outcome.finding
    texts = [finding.detail, *([f"Fix: {finding.fix}"] if finding.fix else [])]
    lines = [line for text in texts for line in textwrap.wrap(printable(text), 120 - _INDENT, break_on_hyphens=False)]
    return f"{finding.status:<9}{outcome.check.name}".ljust(_INDENT) + f"\n{' ' * _INDENT}".join(lines)


def _entry(outcome: Outcome, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """The two sides of a race make one entry."""
    finding, earlier = outcome.finding, earlier or {}
    own = {
        "name": outcome.check.name,
        "status": max(finding.status, earlier.get("status", "skipped"), key=_SEVERITY.index),
        "detail": f"{earlier.get('detail', '')} {finding.detail}".strip(),
        "fix": earlier.get("fix") or finding.fix or None,
        "seconds": round(earlier.get("seconds", 0) + outcome.seconds, 1),
        "log": earlier.get("log", "") + outcome.log,
    }
    return earlier | own | finding.figures
