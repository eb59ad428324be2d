"""`tuneyard sweep`, and `python flows/sweep_flow.py`."""

from argparse import Namespace

from ..recipes import load_recipe
from ..recipes.search_space import search_space
from ..reports.summary import summarise
from ..reports.sweep import findings, headline, trial_table
from ..store.locations import address
from ..store.runs import Run
from .run import call_flow
from .summary import print_result
from .terminal import print_json, print_table, printable


def command(arguments: Namespace) -> None:
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    search_space(recipe)  # a mistake in it need not wait for Prefect
    sweep = call_flow("sweep", recipe)
    if arguments.json:
        print_json(sweep.model_dump(mode="json"), indent=2)
        return
    table, run = trial_table(sweep), Run(sweep.result.run_dir)
    print()
    print_table(table.headings, table.texts)
    print()
    for line in (headline(sweep), *findings(sweep), *(f"Warning: {warning}" for warning in sweep.warnings)):
        print(printable(line))
    print_result(summarise(run, run.recipe(), sweep.result), run.release_line.registry().current)
    print(printable(f"Sweep   {address(sweep.report)}\nRecipe  {address(sweep.recipe)}"))
