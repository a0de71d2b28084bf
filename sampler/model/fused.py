"""The Llama family's forward pass, with fused projections and a third of the operations."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import embedding, rms_norm, silu

from sampler.model.network import Attend
from sampler.model.packing import Linear, linear

FAMILY = {"llama", "mistral", "qwen2", "qwen3"}


def can_fuse(config: Any) -> bool:
    quantized = hasattr(config, "quantization_config")
    return config.model_type in FAMILY and config.hidden_act == "silu" and not quantized


class FusedNetwork:
    """It takes the weights out of `model`, a layer at a time, so that they never exist twice."""

    def __init__(self, model: Any, context: int) -> None:
        body = model.model
        self._embeddings = body.embed_tokens.weight.detach()
        self._layers = [_Layer(body.layers.pop(0), model.config) for _ in range(len(body.layers))]
        self._norm = _Norm(body.norm)
        self._head = _joined(model.lm_head)
        positions = torch.arange(context, device=self._embeddings.device)
        cos, sin = (each[0, :, None] for each in body.rotary_emb(self._embeddings, positions[None]))
        # With the sign in the table, a rotation is two products and a swap of halves.
        sin[..., : sin.shape[2] // 2] *= -1
        self._cos, self._sin = cos, sin

    def __call__(
        self, tokens: torch.Tensor, positions: torch.Tensor, outputs: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        hidden = embedding(tokens, self._embeddings)
        cos, sin = self._cos[positions], self._sin[positions]
        for layer in self._layers:
            layer.add_attention(hidden, cos, sin, attend)
            if layer is self._layers[-1]:
                hidden = hidden[outputs]
            layer.add_mlp(hidden)
        return self._head(self._norm(hidden))


class _Layer:
    def __init__(self, layer: Any, config: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._heads = [config.num_attention_heads, config.num_key_value_heads]
        self._head_size, self._scale = attention.head_dim, attention.scaling
        windowed = config if config.model_type == "mistral" else attention
        self._window: int | None = getattr(windowed, "sliding_window", None)
        self._attention_norm = _Norm(layer.input_layernorm)
        self._qkv = _joined(attention.q_proj, attention.k_proj, attention.v_proj)
        self._head_norms = [
            _Norm(getattr(attention, name))
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self._out = _joined(attention.o_proj)
        self._mlp_norm = _Norm(layer.post_attention_layernorm)
        self._gate_and_up = _joined(mlp.gate_proj, mlp.up_proj)
        self._down = _joined(mlp.down_proj)

    def add_attention(
        self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, attend: Attend
    ) -> None:
        heads = self._qkv(self._attention_norm(hidden)).unflatten(1, (-1, self._head_size))
        both, value = heads.tensor_split([sum(self._heads)], 1)
        if self._head_norms:
            pairs = zip(self._head_norms, both.split(self._heads, 1), strict=True)
            both = torch.cat([norm(states) for norm, states in pairs], 1)
        rotated = (both * cos).addcmul_(both.roll(self._head_size // 2, 2), sin)
        query, key = rotated.split(self._heads, 1)
        hidden += self._out(attend(query, key, value, self._scale, self._window).flatten(1))

    def add_mlp(self, hidden: torch.Tensor) -> None:
        gate, up = self._gate_and_up(self._mlp_norm(hidden)).chunk(2, 1)
        hidden += self._down(silu(gate).mul_(up))


class _Norm:
    def __init__(self, norm: Any) -> None:
        self._weight, self._epsilon = norm.weight.detach(), norm.variance_epsilon

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        return rms_norm(states, self._weight.shape, self._weight, self._epsilon)


def _joined(*parts: nn.Linear) -> Linear:
    """One product whose output is those of the parts, side by side."""

    def join(tensors: list[torch.Tensor]) -> torch.Tensor:
        return (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).detach()

    bias = None if parts[0].bias is None else join([part.bias for part in parts])
    return linear(join([part.weight for part in parts]), bias)
