"""Works out on the host what a forward pass over a padded batch computes, so that the device is never asked."""

import numpy as np
from numpy.typing import NDArray

from .stateful import Chains
from .tree_attention import Tree
from .trie import Ids, build_trie

IGNORED = -100
# Added to the tokens of a long row while the trie is built, so that it shares no node with a short row.
_APART = 2**40


class Layout:
    """The padded rows as they are. The head runs once for each distinct pair of a hidden state and a label.

    No dataclass, which FSDP would take apart and copy on its way into the model.
    """

    def __init__(self, labels: Ids, is_long: NDArray[np.bool_], length: int) -> None:
        """`labels` is shifted: each stands in the column of the token before it. The padded rows have `length` columns.

        `is_long` marks the rows that take LongRoPE's long factors.
        """
        rows, columns = np.nonzero(labels != IGNORED)
        self.is_long = is_long[:, None]
        self._pair_up(labels, rows * length + columns)

    def _pair_up(self, labels: Ids, places: Ids) -> None:
        """`places` holds, for each label in reading order, the hidden state that predicts it."""
        self.labelled = labels != IGNORED
        span = int(labels.max(initial=0)) + 1
        pairs, pair_of_label = np.unique(places * span + labels[self.labelled], return_inverse=True)
        # Without a label the head still runs once, so that the loss is a zero that has a gradient.
        self.places, self.labels = np.divmod(pairs if len(pairs) else np.zeros(1, dtype=np.int64), span)
        self.pair_at = np.zeros(labels.shape, dtype=np.int64)
        self.pair_at[self.labelled] = pair_of_label


class TreeLayout(Layout):
    """The rows merged into a trie, which the model takes as one row."""

    def __init__(self, rows: list[Ids], labels: Ids, is_long: NDArray[np.bool_], stateful: bool) -> None:
        trie = build_trie([row + _APART * int(long) for row, long in zip(rows, is_long, strict=True)])
        self.is_long, self.tokens = trie.tokens[None] >= _APART, trie.tokens[None] % _APART
        self.positions = trie.depths[None]
        self.copies = np.bincount(np.concatenate(trie.paths), minlength=len(trie.tokens))  # rows through each node
        self.tree = Tree(trie)
        self.chains = Chains(trie) if stateful else None
        predicting = (path[np.flatnonzero(own != IGNORED)] for path, own in zip(trie.paths, labels, strict=True))
        self._pair_up(labels, np.concatenate(list(predicting)))


def up_to_last_label(labels: Ids) -> Ids:
    """How many tokens of each row a label depends on."""
    return ((labels != IGNORED) * np.arange(1, labels.shape[1] + 1)).max(axis=1)
