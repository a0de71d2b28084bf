"""The one thing that a Python caller needs beyond the stubs."""

from typing import Any

import grpc
from google.rpc.status_pb2 import Status

from admission.v1.verdict_pb2 import Refusal


def refusal_of(error: grpc.RpcError) -> Refusal | None:
    """The Refusal in Generate's error, sync or aio. None if the call failed in another way."""
    trailers: Any = error.trailing_metadata() or ()
    status = Status.FromString(dict(iter(trailers)).get("grpc-status-details-bin", b""))
    refusal = Refusal()
    return refusal if any(detail.Unpack(refusal) for detail in status.details) else None
