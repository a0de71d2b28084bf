"""What each release offered still works. The files in its folder are its own, and never change."""

from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, message_factory

from admission.client import refusal_of
from admission.v1.verdict_pb2 import BOUND_BEAM_WIDTH
from tests.release.surface import surface
from tests.support.gateway import Guarded, finish
from tests.support.models import BANANA
from tests.support.processes import Envoy, Service, eventually, failure, text_of
from tests.support.upstream import PROMPT_TOKENS

RELEASE = Path(__file__).with_name("db97b73")


def test_every_flag_variable_stub_series_and_overlay_is_still_there(tiny):
    gone = set((RELEASE / "surface.txt").read_text().splitlines()) - set(surface(tiny))
    assert not gone


def test_its_envoy_file_is_queued_and_billed():
    policy, asked = {"engine": {"max_sequences": 1}}, {"prompt": [5] * 10, "stream": True}
    with Guarded(policy, file=RELEASE / "ext-proc.yaml") as guarded:
        metric = guarded.service.metric
        guarded.engine.go_on.clear()
        bodies = [asked, asked | {"stream": False}]
        calls = [guarded.begin("/v1/completions", b, headers={"x-tokens": 5}) for b in bodies]
        eventually(lambda: metric("admission_queued_requests") == 1)
        guarded.engine.go_on.set()
        assert b"usage" not in finish(calls[0]).body
        assert finish(calls[1]).status == 200
        eventually(lambda: metric("admission_served_tokens_total") == 2 * (PROMPT_TOKENS + 5))


def test_a_client_built_from_its_protos_works_through_its_grpc_gateway(tiny):
    files = descriptor_pb2.FileDescriptorSet.FromString((RELEASE / "protos.binpb").read_bytes())
    kinds = message_factory.GetMessages(files.file)

    with (
        Service("--model", tiny) as service,
        Envoy(RELEASE / "grpc-gateway.yaml", {50051: service.port}) as envoy,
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
