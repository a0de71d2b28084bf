"""What the runner asks of an attention backend."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch

from sampler.model.batch import Layout
from sampler.model.staging import Staging


class States(NamedTuple):
    """What a layer made of the step's tokens, each as [tokens, heads, size]."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor


class Attention(ABC):
    """Laid out once for a step, and called by each layer in turn."""

    name: ClassVar[str]
    page_tokens: ClassVar[int]
    # What the cache holds, if not the model's own type.
    cache_dtype: ClassVar[torch.dtype | None] = None
    # It allocates masks and scores that grow with the context.
    needs_scratch: ClassVar[bool] = True

    @abstractmethod
    def __init__(self, layout: Layout, staging: Staging) -> None: ...

    @abstractmethod
    def __call__(
        self,
        new: States,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        """Write the new keys and values into this layer's cache, and attend over it."""


def write(new: States, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor) -> None:
    for cached, states in ((keys, new.key), (values, new.value)):
        cached.flatten(0, 1).index_copy_(0, slots, states.to(cached.dtype))
