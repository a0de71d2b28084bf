"""Reranking, scoring and Cohere's embeddings, which read texts and make no output."""

from collections.abc import Iterator
from typing import Any

from admission.bounds.estimates import as_text
from admission.dialects import reading
from admission.dialects.document import Document
from admission.dialects.prompts import read_content, read_prompt
from admission.request import Chat, Lazy, Malformed, Media, Message, Prompt, Purpose, Request

# The keys of each side of a pair, in all of vLLM's spellings. Each that is there is counted.
QUERIES = ("query", "queries", "text_1", "data_1")
TEXTS = ("documents", "items", "text_2", "data_2", "texts", "inputs", "images")


def read_pairs(document: Document) -> Request:
    """Each document is a prompt. Only some models read the query with it, so that is estimated."""
    body, sent = document.fields, reading.known(document, True, without=("documents",))
    if not (keys := list(filter(document.has, TEXTS))):
        raise Malformed("documents", "is missing or empty")
    if body.get("max_tokens_per_doc") or body.get("max_tokens_per_query"):
        sent.setdefault("truncate_prompt_tokens", -1)
    queries = [each for key in QUERIES for each in _listed(body.get(key))]
    # A query that has an image is checked as a prompt of its own.
    lists = {key: _listed(body[key]) for key in keys}
    lists["query"] = [each for each in queries if isinstance(each, dict)]
    if not (count := sum(map(len, lists.values()))):
        raise Malformed(keys[0], "is missing or empty")
    request = reading.request(
        document, sent, Lazy(range(count), lambda: _prompts(lists)), prompts=keys[0]
    )
    longest = max((as_text(e) for e in queries if not isinstance(e, dict)), key=len, default="")
    beside = [longest, body.get("instruction"), sent.get("chat_template_kwargs")]
    request = request._replace(purpose=Purpose.EMBED, unplaced=list(filter(None, beside)))
    return reading.with_priority_in_body(request)


def read_cohere(document: Document) -> Request:
    """This API cuts a long text off unless it is told not to. Its max_tokens says where."""
    request = read_pairs(document)
    cut = None if document.fields.get("truncate") == "NONE" else request.params.max_tokens or -1
    params = request.params._replace(max_tokens=None, truncate_prompt_tokens=cut)
    return request._replace(params=params)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _prompts(lists: dict[str, list[Any]]) -> Iterator[Prompt]:
    for key, values in lists.items():
        for position, value in enumerate(values):
            field = f"{key}[{position}]"
            if key == "images":
                yield Chat(field, [Message("user", [Media(field, "image", {"url": value})])])
            elif isinstance(value, dict):
                content = read_content(field, value.get("content", value.get("text")))
                yield Chat(field, [Message("user", content)])
            else:
                yield from read_prompt(field, value, framed=True)
