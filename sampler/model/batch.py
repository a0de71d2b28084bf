"""One step's tokens in a single row, and the tiles that say what each attends to.

A tile is a run of queries with a list of cache slots. A chunk of a prompt is one tile.
So are several sequences of one prompt: its slots are listed once for all, followed by
each sequence's own. A prompt is therefore never copied, and a beam that changes parent
only lists other slots.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sampler.model.cache import Slots

SHARED = -1


class Tile(NamedTuple):
    first_query: int
    query_positions: Slots
    key_slots: Slots
    key_positions: Slots
    # The one query of the tile that may see a key, or SHARED.
    key_owners: Slots


class Batch:
    def __init__(self) -> None:
        self.size = 0
        self.tokens: list[Slots] = []
        self.slots: list[Slots] = []
        self.tiles: list[Tile] = []
        # The tokens whose logits are wanted, by their place in the row.
        self.outputs: list[int] = []

    def add_chunk(self, tokens: Slots, slots: Slots, outputs: int) -> None:
        """`tokens` continue a prompt, and go in the last of its `slots` so far."""
        positions, owners = np.arange(len(slots)), np.full(len(slots), SHARED)
        count = len(tokens)
        self._add(
            tokens, slots[-count:], Tile(self.size, positions[-count:], slots, positions, owners)
        )
        self.outputs += [self.size - 1] * outputs

    def add_decode(self, tokens: Sequence[int], prompt_slots: Slots, own_slots: Slots) -> None:
        """The newest token of each sequence. `own_slots` has a row for each, ending in its slot."""
        prompt, own = len(prompt_slots), own_slots.shape[1]
        # Each query also scores the others' keys, only to mask them. This at most doubles its work.
        per_tile = max(1, prompt // own)
        for start in range(0, len(tokens), per_tile):
            rows = own_slots[start : start + per_tile]
            count = len(rows)
            tile = Tile(
                self.size,
                np.full(count, prompt + own - 1),
                np.concatenate([prompt_slots, rows.ravel()]),
                np.concatenate([np.arange(prompt), prompt + np.arange(count * own) % own]),
                np.concatenate([np.full(prompt, SHARED), np.arange(count * own) // own]),
            )
            self.outputs += range(self.size, self.size + count)
            self._add(np.array(tokens[start : start + count]), rows[:, -1], tile)

    def _add(self, tokens: Slots, slots: Slots, tile: Tile) -> None:
        self.tokens.append(tokens)
        self.slots.append(slots)
        self.tiles.append(tile)
        self.size += len(tokens)
