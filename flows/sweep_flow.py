"""A search for better settings, for any method. `python flows/sweep_flow.py RECIPE [key=value ...]`."""

from typing import Any

from tuneyard.flows.parameters import flow_recipe
from tuneyard.flows.pipeline import pipeline_flow, train_and_release
from tuneyard.flows.sweeping import Sweep
from tuneyard.flows.trials import TrialMaker
from tuneyard.recipes.search_space import with_choice
from tuneyard.store.disk import naming_a_full_disk
from tuneyard.store.locations import local_path
from tuneyard.store.runs import ReleaseLine
from tuneyard.store.sweeps import SweepResult
from tuneyard.tasks.report_sweep import record_search, report_sweep


@pipeline_flow("sweep")
def sweep_flow(recipe: dict[str, Any], overrides: list[str] | None = None) -> SweepResult:
    """Try settings on the validation rows. Only the winner is tested, and released if it passes the gate.

    Args:
        recipe: A recipe of any method. Its sweep section says what to search; by default, the learning rate.
        overrides: Changes to the recipe, each as key=value, such as sweep.trials=16.
    """
    settings = flow_recipe(recipe, overrides, None)
    with naming_a_full_disk(local_path(settings.output_dir)):
        maker = TrialMaker(settings)
        with ReleaseLine.of(settings).sweeping():
            winner, search = Sweep(maker).run()
            assert winner.start and winner.data
            winning_recipe = with_choice(settings, winner.choice)
            record_search(winning_recipe, maker.space, search)
            result = train_and_release(winner.recipe, winner.start, winner.data, just_trained=winner.trained)
            return report_sweep(winning_recipe, maker.space, SweepResult(**dict(search), result=result))


if __name__ == "__main__":
    from tuneyard.cli.main import sweep_main

    sweep_main()
