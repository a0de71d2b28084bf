"""OpenAI's completions, chat and embeddings, and the paths on which vLLM takes the same bodies."""

from typing import Any

from admission.dialects import pooling, reading, values
from admission.dialects.document import Document
from admission.dialects.prompts import read_messages, read_prompt, with_embeddings
from admission.request import Entries, Malformed, Prompt, Purpose, Request

COMPLETIONS_MAX_TOKENS = 16
# Engines differ on the key that holds the text for /tokenize.
TOKENIZED = ("prompt", "content", "inputs", "text")


def read_completions(document: Document) -> Request:
    sent = reading.known(document, frames=True)
    prompts: Entries[Prompt] = ()
    if "prompt" in sent or "prompt_embeds" not in sent:
        prompts = read_prompt("prompt", sent.get("prompt"), sent.get("add_special_tokens", True))
    if "prompt_embeds" in sent:
        prompts = with_embeddings(prompts, "prompt_embeds", sent["prompt_embeds"])
    request = reading.request(document, sent, prompts, prompts="prompt")
    return _metered(request, sent)._replace(default_max_tokens=COMPLETIONS_MAX_TOKENS)


def read_chat(document: Document) -> Request:
    sent = reading.known(document)
    return _metered(_chats(document, sent, "messages", sent.get("messages"), several=False), sent)


def read_batch(document: Document) -> Request:
    sent = reading.known(document)
    request = _chats(document, sent, "messages", sent.get("messages"), several=True)
    return reading.with_priority_in_body(request)


def read_embeddings(document: Document) -> Request:
    if not (key := _only_one(document, "input", "messages")):
        return _unknown_shape(document)
    # vLLM takes texts, ids, a chat or several chats under `input`, and chats under `messages`.
    first = value = document.fields[key]
    several = isinstance(value, list) and bool(value) and isinstance(value[0], list)
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, dict):
        sent = reading.known(document, without=("documents",))
        request = _chats(document, {"add_generation_prompt": False} | sent, key, value, several)
    else:
        sent = reading.known(document, frames=True)
        inputs = read_prompt(key, value, sent.get("add_special_tokens", True))
        request = reading.request(document, sent, inputs, prompts=key)
    return reading.with_priority_in_body(request._replace(purpose=Purpose.EMBED))


def read_invocation(document: Document) -> Request:
    """SageMaker's one path, on which vLLM runs a body as the first API that it is valid for."""
    prompt = "prompt" if document.has("prompt") else "prompt_embeds"
    readers = {"messages": read_chat, prompt: read_completions, "input": read_embeddings}
    readers |= dict.fromkeys(pooling.QUERIES, pooling.read_pairs)
    key = _only_one(document, *readers)
    return readers[key](document) if key else _unknown_shape(document)


def read_tokenize(document: Document) -> Request:
    keys = [key for key in TOKENIZED if document.has(key)]
    if document.has("messages"):
        request = read_chat(document)
    else:
        request = reading.request(
            document, reading.known(document), (), prompts=(*keys, "prompt")[0]
        )
    return request._replace(unplaced=[*request.unplaced, *map(document.fields.get, keys)])


def read_detokenize(document: Document) -> Request:
    ids = document.fields.get("tokens")
    prompts = read_prompt("tokens", ids, framed=False) if ids else ()
    return reading.request(document, reading.known(document), prompts, prompts="tokens")


def _metered(request: Request, sent: dict[str, Any]) -> Request:
    """A stream of chat or completions has no usage unless it is asked for."""
    if not request.delivery.streams or request.delivery.reports_usage:
        return request
    options = sent.get("stream_options", {}) | {"include_usage": True}
    # This one does nothing without include_usage. With it, it would change every event.
    options.pop("continuous_usage_stats", None)
    return request._replace(asking_usage=options)


def _chats(
    document: Document, sent: dict[str, Any], key: str, value: Any, several: bool
) -> Request:
    sent = sent | dict(reading.tools_in(key, value))
    shared = reading.chat(key, (), sent)

    def chat(field: str, messages: Any) -> Prompt:
        return shared._replace(field=field, messages=read_messages(field, messages))

    chats = values.list_of(chat)(key, values.present(key, value)) if several else [chat(key, value)]
    limit = "max_completion_tokens" if "max_completion_tokens" in sent else "max_tokens"
    return reading.request(document, sent, chats, prompts=key, max_tokens=limit)


def _only_one(document: Document, *keys: str) -> str | None:
    """Which of them the engine would read depends on the rest of the body, so two are refused."""
    found = list(filter(document.has, keys))
    if len(found) > 1:
        raise Malformed(found[1], f"can't be sent beside {found[0]}. Remove one of them")
    return found[0] if found else None


def _unknown_shape(document: Document) -> Request:
    """Another API on a path that we know, such as a plugin's. It is as an unknown path is."""
    return reading.request(document, {}, ())._replace(purpose=Purpose.UNKNOWN)
