"""A model's facts, read from its small files without torch or transformers."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from admission.errors import SetupError
from admission.model.chat import ChatTemplate, load_template
from admission.model.files import locate, read_json
from admission.model.tokenizer import Tokenizer

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


@dataclass(frozen=True)
class Model:
    name: str
    vocabulary: int
    context_tokens: int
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
    digest = hashlib.sha256()
    for required in ("config.json", "tokenizer.json"):
        if not (folder / required).is_file():
            raise SetupError(f"it has no {required}")
        digest.update((folder / required).read_bytes())

    config = read_json(folder / "config.json")
    # A multimodal model keeps its language model's numbers one level down.
    config |= config.get("text_config") or {}
    context_tokens = context_tokens or next(filter(None, map(config.get, CONTEXT_KEYS)), None)
    if not context_tokens:
        raise SetupError("config.json states no context length; set --context-tokens")

    tokenizer = Tokenizer(folder / "tokenizer.json")
    return Model(
        name=name,
        vocabulary=config.get("vocab_size") or tokenizer.size,
        context_tokens=context_tokens,
        end_token_ids=_end_ids(config | read_json(folder / "generation_config.json")),
        fingerprint=digest.hexdigest(),
        tokenizer=tokenizer,
        template=load_template(folder),
    )


def _end_ids(config: dict[str, Any]) -> tuple[int, ...]:
    ids = config.get("eos_token_id")
    return (ids,) if isinstance(ids, int) else tuple(ids or ())
