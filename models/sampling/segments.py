"""Decides where in the cache each token of a batch's prompts is held."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..sharing.trie import Ids, common_length

# Every level costs each layer a few operations a token. Less than this is cheaper to hold twice.
_SHORTEST_STEM, _FEWEST_TOKENS_SAVED, _MOST_STEM_LEVELS = 16, 128, 3


@dataclass(frozen=True)
class Segment:
    """The positions from `start` to `end`, which are the same in all of `prompts`."""

    prompts: range
    start: int
    end: int


@dataclass(frozen=True)
class Segments:
    levels: list[list[Segment]]  # held once. No prompt has two segments of a level, so one product serves a level
    own: list[Segment]  # for each prompt, the rest. A prompt with several rows has none
    rows: int

    def cached_tokens(self, new_tokens: int) -> int:
        shared = sum(len(level) * width(level) for level in self.levels)
        return shared + self.rows * (width(self.own) + new_tokens)


def width(segments: Sequence[Segment]) -> int:
    return max(segment.end - segment.start for segment in segments)


def find_segments(prompts: Sequence[Ids], rows: Sequence[int]) -> Segments:
    """`prompts` are distinct and sorted. `rows` counts the answers that each is to get."""
    common = [0, *map(common_length, prompts, prompts[1:])]
    stems: list[list[Segment]] = [[] for _ in range(_MOST_STEM_LEVELS)]
    repeated: list[Segment] = []
    own: list[Segment] = []

    def descend(first: int, last: int, start: int, level: int) -> None:
        if last - first == 1:
            end = len(prompts[first])
            if rows[first] > 1 and end > start:
                repeated.append(Segment(range(first, last), start, end))
                start = end
            own.append(Segment(range(first, last), start, end))
            return
        end = min(common[first + 1 : last])
        saved = (sum(rows[first:last]) - 1) * (end - start)
        if level < len(stems) and end - start >= _SHORTEST_STEM and saved >= _FEWEST_TOKENS_SAVED:
            stems[level].append(Segment(range(first, last), start, end))
            start, level = end, level + 1
        for one, other in pairwise([first, *(at for at in range(first + 1, last) if common[at] == end), last]):
            descend(one, other, start, level)

    descend(0, len(prompts), 0, 0)
    return Segments([level for level in (*stems, repeated) if level], own, sum(rows))
