"""No other key, path or spelling gets past a bound."""

import json

import pytest

from admission.bounds.limits import Limits
from admission.bounds.table import MIB
from admission.dialects.table import is_barred
from admission.model import load_model
from tests.support.models import SMOL
from tests.support.requests import judge

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
CUT = {"truncate_prompt_tokens": 10}


def said(text, **more):
    return [{"role": "user", "content": text, **more}]


TEXTS = {
    "tokenize": ("/tokenize", lambda text: {"prompt": text}),
    "llama.cpp's tokenize": ("/tokenize", lambda text: {"content": text}),
    "tokenize, oddly spelled": ("/%74okenize", lambda text: {"prompt": text}),
    "tokenize a chat": ("/tokenize", lambda text: {"messages": said(text)}),
    "tokenize beside a chat": ("/tokenize", lambda text: {"messages": HI, "prompt": text}),
    "count a system prompt": ("/v1/messages/count_tokens", lambda t: {"messages": HI, "system": t}),
    "count an input": ("/v1/responses/input_tokens", lambda text: {"input": text}),
    "cut a prompt": (COMPLETIONS, lambda text: {"prompt": text, **CUT}),
    "cut many prompts": (COMPLETIONS, lambda text: {"prompt": [text[::100]] * 100, **CUT}),
    "cut an embedding": ("/v1/embeddings", lambda text: {"input": text, **CUT}),
    "cut a response": ("/v1/responses", lambda text: {"input": text, "truncation": "auto"}),
    "cut a role": (CHAT, lambda text: {"messages": said("Hi", role=text), **CUT}),
    "cut a tool": (CHAT, lambda text: {"messages": HI, "tools": [{"description": text}], **CUT}),
    "cut a mark that each message repeats": (
        CHAT,
        lambda t: {"messages": HI * 100, "chat_template_kwargs": {"eos_token": t[::100]}, **CUT},
    ),
    "detokenize": ("/detokenize", lambda text: {"tokens": [5] * (len(text) // 4)}),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("size", "bounds"), [(MIB, []), (3 * MIB, ["text_bytes"])])
def test_all_text_that_an_engine_tokenizes_is_bounded(smol, name, size, bounds):
    path, body = TEXTS[name]
    sent, policy = body("word " * (size // 5)), "unknown_paths: pass"
    assert judge(sent, smol, guard=True, path=path, policy=policy).bounds == bounds


@pytest.mark.parametrize(
    ("policy", "most"), [("", 8 * MIB), ("limits: {text_bytes: 100}", 100)], ids=["unset", "set"]
)
def test_a_long_context_raises_text_bytes_unless_the_policy_sets_it(policy, most):
    model = load_model(SMOL, context_tokens=MIB)
    for text, bounds in (("é" * (most // 2), []), ("é" * (most // 2) + "a", ["text_bytes"])):
        body = json.dumps({"prompt": text}, ensure_ascii=False).encode()
        assert judge(body, model, guard=True, policy=policy, path="/tokenize").bounds == bounds


def test_a_prompt_that_overflows_the_context_is_still_told_so(smol):
    assert judge({"prompt": "word " * MIB}, smol, guard=True).bounds == ["prompt_tokens"]


@pytest.mark.parametrize(
    ("method", "path", "barred"),
    [
        ("OPTIONS", "/metrics", True),
        ("OPTIONS", "/docs", True),
        ("GET", "/metrics/health", True),
        ("GET", "/metricsx/models", True),
        ("GET", "/llm/metrics/health", True),
        ("GET", "/%6Detrics/v1/completions", True),
        ("POST", "/metrics/v1/completions", True),
        ("POST", "/metrics/../v1/completions", True),
        ("GET", "/anything/completions", True),
        ("OPTIONS", "/v1/models", False),
        ("OPTIONS", "/openai/v1/responses?api-version=1", False),
        ("GET", "/v1/models/metrics/small", False),
        ("GET", "/health?from=/metrics/", False),
        ("POST", "/llm/v1/completions", False),
    ],
)
def test_no_path_reaches_the_engines_metrics(method, path, barred):
    assert is_barred(method, path, Limits(known_paths_only=True)) == barred


@pytest.mark.parametrize(
    ("refused", "more", "field"),
    [
        (
            "chat_template",
            {"chat_template_kwargs": {"chat_template": "x"}},
            "chat_template_kwargs.chat_template",
        ),
        (
            "documents",
            {"chat_template_kwargs": {"documents": []}},
            "chat_template_kwargs.documents",
        ),
        ("vllm_xargs.debug", {"vllm_xargs": {"debug": 1}}, "vllm_xargs.debug"),
        ("chat_template", {"chat_template_kwargs": {"enable_thinking": False}}, None),
        ("priority", {"chat_template_kwargs": {"priority": 1}}, None),
    ],
)
def test_a_refused_field_is_found_wherever_the_engine_reads_it(smol, refused, more, field):
    judged = judge(
        {"messages": HI, **more}, smol, guard=True, policy=f"refused_fields: [{refused}]"
    )
    assert [each.field for each in judged.violations] == ([field] if field else [])


@pytest.mark.parametrize(
    ("more", "bounds"),
    [
        ({"logprob_token_ids": [10**6]}, ["vocabulary"]),
        ({"stop_regex": r"\d+"}, []),
        ({"stop_regex": ["a"] * 33}, ["stop_strings"]),
        ({"stop_regex": ["a"] * 16, "stop": list("abcdefghijklmnopq")}, ["stop_strings"]),
        ({"stop_regex": "a" * 257}, ["stop_string_bytes"]),
    ],
)
def test_another_key_for_the_same_work_meets_the_same_bound(smol, more, bounds):
    policy = "allowed_fields: [stop_regex]"
    assert judge({"prompt": "Hi", **more}, smol, guard=True, policy=policy).bounds == bounds


@pytest.mark.parametrize(
    "more",
    [
        *({key: "a"} for key in ("regex", "ebnf", "grammar", "stop_regex")),
        *(
            {key: 5}
            for key in ("max_output_tokens", "n_predict", "max_new_tokens", "n_cmpl", "n_probs")
        ),
        *({key: [5]} for key in ("input_ids", "logprob_token_ids")),
        {"json_schema": {}},
        {"stop_sequences": ["a"]},
    ],
    ids=lambda more: next(iter(more)),
)
def test_the_sampler_refuses_what_it_would_drop(smol, more):
    judged = judge({"prompt": "Hi", **more}, smol)
    assert (judged.bounds, judged.violations[0].field) == (["unsupported_field"], *more)


def test_the_sampler_takes_one_value_under_several_engines_keys(smol):
    same = {"max_tokens": 5, "n_predict": 5, "max_new_tokens": 5, "n_probs": 0, "grammar": ""}
    body = {"prompt": "Hi", "stop": ["a"], "stop_sequences": ["a"], **same}
    assert judge(body, smol).job.max_tokens == 5
