"""One step's tokens in a single row, and the pages that each attends to.

A run is a chunk of a prompt, or a sequence's newest token. Its tokens are the last of the
`length` that its pages hold once the step has written them.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sampler.model.pages import SPARE_PAGE

Ints = NDArray[np.int64]

# Shared keys get a product of their own once that saves so many reads of a key.
WORTH_SHARING = 1024


class Layout(NamedTuple):
    # For each token.
    tokens: Ints
    positions: Ints
    slots: Ints
    # For each run. The table has a row of pages.
    counts: Ints
    lengths: Ints
    table: Ints
    # The tokens whose logits are wanted, by their place in the row.
    outputs: Ints


class Batch:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.outputs: list[int] = []
        self._runs: list[tuple[int, int]] = []
        self._pages: list[list[int]] = []

    def add(self, tokens: Iterable[int], length: int, pages: list[int], outputs: int = 1) -> None:
        """`outputs` is how many rows of logits its last token yields."""
        before = len(self.tokens)
        self.tokens += tokens
        self._runs.append((len(self.tokens) - before, length))
        self._pages.append(pages)
        self.outputs += [len(self.tokens) - 1] * outputs

    @property
    def only_decodes(self) -> bool:
        return self.outputs == list(range(len(self.tokens)))

    def pad(self, rows: int) -> None:
        for _ in range(rows - len(self.tokens)):
            self.add([0], 1, [SPARE_PAGE])

    def layout(self, page_tokens: int, width: int = 0) -> Layout:
        """The table is as wide as its longest row, if no `width` is given."""
        counts, lengths = np.array(self._runs, dtype=np.int64).T
        table = np.full((len(counts), width or max(map(len, self._pages))), SPARE_PAGE, np.int64)
        for row, pages in enumerate(self._pages):
            table[row, : len(pages)] = pages
        runs = np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(runs)) + (lengths - counts.cumsum())[runs]
        slots = slots_at(table, runs, positions, page_tokens)
        # A chunk in the middle of a prompt wants no logits, but not every kernel takes no rows.
        outputs = np.array(self.outputs or [0])
        return Layout(np.array(self.tokens), positions, slots, counts, lengths, table, outputs)


def slots_at(table: Ints, runs: Ints | int, positions: Ints, page_tokens: int) -> Ints:
    pages: Ints = table[runs, positions // page_tokens]
    return pages * page_tokens + positions % page_tokens


def shared_spans(
    table: Ints, lengths: Ints, runs: Ints, page_tokens: int
) -> Iterator[tuple[Ints, int, int]]:
    """Runs, and the span of tokens that they share. It walks the tree of their pages."""
    # Each entry is some runs, the pages that they agree on, and those already covered.
    stack = [(runs, 0, 0)]
    while stack:
        runs, agreed, covered = stack.pop()
        # A run's last page is its own.
        runs = runs[(lengths[runs] - 1) // page_tokens > agreed]
        pages, holders = np.unique(table[runs, agreed], return_counts=True)
        for page in pages[holders > 1]:
            family = runs[table[runs, agreed] == page]
            end = int((table[family] == table[family[0]]).all(0).argmin())
            if worth := (len(family) - 1) * (end - covered) * page_tokens >= WORTH_SHARING:
                yield family, covered * page_tokens, end * page_tokens
            stack.append((family, end, end if worth else covered))
