"""The model's own forward pass, with our attention in place of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, PreTrainedModel

from admission.errors import SetupError
from sampler.model.attention import StepAttention
from sampler.model.batch import Batch
from sampler.model.cache import Cache, Layer
from sampler.model.load import first_line

IMPLEMENTATION = "admission_sampler"
# Arguments by which a layer asks for arithmetic that our attention doesn't do.
UNSUPPORTED = {"softcap": "soft-capped attention scores", "s_aux": "attention sinks"}

Attend = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, float | None, int | None], torch.Tensor
]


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
    by_token = [states[0].transpose(0, 1) for states in (query, key, value)]
    return attend(by_token[0], by_token[1], by_token[2], scaling, sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


class Runner:
    def __init__(self, model: PreTrainedModel) -> None:
        self.device, self.dtype = model.device, model.dtype
        self.config = model.config.get_text_config()
        self.layers: list[Layer] = []
        self._model = model
        try:
            model.set_attn_implementation(IMPLEMENTATION)
            first = np.zeros(1, dtype=np.int64)
            with torch.inference_mode():
                self._call(first, first, first, self._note_layer)
        except Exception as error:  # Each architecture fails in its own way.
            raise SetupError(
                f"it can't run this {self.config.model_type} model: {first_line(error)}"
            ) from error

    def forward(self, batch: Batch, cache: Cache) -> torch.Tensor:
        """Write the batch into the cache, and return float32 logits for its outputs."""
        positions = np.concatenate([tile.query_positions for tile in batch.tiles])
        # A chunk in the middle of a prompt wants no logits, but not every kernel takes no rows.
        outputs = np.array(batch.outputs or [0])
        attend = StepAttention(batch, cache, self.device)
        logits = self._call(np.concatenate(batch.tokens), positions, outputs, attend)
        return logits[: len(batch.outputs)].float()

    def _call(
        self, tokens: np.ndarray, positions: np.ndarray, outputs: np.ndarray, attend: Attend
    ) -> torch.Tensor:
        logits: torch.Tensor = self._model(
            input_ids=torch.from_numpy(tokens).to(self.device)[None],
            position_ids=torch.from_numpy(positions).to(self.device)[None],
            logits_to_keep=torch.from_numpy(outputs).to(self.device),
            use_cache=False,
            attend=attend,
        ).logits[0]
        return logits

    def _note_layer(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        _scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        shapes = [(states.shape[1], states.shape[2]) for states in (key, value)]
        self.layers.append(Layer(shapes[0], shapes[1], query.shape[1], window))
        return value.new_zeros(1, query.shape[1], value.shape[2])
