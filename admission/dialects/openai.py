"""OpenAI's completions, chat and embeddings, and the paths on which vLLM takes the same bodies."""

from functools import partial
from typing import Any

from admission.bounds.request import Chat, Entries, Malformed, Prompt, Purpose, Request
from admission.dialects import reading, values
from admission.dialects.document import Document
from admission.dialects.prompts import read_messages, read_prompt, with_embeddings

COMPLETIONS_MAX_TOKENS = 16


def read_completions(document: Document) -> Request:
    sent = reading.known(document, frames=True)
    prompts: Entries[Prompt] = ()
    if "prompt" in sent or "prompt_embeds" not in sent:
        prompts = read_prompt("prompt", sent.get("prompt"), sent.get("add_special_tokens", True))
    if "prompt_embeds" in sent:
        prompts = with_embeddings(prompts, "prompt_embeds", sent["prompt_embeds"])
    request = reading.request(document, sent, prompts, prompts="prompt")
    return request._replace(default_max_tokens=COMPLETIONS_MAX_TOKENS)


def read_chat(document: Document) -> Request:
    sent = reading.known(document)
    return _chats(document, sent, [_chat(sent, "messages", sent.get("messages"))])


def read_batch(document: Document) -> Request:
    sent = reading.known(document)
    chats = values.present("messages", sent.get("messages"))
    return _chats(document, sent, values.list_of(partial(_chat, sent))("messages", chats))


def read_embeddings(document: Document) -> Request:
    if document.has("messages") and not document.has("input"):
        return read_chat(document)._replace(purpose=Purpose.EMBED)
    if not document.has("input"):
        return _unknown_shape(document)
    sent = reading.known(document, frames=True)
    inputs = read_prompt("input", document.fields["input"], sent.get("add_special_tokens", True))
    return reading.request(document, sent, inputs, prompts="input")._replace(purpose=Purpose.EMBED)


def read_invocation(document: Document) -> Request:
    """SageMaker's one path, on which vLLM runs a body as the first API that it is valid for."""
    readers = {"messages": read_chat, "prompt": read_completions, "input": read_embeddings}
    keys = list(filter(document.has, readers))
    if len(keys) > 1:
        raise Malformed(keys[1], f"can't be sent beside {keys[0]}. Remove one of them")
    return readers[keys[0]](document) if keys else _unknown_shape(document)


def read_tokenize(document: Document) -> Request:
    if document.has("messages"):
        return read_chat(document)
    # Engines differ on the key for plain text, and no bound but the size applies to it.
    return reading.request(document, reading.known(document), ())


def _chat(sent: dict[str, Any], field: str, messages: Any) -> Chat:
    return reading.chat(field, read_messages(field, messages), sent)


def _chats(document: Document, sent: dict[str, Any], chats: Entries[Prompt]) -> Request:
    key = "max_completion_tokens" if "max_completion_tokens" in sent else "max_tokens"
    return reading.request(document, sent, chats, prompts="messages", max_tokens=key)


def _unknown_shape(document: Document) -> Request:
    """Another API on a path that we know, such as reranking. It is as an unknown path is."""
    return reading.request(document, {}, ())._replace(purpose=Purpose.UNKNOWN)
