import shutil

from support.steps import prepare
from support.tiny import colour_rows, save_model, write_rows
from tuneyard.store.identity import record_inputs
from tuneyard.tasks.comparison_rows import read_file
from tuneyard.tasks.evaluate import plan_scoring
from tuneyard.worker.jobs import ValidateJob


def test_scores_are_filed_under_the_teachers_content_and_not_its_path(distill_recipe, teacher, tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", colour_rows(2, first=50))

    def keys(folder, *overrides):
        ours = prepare(distill_recipe(f"distill.teacher={folder}", f"data.test={held_out}", *overrides))
        plan = plan_scoring(ours.recipe, ours.run, ours.start, ours.data, {}).test
        trial = ours.job(ValidateJob, metric="teacher_loss", share=0.5)
        return {plan.scores_key, plan.comparable_key, trial.paused_key, read_file.__wrapped__(ours.recipe).rows_key}

    copy = shutil.copytree(teacher, tmp_path / "copy")
    first = keys(teacher)
    assert len(first) == 4 and keys(copy) == keys(copy, "train.learning_rate=0.1") == first
    assert keys(save_model(copy, seed=9)).isdisjoint(first)


def test_an_older_run_keeps_the_keys_of_its_scores_through_each_move(distill_recipe, teacher, tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", colour_rows(2, first=50))

    def key(folder):
        ours = prepare(distill_recipe(f"distill.teacher={folder}", f"data.test={held_out}"))
        plan = plan_scoring(ours.recipe, ours.run, ours.start, ours.data, {})
        record_inputs(ours.run, ours.recipe, ours.start, ours.data)
        return ours.run, plan.test.scores_key

    run, by_content = key(teacher)
    run.info().model_copy(update={"scoring_models": None}).save_in(run.folder)
    copies = [shutil.copytree(teacher, tmp_path / name) for name in ("a", "b")]
    ((_, by_name),) = {key(folder) for folder in (*copies, teacher)}
    assert by_name != by_content and run.info().scoring_models == {"distill.teacher": str(teacher)}
