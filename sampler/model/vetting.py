"""Refusing, at start-up, a model that the engine would get wrong."""

import torch
from transformers import PretrainedConfig, PreTrainedModel

from admission.process.errors import SetupError
from sampler.model.attention.flash import FlashAttention
from sampler.model.attention.portable import PortableAttention
from sampler.model.batch import Batch
from sampler.model.cache import Layer
from sampler.model.runner import Runner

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


class Trial:
    """What transformers makes of a prompt, to hold against the path that will really run."""

    # Two prompts that each cross the edge of one of FlashAttention's pages, in the smallest pages.
    PAGES = 2 * (FlashAttention.page_tokens // PortableAttention.page_tokens + 1)

    @torch.inference_mode()
    def __init__(self, model: PreTrainedModel, context: int) -> None:
        config, self._tolerance = model.config.get_text_config(), TOLERANCE[model.dtype]
        longest = FlashAttention if model.device.type == "cuda" else PortableAttention
        length = min(longest.page_tokens + 4, context)
        self._tokens = [(37 * n + 260) % config.vocab_size for n in range(length)]
        logits = model(torch.tensor([self._tokens], device=model.device)).logits
        self._expected: torch.Tensor = logits[0, -2:].float()

    @torch.inference_mode()
    def check(self, runner: Runner) -> None:
        """Two chunks and a decoding step, on pages out of order, behind another prompt."""
        tokens, length, half = self._tokens, len(self._tokens), len(self._tokens) // 2
        count = -(-length // runner.pages.page_tokens)
        other, own = [[runner.pages.take() for _ in range(count)][::-1] for _ in range(2)]
        first, second, third = Batch(), Batch(), Batch()
        first.add(tokens[:half], half, own, outputs=0)
        second.add(tokens[:0:-1], length - 1, other, outputs=0)
        second.add(tokens[half:-1], length - 1, own)
        third.add(tokens[:1], length, other)
        third.add(tokens[-1:], length, own)
        results = []
        for batch in (first, second, third):
            forward = runner.prepare(batch)
            runner.staging.send()
            results.append(forward()[-1:].clone())
        runner.pages.release(other + own)
        error = (torch.cat(results) - self._expected).std(1)
        if not (error <= self._tolerance * self._expected.std(1)).all():
            raise ValueError("in a batch, its logits differ from transformers' own")
