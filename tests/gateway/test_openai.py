"""Reading OpenAI bodies: ordinary spellings pass, and nothing raises."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.dialects import fields
from admission.dialects.table import CHAT, COMPLETIONS, dialect_of
from admission.v1 import verdict_pb2 as pb
from tests.support.requests import judge, request

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("body", "same_as"),
    [
        ({"prompt": "a", "max_tokens": 8.0, "stop": "x"}, request("a", max_tokens=8, stop=["x"])),
        (
            dict.fromkeys(set(fields.KNOWN) - {"messages"}) | {"prompt": "a"},
            request("a", max_tokens=16),
        ),
        (
            {
                "prompt": "a",
                "n": " 2",
                "top_p": "0.5",
                "ignore_eos": "yes",
                "logit_bias": {"5": "1"},
            },
            request("a", n=2, top_p=0.5, ignore_eos=True, logit_bias={5: 1}, max_tokens=16),
        ),
        ({"prompt": ["a", "b"]}, request("a", "b", max_tokens=16)),
        ({"prompt": [7, 8.0]}, request([7, 8], max_tokens=16)),
        ({"prompt": [[7], [8, 9]]}, request([7], [8, 9], max_tokens=16)),
        (
            {"prompt": "a", "n": 3, "use_beam_search": True},
            request("a", n=3, beam_width=3, max_tokens=16),
        ),
        ({"prompt": "a", "beam_width": 3}, request("a", beam_width=3, max_tokens=16)),
        ({"prompt": "a", "logprobs": 0}, request("a", logprobs=0, max_tokens=16)),
        ({"messages": HELLO, "logprobs": False, "top_logprobs": 0}, request([("user", "Hello")])),
        (
            {"messages": HELLO, "logprobs": True, "top_logprobs": 3},
            request([("user", "Hello")], logprobs=3),
        ),
        (
            {"messages": HELLO, "max_tokens": 9, "max_completion_tokens": 4},
            request([("user", "Hello")], max_tokens=4),
        ),
        (
            {
                "messages": HELLO,
                "tools": [],
                "response_format": {"type": "text"},
                "echo": False,
                "best_of": 1,
            },
            request([("user", "Hello")]),
        ),
        (
            {
                "messages": [
                    {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
                    {"role": "tool", "content": "5"},
                ]
            },
            request([("assistant", ""), ("tool", "5")]),
        ),
        (
            '\ufeff{\r\n "prompt": "\\ud83d\\ude43 \\\\ud83d"\r\n}\r\n'.encode(),
            request("🙃 \\ud83d", max_tokens=16),
        ),
    ],
)
def test_a_body_runs_as_its_native_twin(smol, body, same_as):
    assert judge(body, smol).job == judge(same_as, smol).job


@pytest.mark.parametrize(
    ("body", "bound", "field"),
    [
        (b'{"prompt": "a"', "request_format", ""),
        (b"[]", "request_format", ""),
        (b'{"prompt": "\xff"}', "request_format", ""),
        ('{"prompt": "a"}'.encode("utf-16"), "request_format", ""),
        (b"{}", "request_format", "prompt"),
        (b'{"prompt": "a", "x": NaN}', "request_format", ""),
        (b'{"prompt": "a", "n": NaN}', "request_format", "n"),
        (b'{"prompt": "a", "top_p": 1e999}', "top_p", "top_p"),
        (b'{"prompt": "a", "x": "\\udc00"}', "request_format", ""),
        (b'{"prompt": "\\ud83d\\\\\\ude43"}', "request_format", "prompt"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "request_format", ""),
        (b'{"prompt": "a", "x": ' + b"[" * 10**6 + b"]" * 10**6 + b"}", "json_depth", ""),
        ({"prompt": "a", "n": 10**400}, "n", "n"),
        ({"prompt": "a", "temperature": 10**400}, "temperature", "temperature"),
        ({"prompt": [10**400]}, "vocabulary", "prompt"),
        ({"prompt": "a", "n": True}, "request_format", "n"),
        ({"prompt": "a", "n": "two"}, "request_format", "n"),
        ({"prompt": "a", "temperature": "nan"}, "temperature", "temperature"),
        (
            {"messages": [{"role": "user", "content": None}]},
            "request_format",
            "messages[0].content",
        ),
        ({"prompt": "a", "n": 1.5}, "request_format", "n"),
        ({"prompt": "a", "stop": ["a", "b", 3]}, "request_format", "stop[2]"),
        ({"prompt": "a", "stop": ""}, "stop_strings", "stop"),
        ({"prompt": "a", "logit_bias": {"one": 1}}, "request_format", "logit_bias"),
        ({"prompt": "a", "allowed_token_ids": []}, "allowed_token_ids", "allowed_token_ids"),
        ({"messages": HELLO, "max_completion_tokens": 0}, "max_tokens", "max_completion_tokens"),
        ({"messages": HELLO, "tools": [{}]}, "unsupported_field", "tools"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "unsupported_field",
            "messages[0].content[0]",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_the_field_as_it_was_spelled(smol, body, bound, field):
    judged = judge(body, smol)
    assert (judged.bounds[0], judged.violations[0].field) == (bound, field)
    assert len(judged.violations[0].message) < 200


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 40)
    | st.sampled_from(
        [2**31, 2**63, -(2**63) - 1, 10**400, -(10**400), "user", "text", "7", "\ud83d", '"[{\\']
    )
    | st.floats()
    | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "text", "tool_calls", "7", "]"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=8,
)
messages = st.lists(
    st.fixed_dictionaries({"role": st.just("user"), "content": json_values}), max_size=2
)


@settings(max_examples=1500)
@given(
    base=st.sampled_from([{"prompt": "a"}, {"messages": HELLO}])
    | st.fixed_dictionaries({"messages": messages}),
    more=st.dictionaries(st.sampled_from([*fields.KNOWN, "unknown"]), json_values, max_size=3),
    guard=st.booleans(),
)
def test_any_json_gets_exactly_one_verdict(smol, base, more, guard):
    judged = judge(base | more, smol, guard=guard)
    assert bool(judged.passed) != bool(judged.violations)
    if judged.passed and judged.passed.adjusted:
        assert judge(judged.passed.adjusted, smol, guard=guard).passed.adjusted is None


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("huge", [10**400, -(10**400)], ids=["large", "small"])
def test_a_huge_number_in_any_two_fields_gets_a_verdict(smol, guard, huge):
    for first in fields.KNOWN:
        for second in fields.KNOWN:
            judged = judge({"prompt": "a", first: huge, second: huge}, smol, guard=guard)
            assert bool(judged.passed) != bool(judged.violations)


@given(json_values)
def test_depth_is_that_of_the_structure_and_not_of_brackets_in_strings(smol, value):
    def depth(item):
        inner = item.values() if isinstance(item, dict) else item
        return 1 + max(map(depth, inner), default=0) if isinstance(item, list | dict) else 0

    observed = judge(json.dumps({"x": value}).encode(), smol).findings.observed
    assert observed[pb.BOUND_JSON_DEPTH][0] == 1 + depth(value)


@pytest.mark.parametrize(
    ("path", "dialect"),
    [
        ("/v1/completions?x=/chat/completions", COMPLETIONS),
        ("/openai/deployments/m/chat/completions?api-version=1", CHAT),
        ("//v1/./x/../CHAT//%63ompletions;a=b/#x", CHAT),
        ("/v1\\chat%252Fcompletions%0A", CHAT),
        ("/v1/other?next=/v1/completions", None),
        ("/v1/chat/completions/abc123", None),
    ],
)
def test_paths(path, dialect):
    assert dialect_of(path) == dialect
