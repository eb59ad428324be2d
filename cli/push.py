"""`tuneyard push`: publishes a released run on its own, as after a push that failed."""

from argparse import Namespace

from ..errors import UserError
from ..recipes.loading import with_overrides
from ..store.files import locked
from ..store.registry import Registry
from .run_reference import require_result, require_run
from .terminal import log_plainly, print_json, quiet_libraries


def command(arguments: Namespace) -> None:
    quiet_libraries()
    run = require_run(arguments.run)
    for override in arguments.overrides:
        if not override.startswith("hub."):
            raise UserError(
                f"{override.partition('=')[0]}: only hub settings can change here, as in hub.repo_id=you/model."
            )
    recipe, result = with_overrides(run.recipe(), arguments.overrides), require_result(run)
    if not recipe.hub.repo_id:
        raise UserError("The run's recipe names no repository. Add hub.repo_id=you/model to the command.")
    if not Registry.of(run.line).has_released(run.id):
        raise UserError(f"Run {run.id} was not released, so it is not published. `tuneyard promote` overrules that.")
    from ..tasks.publishing import push, write_outcome

    log_plainly()
    with locked(run.folder / ".lock", f"run {run.id}"):
        result = push(recipe, run, result)
        write_outcome(recipe, run, result)
    if arguments.json:
        print_json({"run_dir": run.folder, "hub_url": result.hub_url})
    else:
        print(result.hub_url)
