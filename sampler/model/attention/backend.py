"""What the runner asks of an attention backend."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch

from sampler.model.batch import Layout
from sampler.model.staging import Staging


class Attention(ABC):
    """Laid out once for a step, and called by each layer in turn."""

    page_tokens: ClassVar[int]
    # What the cache holds, if not the model's own type.
    cache_dtype: ClassVar[torch.dtype | None] = None

    @abstractmethod
    def __init__(self, layout: Layout, staging: Staging) -> None: ...

    @abstractmethod
    def __call__(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        """The query and the result are [tokens, heads, size]. The rest is one layer's cache."""
