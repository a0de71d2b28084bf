"""Attention over the cache: tiles of like size are padded into stacks, one kernel call each."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from sampler.model.batch import SHARED, Batch, Tile
from sampler.model.cache import BLANK_SLOT, Cache, Slots

# The most keys that a stack of several tiles gathers. It bounds the scratch memory.
STACK_KEYS = 1 << 16
# Padding is accepted up to this share of a stack's work, plus what a kernel call costs.
PADDING_SHARE = 0.15
CALL_COST = 512
NEVER_VISIBLE = 1 << 40


class StepAttention:
    """Laid out once for a step, and called by each layer in turn."""

    def __init__(self, batch: Batch, cache: Cache, device: torch.device) -> None:
        self._cache = cache
        self._layer = 0
        self._written = torch.from_numpy(np.concatenate(batch.slots)).to(device)
        self._stacks = [_Stack(tiles, device) for tiles in _alike(batch.tiles)]
        # Where each token's result lies among the stacks' padded rows.
        order, offset = np.empty(batch.size, dtype=np.int64), 0
        for stack in self._stacks:
            for tile in stack.tiles:
                count = len(tile.query_positions)
                order[tile.first_query : tile.first_query + count] = offset + np.arange(count)
                offset += stack.queries
        self._order = torch.from_numpy(order).to(device)

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """All are [tokens, heads, size]."""
        keys, values = self._cache.keys[self._layer], self._cache.values[self._layer]
        self._layer += 1
        keys.index_copy_(0, self._written, key.to(keys.dtype))
        values.index_copy_(0, self._written, value.to(values.dtype))
        query = query.to(keys.dtype)
        results = [stack.attend(query, keys, values, scale, window) for stack in self._stacks]
        return torch.cat(results).index_select(0, self._order)


class _Stack:
    def __init__(self, tiles: list[Tile], device: torch.device) -> None:
        self.tiles = tiles
        self.queries = max(len(tile.query_positions) for tile in tiles)

        def padded(rows: list[Slots], fill: int) -> torch.Tensor:
            table = np.full((len(rows), max(map(len, rows))), fill, dtype=np.int64)
            for place, row in enumerate(rows):
                table[place, : len(row)] = row
            return torch.from_numpy(table).to(device)

        # A padding query stands at position 0 and so sees one key. Its result is dropped.
        places = [tile.first_query + np.arange(len(tile.query_positions)) for tile in tiles]
        self._query_places = padded(places, 0).flatten()
        self._query_positions = padded([tile.query_positions for tile in tiles], 0)[:, :, None]
        self._key_slots = padded([tile.key_slots for tile in tiles], BLANK_SLOT).flatten()
        self._key_positions = padded([tile.key_positions for tile in tiles], NEVER_VISIBLE)[:, None]
        self._key_owners = padded([tile.key_owners for tile in tiles], SHARED)[:, None]
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}

    def attend(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        count, heads = len(self.tiles), keys.shape[1]
        # Query heads that share a key head become extra queries, so no key is repeated.
        sharing = query.shape[1] // heads
        stacked = query.index_select(0, self._query_places).view(
            count, self.queries, heads, sharing, -1
        )
        stacked = stacked.transpose(1, 2).flatten(2, 3)

        def gather(cached: torch.Tensor) -> torch.Tensor:
            rows = cached.index_select(0, self._key_slots)
            return rows.view(count, -1, *rows.shape[1:]).transpose(1, 2)

        mask = self._mask(window, sharing, query.dtype)
        result = scaled_dot_product_attention(
            stacked, gather(keys), gather(values), mask, scale=scale
        )
        result = result.view(count, heads, self.queries, sharing, -1).transpose(1, 2)
        return result.reshape(count * self.queries, heads * sharing, -1)

    def _mask(self, window: int | None, sharing: int, dtype: torch.dtype) -> torch.Tensor:
        if (window, sharing) not in self._masks:
            own = torch.arange(self.queries, device=self._key_owners.device)[:, None]
            hidden = (self._key_owners != SHARED) & (self._key_owners != own)
            hidden = hidden | (self._key_positions > self._query_positions)
            if window:
                hidden |= self._key_positions <= self._query_positions - window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, sharing] = (
                mask[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2)[:, None]
            )
        return self._masks[window, sharing]


def _alike(tiles: list[Tile]) -> Iterator[list[Tile]]:
    """Group tiles so that one long prompt doesn't make every short one pay for its length."""
    stack: list[Tile] = []
    most_queries = most_keys = work = 0
    for tile in sorted(
        tiles, key=lambda t: (len(t.query_positions), len(t.key_slots)), reverse=True
    ):
        queries, keys = len(tile.query_positions), len(tile.key_slots)
        gathered = (len(stack) + 1) * max(most_keys, keys)
        affordable = (work + queries * keys) * (1 + PADDING_SHARE) + CALL_COST
        if stack and (gathered > STACK_KEYS or gathered * most_queries > affordable):
            yield stack
            stack, most_queries, most_keys, work = [], 0, 0, 0
        stack.append(tile)
        most_queries, most_keys = max(most_queries, queries), max(most_keys, keys)
        work += queries * keys
    yield stack
