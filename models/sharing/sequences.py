"""Lays a trie out as the sequences of one variable-length attention call. This is numpy, on the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .trie import Ids, Trie

# Copies live only while one layer runs. These bound them, as multiples of the trie's nodes.
_CHEAP_KEYS, _MOST_KEYS, _MOST_QUERIES = 4, 16, 8
# The kernel's grid is every sequence times the longest one, so a stem takes its readers in parts.
_READERS_AT_ONCE = 1024


@dataclass(frozen=True)
class Sequences:
    """Each array is numpy's on the host, and a tensor once it is on the device."""

    keys: Any  # the nodes of every sequence's keys, end to end; None for all nodes in order
    query_starts: Any  # (sequences + 1,)
    key_starts: Any
    most_queries: int
    most_keys: int
    window: tuple[int, int]  # how far a query sees to the left and right of the diagonal that ends at the last key
    # The rest is set only with stems.
    queries: Any = None  # the nodes of every sequence's queries
    places: Any = None  # (2, nodes): where among the queries a node reads its own branch, and its stem
    stemless: Any = None  # (nodes,) whether the node has no stem, so that its second place means nothing
    idle: Any = None  # (queries,) whether the query only fills a place


def lay_out(trie: Trie, window: int | None) -> Sequences | None:
    """None where every layout would copy too much."""
    nodes = len(trie.tokens)
    reach = window - 1 if window else nodes
    keys = nodes + sum(min(int(trie.depths[start]), reach) for start, _ in trie.branches)
    if keys > _CHEAP_KEYS * nodes and not window:
        stems = with_stems(trie)
        if len(stems.queries) <= min(keys // 2, _MOST_QUERIES * nodes):
            return stems
    return with_ancestors(trie, window) if keys <= _MOST_KEYS * nodes else None


def with_ancestors(trie: Trie, window: int | None) -> Sequences:
    """A branch's queries are its own nodes. Its keys are a copy of its ancestors, and then those nodes."""
    keys = []
    for start, end in trie.branches:
        ancestors = trie.ancestors(start)
        keys.append(np.append(ancestors[max(0, len(ancestors) + 1 - window) if window else 0 :], np.arange(start, end)))
    query_counts, key_counts = [end - start for start, end in trie.branches], list(map(len, keys))
    return Sequences(
        keys=np.concatenate(keys) if sum(key_counts) > len(trie.tokens) else None,
        query_starts=_starts(query_counts),
        key_starts=_starts(key_counts),
        most_queries=max(query_counts),
        most_keys=max(key_counts),
        window=(window - 1 if window else -1, 0),
    )


def with_stems(trie: Trie) -> Sequences:
    """A stem, the path to a node that many branches follow, is the keys of one sequence for all of its readers.

    A reader is a query twice, there and in its own branch, and the two results are merged by their softmax sums.
    Every sequence has a path as its keys, and as its queries that path and then any readers. So the causal diagonal
    must start at the first key. The kernel's ends at the last, which is the same once both lists are reversed.
    """
    nodes, tips = len(trie.tokens), _stem_tips(trie)
    tip_of = np.full(nodes, -1)
    parts: list[tuple[Ids, Ids, int]] = []  # a path, its readers, and how many of its first nodes are idle
    for tip in tips:
        stem, readers = np.append(trie.ancestors(tip), tip), np.arange(tip + 1, trie.ends[tip])
        tip_of[readers], size = tip, max(_READERS_AT_ONCE, 2 * len(stem))
        parts += [(stem, readers[first : first + size], len(stem)) for first in range(0, len(readers), size)]
    no_readers = np.zeros(0, dtype=np.int64)
    for start, end in trie.branches:
        ancestors, own = trie.ancestors(start), np.arange(start, end)
        for piece in np.split(own, np.flatnonzero(np.diff(tip_of[own])) + 1):
            earlier = ancestors[ancestors > tip_of[piece[0]]]
            parts.append((np.append(earlier, piece), no_readers, len(earlier)))
    queries = np.concatenate([np.append(path, readers)[::-1] for path, readers, _ in parts])
    # 0: a node in its own branch, 1: a reader, 2: idle
    counts = [(len(readers), len(path) - idle, idle) for path, readers, idle in parts]
    roles = np.repeat(np.tile([1, 0, 2], len(parts)), np.ravel(counts))
    places = np.zeros((2, nodes), dtype=np.int64)
    for role in (0, 1):
        places[role, queries[roles == role]] = np.flatnonzero(roles == role)
    longest = max(map(sum, counts))
    return Sequences(
        keys=np.concatenate([path[::-1] for path, _, _ in parts]),
        query_starts=_starts(list(map(sum, counts))),
        key_starts=_starts([len(path) for path, _, _ in parts]),
        most_queries=longest,
        most_keys=longest,  # the kernel takes this as the width of a window's open side, which must span the queries
        window=(0, -1),
        queries=queries,
        places=places,
        stemless=tip_of < 0,
        idle=roles == 2,
    )


def _stem_tips(trie: Trie) -> list[int]:
    """The nodes, none below another, whose stems save the most copies."""
    starts = np.array([start for start, _ in trie.branches])
    forks = {int(trie.ancestors(start)[-1]) for start in starts if trie.depths[start]}
    subtrees: list[tuple[int, int, list[int]]] = []  # the top node, the copies saved, and the tips that save them
    for fork in sorted(forks, reverse=True):
        end, below, tips = int(trie.ends[fork]), 0, list[int]()
        while subtrees and subtrees[-1][0] < end:
            _, saved, own = subtrees.pop()
            below, tips = below + saved, tips + own
        branches = np.count_nonzero((fork < starts) & (starts < end))
        here = int((branches - 1) * (trie.depths[fork] + 1)) - (end - fork)
        subtrees.append((fork, here, [fork]) if here > below else (fork, below, tips))
    return [tip for _, _, tips in subtrees for tip in tips]


def _starts(counts: list[int]) -> Any:
    return np.cumsum([0, *counts], dtype=np.int32)
