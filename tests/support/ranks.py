"""Runs many jobs in one launched pair of processes, so that the libraries are imported once."""

import errno
import gc
import json
import os
import subprocess
import sys
import threading
import traceback
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch


def run_on_ranks(recipe, tasks, folder):
    """`tasks` maps a name to a job and options: `stop_after`, `watch`. Gives each name its error and what was seen."""
    from tuneyard.launch.commands import training_command

    listed = {name: {"job": job.model_dump(mode="json"), **options} for name, (job, options) in tasks.items()}
    (folder / "tasks.json").write_text(json.dumps(listed))
    with training_command(recipe) as command, (folder / "ranks.log").open("w") as log:
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        arguments = [__name__ if word == "tuneyard.worker" else word for word in command.arguments(folder)]
        env = os.environ | command.env | {"PYTHONPATH": path}
        with subprocess.Popen(arguments, env=env, stdout=log, stderr=log) as launcher:
            try:
                launcher.wait(900)
            finally:
                launcher.terminate()
    assert launcher.returncode == 0, (folder / "ranks.log").read_text()[-6000:]
    return json.loads((folder / "seen.json").read_text())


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
    gc.disable()
    from pydantic import TypeAdapter

    from support.steps import Channel
    from tuneyard.errors import Interrupted, UserError
    from tuneyard.training import final_model, session  # noqa: F401
    from tuneyard.worker.__main__ import run_job
    from tuneyard.worker.jobs import Job

    gc.freeze()
    gc.enable()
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
