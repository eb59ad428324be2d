import pytest

from tuneyard.evaluation.gate import judge
from tuneyard.evaluation.rivals import Rival
from tuneyard.recipes.dpo import DPOGateSettings
from tuneyard.reports.wording import check_figures, gate_facts
from tuneyard.store.records import RowScore, Scores


def rated(up, down):
    """Each row with the rarer vote holds the values of its match."""
    match = {"rejected_log_probability": -9, "preference_accuracy": 1, "reward_accuracy": 1}
    values = [{"chosen_log_probability": -3}] * up + [match] * down
    rows = [RowScore(index=index, values=own | {"loss": 0.5}) for index, own in enumerate(values)]
    return Scores(metrics={"preference_accuracy": 1, "reward_accuracy": 1, "loss": 0.5}, rows=rows)


@pytest.mark.parametrize(("metric", "counted"), [("preference_accuracy", "12 matched pairs"), ("loss", "42 rows")])
def test_the_verdict_and_the_report_say_what_was_counted(metric, counted):
    scores = rated(30, 12)
    verdict, rival = judge(DPOGateSettings(metric=metric), scores, scores), Rival("abc", scores)
    other = rival.check("other metric", "all", rival.paired(metric, scores), 0.95, passed=True)
    shown = gate_facts(verdict, scores)["Gate metric"], check_figures(verdict.checks[0], scores)
    assert all(f"on {counted}" in text for text in (verdict.reason, other.reason, *shown))


@pytest.mark.parametrize(("metric", "up"), [("preference_accuracy", 5), ("reward_accuracy", 30)])
def test_too_few_matches_are_put_down_to_the_rarer_vote(metric, up):
    verdict = judge(DPOGateSettings(metric=metric), rated(up, 3), rated(up, 3))
    assert "10 distinct matched pairs, not 3" in verdict.reason and "10 with a thumbs down" in verdict.reason
