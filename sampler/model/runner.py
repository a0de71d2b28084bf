"""A step of the model: its inputs are staged on the host, and then it runs on the device."""

import itertools
from collections.abc import Callable

import numpy as np
import torch

from sampler.model.attention.backend import Attention, States
from sampler.model.batch import Batch, Layout
from sampler.model.cache import Cache
from sampler.model.graphs import Forward
from sampler.model.network import Network
from sampler.model.pages import Pages
from sampler.model.staging import Staging


class Runner:
    def __init__(
        self, network: Network, attention: type[Attention], cache: Cache, pages: Pages, context: int
    ) -> None:
        self.network, self.cache, self.pages = network, cache, pages
        self.device = cache.keys[0].device
        self.staging = Staging(self.device)
        self._attention = attention
        self._context_pages = -(-context // pages.page_tokens)
        self._graphs: dict[int, Forward] = {}

    @torch.inference_mode()
    def record_graphs(self, sizes: list[int], record: Callable[[Forward], Forward]) -> None:
        for rows in sorted(sizes, reverse=True):
            self.staging.begin()
            forward = self._stage(self._padded(Batch(), rows))
            self.staging.send()
            self._graphs[rows] = record(forward)

    def prepare(self, batch: Batch) -> Forward:
        """Begin a step's staging. Once that is sent, the result gives the outputs' logits."""
        self.staging.begin()
        wanted = len(batch.outputs)
        rows = min((size for size in self._graphs if size >= wanted), default=0)
        if rows and batch.only_decodes:
            # Staged first and at the recorded size, the inputs land where the graph reads them.
            self._stage(self._padded(batch, rows))
            model = self._graphs[rows]
        else:
            model = self._stage(batch.layout(self.pages.page_tokens))
        copies = self.pages.copies
        pairs = self.staging.put(np.array([[*copies.values()], [*copies]], dtype=np.int64))

        def forward() -> torch.Tensor:
            if copies:
                self.cache.copy_pages(*pairs)
                copies.clear()
            return model()[:wanted].float()

        return forward

    def _padded(self, batch: Batch, rows: int) -> Layout:
        batch.pad(rows)
        return batch.layout(self.pages.page_tokens, self._context_pages)

    def _stage(self, layout: Layout) -> Forward:
        tokens, positions, outputs = map(
            self.staging.put, (layout.tokens, layout.positions, layout.outputs)
        )
        attention = self._attention(layout, self.staging)
        layers = itertools.cycle(zip(self.cache.keys, self.cache.values, strict=True))

        def attend(new: States, scale: float, window: int | None) -> torch.Tensor:
            return attention(new, *next(layers), scale, window).to(new.value.dtype)

        return lambda: self.network(tokens, positions, outputs, attend)
