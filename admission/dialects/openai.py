"""An OpenAI-style body as a Request, with fields named as the caller spelled them."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from admission.bounds.request import Malformed, Params, Request
from admission.dialects import fields, values
from admission.dialects.prompts import read_messages, read_prompt

COMPLETIONS_MAX_TOKENS = 16


def read(document: dict[str, Any], chat: bool) -> Request:
    # Null means unset.
    sent = {key: document[key] for key in fields.KNOWN if document.get(key) is not None}
    if sent.get("add_special_tokens") == (not chat):
        del sent["add_special_tokens"]
    if "prompt_embeds" in sent:
        sent.setdefault("prompt", "")

    params, spellings = _read_params(sent, chat)
    foreign = [
        key for key in sent if key in fields.FOREIGN and sent[key] not in fields.FOREIGN[key]
    ]
    if (params.best_of or 0) > (params.n or 1):
        foreign.append("best_of")
    return Request(
        model=values.string("model", sent.get("model", "")),
        prompts=read_messages(sent.get("messages")) if chat else read_prompt(sent.get("prompt")),
        params=params,
        spell=lambda name: spellings.get(name, name),
        rewrite=partial(_rewrite, document, spellings),
        foreign=foreign,
        prompt_extras=_prompt_extras(sent, foreign),
        default_max_tokens=None if chat else COMPLETIONS_MAX_TOKENS,
        overridden_max_tokens=(
            values.integer("max_tokens", sent["max_tokens"])
            if not chat and {"max_tokens", "max_completion_tokens"} <= sent.keys()
            else None
        ),
    )


def _read_params(sent: dict[str, Any], chat: bool) -> tuple[Params, dict[str, str]]:
    read = {key: fields.PARAMETERS[key](key, sent[key]) for key in sent if key in fields.PARAMETERS}
    spellings = {"prompts": "messages" if chat else "prompt"}
    for key in ("stop", "bad_words"):
        if isinstance(sent.get(key), str):
            spellings[f"{key}[0]"] = key

    if "max_completion_tokens" in sent:
        read["max_tokens"] = values.integer("max_completion_tokens", sent["max_completion_tokens"])
        spellings["max_tokens"] = "max_completion_tokens"

    searches = values.boolean("use_beam_search", sent.get("use_beam_search", False))
    if searches and "beam_width" not in read:
        read["beam_width"], spellings["beam_width"] = read.get("n", 1), "n"

    # Chat asks with a flag and a count, completions with the count alone. Both are read in both.
    asked = sent.get("logprobs", False)
    if asked is not False:
        read["logprobs"] = 0 if asked is True else values.integer("logprobs", asked)
    alternatives = values.integer("top_logprobs", sent.get("top_logprobs", 0))
    if alternatives < 0 or 0 <= read.get("logprobs", 0) < alternatives:
        read["logprobs"], spellings["logprobs"] = alternatives, "top_logprobs"
    return Params(**read), spellings


def _prompt_extras(sent: dict[str, Any], foreign: list[str]) -> str | None:
    changing = [key for key in foreign if key in fields.CHANGES_PROMPT]
    if not changing:
        return None
    texts = [sent[key] for key in changing if key in ("tools", "functions", "documents", "suffix")]
    return json.dumps(texts, ensure_ascii=False) if texts else ""


def _rewrite(
    document: dict[str, Any], spellings: Mapping[str, str], changes: Mapping[str, Any]
) -> bytes:
    changed = {spellings.get(name, name): value for name, value in changes.items()}
    try:
        text = json.dumps(
            document | changed, ensure_ascii=False, separators=(",", ":"), allow_nan=False
        )
    except ValueError as error:
        raise Malformed("", "holds a number that is too large, such as 1e400") from error
    return text.encode()
