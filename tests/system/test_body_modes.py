"""Envoy's streamed body modes: nothing of a body reaches the engine before it is judged."""

import http.client
import json

import pytest

from admission.bounds.table import MIB
from tests.support.gateway import finish
from tests.support.processes import Envoy, eventually, guard
from tests.support.upstream import Upstream

MODE = "request_body_mode: BUFFERED"
EDITS = {
    "FULL_DUPLEX_STREAMED": {
        MODE: "request_body_mode: FULL_DUPLEX_STREAMED\n" + " " * 24 + "request_trailer_mode: SEND"
    },
    # The headers go on before there is a stamp, so here the filter itself must fail closed.
    "STREAMED": {
        MODE: "request_body_mode: STREAMED",
        "failure_mode_allow: true": "failure_mode_allow: false",
        "                      rules:": "                      shadow_rules:",
    },
}


@pytest.fixture(scope="module")
def both():
    policy = "{limits: {request_bytes: 4194304}, passed_paths: [/v1/audio/*]}"
    with Upstream() as engine, guard(policy=policy) as service:
        yield engine, service


@pytest.fixture(scope="module", params=EDITS)
def post(request, both):
    engine, service = both
    ports = {50051: service.port, 8000: engine.server_port}
    with Envoy("ext-proc.yaml", ports, EDITS[request.param]) as envoy:

        def send(body, path="/v1/completions"):
            engine.received.clear()
            connection = http.client.HTTPConnection("127.0.0.1", envoy.port, timeout=60)
            connection.request("POST", path, body)
            return finish(connection), [each.body for each in engine.received]

        yield send


def in_pieces(body):
    return [body[start : start + 50_000] for start in range(0, len(body), 50_000)]


@pytest.mark.parametrize("framing", [bytes, in_pieces], ids=["whole", "chunked"])
@pytest.mark.parametrize("padding", [0, 3 * MIB])
def test_a_body_arrives_whole_changed_or_not_at_all(post, framing, padding):
    def body(**fields):
        return json.dumps({"prompt": "Hi", "user": "u" * padding} | fields).encode()

    reply, received = post(framing(body()))
    assert (reply.status, received == [body()]) == (200, True)
    _, (changed,) = post(framing(body(stop=["a", "a"])))
    assert json.loads(changed)["stop"] == ["a"]
    reply, received = post(framing(body(n=500)))
    assert (reply.verdict, received) == ("n", [])


def test_an_oversized_body_is_refused_and_another_path_passes_whole(post):
    large = b" " * 5 * MIB
    assert post(in_pieces(large))[0].status == 413
    assert post(in_pieces(large), "/v1/audio/transcriptions")[0].status == 413
    assert post(in_pieces(large[:MIB]), "/v1/audio/transcriptions")[1] == [large[:MIB]]


def test_usage_is_settled(post, both):
    _, service = both
    eventually(lambda: not service.metric("admission_running_requests"))
    before = service.metric("admission_usage_tokens_total", kind="output")
    post(b'{"prompt": "Hi"}')
    eventually(lambda: service.metric("admission_usage_tokens_total", kind="output") == before + 2)


@pytest.mark.parametrize(
    ("key", "mode"),
    [("request", "NONE"), ("request", "BUFFERED_PARTIAL"), ("response", "STREAMED")],
)
def test_an_unsafe_mode_is_refused_by_name(both, key, mode):
    line = f"{key}_body_mode: {mode}"
    edits = {MODE: line if key == "request" else f"{MODE}\n{' ' * 24}{line}"}
    engine, service = both
    ports = {50051: service.port, 8000: engine.server_port}
    with Envoy("ext-proc.yaml", ports, edits) as envoy:
        connection = http.client.HTTPConnection("127.0.0.1", envoy.port, timeout=60)
        connection.request("POST", "/v1/completions", b'{"prompt": "Hi"}')
        reply = finish(connection)
    assert (reply.status, f"{key}_body_mode {mode}," in reply.json["error"]["message"]) == (
        500,
        True,
    )
