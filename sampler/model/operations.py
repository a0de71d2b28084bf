"""What a fused layer does between its matrix products, in torch and in our own kernels."""

from ctypes import c_float
from typing import NamedTuple

import torch
from torch.nn.functional import rms_norm, silu

from sampler.model.native import compiled, pointers


class Norm(NamedTuple):
    weight: torch.Tensor
    epsilon: float

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        return rms_norm(states, self.weight.shape, self.weight, self.epsilon)


class Operations:
    def add_and_norm(self, hidden: torch.Tensor, change: torch.Tensor, norm: Norm) -> torch.Tensor:
        """Adds to `hidden` in place."""
        return norm(hidden.add_(change))

    def rotate(self, heads: torch.Tensor, count: int, cos: torch.Tensor, sin: torch.Tensor) -> None:
        """Turns each token's first `count` heads by its position, in place."""
        states = heads[:, :count]
        low, high = states.chunk(2, 2)
        turned = torch.cat([-high, low], 2)
        states.mul_(cos).addcmul_(turned, sin)

    def gate(self, both: torch.Tensor) -> torch.Tensor:
        gate, up = both.chunk(2, 1)
        return silu(gate).mul_(up)


class NativeOperations(Operations):
    """Every tensor must be contiguous."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._kernels = compiled("layers.c", BFLOAT16=int(dtype == torch.bfloat16))

    def add_and_norm(self, hidden: torch.Tensor, change: torch.Tensor, norm: Norm) -> torch.Tensor:
        result = torch.empty_like(hidden)
        tensors = pointers(hidden, change, norm.weight, result)
        self._kernels.add_and_norm(*tensors, *hidden.shape, c_float(norm.epsilon))
        return result

    def rotate(self, heads: torch.Tensor, count: int, cos: torch.Tensor, sin: torch.Tensor) -> None:
        rows, every, size = heads.shape
        self._kernels.rotate(*pointers(heads, cos, sin), rows, every, count, size)

    def gate(self, both: torch.Tensor) -> torch.Tensor:
        result = both.new_empty(len(both), both.shape[1] // 2)
        self._kernels.gate(*pointers(both, result), *result.shape)
        return result
