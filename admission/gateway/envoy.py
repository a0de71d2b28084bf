"""The messages of Envoy's external processing protocol, as plain values and back."""

from collections.abc import Mapping
from typing import Any

from admission.dialects.errors import HttpError
from admission.internal.v1 import ext_proc_pb2 as pb

# The namespace of the dynamic metadata that the filters after ours read.
NAMESPACE = "admission"
# It would let a client jump vLLM's own queue.
PRIORITY_HEADER = "x-vllm-priority"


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


def after_reply_phase(message: pb.ProcessingRequest) -> pb.ProcessingResponse | None:
    """Lets a reply's headers or trailers go on. None for any other message."""
    if message.HasField("response_headers"):
        return pb.ProcessingResponse(response_headers=pb.PhaseResponse())
    if message.HasField("response_trailers"):
        return pb.ProcessingResponse(response_trailers=pb.HttpTrailers())
    return None


def stamped(answer: pb.ProcessingResponse, **more: Any) -> pb.ProcessingResponse:
    """The last answer to a request that may go on to the engine."""
    answer.dynamic_metadata.update({NAMESPACE: {"judged": True, **more}})
    return answer


def refusal(error: HttpError, request_id: str) -> pb.ProcessingResponse:
    response = pb.ImmediateResponse(
        status=pb.HttpStatus(code=error.status),
        headers=_set(error.headers | {"x-request-id": request_id}),
        body=error.body,
        details="admission_refused",
    )
    return pb.ProcessingResponse(immediate_response=response)


def _set(headers: Mapping[str, str]) -> pb.HeaderMutation:
    mutation = pb.HeaderMutation()
    for key, value in headers.items():
        mutation.set_headers.add(header=pb.HeaderValue(key=key, raw_value=value.encode()))
    return mutation
