"""Learning from a teacher. `python flows/distill_flow.py [RECIPE] [key=value ...]`; by default, the example."""

from tuneyard.flows.parameters import flow_recipe
from tuneyard.flows.pipeline import fine_tune, pipeline_flow
from tuneyard.recipes import DistillRecipe
from tuneyard.store.records import RunResult


@pipeline_flow("distill")
def distill_flow(recipe: DistillRecipe, overrides: list[str] | None = None, fresh: bool = False) -> RunResult:
    """Train a model to answer as a teacher does, evaluate it, and release it unless it is measurably worse.

    Args:
        recipe: What to train, on what, and where the result goes.
        overrides: Changes to the recipe, each as key=value, such as train.learning_rate=1e-3.
        fresh: Train again from the start, even if this run is finished or under way.
    """
    return fine_tune(flow_recipe(recipe, overrides, "distill"), fresh)


if __name__ == "__main__":
    from tuneyard.cli.main import flow_main

    flow_main("distill")
