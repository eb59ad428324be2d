"""What a run's folder holds when it is a trial of a sweep, and the validation rows that trials are scored on."""

import json
from pathlib import Path
from typing import Any

from ..errors import UserError
from .checkpoints import all_checkpoints, is_whole
from .files import file_hash, value_hash
from .prepared import PreparedData
from .records import Scores, StoredRecord
from .runs import Run
from .samples import SampleRow, sample_row
from .sweeps import TrialStatus


class TrialScores(Scores):
    """A model's results on the validation rows."""

    step: int
    total_steps: int


class Divergence(StoredRecord):
    """A run's loss, weights or validation scores became NaN or infinite."""

    file_name = "diverged.json"

    step: int = 0


class TrialOutcome(StoredRecord):
    """What became of a run in the last sweep that tried it."""

    file_name = "trial.json"

    sweep: str  # the name of its folder
    status: TrialStatus
    steps: int
    metric: str
    score: float | None


def refuse_losing_trial(run: Run) -> None:
    """Such a run is not damaged, and running its sweep again would not finish it."""
    trial = TrialOutcome.stored_in(run.folder)
    if trial is None or trial.status == "won" or run.verdict():
        return
    if trial.status in ("diverged", "failed"):
        raise UserError(f"Run {run.id} {trial.status} in a sweep, so it has no model. Name another run.")
    what = "lost a sweep" if trial.status == "lost" else f"was pruned from a sweep at step {trial.steps:,}"
    raise UserError(f"Run {run.id} {what}, so it was never tested. To finish it, give its settings to `tuneyard run`.")


def validation_file(run: Run, key: str) -> Path:
    """Apart from the test scores, which alone reach the gate."""
    return run.folder / "validation" / f"{key}.json"


def shared_scores(run: Run, key: str) -> Scores | None:
    """From any run with the same name. It is for the starting model's, which the trials have in common."""
    runs = (run, *map(Run, sorted(run.release_line.folder.glob("[!.]*/"))))
    return next(filter(None, (Scores.read_if_present(validation_file(one, key)) for one in runs)), None)


def step_after(share: float, total_steps: int) -> int:
    return max(1, int(share * total_steps))


def newest_checkpoint(run: Run) -> tuple[Path, int, int] | None:
    """Its folder, its step, and the steps of the whole run."""
    checkpoint = next(filter(is_whole, reversed(all_checkpoints(run.checkpoints))), None)
    if checkpoint is None:
        return None
    state = json.loads((checkpoint / "trainer_state.json").read_bytes())
    return checkpoint, state["global_step"], state["max_steps"]


def validation_sample(data: PreparedData, count: int) -> list[SampleRow]:
    """At most `count` rows, in file order. Unlike the test sample, it is the same under any system prompt."""
    import pyarrow as pa

    table = pa.ipc.open_stream(pa.memory_map(str(data.files.table("validation")))).read_all()
    order = [value_hash(without_system_turns(json.loads(row.as_py()))) for row in table["row"]]
    chosen = pa.array(sorted(sorted(range(len(order)), key=order.__getitem__)[:count]), pa.int64())
    return list(map(sample_row, table.select(["row", "group", "slices"]).take(chosen).to_pylist()))


def without_system_turns(content: dict[str, Any]) -> dict[str, Any]:
    """A row's content without what `data.system_prompt` adds, which a sweep may search."""

    def plain(value: Any) -> Any:
        is_dialogue = isinstance(value, list) and all(isinstance(turn, dict) for turn in value)
        return [turn for turn in value if turn.get("role") != "system"] if is_dialogue else value

    return {name: plain(value) for name, value in content.items()}


def tokens_key(data: PreparedData) -> str:
    """A hash of the vocabulary and the chat template. The config files also hold paths and limits."""
    files = sorted(file for file in data.processor.rglob("*") if file.is_file() and "config" not in file.name)
    return value_hash([file_hash(file) for file in files])
