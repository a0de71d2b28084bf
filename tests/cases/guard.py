"""Requests that a guard could misjudge, each with the bound that must refuse it, or "admit".

The guard knows SmolLM2, and "agent", which is the same model with agent.jinja as its template.
"""

from base64 import b64encode
from struct import pack
from typing import NamedTuple

from tests.support.models import SMOL

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages?beta=true"
# About 2,800 tokens, and four times that is past the context.
LONG = "Rivers carry water to the sea. " * 400
QUESTION = {"role": "user", "content": "Name one river."}

TENANTS = {
    "short-prompts": {"limits": {"prompt_tokens": 500}},
    "short-answers": {"limits": {"max_tokens": 64}},
}


class Case(NamedTuple):
    expect: str
    body: dict
    tenant: str = ""
    path: str = CHAT


def chat(*messages, **fields):
    return {"model": SMOL, "messages": list(messages or [QUESTION]), "max_tokens": 8, **fields}


def asking(content, **fields):
    return chat({"role": "user", "content": content}, **fields)


def after(answer, **fields):
    return chat(QUESTION, {"role": "assistant", **answer}, QUESTION, **fields)


def tool(name, parameters=None, **more):
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def shaped(schema):
    wrapped = {"name": "answer", "schema": schema}
    return chat(response_format={"type": "json_schema", "json_schema": wrapped})


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def png_header(width, height):
    return b64encode(b"\x89PNG\r\n\x1a\n" + pack(">I4sII5x", 13, b"IHDR", width, height)).decode()


def an_object(properties, **more):
    return {"type": "object", "properties": properties, **more}


def hidden(body, path=CHAT):
    """A body that carries a long text where a careless count would miss it."""
    return Case("prompt_tokens", body, "short-prompts", path)


CASES = {
    "own template": hidden(chat(chat_template=LONG)),
    "own template as an argument": hidden(chat(chat_template_kwargs={"chat_template": LONG})),
    "template argument": hidden(chat(model="agent", chat_template_kwargs={"notes": LONG})),
    "tools as an argument": hidden(chat(model="agent", chat_template_kwargs={"tools": [LONG]})),
    "document": hidden(chat(model="agent", documents=[{"title": "A", "text": LONG}])),
    "tool's description": hidden(chat(model="agent", tools=[tool("f", description=LONG)])),
    "thinking part": hidden(after({"content": [{"type": "thinking", "thinking": LONG}]})),
    "part of an unknown type": hidden(asking([{"type": "tool_reference", "name": LONG}])),
    "reasoning": hidden(after({"content": "Nile.", "reasoning": LONG}, model="agent")),
    "vLLM's ids": hidden(chat(kv_transfer_params={"prompt_token_ids": [504] * 3000})),
    "SGLang's ids": hidden(chat(input_ids=[504] * 3000)),
    "mistyped model": hidden(asking(LONG, model=SMOL.lower())),
    "suffix": hidden({"model": SMOL, "prompt": "a", "suffix": LONG}, COMPLETIONS),
    "embeddings": hidden({"model": SMOL, "prompt_embeds": "A" * 10**6}, COMPLETIONS),
    "ids past the vocabulary": Case("vocabulary", chat(input_ids=[10**6])),
    "min_tokens": Case("min_tokens", chat(max_tokens=None, min_tokens=4000), "short-answers"),
    "n_predict": Case("max_tokens", chat(n_predict=4000), "short-answers"),
    "n_predict without end": Case("max_tokens", chat(n_predict=-1), "short-answers"),
    "older key": Case("max_tokens", chat(max_tokens=99, max_completion_tokens=1), "short-answers"),
    "n_cmpl": Case("n", chat(n_cmpl=500)),
    "overflow with an argument": Case(
        "prompt_tokens", asking(LONG * 4, chat_template_kwargs={"enable_thinking": False})
    ),
    "overflow with a tool": Case("prompt_tokens", asking(LONG * 4, tools=[tool("f")])),
    "overflow of an adapter": Case("prompt_tokens", asking(LONG * 4, model=f"{SMOL}:support")),
    "numbers in quotes": Case("admit", chat(max_tokens="8", temperature="0.5", echo="false")),
    "number in quotes over its limit": Case("n", chat(n="500")),
    "reasoning that the template drops": Case(
        "admit", after({"content": "Nile.", "reasoning": LONG}), "short-prompts"
    ),
    "argument that the template drops": Case(
        "admit", chat(chat_template_kwargs={"notes": LONG}), "short-prompts"
    ),
    "overflow in Responses": Case(
        "prompt_tokens", {"model": SMOL, "input": LONG * 4}, path=RESPONSES
    ),
    "output in Responses": Case(
        "max_tokens", {"input": "Hi", "max_output_tokens": 4000}, "short-answers", RESPONSES
    ),
    "instructions": hidden({"model": SMOL, "input": "Hi", "instructions": LONG}, RESPONSES),
    "system in Messages": hidden(chat(system=[{"type": "text", "text": LONG}]), MESSAGES),
    "system after a billing line": hidden(
        chat(system=f"x-anthropic-billing-header\n{LONG}"), MESSAGES
    ),
    "truncation that Messages ignores": hidden(asking(LONG, truncate_prompt_tokens=1), MESSAGES),
    "truncation that Responses ignores": hidden(
        {"model": SMOL, "input": LONG, "truncate_prompt_tokens": 1}, RESPONSES
    ),
    "chat to embed": hidden({"input": [[{"role": "user", "content": LONG}]]}, "/v1/embeddings"),
    "short chat to embed": Case(
        "admit", {"model": SMOL, "input": [QUESTION]}, path="/v1/embeddings"
    ),
    "two things to embed": Case("request_format", chat(input="a"), path="/v1/embeddings"),
    "invocation of embeddings": Case("n", {"prompt_embeds": "AAAA", "n": 300}, path="/invocations"),
    "documents for each of many chats": Case(
        "chat_template", chat(*[[QUESTION]] * 1000, documents=[LONG * 9]), path=f"{CHAT}/batch"
    ),
    "stops in Messages": Case(
        "stop_strings", chat(stop_sequences=[f"s{n}" for n in range(33)]), path=MESSAGES
    ),
    "batch of chats": Case("prompts", chat(*[[QUESTION]] * 2000), path=f"{CHAT}/batch"),
    "wide invocation": Case("n", chat(n=300), path="/invocations"),
    "invocation of two kinds": Case("request_format", chat(prompt=LONG), path="/invocations"),
    "another tokenizer's ids": Case(
        "vocabulary", {"model": SMOL, "input": [[9906, 100257]]}, path="/v1/embeddings"
    ),
    "a thousand tools": Case(
        "tools", chat(tools=[tool(f"t{n}") for n in range(1000)], tool_choice="required")
    ),
    "optional properties": Case(
        "grammar_seconds", shaped(an_object({f"p{n}": {"type": "string"} for n in range(3000)}))
    ),
    "ring of references": Case(
        "grammar",
        shaped(
            {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}}
        ),
    ),
    "empty enum": Case("grammar", shaped(an_object({"colour": {"enum": []}}, required=["colour"]))),
    "unclosed regex": Case("grammar", chat(structured_outputs={"regex": "(ab[c-"})),
    "pixel bomb": Case("image_pixels", asking([image(png_header(30_000, 30_000))])),
    "10 MiB of screenshots": Case("admit", asking([image("A" * 3_500_000)] * 3)),
    "long string in a tool": Case(
        "admit",
        chat(tools=[tool("write", an_object({"text": {"type": "string", "maxLength": 65536}}))]),
    ),
    "recursive tree": Case(
        "admit", shaped(an_object({"children": {"type": "array", "items": {"$ref": "#"}}}))
    ),
    "scoring by echo": Case(
        "admit",
        {"model": SMOL, "prompt": [[504] * 2000] * 4, "echo": True, "logprobs": 1, "max_tokens": 1},
        path=COMPLETIONS,
    ),
}
