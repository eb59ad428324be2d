"""What the sampler is asked for, and what it gives back."""

from collections.abc import Collection
from dataclasses import dataclass
from hashlib import blake2b


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen."""

    temperature: float = 1.0  # 0 is greedy
    stop_tokens: Collection[int] | None = None  # None: those of the model's generation config
    # Whether the penalties and bans of the generation config apply. Training needs the model's own distribution.
    penalties: bool = False


@dataclass(frozen=True)
class Sample:
    tokens: list[int]  # the new ones, with the stop token if there is one
    stopped: bool  # it ended by itself, not at its limit
    log_probability: float = 0.0  # of all its tokens, at the temperature; 0 when greedy


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int
    limit: int  # of new tokens


def sample_seed(seed: int, step: int, row: int, sample: int = 0, turn: int = 0) -> int:
    """The seed of one answer, from the run's seed and the answer's place in the run."""
    place = ",".join(str(int(number)) for number in (seed, step, row, sample, turn))
    return int.from_bytes(blake2b(place.encode(), digest_size=8).digest(), "big") >> 1
