"""The ways to run a model, from the fastest to the one that any device and architecture has."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from sampler.model.attention.backend import Attention
from sampler.model.attention.flash import FlashAttention
from sampler.model.attention.portable import PortableAttention
from sampler.model.fused import can_fuse


class ComputePath(NamedTuple):
    fused: bool = False
    attention: type[Attention] = PortableAttention
    graphs: bool = False

    def __str__(self) -> str:
        layers = "fused layers" if self.fused else "transformers' layers"
        attention = "FlashAttention" if self.attention is FlashAttention else "portable attention"
        return f"{layers}, {attention}{', CUDA graphs' if self.graphs else ''}"


def paths_for(model: PreTrainedModel) -> list[ComputePath]:
    """Each gives up one thing that the one before it has."""
    paths = [ComputePath()]
    if can_fuse(model.config):
        paths.append(paths[-1]._replace(fused=True))
    if model.device.type == "cuda" and model.dtype != torch.float32:
        paths.append(paths[-1]._replace(attention=FlashAttention))
        paths.append(paths[-1]._replace(graphs=True))
    return paths[::-1]
