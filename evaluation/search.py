"""Asks Optuna which settings a sweep tries next, and which of its trials go on.

Both answers follow from the seed and the scores alone. So a sweep stores no study, and is the same on any number of
GPUs and after any kill.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..recipes.search_space import Choice, Range, Space, size_of

ROUND = 8  # trials that are proposed together, and pruned together
# The shares of its steps after which a trial is scored, each with the percentile that it must reach to go on.
# Of eight trials, three pass the first and two the second: they take 47% of the steps that eight whole runs would.
CHECKS = {0.25: 30.0, 0.5: 50.0}
FEWEST_FINISHING = 2

_GUIDED_DRAWS, _MOST_DRAWS = 8, 1000  # for one trial, while each draw repeats an earlier one


def propose(
    space: Space,
    seed: int,
    count: int,
    ranked: Sequence[Choice],
    taken: Sequence[Choice],
    fits: Callable[[Choice], bool],
) -> list[Choice]:
    """Up to `count` new settings that `fits` accepts.

    `ranked` have been tried, and the best comes first. `taken` are ruled out as well.
    """
    seen, found = [*ranked, *taken], list[Choice]()
    with _optuna() as optuna:
        seed = (seed + len(seen)) % 2**32
        guided = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=seed))
        blind = optuna.samplers.RandomSampler(seed=seed)
        whole = {key: _distribution(optuna, values) for key, values in space.items()}
        for rank, choice in enumerate(ranked):
            guided.add_trial(optuna.trial.create_trial(params=_params(space, choice), distributions=whole, value=rank))
        for part in _parts(space, count, seed):
            for draw in range(_MOST_DRAWS):
                if len(seen) >= size_of(space):
                    return found
                # A study takes only one set of choices for a key, so each blind draw has its own.
                study = guided if ranked and draw < _GUIDED_DRAWS else optuna.create_study(sampler=blind)
                within = space if ranked or draw else part
                if (choice := _draw(optuna, study, within, space)) not in seen:
                    seen.append(choice)
                    if fits(choice):
                        found.append(choice)
                        break
            else:
                break
    return found


def passing(count: int, percentile: float) -> int:
    """How many of `count` ranked trials go on. The pruner is given ranks, since scores may tie."""
    with _optuna() as optuna:
        study = optuna.create_study(pruner=optuna.pruners.PercentilePruner(percentile, n_startup_trials=0))
        study.add_trials(optuna.trial.create_trial(value=rank, intermediate_values={0: rank}) for rank in range(count))
        for rank in range(count):
            trial = study.ask()
            trial.report(rank, 0)
            if trial.should_prune():
                return rank
    return count


@contextmanager
def _optuna() -> Iterator[Any]:
    """No other flow should wait for its import."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield optuna
    finally:
        optuna.logging.set_verbosity(verbosity)


def _parts(space: Space, count: int, seed: int) -> list[Space]:
    """A Latin hypercube. A few draws from the whole space would crowd in one place and leave gaps in another."""
    parts: list[Space] = [{} for _ in range(count)]
    for key, values in space.items():
        for part, place in zip(parts, random.Random(f"{seed} {key}").sample(range(count), count), strict=True):
            if isinstance(values, list):
                first, last = len(values) * place // count, len(values) * (place + 1) // count
                part[key] = values[first : max(last, first + 1)]
            else:
                # The middle half of each part, so that two neighbours are never nearly the same.
                low, high = (_at(values, (place + share) / count) for share in (0.25, 0.75))
                part[key] = replace(values, low=low, high=high)
    return parts


def _at(values: Range, share: float) -> float:
    low, high = values.low, values.high
    value = low * (high / low) ** share if values.log else low + (high - low) * share
    return round(value) if values.whole else value


def _distribution(optuna: Any, values: Range | list[Any]) -> Any:
    """Choices go by their places, since Optuna takes no list or table as a choice."""
    kinds = optuna.distributions
    if isinstance(values, list):
        return kinds.CategoricalDistribution(range(len(values)))
    return (kinds.IntDistribution if values.whole else kinds.FloatDistribution)(values.low, values.high, log=values.log)


def _params(space: Space, choice: Choice) -> dict[str, Any]:
    return {key: own.index(choice[key]) if isinstance(own, list) else choice[key] for key, own in space.items()}


def _draw(optuna: Any, study: Any, within: Space, space: Space) -> Choice:
    params = study.ask({key: _distribution(optuna, values) for key, values in within.items()}).params
    return {
        key: own[params[key]] if isinstance(own, list) else _rounded(params[key], space[key])
        for key, own in within.items()
    }


def _rounded(value: float, values: Any) -> float:
    """To a number that people can read and type."""
    if values.whole:
        return value
    scale = min(value, values.high - values.low) if values.log else values.high - values.low
    return min(max(round(value, 2 - math.floor(math.log10(scale))), values.low), values.high)
