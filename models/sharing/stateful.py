"""Layers that carry state from token to token, run along a trie: short convolutions, Gated DeltaNet and Mamba 2.

The trie is cut into chains, and transformers' own functions run on those, with whatever kernels they have.
A convolution reads a chain after its last few ancestors. A scan starts a chain from its parent's final state.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from itertools import groupby
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ...patches import divert_function
from ..transfer import to_device
from .trie import Ids, Trie, common_length

KEYWORD = "tuneyard_chains"
# A scan works in chunks of about this many tokens. A shorter shared stretch is cheaper to scan again in each row.
CHUNK = 64
_CONVOLUTION, _DELTA_RULE, _MAMBA = "causal_conv1d_fn", "torch_chunk_gated_delta_rule", "mamba2_chunk_scan"
_FUSED_MAMBA = "mamba2_split_conv1d_scan_combined"
_WITH_SCAN = ("linear_attention", "hybrid")
STATEFUL_LAYERS = ("conv", *_WITH_SCAN)

Scan = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]  # inputs, first state -> output, last state


@dataclass(frozen=True)
class _Call:
    """Chains of like length that are scanned as one batch."""

    shape: tuple[int, int]  # (chains, the longest's length)
    parents: Tensor | None  # the chains of the level before that they continue


@dataclass(frozen=True)
class _Scans:
    levels: list[list[_Call]]
    sources: Tensor  # the node at each place of every call, end to end
    results: Tensor  # (nodes,) a place that holds each node


class Chains:
    """A trie as the stateful layers of one forward pass see it. The node after the last stands for zeros."""

    def __init__(self, trie: Trie) -> None:
        self.calls = Counter[str]()
        # Every layer asks for these, so each is made once.
        self.windows, self.scans = cache(partial(_windows, trie)), cache(partial(_scans, trie, _levels(trie)))

    def served(self, layer_types: Sequence[str]) -> bool:
        """Whether each stateful layer has come here."""
        scans, stateful = (sum(kind in kinds for kind in layer_types) for kinds in (_WITH_SCAN, STATEFUL_LAYERS))
        return self.calls["scan"] == scans and self.calls["convolution"] >= stateful


def known_layers(config: Any) -> set[str]:
    """The types of stateful layer that can follow a trie in this family, judged by the functions that it has."""
    try:
        names = vars(_modeling(config))
    except ImportError:
        return set()
    if _CONVOLUTION not in names:
        return set()
    return set(STATEFUL_LAYERS) if _DELTA_RULE in names or _MAMBA in names else {"conv"}


def follow_chains(config: Any) -> None:
    """From now on, the family's functions follow the chains in any pass that is given some."""
    module = _modeling(config)
    ours: dict[str, Callable[..., Any]] = {_CONVOLUTION: _convolve, _DELTA_RULE: _delta_rule, _MAMBA: _mamba}
    # A layer that gets None from the fused kernel calls the convolution and the scan one after the other.
    for name, function in (ours | {_FUSED_MAMBA: lambda *args, **options: None}).items():
        if hasattr(module, name):
            divert_function(module, name, KEYWORD, function)


def _modeling(config: Any) -> ModuleType:
    return import_module(type(config).__module__.replace(".configuration_", ".modeling_"))


def _convolve(stock: Callable[..., Tensor], states: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    """`states` is (1, channels, nodes)."""
    chains = options.pop(KEYWORD)
    chains.calls["convolution"] += 1
    sources, results = chains.windows((weight.shape[-1] - 1) * options.get("dilation", 1), states.device)
    output = stock(_take(states.mT, sources)[None].mT, weight, *args, **options)
    return output[0].T.index_select(0, results)[None].mT


def _delta_rule(
    stock: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Padding has no decay and a beta of zero, so it leaves the state as it is."""
    chains = options.pop(KEYWORD)

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        own = {"g": inputs[3], "beta": inputs[4], "initial_state": state, "output_final_state": True}
        return stock(*inputs[:3], **(options | own))

    return _scan_along(chains, scan, [query, key, value, g, beta]), None


def _mamba(
    stock: Callable[..., Any], states: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any
) -> Tensor:
    """The time step is worked out first, so that padding gets exactly zero and leaves the state as it is."""
    chains, bias = options.pop(KEYWORD), options.pop("dt_bias", None)
    dt = dt.float() if bias is None else dt.float() + bias
    dt = (softplus(dt) if options.pop("dt_softplus", False) else dt).clamp(*options.pop("dt_limit", (0.0, None)))

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        # Each chain is padded to a whole chunk, whose cost is the square of its size.
        chunk = min(options["chunk_size"], max(CHUNK, 1 << (inputs[0].shape[1] - 1).bit_length()))
        own = {"initial_states": state, "return_final_states": True, "chunk_size": chunk}
        return stock(*inputs[:2], a, *inputs[2:], **(options | own))

    return _scan_along(chains, scan, [states, dt, b, c])


def _scan_along(chains: Chains, scan: Scan, inputs: list[Tensor]) -> Tensor:
    """The inputs and the output are (1, nodes, ...)."""
    chains.calls["scan"] += 1
    plan: _Scans = chains.scans(inputs[0].device)
    sizes = [call.shape[0] * call.shape[1] for level in plan.levels for call in level]
    parts = zip(*(_take(values, plan.sources).split(sizes) for values in inputs), strict=True)
    outputs, states = [], list[Tensor]()
    for level in plan.levels:
        before, states = torch.cat(states) if states else None, []
        for call in level:
            first = None if before is None or call.parents is None else before.index_select(0, call.parents)
            output, last = scan([part.unflatten(0, call.shape) for part in next(parts)], first)
            outputs.append(output.flatten(0, 1))
            states.append(last)
    return torch.cat(outputs).index_select(0, plan.results)[None]


def _take(values: Tensor, nodes: Tensor) -> Tensor:
    """From (1, nodes, ...) to (len(nodes), ...)."""
    return pad(values[0], (0, 0) * (values.ndim - 2) + (0, 1)).index_select(0, nodes)


def _windows(trie: Trie, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Every branch after the `reach` nodes before it, end to end; and the place of each node in that."""
    zeros = np.full(reach, len(trie.tokens))
    sources = [
        np.concatenate([zeros, trie.ancestors(start), np.arange(start, end)])[start - end - reach :]
        for start, end in trie.branches
    ]
    results = [np.arange(start, end) + reach * number for number, (start, end) in enumerate(trie.branches, 1)]
    return to_device(np.concatenate(sources), device), to_device(np.concatenate(results), device)


def _levels(trie: Trie) -> list[list[tuple[Ids, int]]]:
    """Each level's chains, the shortest first: their nodes, and their parent's place in the level before."""
    leaves = {int(path[-1]): path for path in trie.paths if len(path) and trie.ends[path[-1]] == path[-1] + 1}
    waiting, levels = [([leaves[leaf] for leaf in sorted(leaves)], -1)], []
    while waiting:
        found = [(chain, parent, rest) for paths, parent in waiting for chain, rest in _first_chains(paths)]
        found.sort(key=lambda one: len(one[0]))
        levels.append([(chain, parent) for chain, parent, _ in found])
        waiting = [(rest, place) for place, (_, _, rest) in enumerate(found) if rest]
    return levels


def _first_chains(paths: list[Ids]) -> Iterator[tuple[Ids, list[Ids]]]:
    """The chains that the paths begin with, each with what is left of the paths that share it."""
    for _, group in groupby(paths, key=lambda path: path[:CHUNK][-1]):
        together = list(group)
        length = common_length(together[0], together[-1])
        yield together[0][:length], [path[length:] for path in together if len(path) > length]


def _scans(trie: Trie, levels: list[list[tuple[Ids, int]]], device: torch.device) -> _Scans:
    zero, calls, padded = len(trie.tokens), defaultdict(list), []
    for depth, level in enumerate(levels):
        # Chains are scanned together while padding at most doubles their chunks.
        for _, group in groupby(level, key=lambda one: ((len(one[0]) - 1) // CHUNK).bit_length()):
            chains, parents = zip(*group, strict=True)
            longest = len(chains[-1])
            padded += [np.append(chain, np.full(longest - len(chain), zero)) for chain in chains]
            calls[depth].append(_Call((len(chains), longest), to_device(np.array(parents), device) if depth else None))
    sources = np.concatenate(padded)
    results = np.unique(sources, return_index=True)[1][:zero]
    return _Scans(list(calls.values()), to_device(sources, device), to_device(results, device))
