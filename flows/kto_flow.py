"""KTO, from thumbs up and down. `python flows/kto_flow.py [RECIPE] [key=value ...]`; by default, the example."""

from tuneyard.flows.parameters import flow_recipe
from tuneyard.flows.pipeline import fine_tune, pipeline_flow
from tuneyard.recipes import KTORecipe
from tuneyard.store.records import RunResult


@pipeline_flow("kto")
def kto_flow(recipe: KTORecipe, overrides: list[str] | None = None, fresh: bool = False) -> RunResult:
    """Train a model on answers with a thumbs up or down, evaluate it, and release it unless it is measurably worse.

    Args:
        recipe: What to train, on what, and where the result goes.
        overrides: Changes to the recipe, each as key=value, such as train.learning_rate=1e-3.
        fresh: Train again from the start, even if this run is finished or under way.
    """
    return fine_tune(flow_recipe(recipe, overrides, "kto"), fresh)


if __name__ == "__main__":
    from tuneyard.cli.main import flow_main

    flow_main("kto")
