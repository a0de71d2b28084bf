"""A Refusal as a gRPC status."""

from typing import NamedTuple

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2 as details
from google.rpc import status_pb2

from admission.bounds.findings import is_spent_budget
from admission.bounds.table import NAMES
from admission.v1 import verdict_pb2 as pb

ERROR_DOMAIN = "admission.v1"
# Clients fail at random, with RESOURCE_EXHAUSTED, on trailers over 8 KB.
MAX_VIOLATIONS = 8
MAX_DETAIL_BYTES = 3500


# Any other reason lies in the request itself.
CODES = {
    pb.REASON_QUOTA_EXHAUSTED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.REASON_OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.REASON_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    pb.REASON_INTERNAL: grpc.StatusCode.INTERNAL,
    pb.REASON_UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
}


class GrpcError(NamedTuple):
    code: grpc.StatusCode
    message: str
    trailers: tuple[tuple[str, str | bytes], ...]


def as_grpc(refusal: pb.Refusal) -> GrpcError:
    first = refusal.violations[0]
    code = CODES.get(first.reason, grpc.StatusCode.INVALID_ARGUMENT)
    status = status_pb2.Status(code=code.value[0], message=first.message)
    for detail in _details(refusal):
        if status.ByteSize() + detail.ByteSize() < MAX_DETAIL_BYTES:
            status.details.add().Pack(detail)
    trailers: list[tuple[str, str | bytes]] = [
        ("grpc-status-details-bin", status.SerializeToString())
    ]
    # gRPC's own retries read this header, and not RetryInfo.
    if refusal.HasField("retry_after"):
        # A negative one tells them not to retry.
        wait = -1 if is_spent_budget(first) else refusal.retry_after.ToMilliseconds()
        trailers.append(("grpc-retry-pushback-ms", str(wait)))
    return GrpcError(code, first.message, tuple(trailers))


def _details(refusal: pb.Refusal) -> list[Message]:
    shown = pb.Refusal(
        violations=refusal.violations[:MAX_VIOLATIONS], allowances=refusal.allowances
    )
    first = shown.violations[0]
    info = details.ErrorInfo(
        reason=pb.Reason.Name(first.reason).removeprefix("REASON_"),
        domain=ERROR_DOMAIN,
        metadata={"bound": NAMES[first.bound]},
    )
    found: list[Message] = [shown, info]
    if first.reason not in CODES:
        bad_request = details.BadRequest()
        for each in shown.violations:
            reason = NAMES[each.bound].upper()
            bad_request.field_violations.add(
                field=each.field, description=each.message, reason=reason
            )
        found.append(bad_request)
    if first.reason == pb.REASON_QUOTA_EXHAUSTED:
        spent = details.QuotaFailure.Violation(
            subject=NAMES[first.bound], description=first.message
        )
        found.append(details.QuotaFailure(violations=[spent]))
    if refusal.HasField("retry_after"):
        shown.retry_after.CopyFrom(refusal.retry_after)
        found.append(details.RetryInfo(retry_delay=refusal.retry_after))
    return found
