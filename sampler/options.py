"""What the sampler was told. The flags' help says what each means."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    context_tokens: int | None = None
    device: str | None = None
    dtype: str = "auto"
    max_sequences: int = 128
    cache_tokens: int | None = None
