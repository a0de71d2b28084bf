"""A model's facts, read from its small files without torch or transformers."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from admission.model.chat import ChatTemplate, load_template, special_tokens
from admission.model.checkpoint import context_of, fingerprint, locate, read_json
from admission.model.tokenizer import Tokenizer
from admission.process.errors import SetupError

log = logging.getLogger(__name__)

USUAL_HIDDEN_SIZE = 4096
# These configs leave out whatever equals the default in transformers' code.
SPARSE_CONFIGS = {"gemma3_text": {"vocab_size": 262_208, "max_position_embeddings": 131_072}}
# The ids of a model whose vocabulary we don't know must still fit the integers that engines use.
ANY_VOCABULARY = 2**31
# Taken for a model whose context nobody has told us.
LONG_CONTEXT = 2**18


@dataclass(frozen=True)
class Model:
    name: str
    vocabulary: int
    context_tokens: int
    hidden_size: int
    # Set where every image becomes the same number of tokens.
    image_tokens: int | None
    end_token_ids: tuple[int, ...]
    # Equal to the sampler's when both read the same config and tokenizer.
    fingerprint: str
    # None if it can't be loaded. A guard then estimates.
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    folder: Path | None

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process reads the same files, once."""
        if not self.folder:
            return without_files, (self.name, self.context_tokens)
        return _in_this_process, (self.name, str(self.folder), self.context_tokens)


def without_files(name: str, context_tokens: int | None = None) -> Model:
    """One whose engine is absent, or has the only copy. Its tokens are estimated."""
    context = context_tokens or LONG_CONTEXT
    return Model(name, ANY_VOCABULARY, context, USUAL_HIDDEN_SIZE, None, (), "", None, None, None)


@functools.cache
def _in_this_process(name: str, folder: str, context_tokens: int) -> Model:
    return replace(_shared(folder), name=name, context_tokens=context_tokens)


@functools.cache
def _shared(folder: str) -> Model:
    return _read(folder, Path(folder), context_tokens=1)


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
    config = SPARSE_CONFIGS.get(config.get("model_type", ""), {}) | config
    context_tokens = context_of(config, context_tokens)
    try:
        tokenizer = Tokenizer(folder)
    except SetupError as error:
        log.warning("Cannot load the tokenizer of %s: %s. Its tokens are estimated.", name, error)
        tokenizer = None
    return Model(
        name=name,
        vocabulary=config.get("vocab_size") or (tokenizer.size if tokenizer else ANY_VOCABULARY),
        image_tokens=config.get("mm_tokens_per_image"),
        context_tokens=context_tokens,
        hidden_size=config.get("hidden_size") or config.get("n_embd") or USUAL_HIDDEN_SIZE,
        end_token_ids=_end_ids(folder, config, tokenizer),
        fingerprint=identity,
        tokenizer=tokenizer,
        template=load_template(folder),
        folder=folder.resolve(),
    )


def _end_ids(folder: Path, config: dict[str, Any], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """A chat model often has the end of its turn in only one of these three."""
    ids: list[int] = []
    for source in (config, read_json(folder / "generation_config.json")):
        named = source.get("eos_token_id")
        ids += [named] if isinstance(named, int) else named or ()
    token = special_tokens(folder).get("eos_token")
    if tokenizer and token and len(own := tokenizer.encode(token)) == 1:
        ids += own
    return tuple(dict.fromkeys(ids))
