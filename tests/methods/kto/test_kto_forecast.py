from types import SimpleNamespace

import pytest

from tuneyard.methods.chat import reference
from tuneyard.worker import trial


def test_check_times_the_reference_pass_of_every_epoch(kto_recipe, tuneyard, monkeypatch):
    scored, score = [], reference.pair_likelihoods

    def counting(model, sharing, records, *more):
        scored.extend(records)
        return score(model, sharing, records, *more)

    # Clocks by which the reference takes a second for each row, and a step takes none.
    monkeypatch.setattr(reference, "pair_likelihoods", counting)
    monkeypatch.setattr(reference, "time", SimpleNamespace(monotonic=lambda: len(scored)))
    monkeypatch.setattr(trial, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(trial, "_MOST_STEPS", 2)
    kto_recipe(rows=[{"prompt": f"{number} z", "completion": "z", "label": number % 2} for number in range(700, 740)])
    settings = ("train.num_train_epochs=3", "compute.share_prefixes=false")
    checked = tuneyard("check", "votes.yaml", *settings, "--time", "--json").json
    assert (len(scored), checked["train_seconds"]) == (2 * 4, pytest.approx(3 * 40, rel=0.02))
