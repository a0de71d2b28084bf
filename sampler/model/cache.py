"""Keys and values for a fixed number of tokens, handed out slot by slot.

Any slot can hold any token. Nothing fragments, so the cache is full exactly when
admission's ledger says so.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Slots = NDArray[np.int64]

# Padding reads this slot. Nobody owns it, so one job's NaN can never reach another.
BLANK_SLOT = 0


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
        self, layers: list[Layer], tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        def allocate(shape: tuple[int, int]) -> torch.Tensor:
            # Zeros touch every page: memory that is missing shows now, and not under load.
            return torch.zeros(tokens + 1, *shape, dtype=dtype, device=device)

        self.keys = [allocate(layer.key_shape) for layer in layers]
        self.values = [allocate(layer.value_shape) for layer in layers]
        # A stack: the slots from `held` on are free.
        self._slots = np.arange(1, tokens + 1, dtype=np.int64)
        self.held = 0

    def take(self, count: int) -> Slots:
        if self.held + count > len(self._slots):
            raise MemoryError("admission sent more than the cache holds")
        self.held += count
        return np.sort(self._slots[self.held - count : self.held])

    def give_back(self, slots: Slots) -> None:
        self._slots[self.held - len(slots) : self.held] = slots
        self.held -= len(slots)
