"""The Llama family's forward pass, with its projections and small operations fused."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import embedding

from sampler.model.attention.backend import States
from sampler.model.network import Attend
from sampler.model.operations import Norm, Operations
from sampler.model.packing import Linear, linear

FAMILY = {"llama", "mistral", "qwen2", "qwen3"}


def can_fuse(config: Any) -> bool:
    quantized = hasattr(config, "quantization_config")
    return config.model_type in FAMILY and config.hidden_act == "silu" and not quantized


class FusedNetwork:
    """It takes the weights out of `model`, a layer at a time, so that they never exist twice."""

    def __init__(self, model: Any, context: int, operations: Operations) -> None:
        body, config = model.model, model.config
        self._operations = operations
        self._embeddings = body.embed_tokens.weight.detach()
        self._layers = [_Layer(body.layers.pop(0), config) for _ in range(len(body.layers))]
        self._norm = _norm(body.norm)
        self._head = _joined(model.lm_head)
        positions = torch.arange(context, device=self._embeddings.device)
        angles = body.rotary_emb(self._embeddings, positions[None])
        self._cos, self._sin = (each[0, :, None].contiguous() for each in angles)

    def __call__(
        self, tokens: torch.Tensor, positions: torch.Tensor, outputs: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        do, cos, sin = self._operations, self._cos[positions], self._sin[positions]
        change = embedding(tokens, self._embeddings)
        hidden = torch.zeros_like(change)
        for layer in self._layers:
            heads = layer.heads(do.add_and_norm(hidden, change, layer.attention_norm))
            do.rotate(heads, sum(layer.head_counts[:2]), cos, sin)
            new = States(*heads.split_with_sizes(layer.head_counts, 1))
            attended = attend(new, layer.scale, layer.window).flatten(1)
            if layer is self._layers[-1]:
                hidden, attended = hidden[outputs], attended[outputs]
            normed = do.add_and_norm(hidden, layer.out(attended), layer.mlp_norm)
            change = layer.down(do.gate(layer.gate_and_up(normed)))
        return self._head(do.add_and_norm(hidden, change, self._norm))


class _Layer:
    def __init__(self, layer: Any, config: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        # Of queries, keys and values.
        self.head_counts = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self.scale: float = attention.scaling
        windowed = config if config.model_type == "mistral" else attention
        self.window: int | None = getattr(windowed, "sliding_window", None)
        self.attention_norm = _norm(layer.input_layernorm)
        self._qkv = _joined(attention.q_proj, attention.k_proj, attention.v_proj)
        self._head_norms = [
            _norm(getattr(attention, name))
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self.out = _joined(attention.o_proj)
        self.mlp_norm = _norm(layer.post_attention_layernorm)
        self.gate_and_up = _joined(mlp.gate_proj, mlp.up_proj)
        self.down = _joined(mlp.down_proj)

    def heads(self, normed: torch.Tensor) -> torch.Tensor:
        heads = self._qkv(normed).view(len(normed), sum(self.head_counts), -1)
        if self._head_norms:
            for norm, states in zip(
                self._head_norms, heads.split(self.head_counts, 1), strict=False
            ):
                states.copy_(norm(states))
        return heads


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), module.variance_epsilon)


def _joined(*parts: nn.Linear) -> Linear:
    """One product whose output is those of the parts, side by side."""

    def join(tensors: list[torch.Tensor]) -> torch.Tensor:
        return (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).detach()

    bias = None if parts[0].bias is None else join([part.bias for part in parts])
    return linear(join([part.weight for part in parts]), bias)
