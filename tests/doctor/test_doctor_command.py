"""`tuneyard doctor` as a whole: on a bare host, and with checks that fail, crash and hang."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.bare_host import bare_host
from support.worker import eventually
from tuneyard.cli import doctor
from tuneyard.doctor.results import Check
from tuneyard.launch.leases import leased_gpus

TESTS = Path(__file__).parents[1]
# The command, where the race has two steps and stock TRL tries one variant. Left alone, it searches for 15 seconds.
HURRIED = """
def ours(*arguments):
    from tuneyard.doctor import race
    race._FEWEST_STEPS = race._MOST_TINY_STEPS = 2
    return race.run(*arguments)

def stock(*arguments):
    from tuneyard.doctor import race_stock
    race_stock._CPU_SEARCH_SECONDS = 0
    return race_stock.run(*arguments)

if __name__ == "__main__":
    from dataclasses import replace
    from tuneyard.cli import doctor, main
    own = {"tuneyard.doctor.race:run": "hurried:ours", "tuneyard.doctor.race_stock:run": "hurried:stock"}
    doctor.CHECKS = [replace(check, function=own.get(check.function, check.function)) for check in doctor.CHECKS]
    main.main()
"""


def sick(name, function=None, *arguments, **fields):
    return Check(name, f"support.sick_checks:{function or name}", arguments, "Mend it.", **fields)


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def with_checks(monkeypatch, tuneyard):
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    handler = signal.getsignal(signal.SIGTERM)

    def run(*checks):
        monkeypatch.setattr(doctor, "CHECKS", checks)
        outcome = tuneyard("doctor", "--json")
        report = json.loads(outcome.out)
        return outcome, {entry["name"]: entry for entry in report["checks"] + report["race"]}

    yield run
    signal.signal(signal.SIGTERM, handler)


def test_a_host_with_only_the_model_libraries_is_checked_and_raced(tmp_path):
    python, env = bare_host(tmp_path / "host")
    names = ["packages", "disk", "shared-memory", "driver", "cuda", "compiler", "bitsandbytes", "sharing"]
    (next(tmp_path.glob("host/lib/*/site-packages")) / "hurried.py").write_text(HURRIED)
    command = [python, "-m", "hurried", "doctor", *names, "race-dpo", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr + done.stdout
    report = json.loads(done.stdout)
    checks, (race,) = {check["name"]: check for check in report["checks"]}, report["race"]
    assert list(checks) == names
    for missing in ("prefect", "matplotlib", "wandb", "rich", "httpx", "tenacity", "loky", "pillow"):
        assert f"{missing} (missing)" in checks["packages"]["detail"]
    assert [entry["status"] for entry in (checks["sharing"], race)] == ["ok"] * 2, done.stderr
    ours, stock = race["tuneyard"], race["stock"]
    assert ours["loss"] == pytest.approx(stock["loss"], rel=0.05)
    assert race["speedup"] == pytest.approx(stock["seconds"] / ours["seconds"])
    assert ours["computed_tokens"] < race["tokens"]
    assert [path.name for path in tmp_path.iterdir()] == ["host"]

    tests = [python, "-m", "pytest", "-p", "no:cacheprovider", "--setup-plan", TESTS / "training" / "test_gpu.py"]
    done = subprocess.run(tests, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_way_to_go_wrong_is_reported_and_the_next_check_runs(with_checks, tmp_path):
    hangs = sick("hangs", None, str(tmp_path / "pids"), seconds=3)
    early = sick("first", "passes"), sick("raises"), sick("runs_out_of_memory"), sick("second", "passes")
    outcome, found = with_checks(*early, hangs, sick("crashes"), sick("is_killed"), sick("last", "passes"))
    assert outcome.code == 1
    assert outcome.err.endswith("failed: raises, runs_out_of_memory, hangs, crashes, is_killed.\n")
    assert {name: entry["detail"] for name, entry in found.items() if entry["status"] == "failed"} == {
        "raises": "ValueError: a wrong value",
        "runs_out_of_memory": "It ran out of memory.",
        "hangs": "It did not end in 3 seconds.",
        "crashes": "It crashed (Segmentation fault).",
        "is_killed": "It was killed, as happens when the host runs out of memory.",
    }
    assert outcome.err.count("Fix: ") == 5
    assert "in crashes" in found["crashes"]["log"]
    assert found["first"]["pid"] == found["second"]["pid"] != found["last"]["pid"]
    assert all(map(has_ended, (tmp_path / "pids").read_text().split()))


def test_the_whole_has_a_time_limit_and_says_what_it_left_out(with_checks, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "SECONDS", 1)
    outcome, found = with_checks(sick("hangs", None, str(tmp_path / "pids")), sick("passes"))
    assert outcome.code == 0
    assert [(entry["status"], entry["fix"]) for entry in found.values()] == [
        ("warning", f"Run it alone: tuneyard doctor {name}") for name in ("hangs", "passes")
    ]


def test_stock_trls_crash_keeps_our_figures_and_broken_cuda_skips_the_rest(with_checks):
    race = sick("race-x", "passes"), sick("race-x", "crashes", stock=True)
    outcome, found = with_checks(*race, sick("cuda", "raises"), sick("passes"))
    assert [entry["status"] for entry in found.values()] == ["failed", "skipped", "warning"]
    assert found["race-x"]["detail"] == "Fine. Stock TRL: It crashed (Segmentation fault)."
    assert [entry["name"] for entry in json.loads(outcome.out)["race"]] == ["race-x"]


def test_it_keeps_off_the_gpus_of_other_runs(with_checks, tuneyard, monkeypatch, tmp_path):
    gpus = {name: name for name in ("GPU-a", "GPU-b", "GPU-c")}
    monkeypatch.setenv("TUNEYARD_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setattr(doctor, "visible_gpus", lambda env: gpus)
    checks = sick("one", "passes"), sick("all", "passes", one_gpu=False), sick("three", "passes", least_gpus=3)
    with leased_gpus(gpus, 1):
        found = with_checks(*checks)[1]
    assert [entry.get("gpus") for entry in found.values()] == ["GPU-b", "GPU-b,GPU-c", None]
    with leased_gpus(gpus, None):
        assert "Other runs are using the GPUs" in tuneyard("doctor").err


def test_a_result_is_printed_at_once_and_a_killed_command_leaves_no_check_running(tmp_path):
    checks = [sick("passes"), sick("hangs", None, str(tmp_path / "pids"))]
    script = (
        "from tuneyard.cli import doctor, main; from tuneyard.doctor.results import Check\n"
        f"doctor.CHECKS = {checks!r}; main.main(['doctor'])"
    )
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE, text=True) as command:
        try:
            assert command.stdout.readline().split() == ["ok", "passes", "Fine."]
            pids = eventually(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text().split(), 60)
        finally:
            command.kill()
    eventually(lambda: all(map(has_ended, pids)), 20)


def test_an_unknown_check_is_refused_with_the_names(tuneyard):
    outcome = tuneyard("doctor", "ncl")
    assert outcome.code == 2
    assert "no check ncl" in outcome.err and "nccl" in outcome.err
