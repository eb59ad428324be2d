"""A reward model's run, named as a metric or as a GRPO reward."""

import shutil
import weakref

import pytest

from support.killer import without_prefects_engine
from support.steps import prepare, relative_error
from support.tiny import colour_rows
from tuneyard.deployments.paths import Volume, with_job_paths
from tuneyard.errors import Interrupted, UserError
from tuneyard.evaluation.metrics import load_metrics
from tuneyard.flows.trials import TrialMaker
from tuneyard.methods.distill.filtering import filter_of, passes_filter
from tuneyard.methods.reward import scorer
from tuneyard.models.sources import fill_defaults, resolve_start
from tuneyard.store.identity import gate_identity, metrics_key
from tuneyard.store.records import RowScore
from tuneyard.store.registry import Registry
from tuneyard.store.reward_models import with_pinned_reward_models
from tuneyard.worker.export import export

NAMED = "reward-model:quality"
GRPO = "method=grpo grpo.num_generations=3 grpo.max_new_tokens=5 train.batch_size=2 train.max_steps=3"


@pytest.fixture
def release(reward_recipe):
    """release(*overrides) trains a reward model, and makes it the current release of `quality`."""
    scorer.scorer_of.cache_clear()

    def train(*overrides):
        prepared = prepare(reward_recipe("train.max_steps=2", *overrides))
        prepared.train()
        Registry(current=prepared.run.id).save_in(prepared.run.release_line.folder)
        return prepared

    return train


def pinned(recipe):
    return fill_defaults(recipe, resolve_start(recipe))


def test_as_a_metric_it_scores_all_answers_together_as_stock_transformers_does(
    release, sft_recipe, stock_scores, tmp_path, monkeypatch
):
    model = release("data.system_prompt=Be right.")
    export(model.recipe, model.start.base, model.run.model, tmp_path / "merged")
    passes, real = [], scorer.row_scores
    monkeypatch.setattr(scorer, "row_scores", lambda *given: passes.append(len(given[2])) or real(*given))
    settings = [f"evaluate.metrics={NAMED}", "evaluate.max_new_tokens=4", "train.max_steps=1", "gate.metric=quality"]
    policy = prepare(sft_recipe(*settings, rows=colour_rows(30)))
    policy.train()
    _, after = policy.evaluate()
    expected = stock_scores(tmp_path / "merged", [(row.prompt, row.answer) for row in after.rows], "You name colours.")
    assert [row.values["quality"] for row in after.rows] == pytest.approx(expected, abs=1e-4)
    assert passes == [len(after.rows)] * 2 and len(set(expected)) > 1

    # No training row could hold these answers. A dialogue without a system turn gets the reward model's own.
    (metric,) = load_metrics(policy.recipe.evaluate.metrics)
    texts, row = ["", "Blue<|im_end|>, yes", ""], {"prompt": [{"role": "user", "content": "Sky?"}]}
    found = metric.scores([(RowScore(index=0, values={}, answer=text), row) for text in texts])
    expected = stock_scores(tmp_path / "merged", [("Sky?", text) for text in texts], "Be right.")
    assert found == pytest.approx(expected, abs=1e-4) and found[0] == found[2]

    floor = f"distill.filter_floor={sum(expected[:2]) / 2:.6f}"
    student = sft_recipe("method=distill", f"distill.teacher={tmp_path}/teacher", f"distill.filter={NAMED}", floor)
    answers = [({"role": "assistant", "content": text}, row) for text in texts[:2]]
    passed = passes_filter(with_pinned_reward_models(student), answers)
    assert passed == [expected[0] > expected[1], expected[1] > expected[0]]


def test_a_filter_leaves_the_device_to_the_student(release, sft_recipe, tmp_path):
    release()
    student = sft_recipe("method=distill", f"distill.teacher={tmp_path}/teacher", f"distill.filter={NAMED}")
    student = with_pinned_reward_models(student)
    model = weakref.ref(filter_of(student).function()._model)
    assert model() is not None
    passes_filter(student, [({"role": "assistant", "content": "red"}, {"prompt": [{"role": "user", "content": "Hi"}]})])
    assert model() is None


def test_a_name_is_resolved_once_and_the_weights_count_wherever_they_lie(release, sft_recipe, tmp_path):
    def keys(reference):
        grpo = prepare(sft_recipe(*GRPO.split(), f"grpo.rewards={reference}", rows=colour_rows(8)))
        sft = pinned(sft_recipe(f"evaluate.metrics={reference}", "gate.metric=quality", rows=colour_rows(8)))
        return grpo.run.id, metrics_key(sft, grpo.data, {}, sft.evaluate.metrics, []), str(gate_identity(sft))

    first = release()
    old, started = keys(NAMED), pinned(sft_recipe(f"evaluate.metrics={NAMED}"))
    release("seed=1")
    assert all(before != after for before, after in zip(old, keys(NAMED), strict=True))
    assert pinned(started).evaluate.metrics == started.evaluate.metrics
    copy = shutil.copytree(first.run.folder, tmp_path / "else where" / "quality" / first.run.id)
    assert keys(f"reward-model:{copy}") == old

    shutil.rmtree(first.run.folder)
    (metric,) = load_metrics(started.evaluate.metrics)
    with pytest.raises(UserError, match="is gone or has changed"):
        metric.function()


def test_grpo_trains_on_it_as_on_a_function_of_the_same_scores_and_resumes_bit_for_bit(
    release, sft_recipe, tuneyard, tmp_path
):
    model = release()
    export(model.recipe, model.start.base, model.run.model, tmp_path / "merged")
    (tmp_path / "own.py").write_text(f"""
from transformers import AutoModelForSequenceClassification, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("{tmp_path}/merged")
model = AutoModelForSequenceClassification.from_pretrained("{tmp_path}/merged")
def quality(prediction, reference, row):
    turns = [*row["messages"][:-1], dict(role="assistant", content=prediction)]
    return model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()
""")

    def run(reward, fresh=False):
        settings = (*GRPO.split(), f"grpo.rewards={reward}", "lora.dropout=0.1", "data.test_fraction=0")
        return prepare(sft_recipe(*settings, "train.optim=sgd", rows=colour_rows(6)), fresh)

    own, whole, stopped = run(f"{tmp_path}/own.py:quality"), run(NAMED), run(NAMED, fresh=True)
    own.train(), whole.train()
    learned = [{name: one for name, one in run.weights().items() if "lora_B" in name} for run in (whole, own)]
    assert relative_error(*learned) < 1e-3
    with pytest.raises(Interrupted):
        stopped.train(stop_after=1)
    scorer.scorer_of.cache_clear()
    stopped.train()
    assert relative_error(stopped.weights(), whole.weights()) == 0

    checked = [
        tuneyard("check", "colours.yaml", *GRPO.split(), f"grpo.rewards=[{one}]") for one in (NAMED, f"{NAMED},chrf")
    ]
    assert checked[0].code == 0 and "without quality" in checked[1].out


def test_a_release_between_two_trials_of_a_sweep_does_not_change_their_reward_model(release, sft_recipe, monkeypatch):
    without_prefects_engine(monkeypatch.setattr)
    first, maker = release(), TrialMaker(sft_recipe(f"evaluate.metrics={NAMED}", "sweep.metric=quality"))
    release("seed=1")
    assert first.run.id in pinned(maker.recipe).evaluate.metrics[0]


def test_what_is_no_reward_model_is_refused_before_training_and_one_is_no_policy(release, sft_recipe, reward_recipe):
    model, policy = release(), prepare(sft_recipe(rows=colour_rows(8)))
    for recipe, message in [
        (lambda: sft_recipe("evaluate.metrics=reward-model:qualty"), "evaluate.metrics: qualty is not a run"),
        (lambda: sft_recipe(f"evaluate.metrics=reward-model:{policy.run.id}"), "is a run of sft, which gives no score"),
        (lambda: sft_recipe("evaluate.metrics=reward-model:"), "names no run"),
        (lambda: sft_recipe("evaluate.metrics=reward-model:https://host/model"), "not of a place in object storage"),
        (lambda: reward_recipe(f"evaluate.metrics={NAMED}"), "reward gives none"),
    ]:
        with pytest.raises(UserError, match=message):
            pinned(recipe())
    with pytest.raises(UserError, match="writes no text"):
        prepare(sft_recipe(f"model.adapter={model.run.folder}", rows=colour_rows(8))).trainer()


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ("quality", "quality"),
        ("quality:taste", "quality:taste"),
        ("FOLDER/runs/quality/", "/mnt/runs/quality:quality"),
        ("FOLDER/runs/quality/0123456789-2", "/mnt/runs/quality/0123456789-2:quality"),
        ("s3://bucket/runs/quality", "s3://bucket/runs/quality:quality"),
    ],
)
def test_it_is_scored_under_its_recipes_name_and_its_folder_follows_a_volume(given, seen, sft_recipe, tmp_path):
    recipe = sft_recipe("model.name=a/b", f"evaluate.metrics=reward-model:{given.replace('FOLDER', str(tmp_path))}")
    assert with_job_paths(recipe, [Volume(str(tmp_path), "/mnt")]).evaluate.metrics == [f"reward-model:{seen}"]
