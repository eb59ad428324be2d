"""The flow script as a user starts it: with real subprocesses."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from support.servers import line_to
from support.steps import prepare, relative_error, weights_in

SCRIPT = Path(__file__).parents[2] / "flows" / "sft_flow.py"


def as_in_a_terminal():
    """A test run that was started in the background ignores Ctrl-C, and hands that on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start(folder, *arguments, env=None):
    command = [sys.executable, SCRIPT, "colours.yaml", "--json", *arguments]
    return subprocess.Popen(
        command,
        cwd=folder,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=as_in_a_terminal,
    )


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def still_running(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_ctrl_c_saves_a_kill_leaves_no_process_and_the_run_ends_as_if_undisturbed(sft_recipe, tmp_path, prefect_server):
    settings = ("train.max_steps=300", "train.eval_steps=30", "train.save_total_limit=20", "evaluate.metrics=[]")
    straight = prepare(sft_recipe(*settings, "name=straight"))
    straight.train()

    def saved():
        return sorted(int(path.name[11:]) for path in tmp_path.glob("runs/colours/*/checkpoints/checkpoint-*"))

    flow = start(tmp_path, *settings)
    wait_for(saved, flow)
    family = psutil.Process(flow.pid).children(recursive=True)
    # The warm process, and its fork that trains.
    assert sum("tuneyard.worker.warm" in member.cmdline() for member in family) == 2
    flow.send_signal(signal.SIGINT)
    _, errors = flow.communicate()
    assert (flow.returncode, "Traceback" in errors, still_running(family)) == (130, False, [])
    log = next(tmp_path.glob("runs/colours/*/train.log"))
    assert "which is saved" in log.read_text()

    earlier = saved()
    with line_to(prefect_server) as url:
        flow = start(tmp_path, *settings, env=os.environ | {"PREFECT_API_URL": url})
        wait_for(lambda: log.read_text().count("with this recipe:") == 2, flow)
    # Training goes on while the server is away.
    wait_for(lambda: saved() != earlier, flow)
    family = psutil.Process(flow.pid).children(recursive=True)
    flow.kill()
    flow.communicate()
    assert still_running(family) == []

    # With no server configured, as on a fresh machine, and twice at once.
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    last = saved()[-1]
    flows = [start(tmp_path, *settings, env=env | {"PREFECT_HOME": str(tmp_path / "prefect")}) for _ in range(2)]
    outputs, errors = zip(*(flow.communicate() for flow in flows), strict=True)
    assert [flow.returncode for flow in flows] == [0, 0], errors
    result, waiter = sorted(map(json.loads, outputs), key=lambda result: result["cached"])
    assert (result["resumed_from_step"], result["steps"], result["released"]) == (last, 300, True)
    assert waiter == result | {"cached": True, "unchanged": True}
    assert "".join(errors).count("Parameters on") == 1
    # The processes that trained have scored too.
    assert result["metrics"]["after"] and "on the test rows" not in "".join(errors)
    assert relative_error(weights_in(Path(result["model_dir"])), straight.weights()) == 0
