"""Kills runs at seeded moments, and checks that each still ends with an undisturbed run's weights, bit for bit.

    python benchmarks/crashes.py [--methods sft dpo grpo vlm mlm speech] [--kills 10] [--seed 0]

Each method trains a tiny random model twice, as `tuneyard run` on a real Prefect server, and pushes to the stand-in
Hub. The second run gets SIGKILL `--kills` times: on a trainer, the launcher or the flow. A killed flow is started
again with the same command. It needs a checkout with the dev extra.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import psutil
import yaml

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import speech, tiny, tiny_vlm
from support.hub_server import HubServer
from support.servers import prefect_server_at, unused_port

METHODS = ("sft", "dpo", "grpo", "vlm", "mlm", "speech")
STEPS, STEPS_BETWEEN_SAVES = 96, 4
_MARK = "TUNEYARD_CRASHES_MARK"


@dataclass(frozen=True)
class Kill:
    moment: str  # starting, step, save, scoring or push
    victim: str  # trainer, launcher or flow
    delay: float = 0  # seconds after the moment has come
    step: int = 0  # which a checkpoint has reached by then
    request: str = ""  # of the push


def plan(count: int, rng: random.Random) -> list[Kill]:
    """In the order in which a run meets them. Every third victim is the flow, so a task's retries are not used up."""
    ending = ["scoring", "push", "push"][3 - min(3, count // 3) :]
    moments = ["starting"][: count // 5]
    moments += [("save", "step")[number % 2] for number in range(count - len(ending) - len(moments))]
    victims = [name for _ in moments for name in (*rng.sample(["trainer", "launcher"], 2), "flow")]
    steps = sorted(rng.sample(range(STEPS_BETWEEN_SAVES, STEPS - 10, 3 * STEPS_BETWEEN_SAVES), len(moments)))
    delays = {"starting": 8.0, "step": 0.05, "save": 0.01}
    kills = [
        Kill(moment, victim, rng.uniform(0, delays[moment]), step)
        for moment, victim, step in zip(moments, victims, steps, strict=False)
    ]
    requests = [rng.choice(["preupload", "lfs_put"]), rng.choice(["commit", "create_tag"])]
    for moment in ending:
        kills.append(
            Kill(moment, rng.choice(["trainer", "launcher", "flow"]), rng.uniform(0, 0.1))
            if moment == "scoring"
            else Kill(moment, "flow", request=requests.pop(0))
        )
    return kills


def write_recipe(method: str, folder: Path) -> None:
    """Each has dropout or masking, several epochs and a short last step, so that a wrong resume shows."""
    folder.mkdir()
    recipe: dict[str, Any] = {"method": method, "data": {"train": "rows.jsonl", "test_fraction": 0.2}}
    if method == "mlm":
        molecules = (files("tuneyard.examples") / "mlm" / "molecules.csv").read_text(encoding="utf-8").split()
        rows = [{"text": molecule} for molecule in molecules[1:71]]
        recipe["model"] = {"name": "from-scratch", "config": {"hidden_size": 32, "dropout": 0.1}}
    else:
        model = tiny_vlm.tiny_vlm("qwen", folder) if method == "vlm" else tiny.save_model(folder / "base")
        recipe |= {"model": {"name": str(model)}, "lora": {"dropout": 0.1}}
        rows = tiny_vlm.picture_rows(folder, 70) if method == "vlm" else tiny.colour_rows(70)
    if method == "dpo":
        rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "It is red."} for row in rows]
    if method == "grpo":
        recipe["grpo"] = {"rewards": "chrf", "num_generations": 2, "max_new_tokens": 6, "beta": 0.1}
    if method == "speech":
        rows = [speech.prepared_row(folder, number) for number in range(70)]
        recipe["data"] |= {"codec": None, "codebook_size": 16}
    tiny.write_rows(folder / "rows.jsonl", rows)
    recipe["train"] = {"batch_size": 8, "max_steps": STEPS, "learning_rate": 1e-3, "save_steps": STEPS_BETWEEN_SAVES}
    recipe["compute"] = {"processes": 2 if method == "sft" else 1}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe), encoding="utf-8")


class Trial:
    """One line of runs, and every process that it has started."""

    def __init__(self, folder: Path, name: str, hub: HubServer) -> None:
        self.folder, self.name, self.hub, self.mark = folder, name, hub, uuid.uuid4().hex
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-c", "from tuneyard.cli.main import main; main()", "run", "recipe.yaml", "--json"]
        env = os.environ | self.hub.env | {_MARK: self.mark, "OMP_NUM_THREADS": "1"}
        with (self.folder / f"{self.name}.log").open("ab") as log:
            overrides = [f"name={self.name}", f"hub.repo_id={self.name}"]
            self.flow = subprocess.Popen(
                [*command, *overrides], cwd=self.folder, env=env, stdout=subprocess.PIPE, stderr=log
            )

    def finish(self) -> dict[str, Any]:
        output, _ = self.flow.communicate()
        if self.flow.returncode:
            raise self._failure("the run failed")
        self._wait_until_alone()
        return json.loads(output)

    def strike(self, kill: Kill) -> bool:
        """Returns whether the kill left a half-written checkpoint."""
        hold = self.hub.hold(kill.request) if kill.request else None
        self._wait_for(self._moment(kill), every=0.2 if kill.moment == "starting" else 0.02)
        victim = self._processes(kill.victim)[-1]
        self._wait_for(lambda: kill.moment != "save" or bool(self._files("checkpoints/.partial-saving/*")))
        time.sleep(kill.delay)
        victim.kill()
        torn = bool(self._files("checkpoints/.partial-saving/*"))
        if kill.victim == "flow":
            self.flow.communicate()
            self._wait_until_alone()
            if hold:
                hold.set()
            self.start()
        else:
            self._wait_for(lambda: not self._processes("trainer") and not self._processes("launcher"), every=0.1)
        return torn

    def _moment(self, kill: Kill) -> Callable[[], bool]:
        if kill.moment == "push":
            earlier = self.hub.requests.count(kill.request)
            return lambda: self.hub.requests.count(kill.request) > earlier
        if kill.moment == "starting":
            return lambda: bool(self._files("train.log") and self._processes("trainer"))
        if kill.moment == "scoring":
            return lambda: bool(self._files("training.json"))
        # A checkpoint that this attempt wrote, so that the trainer is past its start.
        wanted = max(kill.step, self._newest_checkpoint() + 1)
        return lambda: self._newest_checkpoint() >= wanted

    def _newest_checkpoint(self) -> int:
        return max((int(path.name.rpartition("-")[2]) for path in self._files("checkpoints/checkpoint-*")), default=0)

    def _files(self, pattern: str) -> list[Path]:
        with suppress(FileNotFoundError):
            return list((self.folder / "runs" / self.name).glob(f"[!.]*/{pattern}"))
        return []

    def _processes(self, role: str | None = None) -> list[psutil.Process]:
        """Found by a mark in their environment, which an orphan keeps."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self.mark:
                    line = process.cmdline()
                    is_worker = "tuneyard.worker" in line
                    own = "launcher" if "accelerate.commands.launch" in line else "trainer" if is_worker else None
                    found += [process] if role in (None, "flow" if process.pid == self.flow.pid else own) else []
        return found

    def _wait_for(self, condition: Callable[[], bool], every: float = 0.005) -> None:
        while not condition():
            if self.flow.poll() is not None:
                raise self._failure("the run ended before a kill that was planned")
            time.sleep(every)

    def _wait_until_alone(self) -> None:
        deadline = time.monotonic() + 60
        while left := self._processes():
            if time.monotonic() > deadline:
                raise self._failure(f"processes are left: {left}")
            time.sleep(0.2)

    def _failure(self, what: str) -> RuntimeError:
        for process in self._processes():
            process.kill()
        return RuntimeError(f"{self.folder.name}: {what}\n{(self.folder / f'{self.name}.log').read_text()[-3000:]}")


def compare(folder: Path, kills: list[Kill]) -> dict[str, Any]:
    with HubServer() as hub:
        calm = Trial(folder, "calm", hub).finish()
    with HubServer() as hub:
        trial = Trial(folder, "struck", hub)
        torn = sum(map(trial.strike, kills))
        struck, repo = trial.finish(), hub.repos["tester/struck"]
    name = next(Path(calm["model_dir"]).glob("adapter_model.safetensors"), Path("model.safetensors")).name
    weights = [(Path(result["model_dir"]) / name).read_bytes() for result in (calm, struck)]
    lasts = [
        (Path(result["run_dir"]) / "checkpoints" / f"checkpoint-{STEPS}" / name).read_bytes()
        for result in (calm, struck)
    ]
    losses = [(Path(result["run_dir"]) / "metrics.csv").read_bytes() for result in (calm, struck)]
    outcome = {
        "method": calm["method"],
        "kills": dict(Counter(f"{kill.victim} at {kill.moment}" for kill in kills)),
        "torn_saves": torn,
        "resumed": bool(struck["resumed_from_step"]),
        "same_weights": weights[0] == weights[1] and lasts[0] == lasts[1],
        "same_metrics": calm["metrics"] == struck["metrics"] and losses[0] == losses[1],
        "published_once": repo.files().get(name) == weights[0]
        and (len(repo.branches["main"]), len(repo.tags)) == (2, 1),
    }
    print(json.dumps(outcome), flush=True)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--kills", type=int, choices=range(1, 11), default=10, help="for each method")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=2, help="methods that run side by side")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch) / method for method in arguments.methods]
        for folder in folders:
            write_recipe(folder.name, folder)
        plans = [plan(arguments.kills, random.Random(f"{arguments.seed} {folder.name}")) for folder in folders]
        os.environ.update(PREFECT_HOME=scratch, PREFECT_API_URL=f"http://127.0.0.1:{unused_port()}/api")
        with (
            prefect_server_at(os.environ["PREFECT_API_URL"], Path(scratch)),
            ThreadPoolExecutor(arguments.at_once) as pool,
        ):
            outcomes = list(pool.map(compare, folders, plans))
    failed = [outcome["method"] for outcome in outcomes if any(value is False for value in outcome.values())]
    print(
        f"{sum(map(len, plans))} kills. "
        + (f"Differences in {', '.join(failed)}." if failed else "Every run ended as if undisturbed.")
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
