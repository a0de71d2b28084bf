"""The messages of Envoy's external processing protocol, as plain values and back."""

from collections.abc import Mapping
from typing import Any

from admission.capacity.bill import PREEMPTED
from admission.dialects.errors import HttpAnswer, other_error
from admission.internal.v1 import ext_proc_pb2 as pb

# The namespace of the dynamic metadata that the filters after ours read.
NAMESPACE = "admission"
# It orders vLLM's own queue, so only we may set it.
PRIORITY_HEADER = "x-vllm-priority"
# With this header, a reply makes our own Envoy configuration send the request again.
RETRY_HEADER = "x-admission-retry"
PREEMPTED_DETAILS = "admission_preempted"


def headers_of(message: pb.HttpHeaders) -> dict[str, str]:
    # A gateway that appends to a client's header comes last, and wins.
    return {
        each.key.lower(): (each.raw_value or each.value).decode(errors="replace")
        for each in message.headers.headers
    }


def after_headers() -> pb.ProcessingResponse:
    answer = pb.ProcessingResponse()
    answer.request_headers.response.header_mutation.remove_headers.append(PRIORITY_HEADER)
    return answer


def set_length(answer: pb.PhaseResponse, size: int) -> None:
    """Envoy answers 500 if a body is replaced and the old length stays."""
    answer.response.header_mutation.MergeFrom(_set({"content-length": str(size)}))


def set_priority(answer: pb.ProcessingResponse, priority: int) -> None:
    """vLLM takes the lowest number first, and the header over the body."""
    phase = answer.request_headers if answer.HasField("request_headers") else answer.request_body
    phase.response.header_mutation.MergeFrom(_set({PRIORITY_HEADER: str(-priority)}))


def after_reply_phase(message: pb.ProcessingRequest) -> pb.ProcessingResponse | None:
    """Lets a reply's headers or trailers go on. None for any other message."""
    if message.HasField("response_headers"):
        return pb.ProcessingResponse(response_headers=pb.PhaseResponse())
    if message.HasField("response_trailers"):
        return pb.ProcessingResponse(response_trailers=pb.HttpTrailers())
    return None


def stamped(answer: pb.ProcessingResponse, replica: str, **more: Any) -> pb.ProcessingResponse:
    """The last answer to a request that may go on to the engine.

    Without the address of a `replica`, Envoy chooses.
    """
    more |= {"replica": replica} if replica else {}
    answer.dynamic_metadata.update({NAMESPACE: {"judged": True, **more}})
    return answer


def refusal(
    error: HttpAnswer, request_id: str, details: str = "admission_refused"
) -> pb.ProcessingResponse:
    response = pb.ImmediateResponse(
        status=pb.HttpStatus(code=error.status),
        headers=_set(error.headers | {"x-request-id": request_id}),
        body=error.body,
        details=details,
    )
    return pb.ProcessingResponse(immediate_response=response)


def preemption(request_id: str, retried: bool) -> pb.ProcessingResponse:
    """Envoy drops the engine's connection at once. A reply that has begun is broken off.

    One that has not is `retried`, if this Envoy can do so. Otherwise its client is told.
    """
    error = other_error(503, "preempted", PREEMPTED)
    error.headers[RETRY_HEADER if retried else "retry-after"] = "1"
    return refusal(error, request_id, PREEMPTED_DETAILS)


def _set(headers: Mapping[str, str]) -> pb.HeaderMutation:
    mutation = pb.HeaderMutation()
    for key, value in headers.items():
        mutation.set_headers.add(header=pb.HeaderValue(key=key, raw_value=value.encode()))
    return mutation
