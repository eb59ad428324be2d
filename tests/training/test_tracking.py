from tuneyard.training.tracking import write_metrics


def test_the_columns_keep_their_order_after_a_resume(tmp_path):
    write_metrics(tmp_path / "straight.csv", [{"step": 1, "rewards": 2, "loss": 3, "entropy": 4}])
    write_metrics(tmp_path / "resumed.csv", [{"entropy": 4, "loss": 3, "rewards": 2, "step": 1}])
    expected = "step,epoch,loss,grad_norm,learning_rate,eval_loss,entropy,rewards\n1,,3,,,,4,2\n"
    assert (tmp_path / "straight.csv").read_text() == (tmp_path / "resumed.csv").read_text() == expected
