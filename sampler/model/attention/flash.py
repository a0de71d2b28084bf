"""torch's paged FlashAttention, which reads the pages in place and needs no masks. CUDA only."""

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn

from sampler.model.attention.backend import Attention, States, write
from sampler.model.batch import Layout
from sampler.model.staging import Staging


class FlashAttention(Attention):
    name = "FlashAttention"
    # FlashAttention 2 takes only multiples of this.
    page_tokens = 256
    needs_scratch = False

    def __init__(self, layout: Layout, staging: Staging) -> None:
        def starts(sizes: np.ndarray) -> torch.Tensor:
            return staging.put(np.concatenate([[0], sizes.cumsum()]).astype(np.int32))

        self._query_starts, self._key_starts = starts(layout.counts), starts(layout.lengths)
        self._slots = staging.put(layout.slots)
        self._lengths = staging.put(layout.lengths.astype(np.int32))
        self._table = staging.put(layout.table.astype(np.int32))
        self._most_queries = int(layout.counts.max())
        # From the table's shape and not its contents, since a graph keeps this number.
        self._most_keys = layout.table.shape[1] * self.page_tokens

    def __call__(
        self,
        new: States,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        write(new, keys, values, self._slots)
        # A lone query sees every key anyway. Only when told of no window on either side does the
        # kernel read a key once for all the heads that share it, and split a long cache.
        unmasked = self._most_queries == 1 and not window
        result = varlen_attn(
            new.query.contiguous(),
            keys,
            values,
            self._query_starts,
            self._key_starts,
            self._most_queries,
            self._most_keys,
            scale=scale,
            # The tokens that a query sees before and after its own. -1 is all.
            window_size=(-1, -1) if unmasked else (window - 1 if window else -1, 0),
            enable_gqa=True,
            seqused_k=self._lengths,
            block_table=self._table,
        )
        assert isinstance(result, torch.Tensor)
        return result
