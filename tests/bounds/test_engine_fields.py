"""The fields with which a request could reach past its own reply."""

import json

import pytest

from admission.dialects import engine_fields, fields
from tests.support.requests import ROOT, judge

HI = {"messages": [{"role": "user", "content": "Hi"}]}
UNSAFE = [
    {"chat_template": "{{ 1 }}"},
    {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    {"stop_regex": "(a+)+$"},
    {"routed_dp_rank": 0},
    {"kv_transfer_params": {"remote_host": "10.0.0.1"}},
    {"vllm_xargs": {"kv_transfer_params": "x"}},
    {"repetition_detection": {"max_pattern_size": 1000000, "min_count": 2}},
    {"repetition_detection": {"max_pattern_size": "1000000", "min_count": 2}},
    {"background": True},
    {"stream_interval": 500},
    {"mm_processor_kwargs": {"min_pixels": 10**12}},
    {"messages": [{"role": "user", "content": [{"image_url": None, "uuid": "theirs"}]}]},
    {"messages": [{"role": "user", "content": [{"image_url": {"max_dynamic_patch": 999}}]}]},
    {"messages": [{"role": "user", "content": [{"video_url": {"min_dynamic_patch": 999}}]}]},
    {"max_dynamic_patch": 999},
    {"images_config": {"image_mode": "large"}},
    {"video_config": {"fps": 999}},
    {"watermark": {"enabled": False}},
]
ORDINARY = [
    {"watermark": {"enabled": True}, "video_config": {}, "use_audio_in_video": False},
    {"background": False, "stream_interval": 1, "kv_transfer_params": None, "stop_regex": []},
    {"repetition_detection": {"max_pattern_size": 20, "min_count": 4}},
    {"chat_template_kwargs": {"enable_thinking": False}, "vllm_xargs": {"length": 5}},
    {"priority": 0, "store": False, "service_tier": "auto", "a_key_of_next_year": 1},
]


@pytest.mark.parametrize("more", UNSAFE, ids=str)
def test_a_field_is_refused_by_name_until_the_policy_allows_it(smol, more):
    (found,) = judge(HI | more, smol, guard=True).violations
    name = found.field.rpartition(".")[2]
    assert name in json.dumps(more)
    assert f"{name} in this tenant's allowed_fields" in found.message
    assert judge(HI | more, smol, guard=True, policy=f"allowed_fields: [{name}]").bounds == []


@pytest.mark.parametrize("more", ORDINARY, ids=str)
def test_what_ordinary_clients_send_passes_unchanged(smol, more):
    assert judge(HI | more, smol, guard=True).passed.adjusted is None


def test_a_call_that_only_counts_is_held_to_them_too(smol):
    body = HI | {"chat_template": "{{ 1 }}"}
    assert judge(body, smol, guard=True, path="/tokenize").bounds == ["unsupported_field"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/embeddings", "/v1/messages"])
def test_a_priority_is_overwritten_unless_it_is_allowed(smol, path):
    body = HI | {"priority": -99}
    assert json.loads(judge(body, smol, guard=True, path=path).passed.adjusted)["priority"] == 0
    allowed = judge(body, smol, guard=True, path=path, policy="allowed_fields: priority")
    assert allowed.passed.adjusted is None


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": "Hi"}),
        ("/invocations", {"input": "Hi"}),
        ("/rerank", {"query": "Hi", "documents": ["Ho"]}),
        ("/v2/embed", {"texts": ["Hi"]}),
        ("/v1/chat/completions/batch", {"messages": [HI["messages"]]}),
    ],
)
def test_the_priority_is_written_in_where_vllm_reads_no_header(smol, path, body):
    def written(policy, **more):
        adjusted = judge(body | more, smol, guard=True, path=path, policy=policy).passed.adjusted
        return adjusted and json.loads(adjusted)["priority"]

    assert written("tenants: {other: {priority: 3}}") == -6
    assert written("tenants: {other: {priority: 3}}", service_tier="flex") > 0
    assert written("tenants: {other: {priority: 3, allowed_fields: priority}}") is None
    assert written("") is None


def test_every_field_of_vllms_request_models_has_a_row():
    models = json.loads((ROOT / "tests/cases/vllm-fields.json").read_text())
    rows = {*fields.KNOWN, *engine_fields.REFUSED, *engine_fields.OVERWRITTEN}
    rows |= {*engine_fields.READ, *engine_fields.PASSED}
    assert {name for model in models.values() for name in model} - rows == set()


@pytest.mark.parametrize(
    "shape",
    [
        "user_{0}_account__session_{1}",
        '{{"device_id":"{0}","account_uuid":"","session_id":"{1}"}}',
    ],
)
def test_claude_codes_sessions_are_one_user(smol, shape):
    def user(device, session):
        body = HI | {"metadata": {"user_id": shape.format(device * 64, f"0f-{session}")}}
        return judge(body, smol, guard=True, path="/v1/messages").passed.user

    assert user("a", 1) == user("a", 2) != user("b", 1)
