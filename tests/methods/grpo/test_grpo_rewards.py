import sys
import time

import pytest

from tuneyard.data.columns import Columns
from tuneyard.errors import UserError
from tuneyard.evaluation.grading import apply_metrics
from tuneyard.evaluation.metrics import check_metric_names
from tuneyard.evaluation.reward_warnings import of_scores, of_training
from tuneyard.evaluation.rewards import Rewards
from tuneyard.methods import row_format
from tuneyard.recipes.user_code import deep_code_identity
from tuneyard.store.records import RowScore, Scores
from tuneyard.store.samples import SampleRow

SUM = {"question": "2 + 2?", "answer": "4", "Level": 3}


def content_of(recipe, row):
    return row_format("grpo").read(Columns(row, recipe.data.columns), recipe.data)[0].content


def rewarded(recipe, *answers, row=SUM, reference="4"):
    scores = [RowScore(index=0, values={}, answer=one, reference=reference, answer_ids=[7, 8]) for one in answers]
    Rewards(recipe).add_to([(score, content_of(recipe, row)) for score in scores])
    return [score.values for score in scores]


def test_rewards_of_every_kind_add_up_by_their_weights(grpo_recipe):
    code = """
def level(prediction, reference, row):
    return row["Level"] if prediction else None

async def reward(completions, answer, completion_ids, log_metric, **kwargs):
    return [len(one) + int(right) + len(ids) for one, right, ids in zip(completions, answer, completion_ids)]
"""
    recipe = grpo_recipe(
        "grpo.rewards=[exact_match,own:level,own:reward]", "grpo.reward_weights=[10,-1,0.5]", code=code
    )
    check_metric_names(recipe)
    assert rewarded(recipe, "4", "") == [
        {"exact_match": 1, "level": 3, "own_reward": 7, "reward": 10 - 3 + 3.5},
        {"exact_match": 0, "own_reward": 6, "reward": 3},
    ]


def test_trls_own_rewards_work_on_a_file_of_plain_texts(grpo_recipe):
    recipe = grpo_recipe("grpo.rewards=[trl.rewards:think_format_reward,trl.rewards:accuracy_reward]")
    values = rewarded(recipe, "<think>Add.</think>\\boxed{4}", "\\boxed{5}", reference="$4$")
    assert [(one["think_format_reward"], one["accuracy_reward"]) for one in values] == [(1, 1), (0, 0)]


def test_a_function_of_trl_gets_texts_or_turns_as_the_file_has_them(grpo_recipe):
    code = "def size(prompts, completions):\n    return [len(a) * 100 + len(b) for a, b in zip(prompts, completions)]"
    recipe = grpo_recipe("grpo.rewards=own:size", code=code)
    rows = [{"prompt": "2 + 2?"}, {"prompt": [{"role": "user", "content": "2 + 2?"}]}]
    assert [rewarded(recipe, "Four", row=row, reference=None)[0]["size"] for row in rows] == [604, 201]


def test_a_function_that_reads_turns_gets_them_also_when_the_first_answer_is_empty(grpo_recipe):
    values = rewarded(grpo_recipe("grpo.rewards=trl.rewards:think_format_reward"), "", "<think>Add.</think>4")
    assert [one["reward"] for one in values] == [0, 1]


def test_an_own_function_called_judge_is_not_taken_for_the_judge(grpo_recipe):
    recipe = grpo_recipe("grpo.rewards=own:judge", code="def judge(prediction, reference):\n    return 2")
    check_metric_names(recipe)
    assert rewarded(recipe, "4") == [{"own_judge": 2, "reward": 2}]


def test_a_row_without_a_reference_gets_no_value_from_a_reward_that_needs_one(grpo_recipe):
    recipe = grpo_recipe("grpo.rewards=[exact_match,valid_json]")
    assert rewarded(recipe, "", row={"prompt": "Hi"}, reference=None) == [{"valid_json": 0, "reward": 0}]


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("prediction, reference", "return 1 / 0", r"'five' .ZeroDivisionError: .*, in line \d+ of own.py"),
        ("prediction, reference", "return float('nan')", "it returned nan"),
        ("prediction, reference", "return 'good'", "it returned 'good'"),
        ("prediction, reference", "raise SystemExit(0)", "SystemExit"),
        ("prediction, reference", "import time; time.sleep(60)", "no result in 0.2 seconds"),
        ("prediction, reference", "import re; re.match('(a+)+$', 'a' * 60 + 'b')", "no result in 0.2 seconds"),
        ("completions", "return [float('inf')]", "it returned inf"),
        # On turns, these two would raise nothing.
        ("completions", "return ['five' in one and None.group(1) for one in completions]", "'NoneType' object"),
        ("completions", "return [one == 'five' and one[9] == '.' for one in completions]", "IndexError"),
        ("completions", "import json; json.loads('')", r"JSONDecodeError.*in line \d+ of own.py"),
        ("completions", "return [1, 2]", "a value for each answer"),
        ("completions, truth", "return [one.strip() for one in truth]", 'no column "truth"'),
        ("text", "return 1", "must be a function of .prediction, reference."),
    ],
)
def test_a_broken_reward_is_named(signature, body, message, grpo_recipe):
    recipe = grpo_recipe("grpo.rewards=own:broken", "grpo.timeout=0.2", code=f"def broken({signature}):\n    {body}")
    began = time.monotonic()
    with pytest.raises(UserError, match=f"grpo.rewards: .*broken .*{message}"):
        rewarded(recipe, "five")
    assert time.monotonic() - began < 30


def test_a_reward_of_texts_that_fails_beside_tools_is_told_that_it_gets_turns(grpo_recipe):
    code = "def short(completions):\n    return [len(text.split()) < 3 for text in completions]"
    with pytest.raises(UserError, match="each completion is a list of turns"):
        rewarded(grpo_recipe("grpo.rewards=own:short", "grpo.tools=own:short", code=code), "five")


def test_trls_name_for_the_answers_length_leads_to_ours(grpo_recipe):
    with pytest.raises(UserError, match=r"Here that is grpo.max_new_tokens"):
        grpo_recipe("grpo.max_completion_length=20")


def test_held_out_rows_have_the_reward_first_and_a_loss_only_on_request(grpo_recipe):
    recipe = grpo_recipe("grpo.rewards=[exact_match,own:letters]", "grpo.reward_weights=[1,-17]")
    raw = Scores(metrics={"loss": 2}, rows=[RowScore(index=0, values={"loss": 2}, answer="4", reference="4")])
    plain, asked = (
        apply_metrics(recipe, raw, [SampleRow(content_of(recipe, SUM))], names)
        for names in (["reward"], ["reward", "loss"])
    )
    assert list(plain.metrics.items()) == [("reward", 0), ("exact_match", 1), ("letters", 1 / 17)]
    assert (plain.lower_is_better, asked.metrics["loss"]) == (["letters"], 2)


def test_a_run_is_named_by_the_code_of_its_rewards_wherever_that_lies(grpo_recipe, tmp_path, monkeypatch):
    def named(*overrides, code="import helper", helper="A = 1"):
        (tmp_path / "helper.py").write_text(helper)
        recipe = grpo_recipe(*overrides, code=code)
        return str((recipe.weights_identity(), recipe.scoring_identity()))

    first = named()
    assert str(tmp_path) not in first
    assert named("grpo.timeout=5", "grpo.reward_weights=1") == first
    others = [named(code="import helper\nB = 1"), named(helper="A = 2"), named("grpo.reward_weights=2")]
    assert len({first, *others}) == 4
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "elsewhere"), *sys.path])
    versions = set()
    for text in ("A = 1", "A = 2"):
        (tmp_path / "elsewhere" / "on_path.py").write_text(text)
        versions.add(named("grpo.rewards=on_path:score"))
    assert len(versions) == 2


def test_a_reward_in_a_package_is_named_by_the_modules_that_it_imports_from_there(tmp_path, monkeypatch):
    (tmp_path / "shop" / "parts").mkdir(parents=True)
    (tmp_path / "shop" / "scoring.py").write_text("from shop.parts.first import A")
    (tmp_path / "shop" / "parts" / "first.py").write_text("from .second import A")
    (tmp_path / "shop" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    versions = set()
    for text in ("A = 1", "A = 2"):
        (tmp_path / "shop" / "parts" / "second.py").write_text(text)
        versions.add(deep_code_identity("shop.scoring:score"))
    assert len(versions) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.rewards=exact_mach", "Did you mean exact_match"),
        ("grpo.rewards=[]", "grpo.rewards"),
        ("grpo.rewards=[a:score,b:score]", 'called "score"'),
        ("grpo.reward_weights=[1,2]", "one weight for each"),
        ("grpo.reward_weights=0", "nothing would be learned"),
        ("grpo.num_generations=1", "grpo.num_generations"),
    ],
)
def test_a_mistake_in_the_recipe_is_named(override, message, grpo_recipe):
    with pytest.raises(UserError, match=message):
        grpo_recipe(override)


def test_a_run_warns_only_when_most_groups_are_equal_or_most_answers_are_cut_off():
    assert of_training({"frac_reward_zero_std": [1, 0], "completions/clipped_ratio": [0.9, 0]}) == []
    equal, cut_off = of_training({"frac_reward_zero_std": [1, 0.5], "completions/clipped_ratio": [0.9, 0.3]})
    assert equal.startswith("In 75% of the groups") and cut_off.startswith("60% of the answers")


def test_a_set_that_falls_is_called_out_only_while_the_reward_rises_and_beyond_chance():
    def scores(**values):
        rows = [RowScore(index=n, values={name: own[n % len(own)] for name, own in values.items()}) for n in range(20)]
        return Scores(metrics=dict.fromkeys(values, 0), lower_is_better=["loss"], rows=rows)

    low, high, sets = scores(reward=[0]), scores(reward=[1]), {"general": (scores(loss=[2]), scores(loss=[3]))}
    (warning,) = of_scores((low, high), sets, 0.95)
    assert "The reward rose (0 to 1.00), but loss on the set general got worse (2.00 to 3.00)" in warning
    assert of_scores((high, low), sets, 0.95) == []
    assert of_scores((low, high), {"noisy": (scores(loss=[2]), scores(loss=[1, 3.1]))}, 0.95) == []
