"""A model's forward pass over one row of tokens, with the attention left to its caller."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from sampler.model.attention.backend import States
from sampler.model.cache import Layer
from sampler.model.packing import pack_linear_layers

IMPLEMENTATION = "admission_sampler"
# Arguments by which a layer asks for arithmetic that our attention doesn't do.
UNSUPPORTED = {"softcap": "soft-capped attention scores", "s_aux": "attention sinks"}

# Called by each layer in turn, with its scale and its window.
Attend = Callable[[States, float, int | None], torch.Tensor]
# From tokens, their positions, and the places of those whose logits are wanted, to the logits.
Network = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Attend], torch.Tensor]


def transformers_network(model: PreTrainedModel) -> Network:
    """The model's own code, which serves any architecture."""
    pack_linear_layers(model)
    model.set_attn_implementation(IMPLEMENTATION)

    def network(
        tokens: torch.Tensor, positions: torch.Tensor, outputs: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        logits: torch.Tensor = model(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=outputs,
            use_cache=False,
            attend=attend,
        ).logits[0]
        return logits

    return network


@torch.inference_mode()
def layers_of(network: Network, device: torch.device) -> list[Layer]:
    layers = []

    def note(new: States, _scale: float, window: int | None) -> torch.Tensor:
        query, key, value = new
        shapes = [(states.shape[1], states.shape[2]) for states in (key, value)]
        layers.append(Layer(shapes[0], shapes[1], query.shape[1], window))
        return value.new_zeros(1, query.shape[1], value.shape[2])

    first = torch.zeros(1, dtype=torch.long, device=device)
    network(first, first, first, note)
    return layers


def _attention(
    _module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    for name, feature in UNSUPPORTED.items():
        if others.get(name) is not None:
            raise NotImplementedError(f"it uses {feature}")
    if attention_mask is not None:
        raise NotImplementedError("it builds an attention mask of its own")
    new = States(*(states[0].transpose(0, 1) for states in (query, key, value)))
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    return attend(new, scale, sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
