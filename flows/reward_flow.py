"""A reward model. `python flows/reward_flow.py [RECIPE] [key=value ...]`; by default, the example."""

from tuneyard.flows.parameters import flow_recipe
from tuneyard.flows.pipeline import fine_tune, pipeline_flow
from tuneyard.recipes import RewardRecipe
from tuneyard.store.records import RunResult


@pipeline_flow("reward")
def reward_flow(recipe: RewardRecipe, overrides: list[str] | None = None, fresh: bool = False) -> RunResult:
    """Train a model to score the chosen answers higher, evaluate it, and release it unless it is measurably worse.

    Args:
        recipe: What to train, on what, and where the result goes.
        overrides: Changes to the recipe, each as key=value, such as train.learning_rate=1e-3.
        fresh: Train again from the start, even if this run is finished or under way.
    """
    return fine_tune(flow_recipe(recipe, overrides, "reward"), fresh)


if __name__ == "__main__":
    from tuneyard.cli.main import flow_main

    flow_main("reward")
