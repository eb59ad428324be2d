"""Every model is scored on every set, and is asked only once."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from support.chat_server import chat_server
from support.steps import prepare
from support.tiny import COLOURS, colour_rows, write_rows
from tuneyard.flows import UserError, sft_flow
from tuneyard.reports.wording import reason
from tuneyard.store.records import Evaluation
from tuneyard.store.registry import Registry, Release
from tuneyard.store.runs import Run
from tuneyard.tasks.evaluate import plan_scoring
from tuneyard.worker import evaluate

QUICK = ("train.max_steps=2", "evaluate.max_new_tokens=3")


@pytest.fixture
def loads(plain_flows, monkeypatch):
    """Lists each model that is loaded for scoring."""
    loaded, speed_up = [], evaluate.speed_up_layers
    monkeypatch.setattr(evaluate, "speed_up_layers", lambda model: loaded.append(type(model)) or speed_up(model))
    return loaded


def test_other_metrics_slices_or_tolerances_load_no_model(sft_recipe, loads, tmp_path):
    rows = [row | {"shelf": "ab"[number % 2]} for number, row in enumerate(colour_rows(120))]
    cases = write_rows(tmp_path / "cases.jsonl", colour_rows(5, 900))
    recipe = sft_recipe(*QUICK, f"evaluate.sets.cases={{data: {cases}, metric: exact_match}}", rows=rows)
    run = Run(sft_flow(recipe).run_dir)
    assert len(loads) == 2

    def scored(*overrides):
        sft_flow(recipe, list(overrides))
        return run.scores(run.evaluation().after)

    assert {"macro_f1", "chrf"} <= set(scored("evaluate.metrics=[macro_f1,chrf]").metrics)
    for row in scored("evaluate.slices=[shelf]", "evaluate.metrics=[]").rows:
        assert row.slices == {"shelf": "ab"[int(row.prompt.split()[2][:-1]) % 2], "class": row.reference}
    scored("evaluate.sets.cases.tolerance=0.5", "evaluate.sets.cases.metric=chrf")
    assert "chrf" in run.scores(run.evaluation().sets["cases"].before).metrics

    own = f"evaluate.metrics=[{tmp_path}/edited_metric.py:mine]"
    (tmp_path / "edited_metric.py").write_text("def mine(prediction, reference): return 1 / 0")
    with pytest.raises(UserError, match="mine failed"):
        scored(own)
    (tmp_path / "edited_metric.py").write_text("def mine(prediction, reference): return reference.count('It is')")
    del sys.modules["edited_metric"]  # as in a new process
    assert scored(own).metrics["mine"] == 1

    def grading(body):
        key = body["response_format"]["json_schema"]["schema"]["required"][-1]
        return json.dumps({key: 5 if "Be kind." in str(body) else 1})

    with chat_server(grading) as server:
        for rubric, grade in (("Be kind.", 1), ("Be harsh.", 0)):
            judge = f"evaluate.judge={{model: m, base_url: '{server.url}', rubric: {rubric}}}"
            assert scored("evaluate.metrics=[judge]", judge).metrics["judge"] == grade
    assert len(loads) == 2


def test_four_models_are_each_loaded_once_for_all_sets_and_a_damaged_best_is_left_out(sft_recipe, loads, tmp_path):
    general = write_rows(tmp_path / "general.jsonl", colour_rows(12, 115, dict.fromkeys(COLOURS, "unknown")))
    recipe = sft_recipe(*QUICK, "evaluate.metrics=[]", f"evaluate.sets.general={{data: {general}}}")
    best, current = (Run(sft_flow(recipe, [f"train.max_steps={steps}"]).run_dir) for steps in (1, 2))
    now = datetime.now(UTC)
    releases = [Release(run_id=run.id, released_at=now, best=best.id) for run in (best, current)]
    best.release_line.save(Registry(current=current.id, releases=releases))

    loads.clear()
    wider = ["train.max_steps=3", "evaluate.max_new_tokens=2", "gate.approval=manual"]
    run = Run(sft_flow(recipe, wider).run_dir)
    keys = run.evaluation()
    assert (len(loads), keys.release_id, keys.best_id) == (4, current.id, best.id)
    assert all(row.slices["class"] in run.scores(keys.best).classes for row in run.scores(keys.best).rows)
    on_set = keys.sets["general"]
    for key, owner in ((on_set.release, current), (on_set.best, best)):
        own = owner.scores(owner.evaluation().sets["general"].after)
        assert run.scores(key).metrics == pytest.approx(own.metrics)
    assert run.scores(on_set.best).metrics != run.scores(on_set.release).metrics
    assert [row.answer for row in run.scores(on_set.after).rows] == [None] * 12
    assert 0 < on_set.trained_rows <= 5

    # Its verdict is made to stand, whatever it was.
    run.release_line.save(Registry(current=run.id, releases=[*releases, Release(run_id=run.id, released_at=now)]))
    sft_flow(recipe, [*wider, "evaluate.sets.general.metric=token_accuracy", "evaluate.slices=[prompt]"])
    assert len(loads) == 4
    assert "prompt" in run.scores(run.evaluation().release).rows[0].slices
    run.release_line.save(Registry(current=current.id, releases=releases))

    (best.model / "adapter_model.safetensors").unlink()
    for safeguards, best_id in ((True, best.id), (False, None)):
        sft_flow(recipe, [*wider, "gate.tolerance=0.1", f"gate.safeguards={safeguards}"])
        keys = run.evaluation()
        assert (keys.best_id, keys.best, keys.sets["general"].best) == (best_id, None, None)


def test_a_release_that_is_scored_again_shows_its_new_score_and_dates_its_verdict(sft_recipe, loads, tuneyard):
    recipe = sft_recipe(*QUICK, "evaluate.metrics=[macro_f1]", "gate.metric=macro_f1", "data.test_fraction=0.05")
    assert (first := sft_flow(recipe)).released and not first.rescored
    assert Run(first.run_dir).evaluation().comparable_key
    again = sft_flow(recipe, ["evaluate.metrics=[exact_match]", "gate.metric=exact_match"])
    assert again.gate == first.gate and "When it was released, the gate said" in reason(again)
    headings, row = (line.split() for line in tuneyard("runs").out.splitlines())
    assert headings[-5:] == ["Rows", "validation", "loss", "test", "exact_match"]
    assert row[-1] == f"{again.metrics.after['exact_match']:.1%}"


def test_runs_on_the_same_test_file_compare_though_a_training_class_vanished(sft_recipe, tuneyard, tmp_path):
    def differ(rows, test_rows):
        test = write_rows(tmp_path / "test.jsonl", colour_rows(test_rows, 900))
        one = prepare(sft_recipe(f"data.test={test}", rows=rows))
        plan = plan_scoring(one.recipe, one.run, one.start, one.data, {}).test
        Evaluation(scoring_key=plan.scores_key, comparable_key=plan.comparable_key).save_in(one.run.folder)
        return "scoring differ" in tuneyard("runs").out

    fewer = [row for row in colour_rows(60) if "snow" not in row["prompt"]]
    assert [differ(colour_rows(60), 3), differ(fewer, 3), differ(fewer, 4)] == [False, False, True]


def test_applying_metrics_imports_no_heavy_library():
    code = "import sys, tuneyard.worker.__main__, tuneyard.worker.metrics; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "tuneyard.evaluation.grading" in loaded
    assert not {"torch", "transformers", "datasets", "prefect", "pandas", "sympy"} & set(loaded)
