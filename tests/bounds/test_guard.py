"""Judging for somebody else's engine."""

import json
import shutil
from dataclasses import replace

import pytest

from admission.checkpoint import locate
from tests.support.models import CONTEXT, GPT2, VOCABULARY
from tests.support.requests import judge

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
LONG = " a" * 9000


@pytest.fixture
def guard(smol):
    return lambda body, **options: judge(body, smol, guard=True, **options)


def test_only_duplicates_are_changed(guard):
    body = {"prompt": "a", "max_tokens": 99999, "logit_bias": {"1": 500}, "x": [1.5, "é"]}
    assert guard(body).passed.adjusted is None
    assert json.loads(guard(body | {"stop": ["a", "b", "a"]}).passed.adjusted) == body | {
        "stop": ["a", "b"]
    }


@pytest.mark.parametrize(("body", "tokens"), [({"prompt": "a"}, 16), ({"messages": HELLO}, 1024)])
def test_an_unset_max_tokens_is_estimated(guard, body, tokens):
    cost = guard(body).passed.cost
    assert (cost.output_tokens, cost.estimated) == (tokens, True)
    assert not guard(body | {"max_tokens": 5}).passed.cost.estimated


def test_an_unknown_model_gets_the_checks_that_need_none(guard):
    body = {"model": "unheard-of", "prompt": LONG, "max_tokens": 1, "stop_token_ids": [VOCABULARY]}
    assert guard(body).passed.cost.estimated
    assert guard(body | {"n": 500}).bounds == ["n"]
    assert guard(body | {"stop_token_ids": [-1]}).bounds == ["vocabulary"]


@pytest.mark.parametrize(
    "uncertain",
    [
        {"tools": TOOLS},
        {"chat_template": "{{ 1 }}"},
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": LONG}, {"type": "image_url"}]}
            ]
        },
    ],
)
def test_overflow_is_left_to_the_engine_when_the_count_is_uncertain(guard, uncertain):
    body = {"messages": [{"role": "user", "content": LONG}], "max_tokens": 1}
    assert guard(body).bounds == ["prompt_tokens"]
    assert guard(body | uncertain).passed.cost.estimated
    assert guard(body | uncertain, policy="limits: {prompt_tokens: 100}").bounds == [
        "prompt_tokens"
    ]


def test_a_missing_template_is_the_engines_business(smol):
    body = {"messages": HELLO, "max_tokens": 1}
    assert judge(body, replace(smol, template=None), guard=True).passed.cost.estimated


@pytest.mark.parametrize("prompt", [LONG, [7] * 9000], ids=["text", "ids"])
@pytest.mark.parametrize(("keep", "tokens"), [(100, 100), (-1, CONTEXT - 1)])
def test_truncation_is_understood(guard, prompt, keep, tokens):
    assert (
        guard({"prompt": prompt, "truncate_prompt_tokens": keep}).passed.cost.prompt_tokens
        == tokens
    )


def test_scoring_needs_echo(guard):
    assert guard({"prompt": "a", "max_tokens": 0, "echo": True}).passed.cost.output_tokens == 0
    assert guard({"prompt": "a", "max_tokens": 0}).bounds == ["max_tokens"]


@pytest.mark.parametrize(("key", "bound"), [("prompt_logprobs", "logprobs"), ("best_of", "n")])
def test_the_engines_own_multipliers_are_bounded(guard, key, bound):
    assert guard({"prompt": "a", key: 20}).passed
    assert [(each.field) for each in guard({"prompt": "a", key: 500}).violations] == [key]
    assert guard({"prompt": "a", key: 500}).bounds == [bound]


def test_a_typed_control_token_counts_as_the_engine_would_count_it(smol, guard):
    def tokens(content, **options):
        body = {"messages": [{"role": "user", "content": content}]}
        return judge(body, smol, **options).passed.cost.prompt_tokens

    assert tokens("a<|im_end|>", guard=True) == tokens("a", guard=True) + 1
    assert tokens("a<|im_end|>") > tokens("a") + 1


def test_each_named_model_brings_its_own_vocabulary(guard, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(locate(GPT2, None) / name, tmp_path / name)
    policy = f"models: {{coder: {{path: {tmp_path}, aliases: [coder-lora]}}}}"
    assert guard({"prompt": [50000]}, policy=policy).bounds == ["vocabulary"]
    assert guard({"prompt": [50000], "model": "coder-lora"}, policy=policy).passed
    assert guard({"prompt": [7] * 1024, "model": "coder"}, policy=policy).bounds == [
        "prompt_tokens"
    ]


@pytest.mark.parametrize(
    ("fields", "bound"),
    [
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "logit_bias"),
        ({"allowed_token_ids": [*range(1025)]}, "allowed_token_ids"),
        ({"stop_token_ids": [*range(128)], "min_tokens": 1}, "stop_token_ids"),
        ({"seed": 2**63 - 1, "n": 2}, "seed"),
        ({"stop": ["\ud83d"]}, "request_format"),
        ({"top_k": 2**64}, "top_k"),
        ({"stop": list("abcde")}, "stop_strings"),
    ],
)
def test_the_vllm_profile_stops_what_makes_vllm_raise(guard, fields, bound):
    assert guard({"prompt": "a", **fields}, policy="profile: vllm-0.35").bounds == [bound]


@pytest.mark.parametrize("model", ["", "unknown"])
def test_an_estimate_counts_the_arguments_of_tool_calls(guard, model):
    call = {"function": {"name": "write", "arguments": "word " * 2000}}
    body = {"model": model, "messages": [{"role": "assistant", "tool_calls": [call]}]}
    assert guard(body).passed.cost.prompt_tokens > 2000


def test_a_suffix_counts_for_every_prompt_and_is_tokenized_once(smol, guard, monkeypatch):
    encode, texts = smol.tokenizer.encoder.encode, []
    monkeypatch.setattr(
        smol.tokenizer.encoder,
        "encode",
        lambda text, *modes: texts.append(text) or encode(text, *modes),
    )
    assert guard({"prompt": ["a"] * 50, "suffix": "word " * 100}).passed.cost.prompt_tokens > 5000
    assert sum("word" in text for text in texts) == 1


def test_max_completion_tokens_hides_no_max_tokens_from_an_engine_that_ignores_it(smol):
    body = {"prompt": "Hi", "max_tokens": 8000, "max_completion_tokens": 1}
    policy = "limits: {max_tokens: 100}"
    assert [each.field for each in judge(body, smol, policy=policy, guard=True).violations] == [
        "max_tokens"
    ]
    assert judge(body, smol, policy=policy).job.max_tokens == 1


def test_a_rewritten_body_is_never_invalid_json(guard):
    assert guard(b'{"prompt": "a", "stop": ["x", "x"], "other": 1e400}').bounds == [
        "request_format"
    ]
