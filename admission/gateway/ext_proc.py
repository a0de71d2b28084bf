"""Envoy's external processor: one stream for each HTTP request.

The stream ends as soon as the request is judged. Envoy then carries on alone, so the
engine's response never passes through here and a restart can't cut it.
"""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import grpc

from admission.bounds.findings import Checks
from admission.bounds.limits import Limits
from admission.bounds.request import Malformed, Request
from admission.bounds.review import Submission
from admission.bounds.table import MIB
from admission.dialects.errors import HttpError, http_error, openai_error
from admission.dialects.table import BARRED, Dialect, dialect_of, is_barred
from admission.gateway.intake import Intake
from admission.gateway.service import Context
from admission.internal.v1 import ext_proc_pb2 as envoy
from admission.pipeline import Caller, Pipeline
from admission.v1 import verdict_pb2 as pb

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
# What a body without a length takes of the reading budget. It holds that while its client is
# still uploading to Envoy, so a larger guess would let slow clients hold up the others.
CHUNKED_SIZE = MIB
# Envoy's health check notices a drain sooner than this.
QUIET_SECONDS = 2.0

MISCONFIGURED = http_error(
    500,
    {"x-should-retry": "false"},
    message="The gateway's ext_proc filter must send :path, and have request_body_mode: BUFFERED.",
    type="server_error",
    param=None,
    code="gateway_misconfigured",
)


class ExternalProcessor:
    def __init__(self, pipeline: Pipeline, intake: Intake) -> None:
        self._pipeline = pipeline
        self._intake = intake
        self._open_streams = 0
        self._quiet_at = 0.0

    @property
    def busy(self) -> bool:
        """Requests are being judged, or Envoy may not have stopped sending them."""
        return bool(self._open_streams) or time.monotonic() < self._quiet_at

    def handler(self) -> grpc.GenericRpcHandler:
        process: grpc.RpcMethodHandler[bytes, Any] = grpc.stream_stream_rpc_method_handler(
            self.process, None, envoy.ProcessingResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(SERVICE, {"Process": process})

    async def process(self, _: object, context: Context) -> None:
        self._open_streams += 1
        self._quiet_at = time.monotonic() + QUIET_SECONDS
        try:
            if answer := await self._last_answer(context):
                await context.write(answer)
        finally:
            self._open_streams -= 1

    async def _last_answer(self, context: Context) -> envoy.ProcessingResponse | None:
        first = await self._read(context, size=0)
        if first is None:
            return None
        headers = _headers(first.request_headers)
        if not (path := headers.get(":path")):
            return _immediate(MISCONFIGURED)
        caller = Caller("ExtProc", headers.get("x-tenant", ""), headers.get("x-request-id", ""))
        limits = self._pipeline.terms(caller.tenant).limits
        method, has_body = headers.get(":method", ""), not first.request_headers.end_of_stream
        go_on = envoy.ProcessingResponse(request_headers=envoy.PhaseResponse())
        dialect = dialect_of(path)
        if not dialect and is_barred(method, path, limits):
            verdict = await self._pipeline.admit(caller, BARRED)
            return _immediate(openai_error(verdict)) if isinstance(verdict, pb.Refusal) else go_on
        if not dialect or not (has_body or method == "POST"):
            self._pipeline.metrics.unchecked.inc()
            return go_on
        # Envoy's default sends no body at all, and everything would pass unchecked.
        body_mode = first.protocol_config.request_body_mode
        if first.HasField("protocol_config") and body_mode != envoy.BODY_MODE_BUFFERED:
            return _immediate(MISCONFIGURED)

        length = headers.get("content-length", "")
        declared = int(length) if length.isdecimal() else None
        # Judged on the headers: an empty body has no phase, and an oversized one needs no upload.
        if not has_body or (declared or 0) > limits.enforced[pb.BOUND_REQUEST_BYTES]:
            submission = Submission(declared or 0, partial(_decode, b"", dialect, headers))
            verdict = await self._pipeline.admit(caller, submission)
            return _immediate(dialect.error(verdict)) if isinstance(verdict, pb.Refusal) else go_on

        await context.write(go_on)
        second = await self._read(context, CHUNKED_SIZE if declared is None else declared)
        if second is None:
            return None
        body = second.request_body.body
        submission = Submission(len(body), partial(_decode, body, dialect, headers))
        verdict = await self._pipeline.admit(caller, submission)
        if isinstance(verdict, pb.Refusal):
            return _immediate(dialect.error(verdict))
        answer = envoy.ProcessingResponse(request_body=envoy.PhaseResponse())
        if isinstance(adjusted := verdict.measured.adjusted, bytes):
            change = answer.request_body.response
            change.body_mutation.body = adjusted
            # Envoy answers 500 if the old length stays.
            change.header_mutation.CopyFrom(_set({"content-length": str(len(adjusted))}))
        return answer

    async def _read(self, context: Context, size: int) -> envoy.ProcessingRequest | None:
        wire = await self._intake.read(context, size)
        return None if wire is None else envoy.ProcessingRequest.FromString(wire)


def _decode(
    body: bytes, dialect: Dialect, headers: Mapping[str, str], limits: Limits
) -> Checks[Request | None]:
    if headers.get("content-encoding", "").lower() not in ("", "identity"):
        raise Malformed("", "is compressed, and can't be checked. Send it without Content-Encoding")
    request = yield from dialect.decode(body, limits)
    return request and request._replace(charge_quota=True)


def _headers(message: envoy.HttpHeaders) -> dict[str, str]:
    # A gateway that appends to a client's header comes last, and wins.
    return {
        each.key: (each.raw_value or each.value).decode(errors="replace")
        for each in message.headers.headers
    }


def _set(headers: Mapping[str, str]) -> envoy.HeaderMutation:
    mutation = envoy.HeaderMutation()
    for key, value in headers.items():
        mutation.set_headers.add(header=envoy.HeaderValue(key=key, raw_value=value.encode()))
    return mutation


def _immediate(error: HttpError) -> envoy.ProcessingResponse:
    response = envoy.ImmediateResponse(
        status=envoy.HttpStatus(code=error.status),
        headers=_set(error.headers),
        body=error.body,
        details="admission_refused",
    )
    return envoy.ProcessingResponse(immediate_response=response)
