"""`tuneyard rollback`: restores an earlier release."""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from ..store.records import RunResult
from .run_reference import require_release_line
from .terminal import log_plainly, print_json, quiet_libraries


def command(arguments: Namespace) -> None:
    quiet_libraries()
    releases = require_release_line(arguments.name)
    from ..tasks.rollback import roll_back

    log_plainly()
    roll_back(releases, arguments.to and Path(arguments.to).name, partial(_show, arguments.json))


def _show(as_json: bool, result: RunResult) -> None:
    if as_json:
        print_json(result.model_dump(mode="json"), indent=2)
    else:
        print(f"{result.run_id} is the current release of {result.name} again.", *filter(None, [result.hub_url]))
    sys.stdout.flush()
