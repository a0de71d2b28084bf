"""Refusals on the wire, and responses within their size."""

import json
import math

import grpc
import pytest
from google.rpc.status_pb2 import Status

from admission.dialects.errors import openai_error
from admission.gateway import responses, status
from admission.v1 import verdict_pb2 as pb
from admission.v1.generation_pb2 import ChoiceDelta
from tests.support.requests import judge, request


def detail_names(error):
    details = Status.FromString(dict(error.trailers)["grpc-status-details-bin"]).details
    return [detail.TypeName().rpartition(".")[2] for detail in details]


@pytest.mark.parametrize(
    ("reason", "code", "http", "more"),
    [
        (pb.REASON_QUOTA_EXHAUSTED, grpc.StatusCode.RESOURCE_EXHAUSTED, 429, ["QuotaFailure"]),
        (pb.REASON_OVERLOADED, grpc.StatusCode.RESOURCE_EXHAUSTED, 429, []),
        (pb.REASON_UNAVAILABLE, grpc.StatusCode.UNAVAILABLE, 503, []),
    ],
)
def test_a_retryable_refusal_says_when(reason, code, http, more):
    refusal = pb.Refusal(violations=[{"reason": reason, "bound": pb.BOUND_SAMPLER}])
    refusal.retry_after.FromMilliseconds(1500)
    error, page = status.as_grpc(refusal), openai_error(refusal)
    assert (error.code, page.status) == (code, http)
    assert detail_names(error) == ["Refusal", "ErrorInfo", *more, "RetryInfo"]
    assert (
        dict(error.trailers)["grpc-retry-pushback-ms"] == page.headers["retry-after-ms"] == "1500"
    )
    assert page.headers["retry-after"] == "2"


def test_a_request_that_breaks_everything_fits_in_the_trailers(smol):
    sent = request(
        n=-1, beam_width=999, stop=["", "a" * 999], stop_token_ids=[-1], bad_words=["", "a" * 999],
        logprobs=99, max_tokens=0, min_tokens=-1, temperature=math.nan, top_p=9,
        top_k=-9, model="x",
    )  # fmt: skip
    refusal = pb.Refusal(violations=judge(sent, smol).violations)
    error = status.as_grpc(refusal)
    assert len(refusal.violations) > 8
    assert error.code == grpc.StatusCode.INVALID_ARGUMENT
    assert detail_names(error) == ["Refusal", "ErrorInfo", "BadRequest"]
    assert [key for key, _ in error.trailers] == ["grpc-status-details-bin"]
    assert len(error.trailers[0][1]) < 4000


def test_an_overflow_is_worded_for_agents(smol):
    page = openai_error(pb.Refusal(violations=judge({"prompt": " a" * 9000}, smol).violations))
    error = json.loads(page.body)["error"]
    assert (page.status, error["code"], error["param"]) == (
        400,
        "context_length_exceeded",
        "prompt",
    )
    assert "maximum context length" in error["message"]
    assert "retry-after" not in page.headers


def test_a_backlog_is_merged_and_no_response_passes_a_mebibyte():
    deltas = [ChoiceDelta(index=n % 2, text="é" * 500, token_ids=[n]) for n in range(4000)]
    deltas[-1].finish_reason = "FINISH_REASON_LENGTH"
    packed = responses.pack(deltas)
    assert all(response.ByteSize() < 2**20 and len(response.choices) <= 2 for response in packed)
    odd = responses.merge([d for response in packed for d in response.choices if d.index == 1])
    assert odd == ChoiceDelta(
        index=1, text="é" * 10**6, token_ids=range(1, 4000, 2), finish_reason="FINISH_REASON_LENGTH"
    )
