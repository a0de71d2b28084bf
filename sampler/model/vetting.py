"""Refusing, at start-up, a model that the engine would get wrong."""

import numpy as np
import torch
from transformers import PretrainedConfig, PreTrainedModel

from admission.errors import SetupError
from sampler.model.batch import Batch
from sampler.model.cache import Cache, Layer
from sampler.model.load import first_line
from sampler.model.runner import Runner

TRIAL_TOKENS = 12
# Of the logits' spread. Rounding stays well below these, and a wrong mask far above.
TOLERANCE = {torch.float32: 0.005, torch.float16: 0.1, torch.bfloat16: 0.25}


def check_layers(config: PretrainedConfig, layers: list[Layer], context: int) -> None:
    """Catches what shows only in a context longer than the trial's."""

    def refuse(reason: str) -> SetupError:
        return SetupError(f"it can't run this {config.model_type} model: {reason}")

    if context > (getattr(config, "max_position_embeddings", None) or context):
        own = config.max_position_embeddings
        raise SetupError(f"--context-tokens is {context}, but the model has only {own} positions")

    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise refuse(f"it has {min(others)} layers")
    if len(layers) < config.num_hidden_layers:
        raise refuse("not all its layers use transformers' attention interface")

    window = getattr(config, "sliding_window", None)
    slides = window and window < context and (not kinds or "sliding_attention" in kinds)
    if slides and not any(layer.window for layer in layers):
        raise refuse(f"it hides its sliding window from attention; set --context-tokens {window}")

    # These change the frequencies of the whole batch once its longest sequence passes a point.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        switch = rope.get("original_max_position_embeddings", 0)
        if context > switch:
            raise refuse(
                f"its longrope positions depend on the batch; set --context-tokens {switch}"
            )


def reference_logits(model: PreTrainedModel, context: int) -> torch.Tensor:
    """What the model, still untouched, makes of the trial prompt."""
    tokens = _trial(model.config.get_text_config().vocab_size, context)
    with torch.inference_mode():
        logits: torch.Tensor = model(torch.from_numpy(tokens).to(model.device)[None]).logits
    return logits[0, -1].float()


def check_against(runner: Runner, expected: torch.Tensor, context: int) -> None:
    """Run the trial prompt our way: in two chunks, and behind another prompt."""
    tokens = _trial(runner.config.vocab_size, context)
    cache = Cache(runner.layers, 2 * len(tokens), runner.dtype, runner.device)
    slots, half = cache.take(len(tokens)), len(tokens) // 2
    first, second = Batch(), Batch()
    first.add_chunk(tokens[:half], slots[:half], outputs=0)
    second.add_chunk(tokens[::-1], cache.take(len(tokens)), outputs=0)
    second.add_chunk(tokens[half:], slots, outputs=1)
    try:
        with torch.inference_mode():
            runner.forward(first, cache)
            (logits,) = runner.forward(second, cache)
        if not (logits - expected).std() <= TOLERANCE[runner.dtype] * expected.std():
            raise ValueError("in a batch, its logits differ from transformers' own")
    except Exception as error:  # Each architecture fails in its own way.
        kind = runner.config.model_type
        raise SetupError(f"it can't run this {kind} model: {first_line(error)}") from error


def _trial(vocabulary: int, context: int) -> np.ndarray:
    return np.array([(37 * n + 260) % vocabulary for n in range(min(TRIAL_TOKENS, context))])
