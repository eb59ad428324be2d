from types import SimpleNamespace

from tuneyard.recipes import load_recipe
from tuneyard.store.runs import Run
from tuneyard.training.tracking import Tracking, write_metrics


def test_the_log_gives_a_validation_by_its_reward_if_it_has_one(tmp_path, caplog):
    (tmp_path / "recipe.yaml").write_text("model: {name: owner/model}\ndata: {train: rows.jsonl}")
    tracking = Tracking(load_recipe(tmp_path / "recipe.yaml"), Run(tmp_path))
    with caplog.at_level("INFO", "tuneyard.training.tracking"):
        for logs in ({"eval_loss": 2}, {"eval_loss": -3, "eval_reward": 3}):
            tracking.on_log(None, SimpleNamespace(global_step=5, log_history=[]), None, logs)
    assert caplog.messages == ["Step 5: validation loss 2.0000", "Step 5: validation reward 3.0000"]


def test_the_columns_keep_their_order_after_a_resume(tmp_path):
    write_metrics(tmp_path / "straight.csv", [{"step": 1, "rewards": 2, "loss": 3, "entropy": 4}])
    write_metrics(tmp_path / "resumed.csv", [{"entropy": 4, "loss": 3, "rewards": 2, "step": 1}])
    expected = "step,epoch,loss,grad_norm,learning_rate,eval_loss,entropy,rewards\n1,,3,,,,4,2\n"
    assert (tmp_path / "straight.csv").read_text() == (tmp_path / "resumed.csv").read_text() == expected
