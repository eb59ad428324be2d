"""The flow script as a user starts it: with real subprocesses."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from support.servers import line_to
from support.steps import prepare, relative_error, weights_in

SCRIPT = Path(__file__).parents[2] / "flows" / "sft_flow.py"
# For a fork: Prefect has read its settings from another environment.
READ_SETTINGS = "prefect.context:refresh_global_settings_context"
TWICE_WITH_NO_SERVER = """
import json, os, subprocess, sys
del os.environ["PREFECT_API_URL"]
pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
flows = [subprocess.Popen([sys.executable, *sys.argv[1:]], **pipes) for _ in range(2)]
print(json.dumps([(*flow.communicate(), flow.returncode) for flow in flows]))
"""


def as_in_a_terminal():
    """A test run that was started in the background ignores Ctrl-C, and hands that on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_for(condition, pid):
    flow, deadline = psutil.Process(pid), time.monotonic() + 300
    while not condition():
        assert flow.status() != psutil.STATUS_ZOMBIE
        assert time.monotonic() < deadline
        time.sleep(0.05)


def still_running(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_ctrl_c_saves_a_kill_leaves_no_process_and_the_run_ends_as_if_undisturbed(
    sft_recipe, tmp_path, prefect_server, warm_python
):
    settings = ("train.max_steps=200", "train.eval_steps=25", "train.save_total_limit=20", "evaluate.metrics=[]")
    straight = prepare(sft_recipe(*settings, "name=straight"))
    straight.train()
    command = (SCRIPT, "colours.yaml", "--json", *settings)

    def saved():
        return sorted(int(path.name[11:]) for path in tmp_path.glob("runs/colours/*/checkpoints/checkpoint-*"))

    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": as_in_a_terminal}
    flow = subprocess.Popen([sys.executable, *command], cwd=tmp_path, **options)
    wait_for(saved, flow.pid)
    family = psutil.Process(flow.pid).children(recursive=True)
    # The warm process, and its fork that trains.
    assert sum("tuneyard.worker.warm" in member.cmdline() for member in family) == 2
    flow.send_signal(signal.SIGINT)
    _, errors = flow.communicate()
    assert (flow.returncode, "Traceback" in errors, still_running(family)) == (130, False, [])
    log = next(tmp_path.glob("runs/colours/*/train.log"))
    assert "which is saved" in log.read_text()

    # The later starts are forks, which saves their imports.
    earlier, as_a_fork = saved(), {"cwd": tmp_path, "preludes": [READ_SETTINGS], "patience": 20}
    try:
        with line_to(prefect_server) as url:
            pid = warm_python.start(*command, env={"PREFECT_API_URL": url}, **as_a_fork)
            wait_for(lambda: log.read_text().count("with this recipe:") == 2, pid)
        # Training goes on while the server is away.
        wait_for(lambda: saved() != earlier, pid)
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        killed = warm_python.wait()
    assert (killed.code, killed.left) == (-signal.SIGKILL, [])

    # With no server configured, as on a fresh machine, and twice at once.
    last, fresh = saved()[-1], {"PREFECT_HOME": str(tmp_path / "prefect")}
    both = warm_python.run("-c", TWICE_WITH_NO_SERVER, *command, env=fresh, **as_a_fork)
    outputs, errors, codes = zip(*json.loads(both.out), strict=True)
    assert (codes, both.left) == ((0, 0), []), errors
    assert all("Starting Prefect's embedded server" in text for text in errors)
    result, waiter = sorted(map(json.loads, outputs), key=lambda result: result["cached"])
    assert (result["resumed_from_step"], result["steps"], result["released"]) == (last, 200, True)
    assert waiter == result | {"cached": True, "unchanged": True}
    assert "".join(errors).count("Parameters on") == 1
    # The processes that trained have scored too.
    assert result["metrics"]["after"] and "on the test rows" not in "".join(errors)
    assert relative_error(weights_in(Path(result["model_dir"])), straight.weights()) == 0
