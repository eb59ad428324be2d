"""Reads a run's log and scores for the warnings of a method that learns from rewards."""

from ..evaluation.reward_warnings import of_scores, of_training
from ..recipes import Recipe
from ..recipes.grpo import REWARD
from ..reports.charts import read_columns
from ..store.records import Evaluation
from ..store.runs import Run


def reward_warnings(recipe: Recipe, run: Run, evaluation: Evaluation) -> list[str]:
    if not recipe.parts_of(REWARD):
        return []
    steps = {name: [value for _, value in points] for name, points in read_columns(run.metrics).items()}
    sets = {
        name: (old, new)
        for name, keys in evaluation.sets.items()
        if (old := run.scores(keys.before)) and (new := run.scores(keys.after))
    }
    before, after = run.scores(evaluation.before), run.scores(evaluation.after)
    return of_training(steps) + (of_scores((before, after), sets, recipe.gate.confidence) if before and after else [])
