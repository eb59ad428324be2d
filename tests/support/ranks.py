"""Runs jobs on two ranks of a real `accelerate launch`, all forked from the warm Python."""

import errno
import json
import os
import signal
import sys
import threading
import traceback
import weakref
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest.mock import patch


def train_on_ranks(python, prepared):
    """`train_in_subprocess`, with the launcher and its ranks as forks of the warm Python."""
    _launch(python, "-c", f"from {__name__} import _train; _train()", prepared.job().model_dump_json())
    return prepared.run.finished_training()


def run_on_ranks(python, recipe, tasks, folder):
    """`tasks` maps a name to a job and options: `stop_after`, `watch`. Gives each name its error and what was seen."""
    from tuneyard.launch.commands import training_command

    listed = {name: {"job": job.model_dump(mode="json"), **options} for name, (job, options) in tasks.items()}
    (folder / "tasks.json").write_text(json.dumps(listed))
    with training_command(recipe) as command:
        _, *arguments = (__name__ if word == "tuneyard.worker" else word for word in command.arguments(folder))
        _launch(python, *arguments, env=command.env)
    return json.loads((folder / "seen.json").read_text())


def _launch(python, *arguments, env=None):
    ended = python.run(*arguments, cwd=Path.cwd(), env=env, preludes=[f"{__name__}:as_a_rank"])
    assert ended.code == 0, (ended.out + ended.err)[-6000:]


def as_a_rank():
    """A prelude for each process of a launch."""
    # One whose peer is lost would wait for half an hour.
    signal.alarm(900)
    # On busy cores, each collective takes two to three times as long if gloo's threads may interrupt one another.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _train():
    from support.steps import Prepared
    from tuneyard.worker.jobs import TrainJob

    job = TrainJob.model_validate_json(sys.argv[1])
    Prepared(job.recipe, job.start, job.data, job.run).train_in_subprocess()


@contextmanager
def _watch_reductions(seen):
    """The dtypes in which weights are gathered and gradients are reduced."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Collectives(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            for kind in ("_reduce_scatter_base", "_allgather_base"):
                if kind in str(operation):
                    seen[kind] = sorted({*seen.get(kind, ()), str(arguments[0].dtype)})
            return operation(*arguments, **options or {})

    with Collectives():
        yield


@contextmanager
def _watch_weights(seen):
    """The most bytes of whole weights that are alive at once."""
    import torch
    from torch.distributed.tensor import DTensor

    alive = weakref.WeakValueDictionary()

    def note(module, name, weights):
        if weights is not None and not weights.is_meta and not isinstance(weights, DTensor):
            alive[id(weights)] = weights
            held = sum(one.untyped_storage().nbytes() for one in list(alive.values()))
            seen["whole_bytes"] = max(seen.get("whole_bytes", 0), held)

    with torch.nn.modules.module.register_module_parameter_registration_hook(note):
        yield


@contextmanager
def _on_writing(before):
    """Calls `before` with the checkpoint, in the thread that is about to write a rank's shards."""
    from torch.distributed.checkpoint import FileSystemWriter

    write = FileSystemWriter.write_data

    def write_data(writer, *arguments):
        before(Path(writer.path).parent)
        return write(writer, *arguments)

    with patch.object(FileSystemWriter, "write_data", write_data):
        yield


@contextmanager
def _slow_disk(seen):
    """Nothing is written until the second step has changed the weights."""
    from tuneyard.training.schedule import Schedule

    stepped, end_step = threading.Event(), Schedule.on_step_end

    def on_step_end(schedule, arguments, state, *rest, **options):
        if state.global_step == 2:
            folder = schedule.trainer.setup.run.checkpoints
            seen["checkpoints_after_step_2"] = [path.name for path in folder.glob("checkpoint-*")]
            stepped.set()
        return end_step(schedule, arguments, state, *rest, **options)

    with patch.object(Schedule, "on_step_end", on_step_end), _on_writing(lambda checkpoint: stepped.wait(120)):
        yield


def _full_disk(seen):
    def fail(checkpoint):
        if checkpoint.name == "checkpoint-3" and os.environ["RANK"] == "1":
            raise OSError(errno.ENOSPC, "No space left on device")

    return _on_writing(fail)


def _main(folder):
    from pydantic import TypeAdapter

    from support.steps import Channel
    from tuneyard.errors import Interrupted, UserError
    from tuneyard.training import final_model
    from tuneyard.worker.__main__ import run_job
    from tuneyard.worker.jobs import Job

    # Even a tiny model then takes several files.
    final_model.BYTES_A_FILE = 200_000
    watchers = {"reductions": _watch_reductions, "weights": _watch_weights}
    watchers |= {"slow disk": _slow_disk, "full disk": _full_disk}
    outcomes = {}
    for name, task in json.loads((folder / "tasks.json").read_text()).items():
        print("Running", name, flush=True)
        seen = outcomes[name] = {"error": None}
        try:
            with watchers[task["watch"]](seen) if "watch" in task else nullcontext():
                run_job(TypeAdapter(Job).validate_python(task["job"]), Channel(task.get("stop_after")))
        except (Interrupted, UserError, OSError) as error:
            traceback.print_exception(error)
            seen["error"] = str(error)
    if os.environ["RANK"] == "0":
        (folder / "seen.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
