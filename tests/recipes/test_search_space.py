"""What a sweep's settings may say, and what they are refused for."""

import pytest
import yaml

from tuneyard.errors import UserError
from tuneyard.evaluation.ranking import ranking_metric, require_one_scale
from tuneyard.recipes import load_recipe
from tuneyard.recipes.search_space import Range, search_space, with_choice


@pytest.fixture
def recipe(tmp_path):
    def make(text="", *overrides):
        (tmp_path / "recipe.yaml").write_text(f"model: owner/model\ndata: {{train: rows.csv}}\n{text}")
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return make


def checked(recipe):
    require_one_scale(recipe, space := search_space(recipe), ranking_metric(recipe))
    return space


def test_without_a_section_the_learning_rate_is_searched_around_the_recipes_own(recipe):
    assert search_space(recipe()) == {"train.learning_rate": Range(4e-5, 4e-3, log=True, whole=False)}
    assert search_space(recipe("train: {learning_rate: 1e-3}"))["train.learning_rate"].high == 0.02


def test_the_keys_own_type_says_whether_a_range_has_fractions(recipe):
    space = search_space(recipe("sweep: {space: {train.weight_decay: {low: 0, high: 1}, lora.r: {low: 4, high: 8}}}"))
    assert [one.whole for one in space.values()] == [False, True]


def test_overrides_change_replace_and_remove_the_files_keys(recipe):
    text = "sweep: {space: {train.learning_rate: {low: 1e-5, high: 3e-3, log: true}, lora.r: [8, 32], seed: [1, 2]}}"
    changes = ("train.learning_rate.high=1e-2", "lora.r={low: 2, high: 4}", "seed=null", "lora.alpha=[8, 8, 16]")
    assert recipe(text, *(f"sweep.space.{change}" for change in changes)).sweep.space == {
        "train.learning_rate": {"low": 1e-5, "high": 1e-2, "log": True},
        "lora.r": {"low": 2, "high": 4, "log": False},
        "lora.alpha": [8, 16],
    }


def test_a_choice_that_names_a_file_starts_from_the_recipes_folder(recipe, tmp_path):
    space = recipe("sweep: {space: {data.train: [a.csv, [a.csv, b.csv]]}}").sweep.space
    assert space == {"data.train": [f"{tmp_path}/a.csv", [f"{tmp_path}/a.csv", f"{tmp_path}/b.csv"]]}


def test_a_choice_may_set_several_keys_of_a_section_and_keeps_the_others(recipe):
    tied = recipe("lora: {dropout: 0.1}\nsweep: {space: {lora: [{r: 8, alpha: 16}, {r: 32, alpha: 64}]}}")
    trial = with_choice(tied, {"lora": checked(tied)["lora"][1]})
    assert (trial.lora.r, trial.lora.alpha, trial.lora.dropout, trial.sweep.space) == (32, 64, 0.1, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sweep: {space: {train.lr: [1, 2]}}", "Here that is train.learning_rate"),
        ("sweep: {space: {lora.r: [8, 0]}}", "lora.r should be greater"),
        ("sweep: {space: {lora.r: 8}}", "lora.r needs a list of choices"),
        ("sweep: {space: {lora.r: {min: 1, max: 8}}}", "lora.r needs a list of choices"),
        ("sweep: {space: {lora.r: {values: [4, 8]}}}", "lora.r needs a list of choices"),
        ("sweep: {train.learning_rate: [1e-4, 1e-3]}", "write sweep.space.train.learning_rate"),
        ("train: {learning_rate: [1e-4, 1e-3]}", "put them in sweep.space.train.learning_rate"),
        ("sweep: {space: {lora.r: [8, 8]}}", "only one setting"),
        ("sweep: {space: {lora.r: {low: 8, high: 4}}}", "Make low less than high"),
        ("sweep: {space: {train.weight_decay: {low: 0, high: 1, log: true}}}", "cannot reach 0"),
        ("sweep: {space: {train.lr_scheduler_type: {low: 1, high: 2}}}", "is no number"),
        ("sweep: {space: {data.train: [a.csv, 'https://example.org/b.csv?key=abc']}}", "may hold a secret"),
        ("sweep: {space: {compute.processes: [1, 2]}}", "does not change the weights"),
        ("sweep: {space: {data.validation_fraction: [0.1, 0.2]}}", "decides which rows are held out"),
        ("sweep: {space: {data: [{test_fraction: 0.1}, {test_fraction: 0.2}]}}", "data.test_fraction decides"),
        ("sweep: {space: {data.max_length: [64, 128]}}", "Set sweep.metric to exact_match"),
        ("sweep: {metric: chrf}", "Add it to evaluate.metrics"),
        ("method: dpo\nsweep: {metric: loss, space: {dpo.beta: [0.1, 0.5]}}", "dpo.beta changes how loss is"),
        ("method: dpo\nsweep: {metric: loss, space: {model.name: [a/b, a/c]}}", "model.name changes how loss is"),
        ("method: grpo\nsweep: {space: {grpo.rewards: [exact_match, chrf]}}", "changes how reward is"),
        ("method: mlm\nsweep: {space: {masking.probability: [0.15, 0.3]}}", "changes how loss is"),
    ],
)
def test_a_sweep_that_would_mislead_or_fail_is_refused_at_once(recipe, text, message):
    with pytest.raises(UserError, match=message):
        checked(recipe(text))


@pytest.mark.parametrize(
    "text",
    [
        "method: dpo\nsweep: {space: {dpo.beta: [0.1, 0.5]}}",
        "method: dpo\nsweep: {space: {dpo.loss_type: [sigmoid, exo_pair], dpo.label_smoothing: [0, 0.1]}}",
        "sweep: {metric: exact_match, space: {data.max_length: [64, 128]}}",
    ],
)
def test_a_key_that_leaves_the_metric_alone_may_be_searched(recipe, text):
    assert checked(recipe(text)).keys() == yaml.safe_load(text)["sweep"]["space"].keys()


def test_a_prompt_with_a_link_and_a_question_is_no_secret(recipe):
    prompts = ["Be brief.", "See https://example.org/help. Is it there?"]
    assert checked(recipe(f"sweep: {{space: {{data.system_prompt: {prompts}}}}}")) == {"data.system_prompt": prompts}


@pytest.mark.parametrize("command", ["check", "sweep"])
def test_a_command_names_a_mistake_in_the_space_before_it_fetches_anything(recipe, tuneyard, command):
    recipe("sweep: {space: {lora.rank: [8, 32]}}")
    outcome = tuneyard(command, "recipe.yaml")
    assert (outcome.code, outcome.err) == (2, "Error: sweep.space: lora.rank is not a setting. Here that is lora.r.\n")
