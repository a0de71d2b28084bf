"""The ways to run a model, from the fastest to the one that any device and architecture has."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from sampler.model.attention.backend import Attention
from sampler.model.attention.flash import FlashAttention
from sampler.model.attention.native import NativeAttention
from sampler.model.attention.portable import PortableAttention
from sampler.model.fused import FusedNetwork, can_fuse
from sampler.model.network import Network, transformers_network
from sampler.model.operations import NativeOperations, Operations


class ComputePath(NamedTuple):
    fused: bool = False
    attention: type[Attention] = PortableAttention
    graphs: bool = False

    def __str__(self) -> str:
        layers = "fused layers" if self.fused else "transformers' layers"
        return f"{layers}, {self.attention.name}{', CUDA graphs' if self.graphs else ''}"

    def network(self, model: PreTrainedModel, context: int) -> Network:
        if not self.fused:
            return transformers_network(model)
        native = self.attention is NativeAttention
        return FusedNetwork(
            model, context, NativeOperations(model.dtype) if native else Operations()
        )


def paths_for(model: PreTrainedModel) -> list[ComputePath]:
    """Each gives up one thing that the one before it has."""
    paths = [ComputePath()]
    if can_fuse(model.config):
        paths.append(paths[-1]._replace(fused=True))
        if model.device.type == "cpu" and model.dtype != torch.float16:
            paths.append(paths[-1]._replace(attention=NativeAttention))
    if model.device.type == "cuda" and model.dtype != torch.float32:
        paths.append(paths[-1]._replace(attention=FlashAttention))
        paths.append(paths[-1]._replace(graphs=True))
    return paths[::-1]


def why_no_faster(model: PreTrainedModel) -> str:
    """The reason for the first of `paths_for`."""
    if model.device.type == "cuda" and model.dtype == torch.float32:
        return "FlashAttention needs --dtype bfloat16 or float16"
    if not can_fuse(model.config):
        return f"it has no fused layers for this {model.config.model_type} model"
    if model.device.type == "cpu" and model.dtype == torch.float16:
        return "its C kernels need --dtype float32 or bfloat16"
    return "that is its fastest way on this device"
