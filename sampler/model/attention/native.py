"""Attention by our own kernel, which reads the pages in place. CPU only."""

from ctypes import c_float

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from sampler.model.attention.backend import Attention, States
from sampler.model.batch import Ints, Layout, shared_spans
from sampler.model.native import compiled, pointers
from sampler.model.packing import HAS_MATRIX_UNIT
from sampler.model.staging import Staging

NO_WINDOW = 2**31 - 1
# In bfloat16, torch's own kernel uses the processor's matrix unit if it has one. That pays for
# gathering the pages once a chunk of so many tokens attends to so many.
DEEP_COUNT, DEEP_LENGTH = 64, 700
# So many decoding tokens that share pages read them sooner together than each by itself.
FAMILY = 8


class NativeAttention(Attention):
    name = "C kernels"
    page_tokens = 16

    def __init__(self, layout: Layout, staging: Staging) -> None:
        runs = np.repeat(np.arange(len(layout.counts)), layout.counts)
        left = layout.lengths[runs] - layout.positions
        deep = (layout.counts >= DEEP_COUNT) & (layout.lengths >= DEEP_LENGTH) & HAS_MATRIX_UNIT
        ends, after = layout.counts.cumsum(), np.where(left > 1, np.arange(len(runs)) + 1, -1)
        # The fields of attention.c's Token.
        fields = layout.slots, layout.positions, runs, layout.counts[runs] - left, after
        tokens = np.stack((*fields, np.zeros_like(runs), deep[runs]), 1)
        self._tokens, self._table = staging.put(tokens), staging.put(layout.table)
        together = _in_families(tokens, layout, self.page_tokens)
        self._together = None if together is None else staging.put(together)
        # For each deep run: its tokens' place in the step, and its length.
        self._deep = {
            int(run): (slice(ends[run] - layout.counts[run], ends[run]), int(layout.lengths[run]))
            for run in np.flatnonzero(deep)
        }
        self._masks: dict[int, torch.Tensor] = {}

    def __call__(
        self,
        new: States,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        """The three states must lie side by side in one tensor, as fused layers leave them."""
        query, key, value = new
        count, heads, size = query.shape
        halved = query.dtype == torch.bfloat16
        shapes = {"HEADS": heads, "KEY_HEADS": key.shape[1], "SIZE": size, "PAGE": self.page_tokens}
        result, leaves_deep = query.new_empty(count, heads, size), halved and not window
        rows, running = self._tokens, None
        if self._together is not None and not window:
            rows, running = self._together, torch.empty(count, heads, size + 2, dtype=torch.float32)
        compiled("attention.c", BFLOAT16=int(halved), **shapes).attend(
            *pointers(query, key, value, keys, values, result, running, rows, self._table),
            *(count, query.stride(0), self._table.shape[1], window or NO_WINDOW, c_float(scale)),
            leaves_deep,
        )
        for run, (tokens, length) in self._deep.items() if leaves_deep else ():
            result[tokens] = self._attend_deep(query[tokens], keys, values, run, length, scale)
        return result

    def _attend_deep(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        run: int,
        length: int,
        scale: float,
    ) -> torch.Tensor:
        pages = self._table[run, : -(-length // self.page_tokens)]
        # Within a page, each head's tokens lie together.
        by_head = -1, keys.shape[2], self.page_tokens, keys.shape[3]
        history = (
            each.view(by_head)[pages].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for each in (keys, values)
        )
        # torch's own causal mask fits only a whole prompt, and spares it half the work.
        whole = len(query) == length
        if not whole and run not in self._masks:
            hidden = query.new_full((len(query), length), -torch.inf)
            self._masks[run] = hidden.triu_(length - len(query) + 1)
        attended = scaled_dot_product_attention(
            query.transpose(0, 1)[None],
            next(history),
            next(history),
            self._masks.get(run),
            is_causal=whole,
            scale=scale,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1)


def _in_families(tokens: Ints, layout: Layout, page_tokens: int) -> Ints | None:
    """The tokens, with those that decode after one prefix linked. None if there are no such."""
    if len(decoding := np.flatnonzero(layout.counts == 1)) < FAMILY:
        return None
    linked, places = tokens.copy(), layout.counts.cumsum() - 1
    for runs, start, end in shared_spans(layout.table, layout.lengths, decoding, page_tokens):
        if not start and len(rows := places[runs]) >= FAMILY:
            shared = [end // page_tokens] * len(rows)
            # Their `before`, `next` and `shared`.
            linked[rows, 3:6] = np.transpose([range(len(rows)), [*rows[1:], -1], shared])
    return linked if linked[:, 5].any() else None
