"""`tuneyard promote`: releases a run that the gate held back."""

from argparse import Namespace

from ..errors import UserError
from ..store import registry
from ..store.files import locked
from .run_reference import require_result, require_run
from .terminal import log_plainly, print_json, quiet_libraries


def command(arguments: Namespace) -> None:
    quiet_libraries()
    run = require_run(arguments.run)
    from ..tasks.publishing import push, write_outcome

    log_plainly()
    with locked(run.folder / ".lock", f"run {run.id}"), registry.deciding_releases(run.line):
        recipe, result = run.recipe(), require_result(run)
        releases = registry.release(run.line, run.id)
        if releases.current != run.id:
            raise UserError(f"Run {run.id} was released before, and {releases.current} has replaced it.")
        result.released = True
        write_outcome(recipe, run, result)
        if recipe.hub.repo_id and not result.hub_url:
            result = push(recipe, run, result)
            write_outcome(recipe, run, result)
    if arguments.json:
        print_json(result.model_dump(mode="json"), indent=2)
    else:
        print(f"{run.id} is the current release of {result.name}.", *filter(None, [result.hub_url]))
