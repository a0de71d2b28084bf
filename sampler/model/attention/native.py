"""Attention by our own kernel, which reads the pages in place. CPU only."""

from ctypes import c_float

import numpy as np
import torch

from sampler.model.attention.backend import Attention, States
from sampler.model.batch import Layout
from sampler.model.native import compiled, pointers
from sampler.model.staging import Staging

NO_WINDOW = 2**31 - 1


class NativeAttention(Attention):
    name = "C kernels"
    page_tokens = 16
    cache_dtype = torch.float32

    def __init__(self, layout: Layout, staging: Staging) -> None:
        runs = np.repeat(np.arange(len(layout.counts)), layout.counts)
        left = layout.lengths[runs] - layout.positions
        # The fields of attention.c's Token.
        fields = layout.slots, layout.positions, runs, layout.counts[runs] - left, left
        self._tokens, self._table = staging.put(np.stack(fields, 1)), staging.put(layout.table)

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
        if query.dtype != torch.float32:
            query, key, value = torch.cat(new, 1).float().split([each.shape[1] for each in new], 1)
        count, heads, size = query.shape
        kernel = compiled(
            "attention.c", HEADS=heads, KEY_HEADS=key.shape[1], SIZE=size, PAGE=self.page_tokens
        )
        result = torch.empty(count, heads, size)
        kernel.attend(
            *pointers(query, key, value, keys, values, result, self._tokens, self._table),
            *(count, query.stride(0), self._table.shape[1], window or NO_WINDOW, c_float(scale)),
        )
        return result
