"""Keys and values for a fixed number of pages. A slot is one token's place in them."""

import math
from typing import NamedTuple

import torch

from sampler.model.pages import Pages


class Layer(NamedTuple):
    """One attention layer, as it showed itself when the model first ran."""

    key_shape: tuple[int, int]
    value_shape: tuple[int, int]
    query_heads: int
    window: int | None

    @property
    def numbers_per_token(self) -> int:
        return math.prod(self.key_shape) + math.prod(self.value_shape)


class Cache:
    def __init__(
        self, layers: list[Layer], pages: Pages, dtype: torch.dtype, device: torch.device
    ) -> None:
        def allocate(shape: tuple[int, int]) -> torch.Tensor:
            # Zeros touch all of it: memory that is missing shows now, and not under load.
            size = (pages.count + 1, pages.page_tokens, *shape)
            return torch.zeros(size, dtype=dtype, device=device)

        # For each layer, [pages, tokens, heads, size]. A backend may order a page in its own way.
        self.keys = [allocate(layer.key_shape) for layer in layers]
        self.values = [allocate(layer.value_shape) for layer in layers]

    def copy_pages(self, sources: torch.Tensor, destinations: torch.Tensor) -> None:
        for cached in self.keys + self.values:
            cached.index_copy_(0, destinations, cached.index_select(0, sources))
