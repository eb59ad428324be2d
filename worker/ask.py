"""The step that runs one model of a comparison on its rows. It caches losses and answers; metrics come later."""

import math
from typing import Any

from ..errors import TuneyardError
from ..methods.loading import local_model
from ..models.cpu.layers import speed_up_layers
from ..models.devices import current_device, join_processes
from ..models.references import LocalModel
from ..models.sharding import shard_count
from ..store.records import Progress, Scores
from .evaluate import score_model, score_task_set
from .jobs import AskJob, Channel


def run(job: AskJob, channel: Channel) -> None:
    recipe, entrant, state = job.recipe, job.entrant, join_processes()
    assert isinstance(entrant.model, LocalModel)
    rows = [[] if part.task else entrant.rows(recipe, part) for part in job.parts]
    # The run may come from a GPU.
    changes: dict[str, Any] = {} if current_device().type == "cuda" else {"attention": None, "fused_kernels": False}
    changes["sharded"] = shard_count() > 1
    model, processor = local_model(entrant.model, [row.content for some in rows for row in some], **changes)
    speed_up_layers(model)

    def progress(done: int, total: int) -> None:
        channel.progress(Progress(label=f"Scoring {entrant.name}", done=done, total=total))

    for part, own in zip(job.parts, rows, strict=True):
        scores = Scores(metrics={})
        if not part.task:
            # These models share no starting model, so what a method measures against one is left out.
            options: dict[str, Any] = {"answers": part.answers, "before": scores, "progress": progress}
            scores = score_model(recipe, entrant.model.start, model, processor, own, **options)
        else:
            scores = score_task_set(recipe, part.task, model, processor)
        if broken := [name for name, value in scores.metrics.items() if not math.isfinite(value)]:
            raise TuneyardError(f"The {broken[0]} of {entrant.name} is not a number. Try model.dtype=float32.")
        if state.is_main_process:
            entrant.store(recipe, part, scores)
        state.wait_for_everyone()
