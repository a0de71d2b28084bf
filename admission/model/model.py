"""A model's facts, read from its small files without torch or transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from admission.checkpoint import context_of, fingerprint, locate, read_json
from admission.errors import SetupError
from admission.model.chat import ChatTemplate, load_template
from admission.model.tokenizer import Tokenizer

USUAL_HIDDEN_SIZE = 4096


@dataclass(frozen=True)
class Model:
    name: str
    vocabulary: int
    context_tokens: int
    hidden_size: int
    end_token_ids: tuple[int, ...]
    # Equal to the sampler's when both read the same config and tokenizer.
    fingerprint: str
    tokenizer: Tokenizer
    template: ChatTemplate | None


def load_model(name: str, revision: str | None = None, context_tokens: int | None = None) -> Model:
    try:
        return _read(name, locate(name, revision), context_tokens)
    except (SetupError, OSError) as error:
        raise SetupError(f"Cannot load the model {name}: {error}.") from error


def _read(name: str, folder: Path, context_tokens: int | None) -> Model:
    identity = fingerprint(folder)
    config = read_json(folder / "config.json")
    # A multimodal model keeps its language model's numbers one level down.
    config |= config.get("text_config") or {}
    context_tokens = context_of(config, context_tokens)
    tokenizer = Tokenizer(folder / "tokenizer.json")
    return Model(
        name=name,
        vocabulary=config.get("vocab_size") or tokenizer.size,
        context_tokens=context_tokens,
        hidden_size=config.get("hidden_size") or config.get("n_embd") or USUAL_HIDDEN_SIZE,
        end_token_ids=_end_ids(config | read_json(folder / "generation_config.json")),
        fingerprint=identity,
        tokenizer=tokenizer,
        template=load_template(folder),
    )


def _end_ids(config: dict[str, Any]) -> tuple[int, ...]:
    ids = config.get("eos_token_id")
    return (ids,) if isinstance(ids, int) else tuple(ids or ())
