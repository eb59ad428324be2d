"""Chooses, by a seed, at which of an undisturbed command's moments the kills fall, and on which process."""

import random
import re
import time
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from support.killer import Blow

# The first pattern that a moment matches names its stage.
STAGES = {
    "start": r"^start",
    "step": r"^step",
    "push": r"^Hub |hub\.json|partial-merged$",
    "upload": r"^S3 |\.uploading|\.mirror\.json",
    "data": r"\.cache",
    "export": r"merged/|/merged$|gguf|export",
    "checkpoint": r"checkpoints",
    "sweep": r"sweep",
    "model": r"[/-](last_)?model\b|training\.json",
    "scoring": r"scores|evaluation\.json",
    "release": r"registry|current|verdict\.json",
    "report": r"^print|report\.html|result\.json|predictions|charts|artifacts|announced|flow-runs",
    "records": "",
}
VICTIMS = {"flow": 3, "job": 3, "parent": 1, "all": 3}
# A task has three retries. After so many of its processes are killed, the next victim is the flow.
_JOBS_KILLED_AT_MOST = 2

Moment = tuple[str, int]  # the second number counts its occurrences


def stage_of(moment: str) -> str:
    return next(stage for stage, pattern in STAGES.items() if re.search(pattern, moment))


class Recording:
    """Notes an undisturbed command's moments, and when each came."""

    def __init__(self) -> None:
        self.moments: list[Moment] = []
        self._times: list[float] = []
        self._counts: Counter[str] = Counter()

    def __call__(self, moment: str) -> None:
        self._counts[moment] += 1
        self.moments.append((moment, self._counts[moment]))
        self._times.append(time.monotonic())

    def gaps(self) -> list[float]:
        """The seconds from each moment to the next. The last is followed by the command's exit."""
        return [later - earlier for earlier, later in pairwise(self._times)] + [0.02]


@dataclass(frozen=True)
class Kill:
    timing: str  # at a moment, after a moment, at a time, or in recovery
    moment: Moment  # in recovery, ("", n) is the nth moment after a kill
    blow: Blow


class Plan:
    """Answers `Killer.run` in each attempt at one command. A kill whose moment never comes again is left out."""

    def __init__(self, kills: list[Kill]) -> None:
        self.waiting = list(kills)
        self.chosen: list[Kill] = []  # in this attempt
        self._planned = len(kills)
        self._counts: Counter[str] = Counter()
        self._jobs_killed = 0

    def begin_attempt(self) -> None:
        """A resumed command repeats some writes. It goes on with the steps and the requests."""
        self._counts = Counter({one: n for one, n in self._counts.items() if one.startswith(("step", "S3", "start"))})
        self.chosen, self._jobs_killed = [], 0

    def __call__(self, moment: str) -> Blow | None:
        self._counts.update([moment, ""])
        kill = next((one for one in self.waiting if self._is_due(one, moment)), None)
        if kill is None:
            return None
        self.waiting.remove(kill)
        self.chosen.append(kill)
        self._counts[""] = 0
        self._jobs_killed += 1
        is_spent = self._jobs_killed > _JOBS_KILLED_AT_MOST and kill.blow.victim != "all"
        return Blow("flow", kill.blow.delay) if is_spent else kill.blow

    def _is_due(self, kill: Kill, moment: str) -> bool:
        name, occurrence = kill.moment
        if name:
            return name == moment and self._counts[name] >= occurrence
        return self._counts[""] == occurrence and len(self.waiting) < self._planned


def draw(calm: Recording, rng: random.Random) -> Kill:
    """Each stage is as likely as any other, however short it is. Only the kills at a time go by the clock."""
    timing = rng.choices(["at a moment", "after a moment", "at a time", "in recovery"], [5, 2, 2, 1])[0]
    victim, gaps = rng.choices(list(VICTIMS), list(VICTIMS.values()))[0], calm.gaps()
    stages = [stage_of(moment) for moment, _ in calm.moments]
    sizes = Counter(stages)
    weights = gaps if timing == "at a time" else [1 / sizes[stage] for stage in stages]
    place, part = rng.choices(range(len(stages)), weights)[0], rng.random()
    if timing == "in recovery":
        return Kill(timing, ("", 2 + int(part * 10)), Blow(victim))
    return Kill(timing, calm.moments[place], Blow(victim, 0 if timing == "at a moment" else part * gaps[place]))
