"""Judging for somebody else's engine."""

import json
import shutil
from dataclasses import replace

import pytest

from admission.model.chat import ChatTemplate
from admission.model.checkpoint import locate
from admission.v1.verdict_pb2 import ADJUSTMENT_KIND_FILLED_IN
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


IMAGE = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}


def test_overflow_is_left_to_the_engine_under_a_callers_own_template(guard):
    body = {"messages": [{"role": "user", "content": LONG}], "chat_template": "{{ 1 }}"}
    cost = guard(body | {"max_tokens": 500}, policy="allowed_fields: [chat_template]").passed.cost
    assert (cost.estimated, cost.prompt_tokens, cost.output_tokens) == (True, CONTEXT - 1, 500)


@pytest.mark.parametrize(
    ("content", "more", "limit", "whose", "has"),
    [
        (" a" * 200, {}, 100, "tenant", "has 230."),
        (LONG * 9, {}, 100, "tenant", "has at least"),
        (" a" * 200, {"chat_template": "{{ 1 }}"}, 100, "tenant", "has about"),
        (" a" * 200, {"model": "unknown"}, 100, "tenant", "has about"),
        (LONG, {}, 99999, "model", "has 9030."),
        ([LONG, IMAGE], {}, 99999, "model", "has at least 9030."),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_says_how_sure_the_count_is_and_whose_the_limit(
    guard, content, more, limit, whose, has
):
    body = {"messages": [{"role": "user", "content": content}], **more}
    (violation,) = guard(body, policy=f"limits: {{prompt_tokens: {limit}}}").violations
    assert violation.message.startswith(f"This {whose}'s maximum context length")
    assert f"messages {has}" in violation.message


@pytest.mark.parametrize(
    "text", ["Rivers carry water to the sea. ", "河は海へ流れる。", "x[1] = 22;\n"]
)
def test_an_estimate_without_any_tokenizer_is_within_a_half(smol, text):
    estimate = judge({"prompt": text * 100}, None, guard=True).passed.cost.prompt_tokens
    assert estimate == pytest.approx(len(smol.tokenizer.encode(text * 100)), rel=0.5)


def test_the_limit_is_written_in_beside_the_callers_own_bytes_and_reported(guard):
    body = b'{ "messages": [{"role": "user", "content": "\\u00e9"}], "x": 1e400 }\n'
    passed = guard(body, policy="limits: {max_tokens: 64}").passed
    assert passed.adjusted == body[:-2] + b',"max_tokens":64}'
    assert [each.kind for each in passed.adjustments] == [ADJUSTMENT_KIND_FILLED_IN]


@pytest.mark.parametrize("more", [{}, {"truncate_prompt_tokens": -1}])
@pytest.mark.parametrize(("left", "written"), [(162, 98), (20, 10), (2, 1)])
def test_what_is_written_in_fits_the_context_beside_draft_tokens(guard, more, left, written):
    body = {"messages": [{"role": "user", "content": " a" * (CONTEXT - 30 - left)}], **more}
    adjusted = guard(body, policy="limits: {max_tokens: 4096}").passed.adjusted
    assert json.loads(adjusted)["max_tokens"] == written


def test_a_prompt_that_is_cut_to_fit_leaves_the_whole_limit_to_the_output(guard):
    body = {"messages": [{"role": "user", "content": LONG}], "truncate_prompt_tokens": -1}
    adjusted = guard(body, policy="limits: {max_tokens: 4096}").passed.adjusted
    assert json.loads(adjusted)["max_tokens"] == 4096


def test_unknown_models_can_be_refused(smol, guard):
    def bounds(name):
        return guard({"model": name, "prompt": "a"}, policy="unknown_models: refuse").bounds

    assert [bounds(name) for name in ("x", smol.name, f"{smol.name}:lora")] == [["model"], [], []]
    assert judge({"model": f"{smol.name}:lora", "prompt": "a"}, smol).bounds == ["model"]


def test_an_argument_that_a_template_repeats_cannot_fill_memory(guard):
    body = {"messages": HELLO * 4000, "chat_template_kwargs": {"eos_token": "a" * 10**6}}
    assert guard(body).bounds == ["chat_template"]


def test_a_template_that_reads_parts_gets_parts(smol):
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    model = replace(smol, template=ChatTemplate(source, {}))
    body = {"messages": [{"role": "user", "content": [" a", " a"]}, {"role": "x", "content": " a"}]}
    assert judge(body, model, guard=True).passed.cost.prompt_tokens == 3


def test_the_vllm_profile_is_the_stricter_of_the_other_two(guard):
    body = {"prompt": "a", "n": 1000, "stop": list("abcde")}
    assert guard(body, policy="profile: vllm").bounds == ["n", "stop_strings"]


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


def test_an_estimate_counts_the_arguments_of_tool_calls(guard):
    call = {"function": {"name": "write", "arguments": "word " * 2000}}
    body = {"model": "unknown", "messages": [{"role": "assistant", "tool_calls": [call]}]}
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


@pytest.mark.parametrize(
    ("more", "tokens"),
    [({"max_tokens": 128}, 128), ({}, 5000), ({"max_tokens": 128, "truncate": "NONE"}, 5000)],
)
def test_coheres_max_tokens_cuts_the_text_and_is_no_output(guard, more, tokens):
    body = {"texts": [" a" * 5000], **more}
    cost = guard(body, path="/v2/embed", policy="limits: {max_tokens: 64}").passed.cost
    assert (cost.prompt_tokens, cost.output_tokens) == (tokens, 0)
