"""`tuneyard run`, and the flow scripts' command line."""

import os
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import examples
from ..errors import TuneyardError, UserError
from ..launch import warm
from ..recipes import Recipe
from ..recipes.fields import flattened
from ..recipes.loading import build_recipe, read_recipe
from ..recipes.methods import recipe_class
from ..recipes.secrets import sealed
from ..reports.summary import summarise
from ..store.runs import ReleaseLine, Run
from .prefect_server import starting_server
from .summary import print_result
from .terminal import log_plainly, print_json, quiet_libraries

_NOTHING_LOST = "Nothing is lost: once it is back, the same command gives the result."


def command(arguments: Namespace) -> None:
    recipe = _recipe(arguments.recipe, arguments.overrides, arguments.flow)
    run_flow(recipe, arguments.json, retrain=False, fresh=arguments.fresh)


def run_flow(recipe: Recipe, as_json: bool, retrain: bool, **parameters: Any) -> None:
    result = call_flow("retrain" if retrain else None, recipe, **parameters)
    if as_json:
        print_json(result.model_dump(mode="json"), indent=2)
    else:
        run = Run(result.run_dir)
        print_result(summarise(run, recipe, result), run.release_line.registry().current)


def call_flow(name: str | None, recipe: Recipe, **parameters: Any) -> Any:
    """`name` is that of a flow that takes any method. Without it, the method's own flow is called."""
    quiet_libraries()
    if not _repeats_last_run(recipe) or parameters.get("fresh"):
        warm.start_early(recipe)
    with starting_server():
        import httpx
        from prefect.exceptions import PrefectHTTPStatusError

        from .. import flows
        from ..flows.pipeline import flow_of

        log_plainly()
    flow: Any = getattr(flows, f"{name}_flow") if name else flow_of(recipe.method)
    try:
        return flow(recipe, **parameters)
    except (httpx.TransportError, PrefectHTTPStatusError, RuntimeError) as error:
        # Prefect's first request wraps its failure in a RuntimeError.
        cause = error.__cause__ if isinstance(error, RuntimeError) else error
        if not isinstance(cause, httpx.TransportError | PrefectHTTPStatusError):
            raise
        status = cause.response.status_code if isinstance(cause, PrefectHTTPStatusError) else None
        what = f"answered with error {status}" if status else "has gone away"
        print(f"Error: The Prefect server {what}. {_NOTHING_LOST}", file=sys.stderr, flush=True)
        os._exit(1)  # at a normal exit, Prefect would try each unsent event for minutes more


def _repeats_last_run(recipe: Recipe) -> bool:
    """A guess that no job will be needed. A wrong one costs a few seconds, and changes nothing else."""
    with suppress(TuneyardError, OSError, ValueError):
        last = max(ReleaseLine.of(recipe).all_runs(), key=lambda run: run.recipe_file.stat().st_mtime)
        asked, stored = flattened(sealed(recipe).model_dump(exclude_defaults=True)), last.recipe().model_dump()
        return last.report.is_file() and asked.items() <= flattened(stored).items()
    return False


def example_recipe(method: str) -> Path:
    """Each method's folder holds one example, beside any recipes for GPUs under gpu/."""
    return min((Path(examples.__file__).parent / method).glob("*.yaml"))


def _recipe(file: str | None, overrides: list[str], flow: str | None) -> Recipe:
    if flow and file and "=" in file and not Path(file).exists():
        overrides = [file, *overrides]
        file = None
    if flow and file is None and any(override.startswith("data.train=") for override in overrides):
        # Other data must not inherit the example's system prompt, columns and name.
        model = read_recipe(example_recipe(flow), (), flow).model.name
        return build_recipe(recipe_class(flow), {"model": {"name": model}}, overrides)
    recipe = read_recipe(Path(file) if file else example_recipe(flow or ""), overrides, flow or "sft")
    if flow and recipe.method != flow:
        raise UserError(f"{file} is a recipe for {recipe.method}, and this is the {flow} flow. Use `tuneyard run`.")
    return recipe
