"""Attention from torch's ordinary operations, for any device and architecture.

Keys that many queries read are gathered, and multiplied as a matrix: those of a prompt's chunk,
and those that several decoding rows share. Keys that one row reads are read in place, since
copying them would cost more than using them.
"""

from collections import defaultdict

import numpy as np
import torch

from sampler.model.attention.backend import Attention, States, write
from sampler.model.attention.parts import Chunk, OwnKeys, SharedKeys
from sampler.model.batch import Ints, Layout, shared_spans, slots_at
from sampler.model.staging import Staging

# Rows with up to so many keys go through one softmax, and longer ones by their size's doubling.
ALIKE_KEYS = 512


class PortableAttention(Attention):
    name = "portable attention"
    page_tokens = 16
    # torch reads in place only at this precision.
    cache_dtype = torch.float32

    def __init__(self, layout: Layout, staging: Staging) -> None:
        self._layout, self._slots = layout, staging.put(layout.slots)
        self._plans: dict[tuple[object, ...], _Plan] = {}

    def __call__(
        self,
        new: States,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        write(new, keys, values, self._slots)
        query = new.query
        kind = (window, query.shape[1], keys.shape)
        if kind not in self._plans:
            self._plans[kind] = _Plan(self._layout, window, query.shape[1], keys)
        plan = self._plans[kind]
        return plan.attend(query.float(), keys.flatten(0, 1), values.flatten(0, 1), scale)


class _Plan:
    """A step's parts, for the layers of one shape and window."""

    def __init__(self, layout: Layout, window: int | None, heads: int, keys: torch.Tensor) -> None:
        counts, lengths, table = layout.counts, layout.lengths, layout.table
        places, page_tokens = counts.cumsum() - counts, keys.shape[1]
        # Each run's first key that no other part covers.
        starts = np.maximum(lengths - counts + 1 - window, 0) if window else np.zeros_like(lengths)

        def slots(run: int, start: int, end: int) -> Ints:
            return slots_at(table, run, np.arange(start, end), page_tokens)

        self._chunks = [
            Chunk(
                places[run], counts[run], slots(run, starts[run], lengths[run]), window, heads, keys
            )
            for run in np.flatnonzero(counts > 1)
        ]
        self._shared: list[SharedKeys] = []
        decoding = np.flatnonzero(counts == 1)
        whole = decoding[starts[decoding] == 0]
        for runs, start, end in shared_spans(table, lengths, whole, page_tokens):
            self._shared.append(SharedKeys(places[runs], slots(runs[0], start, end), keys))
            starts[runs] = end

        alike = defaultdict(list)
        for run, size in zip(decoding, (lengths - starts)[decoding].tolist(), strict=True):
            alike[(size // ALIKE_KEYS).bit_length()].append(run)
        self._own = [
            OwnKeys(places[runs], [slots(n, starts[n], lengths[n]) for n in runs], heads, keys)
            for runs in alike.values()
        ]

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        result = query.new_empty(*query.shape[:2], values.shape[2])
        for chunk in self._chunks:
            result[chunk.rows] = chunk.attend(query[chunk.rows], keys, values, scale)
        # The log of each query's softmax denominator, by which the parts are weighed together.
        mass = query.new_empty(*query.shape[:2], 1)
        for own in self._own:
            part, scores = own.attend(query.index_select(0, own.rows), keys, values, scale)
            result.index_copy_(0, own.rows, part)
            if self._shared:
                mass.index_copy_(0, own.rows, scores.logsumexp(2, keepdim=True))
        for shared in self._shared:
            rows = shared.rows
            part, more = shared.attend(query.index_select(0, rows), keys, values, scale)
            so_far = mass.index_select(0, rows)
            mixed = result.index_select(0, rows).lerp_(part, (more - so_far).sigmoid_())
            result.index_copy_(0, rows, mixed)
            mass.index_copy_(0, rows, so_far.logaddexp(more))
        return result
