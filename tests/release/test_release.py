"""What each release offered still works. The files in its folder are its own, and never change."""

import json
from pathlib import Path

import grpc
import openai
import pytest
from click.testing import CliRunner
from google.protobuf import descriptor_pb2, message_factory

from admission.cli import main
from admission.client import refusal_of
from admission.v1.verdict_pb2 import BOUND_BEAM_WIDTH
from tests.release.surface import surface
from tests.support.gateway import Guarded, finish
from tests.support.models import BANANA
from tests.support.processes import Envoy, Service, Valkey, eventually, failure, guard, text_of
from tests.support.requests import request
from tests.support.upstream import PROMPT_TOKENS, Upstream

FIRST, SECOND = RELEASES = [Path(__file__).with_name(name) for name in ("0.1.0", "40363ed")]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def test_every_flag_variable_stub_series_and_overlay_is_still_there(tiny):
    released = {
        line for each in RELEASES for line in (each / "surface.txt").read_text().splitlines()
    }
    assert released - set(surface(tiny)) == set()


@each_release
def test_its_policy_gives_the_same_limits(release):
    for tenant, released in json.loads((release / "limits.json").read_text()).items():
        flags = ["bounds", "--json", "--policy", str(release / "policy.yaml"), "--tenant", tenant]
        rows = json.loads(CliRunner().invoke(main, flags).stdout)
        limits = {row["bound"]: [row["limit"], row["audit_limit"]] for row in rows}
        assert released.items() <= limits.items()


def test_its_policy_still_observes_and_names_models():
    with guard(policy=(FIRST / "policy.yaml").read_text()) as service:
        admission = service.check(request([5] * 4096, model="coder-lora"), "search").admission
    assert [(each.limit, each.observed) for each in admission.audited] == [(4095, 4096)]


def test_its_quota_record_is_read_and_written():
    key, policy = "admission:quota:v1:enforced:other", "limits: {tokens_per_minute: 60}"
    with Valkey() as store, guard("--quota-store", store.url, policy=policy) as service:
        client = store.client
        client.hset(key, mapping={"level": -600, "at": client.time()[0] * 10**6})
        answer = service.check(request([5], max_tokens=59), charge_quota=True)
        assert 600 < answer.refusal.retry_after.ToSeconds() <= 660
        assert client.hkeys(key) == [b"level", b"at"]
        assert -600 <= float(client.hget(key, "level")) < -540


def test_its_ext_proc_file_judges_fails_closed_and_cuts_no_stream():
    with (
        Upstream() as engine,
        guard(policy="engine: {max_sequences: 1}") as service,
        Envoy(FIRST / "ext-proc.yaml", {50051: service.port, 8000: engine.server_port}) as envoy,
    ):
        url = f"http://127.0.0.1:{envoy.port}/v1"
        create = openai.OpenAI(base_url=url, api_key="none", max_retries=0).completions.create
        with pytest.raises(openai.BadRequestError, match="n is 500"):
            create(model="m", prompt="Hi", n=500)
        engine.go_on.clear()
        stream = create(model="m", prompt="Hi", stream=True)
        assert next(stream).choices[0].text == "first"
        assert service.metric("admission_room_used") == 0
        service.close()
        with pytest.raises(openai.InternalServerError, match="503"):
            create(model="m", prompt="Hi")
        engine.go_on.set()
        assert [event.choices[0].text for event in stream] == ["second"]


def test_its_leasing_envoy_file_is_queued_and_billed_and_its_streams_are_left_alone():
    policy, asked = {"engine": {"max_sequences": 1}}, {"prompt": [5] * 10, "stream": True}
    with Guarded(policy, file=SECOND / "ext-proc.yaml") as guarded:
        metric = guarded.service.metric
        guarded.engine.go_on.clear()
        bodies = [asked, asked | {"stream": False}]
        calls = [guarded.begin("/v1/completions", b, headers={"x-tokens": 5}) for b in bodies]
        eventually(lambda: metric("admission_queued_requests") == 1)
        guarded.engine.go_on.set()
        assert b"usage" not in finish(calls[0]).body
        assert finish(calls[1]).status == 200
        eventually(lambda: metric("admission_served_tokens_total") == 10 + 5 + PROMPT_TOKENS + 5)
        assert not any(b"include_usage" in each.body for each in guarded.engine.received)


@each_release
def test_a_client_built_from_its_protos_works_through_its_grpc_gateway(tiny, release):
    files = descriptor_pb2.FileDescriptorSet.FromString((release / "protos.binpb").read_bytes())
    kinds = message_factory.GetMessages(files.file)

    with (
        Service("--model", tiny) as service,
        Envoy(release / "grpc-gateway.yaml", {50051: service.port}) as envoy,
        grpc.insecure_channel(f"127.0.0.1:{envoy.port}") as channel,
    ):

        def call(name, **fields):
            asks, answers = (kinds[f"admission.v1.{name}{end}"] for end in ("Request", "Response"))
            path = f"/admission.v1.AdmissionService/{name}"
            method = channel.unary_stream(path, asks.SerializeToString, answers.FromString)
            return method(asks(**fields))

        def asking(**params):
            return {"prompts": [{"text": "Hi"}], "params": params}

        output = call("Generate", request=asking(max_tokens=2, logit_bias={BANANA: 100}))
        assert text_of(output) == " banana banana"
        refusal = refusal_of(failure(call("Generate", request=asking(beam_width=99))))
        assert refusal.violations[0].bound == BOUND_BEAM_WIDTH
        checked = next(call("Check", openai={"completions": b'{"prompt":"Hi","stop":["a","a"]}'}))
        assert checked.adjusted_openai_body == b'{"prompt":"Hi","stop":["a"]}'
        assert next(call("ListBounds")).bounds[0].unit == "bytes"
