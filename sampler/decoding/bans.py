"""Banned sequences, looked up by how the output ends. The cost doesn't grow with their number."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(slots=True)
class _Node:
    # The tokens that would complete a banned sequence from here.
    endings: list[int] = field(default_factory=list)
    # By the token one further back.
    earlier: dict[int, "_Node"] = field(default_factory=dict)


class Bans:
    """A trie of each sequence's tokens before its last, newest first."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self._root = _Node()
        for *prefix, last in sequences:
            node = self._root
            for token in reversed(prefix):
                node = node.earlier.setdefault(token, _Node())
            node.endings.append(last)
        self.always = np.array(sorted(self._root.endings), dtype=np.int64)

    def after(self, output: Sequence[int]) -> list[int]:
        """The tokens that are banned next, beside those that always are."""
        banned: list[int] = []
        node = self._root
        for token in reversed(output):
            if token not in node.earlier:
                break
            node = node.earlier[token]
            banned += node.endings
        return banned
