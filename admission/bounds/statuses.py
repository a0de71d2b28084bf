"""The HTTP status of a refusal, which is the same in every API."""

from admission.v1 import verdict_pb2 as pb

STATUSES = {
    pb.REASON_QUOTA_EXHAUSTED: 429,
    pb.REASON_OVERLOADED: 429,
    pb.REASON_UNAVAILABLE: 503,
    pb.REASON_INTERNAL: 500,
    pb.REASON_UNAUTHENTICATED: 401,
}
STATUSES_OF_BOUNDS = {pb.BOUND_REQUEST_BYTES: 413, pb.BOUND_STORED_RESPONSE: 404}


def status_of(refusal: pb.Refusal) -> int:
    first = refusal.violations[0]
    return STATUSES_OF_BOUNDS.get(first.bound) or STATUSES.get(first.reason, 400)
