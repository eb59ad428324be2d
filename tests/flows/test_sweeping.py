"""Which trials a sweep tries, prunes and picks, on made-up learning curves."""

import math
import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from support.pages import Page
from tuneyard.errors import TuneyardError, UserError
from tuneyard.evaluation.ranking import ranking_metric
from tuneyard.flows import sweeping
from tuneyard.recipes import SFTRecipe
from tuneyard.recipes.loading import build_recipe
from tuneyard.recipes.search_space import is_valid, own_choice, search_space, with_choice
from tuneyard.reports.sweep import findings, render_sweep, sweep_markdown
from tuneyard.store.records import RowScore
from tuneyard.store.trials import Divergence, TrialScores
from tuneyard.tasks.run_trial import Stage
from tuneyard.worker.jobs import Failure

STEPS = 100
REQUIRED = {"model": {"name": "owner/model"}, "data": {"train": "rows.csv"}, "train": {"learning_rate": 2e-4}}


class Maker:
    """Trials without a model or rows."""

    def __init__(self, *overrides):
        self.recipe = build_recipe(SFTRecipe, REQUIRED, overrides)
        self.space, self.metric, self.loss_compares = search_space(self.recipe), ranking_metric(self.recipe), True
        self.choices, self.opened = [], 0

    def own_choice(self):
        return own_choice(self.recipe, self.space)

    def add(self, choice):
        self.choices += [choice] * is_valid(self.recipe, choice)
        return is_valid(self.recipe, choice)

    def open_added(self):
        new, self.opened = list(enumerate(self.choices, 1))[self.opened :], len(self.choices)
        return [
            sweeping.Entry(number, one, with_choice(self.recipe, one), ..., ..., SimpleNamespace(id=f"run{number}"))
            for number, one in new
        ]


@pytest.fixture
def sweep(monkeypatch):
    """sweep(curve, *overrides). `curve(recipe, share)` gives the loss, the metrics, an error, or None to diverge."""

    def run(curve, *overrides):
        def run_trial(recipe, run, start, data, metric, share, stop):
            if (found := curve(recipe, share)) is None:
                return Stage(divergence=Divergence(step=int(share * STEPS) - 1))
            if isinstance(found, TuneyardError):
                return Stage(failure=Failure(kind=type(found).__name__, message=f"{found} See {run.id}/train.log."))
            metrics = found if isinstance(found, dict) else {"loss": found}
            # Each row is off by 0.1, half of them upwards. Which half differs from trial to trial.
            offsets = random.Random(run.id).sample([0.1, -0.1] * 20, 40)
            rows = [
                RowScore(index=index, values={name: value + offset for name, value in metrics.items()})
                for index, offset in enumerate(offsets)
            ]
            scores = {"metrics": metrics, "lower_is_better": ["loss"], "rows": rows}
            return Stage(scores=TrialScores(**scores, step=int(share * STEPS), total_steps=STEPS))

        monkeypatch.setattr(sweeping, "run_trial", run_trial)
        return sweeping.Sweep(Maker(*overrides)).run()[1]

    return run


def best_at(rate):
    return lambda recipe, share: abs(math.log(recipe.learning_rate / rate)) + 1 / share


def rates(search, status=None):
    return [trial.settings["train.learning_rate"] for trial in search.trials if status in (None, trial.status)]


@pytest.mark.parametrize("space", ["{}", "{train.learning_rate: {low: 1e-3, high: 1e-2}}"])
@pytest.mark.parametrize("curve", [best_at(1e-3), best_at(1e-9), best_at(1), lambda recipe, share: 1.0])
def test_eight_trials_take_under_half_of_their_steps_whatever_their_scores(sweep, space, curve):
    search = sweep(curve, f"sweep.space={space}")
    assert sorted(trial.steps for trial in search.trials) == [25] * 5 + [50] + [100] * 2
    assert (search.steps, search.unpruned_steps) == (375, 800)


def test_the_first_round_leaves_no_gap_in_the_range_and_the_nearest_value_wins(sweep):
    search = sweep(best_at(1e-3))
    tried = sorted([4e-5, *rates(search), 4e-3])
    assert max(high / low for low, high in pairwise(tried)) < 2.7
    assert rates(search, "won") == [min(rates(search), key=lambda rate: abs(math.log(rate / 1e-3)))]
    assert rates(sweep(best_at(1e-3))) == rates(search) != rates(sweep(best_at(1e-3), "seed=1"))


def test_the_recipes_own_settings_are_never_pruned_so_the_winner_is_no_worse(sweep):
    search = sweep(lambda recipe, share: (0.5 if share == 1 else 9) if recipe.learning_rate == 2e-4 else 1.0)
    assert (search.winner, search.baseline, rates(search, "won")) == (1, 1, [2e-4])
    assert "These are the recipe's own settings" in findings(search)[0]


def test_later_rounds_close_in_on_the_best_value(sweep):
    search = sweep(best_at(1e-3), "sweep.trials=24")
    distances = [abs(math.log(rate / 1e-3)) for rate in rates(search)]
    assert len(set(rates(search))) == 24
    assert sum(distances[16:]) < sum(distances[:8]) * 0.75
    assert search.steps < search.unpruned_steps / 2


def test_a_list_is_a_set_of_choices_and_none_is_tried_twice(sweep):
    space = "sweep.space={lora.r: [4, 8, 8, 32], seed: {low: 1, high: 2}, lora.target_modules: [[a], [a, b]]}"
    search = sweep(lambda recipe, share: recipe.lora.r, space, "sweep.trials=50")
    tried = sorted(tuple(trial.settings.values()) for trial in search.trials)
    assert tried == [(r, seed, names) for r in (4, 8, 32) for seed in (1, 2) for names in (["a"], ["a", "b"])]
    assert search.baseline is None


def test_two_choices_both_finish_and_values_that_cannot_be_combined_are_left_out(sweep):
    space = "sweep.space={lora.enabled: [true, false], model.quantization: [4bit], seed: [1, 2]}"
    search = sweep(best_at(1e-3), space)
    assert [(trial.settings["lora.enabled"], trial.steps) for trial in search.trials] == [(True, 100)] * 2


def test_a_pruned_trial_takes_the_place_of_a_leader_that_diverges_later(sweep):
    def curve(recipe, share):
        return None if recipe.learning_rate > 1e-3 and share == 1 else best_at(1)(recipe, share)

    search = sweep(curve)
    assert sorted(rates(search, "diverged")) == sorted(rate for rate in rates(search) if rate > 1e-3) != []
    assert rates(search, "won") == [max(rate for rate in rates(search) if rate <= 1e-3)]


def test_a_sweep_fails_only_if_every_trial_diverges(sweep):
    with pytest.raises(TuneyardError, match="All 8 trials diverged"):
        sweep(lambda recipe, share: None)


@pytest.mark.parametrize("small", [2, 4, 8, 16, 32])
def test_the_one_choice_that_fits_wins_however_many_fail_before_it(sweep, small):
    def curve(recipe, share):
        return 1.0 if recipe.lora.r == small else TuneyardError("It does not fit in memory.")

    search = sweep(curve, space := "sweep.space.lora.r=[2, 4, 8, 16, 32]")
    failed = [trial for trial in search.trials if trial.status == "failed"]
    assert (search.trials[search.winner - 1].settings, len(failed)) == ({"lora.r": small}, 4)
    numbers = ", ".join(str(trial.number) for trial in failed)
    said = f"Trials {numbers} failed. It does not fit in memory."
    assert said in Page(render_sweep(search, Maker(space).space, "")).words("warnings")


@pytest.mark.parametrize("small", [(2, 4), (2, 8), (16, 4), (16, 8)])
def test_the_one_combination_that_fits_wins_although_each_of_its_values_failed_in_another(sweep, small):
    def curve(recipe, share):
        return 1.0 if (recipe.lora.r, recipe.train.batch_size) == small else TuneyardError("It does not fit in memory.")

    search = sweep(curve, "sweep.space={lora.r: [2, 16], train.batch_size: [4, 8]}")
    assert search.trials[search.winner - 1].settings == {"lora.r": small[0], "train.batch_size": small[1]}


def test_a_leader_that_fails_late_is_replaced_and_the_report_says_that_the_recipes_own_failed(sweep):
    def curve(recipe, share):
        is_late = share == 1 and recipe.seed in (Maker().recipe.seed, 101)
        return TuneyardError("It does not fit in memory.") if is_late else recipe.seed

    search = sweep(curve, f"sweep.space.seed=[{Maker().recipe.seed}, 101, 102, 103, 104]")
    outcomes = {trial.settings["seed"]: (trial.status, trial.steps, trial.score) for trial in search.trials}
    assert (outcomes[101], outcomes[102]) == (("failed", 50, None), ("won", 100, 102))
    assert "in trial 1, failed" in findings(search)[0]


@pytest.mark.parametrize(
    ("overrides", "error", "trials"),
    [((), UserError, 3), (("sweep.space.lora.r={low: 1, high: 999}",), TuneyardError, 8)],
)
def test_an_error_that_every_trial_meets_stops_the_sweep_within_its_first_round(sweep, overrides, error, trials):
    started = []
    with pytest.raises(TuneyardError, match=r"Trial 1: No such layer\. See run1/") as raised:
        sweep(lambda recipe, share: started.append(share) or error("No such layer."), "sweep.trials=100", *overrides)
    assert (raised.type, len(started)) == (error, trials)


def test_a_metric_ranks_by_its_own_direction_and_the_loss_breaks_ties(sweep):
    def curve(recipe, share):
        return {"loss": -recipe.seed, "exact_match": {5: 0.9, 6: 0.6}.get(recipe.seed, 0.5) if share == 1 else 0}

    search = sweep(curve, "sweep.metric=exact_match", "sweep.space.seed=[1, 2, 3, 4, 5, 6]")
    outcomes = {trial.settings["seed"]: trial.status for trial in search.trials if trial.status != "pruned"}
    assert outcomes == {5: "won", 6: "lost"}


def test_without_pruning_a_late_starter_wins(sweep):
    def curve(recipe, share):
        return -recipe.seed if share == 1 else recipe.seed

    searches = [sweep(curve, "sweep.space.seed=[1, 2, 3, 4]", f"sweep.prune={prune}") for prune in (True, False)]
    assert [search.trials[search.winner - 1].settings["seed"] for search in searches] == [2, 4]
    assert searches[1].steps == searches[1].unpruned_steps == 400


@pytest.mark.parametrize(("lead", "within_noise"), [(0.001, True), (0.5, False)])
def test_the_report_says_when_the_best_are_within_noise(sweep, lead, within_noise):
    search = sweep(lambda recipe, share: 1 + lead * recipe.seed, "sweep.space.seed=[1, 2]")
    assert [trial.within_noise for trial in search.trials if trial.status == "lost"] == [within_noise]
    text = " ".join(findings(search))
    assert ("within noise of each other" in text, "significantly better" in text) == (within_noise, not within_noise)


def test_the_report_plots_each_setting_and_keeps_a_choice_as_text(sweep):
    prompt = "</svg><script>$x$ | *b*"
    space = (
        f"sweep.space={{train.learning_rate: {{low: 1e-5, high: 1, log: true}}, data.system_prompt: [a, '{prompt}']}}"
    )
    search = sweep(lambda recipe, share: None if recipe.learning_rate > 0.1 else best_at(1e-9)(recipe, share), space)
    page = Page(render_sweep(search, Maker(space).space, "name: <b>"))
    marks = [attributes.get("id", "").partition("-")[0] for tag, attributes in page.elements if tag == "g"]
    # Two settings, each for a wide and a narrow page.
    assert [marks.count(kind) for kind in ("stage", "won", "diverged")] == [12, 4, 4]
    assert not {"script", "b"} & page.tags and prompt in page.words("trials")
    assert "lowest train.learning_rate that was tried" in page.words("warnings")
    assert "<script>" not in sweep_markdown(search, Maker(space).space).replace("\\<", "")
