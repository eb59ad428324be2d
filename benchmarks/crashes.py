"""Sends SIGKILL to Tuneyard's commands at seeded moments, repeats them, and compares the end with an undisturbed one.

    python benchmarks/crashes.py [SCENARIO ...] [--kills 1000] [--results FILE]
    python benchmarks/crashes.py SCENARIO --seed N        # replays one command, and prints each kill

Each scenario gets its share of the kills, over as many seeds as that takes. With --results, the seeds that passed are
kept in a file, and are not run again. docs/crashes.md says what is killed, forked and compared. It needs Linux, and a
checkout with the dev extra.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import crash_scenarios
from crash_faults import FAULTS
from crash_plan import STAGES, Plan, Recording, draw, stage_of
from crash_scenarios import NAME, SCENARIOS, Scenario
from crash_world import World, differences

from support.forks import Ended, Forks, forks
from support.hub_server import HubServer
from support.killer import A_MINUTE_LATER, NO_PREFECT, Killer, killer
from support.servers import prefect_server_at, unused_port


@dataclass
class Outcome:
    """Of one command, which was killed and repeated until it ended."""

    scenario: str
    seed: int
    kills: list[dict[str, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    cpu_seconds: float = 0.0


class Bench:
    """One scenario, with what its undisturbed command does."""

    def __init__(self, name: str, scenario: Scenario, python: Forks, striker: Killer, world: World) -> None:
        self.name, self.scenario, self.striker, self.world = name, scenario, striker, world
        output_dir = world.s3.url if world.s3 else "runs"
        _require_success(python.run(crash_scenarios.__file__, scenario.method, output_dir, cwd=world.folder))
        runs = [json.loads(_require_success(self._run([*one, "--json"])).out)["run_dir"] for one in scenario.before]
        names = {"line": f"{output_dir}/{NAME}", "run": runs[-1] if runs else None}
        self.command = [word.format(**names) for word in scenario.command]
        world.save()
        world.restore()
        self.calm = Recording()
        _require_success(self._run(self.command, self.calm))
        self.expected = world.seen()

    def strike(self, seed: int = 0, fault: str | None = None, plan: Plan | None = None) -> Outcome:
        rng, outcome, began = random.Random(f"{self.name} {seed}"), Outcome(self.name, seed), time.process_time()
        plan = plan or Plan([draw(self.calm, rng) for _ in range(self.scenario.kills)])
        self.world.restore()
        command, preludes = self.command, [f"crash_faults:{fault}"] if fault else []
        while True:
            plan.begin_attempt()
            ended = self._run(command, plan, preludes)
            outcome.cpu_seconds += ended.cpu_seconds
            outcome.problems += [f"the process {process} is left" for process in ended.left]
            for (victim, moment), kill in zip(self.striker.struck, plan.chosen, strict=False):
                outcome.kills.append({"victim": victim, "timing": kill.timing, "moment": moment})
            if ended.code != -signal.SIGKILL:
                break
            if self.world.s3 and outcome.kills[-1]["victim"] == "all":
                self.world.lose_disk()
                preludes.append(A_MINUTE_LATER)
            if command[0] == "rollback" and ended.out:
                # It has printed its result, so the same words could now mean one release further back.
                command = [*self.command, "--to", ended.out.split()[0]]
        if ended.code and not (command != self.command and "is the current release." in ended.err):
            outcome.problems.append(f"the command failed: {ended.err[-1500:]}")
        else:
            outcome.problems += differences(self.expected, self.world.seen())
        outcome.cpu_seconds = round(outcome.cpu_seconds + time.process_time() - began, 1)
        return outcome

    def _run(self, command: Sequence[str], choose: Any = lambda moment: None, preludes: Sequence[str] = ()) -> Ended:
        preludes = preludes if self.scenario.with_prefect else [NO_PREFECT, *preludes]
        env = self.world.env | {"PYTHONPATH": str(Path(__file__).parent)}
        return self.striker.run(command, choose, env, preludes)


def _require_success(ended: Ended) -> Ended:
    if ended.code or ended.left:
        sys.exit(f"An undisturbed command failed, or left processes {ended.left}:\n{ended.err[-3000:]}")
    return ended


@contextmanager
def bench(name: str, scenario: Scenario, python: Forks, folder: Path) -> Iterator[Bench]:
    with ExitStack() as stack:
        striker, hub, s3 = stack.enter_context(killer(python, folder)), stack.enter_context(HubServer()), None
        hub.on_request = lambda endpoint: striker.reach(f"Hub {endpoint}")
        if scenario.on_s3:
            from support.s3_server import s3_server

            s3 = stack.enter_context(s3_server(stack.enter_context(pytest.MonkeyPatch.context())))
            s3.fault = lambda method, path, body: striker.reach(f"S3 {method} {path.removeprefix(f'/{s3.bucket}')}")
        yield Bench(name, scenario, python, striker, World(folder, hub, s3))


def outcomes_of(name: str, python: Forks, scratch: Path, arguments: Any, done: list[Outcome]) -> Iterator[Outcome]:
    """For new seeds, until the scenario has had its share of the kills."""
    scenario, seeds = SCENARIOS[name], {one.seed for one in done}
    missing = scenario.share * arguments.kills / 1000 - sum(len(one.kills) for one in done)
    if missing <= 0:
        return
    if absent := [program for program in scenario.programs if not shutil.which(program)]:
        print(f"{name} is left out, since {', '.join(absent)} is not installed.")
        return
    with ExitStack() as stack:
        if scenario.with_prefect:
            stack.enter_context(prefect_server_at(os.environ["PREFECT_API_URL"], scratch))
        own = stack.enter_context(bench(name, scenario, python, scratch / name))
        for seed in (seed for seed in count(arguments.seed or 0) if seed not in seeds):
            yield (outcome := own.strike(seed, arguments.fault))
            missing -= len(outcome.kills)
            if missing <= 0 or arguments.seed is not None or outcome.problems:
                return


def show(outcome: Outcome, with_kills: bool) -> None:
    verdict = "DIFFERS" if outcome.problems else "as if undisturbed"
    print(f"{outcome.scenario}, seed {outcome.seed}: {len(outcome.kills)} kills, {outcome.cpu_seconds} s, {verdict}")
    for kill in outcome.kills if with_kills or outcome.problems else ():
        print("  killed {victim} {timing}: {moment}".format(**kill))
    print("".join(f"  {problem}\n" for problem in outcome.problems[:20]), end="", flush=True)


def summarise(outcomes: list[Outcome]) -> None:
    kills = [kill | {"scenario": one.scenario} for one in outcomes for kill in one.kills]
    stages = Counter((kill["scenario"], stage_of(kill["moment"])) for kill in kills)
    print(f"\n| scenario | kills | {' | '.join(STAGES)} |\n|{'---|' * (len(STAGES) + 2)}")
    for name, total in Counter(kill["scenario"] for kill in kills).items():
        print(f"| {name} | {total} | {' | '.join(str(stages[name, stage] or '') for stage in STAGES)} |")
    totals = Counter(stage_of(kill["moment"]) for kill in kills)
    print(f"| all | {len(kills)} | {' | '.join(str(totals[stage]) for stage in STAGES)} |\n")
    for key in ("victim", "timing"):
        print(f"By {key}:", ", ".join(f"{name} {n}" for name, n in Counter(kill[key] for kill in kills).most_common()))
    minutes, differing = sum(one.cpu_seconds for one in outcomes) / 60, sum(bool(one.problems) for one in outcomes)
    print(f"{len(kills)} kills in {len(outcomes)} commands, in {minutes:.1f} CPU minutes. {differing} commands differ.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(SCENARIOS)}; default: all")
    parser.add_argument("--kills", type=int, default=1000, help="at least so many, if all scenarios are run")
    parser.add_argument("--seed", type=int, help="run this seed alone")
    parser.add_argument("--results", type=Path, metavar="FILE", help="JSON Lines to continue from, and to add to")
    parser.add_argument("--fault", choices=FAULTS, help="put a fault into Tuneyard, which the comparison must notice")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {unknown.pop()}. Choose from {', '.join(SCENARIOS)}")
    if arguments.results and (arguments.fault or arguments.seed is not None):
        parser.error("--results keeps only ordinary runs. Leave it out with --seed and --fault")
    lines = arguments.results.read_text().splitlines() if arguments.results and arguments.results.exists() else []
    # A seed that failed stays in the file, and is run again.
    outcomes = [one for one in (Outcome(**json.loads(line)) for line in lines) if not one.problems]
    # As an exception, so that the forks are ended and the scratch folder is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(PREFECT_HOME=scratch, PREFECT_API_URL=f"http://127.0.0.1:{unused_port()}/api")
        with forks() as python:
            for name in arguments.scenarios or SCENARIOS:
                done = [one for one in outcomes if one.scenario == name]
                for outcome in outcomes_of(name, python, Path(scratch), arguments, done):
                    show(outcome, arguments.seed is not None)
                    outcomes.append(outcome)
                    if arguments.results:
                        with arguments.results.open("a") as file:
                            file.write(json.dumps(asdict(outcome)) + "\n")
    summarise(outcomes)
    sys.exit(any(one.problems for one in outcomes))


if __name__ == "__main__":
    main()
