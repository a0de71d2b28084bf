"""Whatever JSON reaches whichever API, it gets exactly one verdict, and an error in its shape."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.dialects import fields
from admission.dialects.table import DIALECTS
from admission.v1.verdict_pb2 import Refusal
from tests.cases.guard import QUESTION
from tests.support.requests import judge

KINDS = ["text", "image", "image_url", "input_image", "thinking", "tool_use", "tool_result"]
KINDS += ["message", "reasoning", "function_call", "function_call_output", "custom_tool_call"]
KINDS += ["function", "custom", "namespace", "json_schema", "structural_tag", "any", "new"]
INNER = ["content", "text", "thinking", "source", "image_url", "url", "data", "name", "input"]
INNER += ["arguments", "output", "summary", "tools", "tool_calls", "function", "parameters"]
INNER += ["input_schema", "strict", "format", "schema", "effort", "status", "json", "reasoning"]
OUTER = [*fields.KNOWN, "system", "instructions", "text", "reasoning", "thinking", "output_config"]
OUTER += ["truncation", "previous_response_id"]

ROLES = st.sampled_from(["user", "assistant", "system", "developer", "tool"])
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 3, 10**400, "", "a", "incomplete", '{"a": "\\ud83d"}']),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(
            lambda head, rest: head | rest,
            st.fixed_dictionaries(
                {}, optional={"type": st.sampled_from(KINDS) | inner, "role": ROLES}
            ),
            st.dictionaries(st.sampled_from(INNER), inner, max_size=2),
        )
    ),
    max_leaves=6,
)
ITEMS = st.builds(
    lambda kind, rest: {"type": kind, **rest},
    st.sampled_from(KINDS),
    st.dictionaries(st.sampled_from(INNER), VALUES, max_size=3),
)
TURNS = st.lists(
    ITEMS | st.fixed_dictionaries({"role": ROLES, "content": st.lists(ITEMS, max_size=2) | VALUES}),
    min_size=1,
    max_size=3,
)


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.path)
@settings(max_examples=150)
@given(
    turns=TURNS | st.just([QUESTION]),
    tools=st.lists(ITEMS, max_size=1),
    more=st.dictionaries(st.sampled_from(OUTER), VALUES, max_size=2),
    known=st.booleans(),
)
def test_any_json_gets_exactly_one_verdict(agent, dialect, turns, tools, more, known):
    key = "input" if "responses" in dialect.path or "embeddings" in dialect.path else "messages"
    body = {key: [turns] if "batch" in dialect.path else turns, "tools": tools} | more
    if dialect.path == "/completions":
        body = {"prompt": "Hi"} | body
    policy, model = "limits: {max_tokens: 64}", agent if known else None
    judged = judge(body, model, guard=True, path=dialect.path, policy=policy)
    assert bool(judged.passed) != bool(judged.violations)
    if judged.violations:
        assert json.loads(dialect.error(Refusal(violations=judged.violations)).body)["error"]
    elif judged.passed.adjusted:
        again = judge(judged.passed.adjusted, model, guard=True, path=dialect.path, policy=policy)
        assert again.passed.adjusted is None


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": [QUESTION, {"type": "new", "words": "word " * 500}]}),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [{"type": "new", "words": "word " * 500}]}]},
        ),
    ],
)
def test_an_item_of_an_unknown_type_is_estimated(agent, path, body):
    cost = judge(body, agent, guard=True, path=path).passed.cost
    assert (cost.estimated, 500 < cost.prompt_tokens < 560, cost.least < 30) == (True, True, True)


def test_the_limit_is_written_in_under_the_key_of_responses(agent):
    judged = judge(
        {"input": "Hi"}, agent, guard=True, path="/v1/responses", policy="limits: {max_tokens: 64}"
    )
    assert json.loads(judged.passed.adjusted) == {"input": "Hi", "max_output_tokens": 64}


def test_embeddings_have_their_own_default_no_output_and_the_whole_context(agent):
    def embed(inputs, policy="limits: {max_tokens: 64}"):
        return judge({"input": inputs}, agent, guard=True, path="/v1/embeddings", policy=policy)

    passed = embed([[5]] * 2048).passed
    assert (passed.cost.tokens, passed.cost.estimated, passed.adjusted) == (2048, False, None)
    assert (
        embed([[5]] * 2049).bounds == embed([[5]] * 9, "limits: {prompts: 8}").bounds == ["prompts"]
    )
    assert (embed([5] * 8192).bounds, embed([5] * 8193).bounds) == ([], ["prompt_tokens"])


@pytest.mark.parametrize(("policy", "bounds"), [("unknown_paths: pass", []), ("", ["path"])])
def test_another_api_on_invocations_is_as_an_unknown_path(agent, policy, bounds):
    body = {"data": "a", "task": "plugin"}
    assert judge(body, agent, guard=True, path="/invocations", policy=policy).bounds == bounds
