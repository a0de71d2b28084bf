"""Envoy's external processor: one stream for each HTTP request.

Where Envoy asks for a lease, the request waits for room, and holds it until Envoy closes the
stream. Otherwise the stream ends as soon as the request is judged. Either way the engine's
reply never passes through here, so a restart can't cut it.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc

from admission.bounds.review import Submission
from admission.bounds.table import MIB
from admission.capacity.lease import Lease
from admission.dialects.errors import openai_error, other_error, rate_limit_headers
from admission.dialects.table import UNKNOWN, Dialect, dialect_of, is_barred
from admission.gateway import envoy
from admission.gateway.intake import Intake
from admission.gateway.reports import Reports
from admission.gateway.service import Context
from admission.internal.v1.ext_proc_pb2 import (
    BODY_MODE_BUFFERED,
    ProcessingRequest,
    ProcessingResponse,
)
from admission.pipeline import Caller, Pipeline
from admission.v1 import verdict_pb2 as pb

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
# With this in its metadata, a stream asks for a lease. Its value is the most seconds to wait.
LEASE_KEY = "x-admission-lease"
# What a body without a length takes of the reading budget. It holds that while its client is
# still uploading to Envoy, so a larger guess would let slow clients hold up the others.
CHUNKED_SIZE = MIB
# Envoy's health check notices a drain sooner than this.
QUIET_SECONDS = 2.0

MISCONFIGURED = other_error(
    500,
    "gateway_misconfigured",
    "The gateway's ext_proc filter must send :path, and have request_body_mode: BUFFERED.",
    retry=False,
)


class ExternalProcessor:
    def __init__(self, pipeline: Pipeline, intake: Intake, reports: Reports) -> None:
        self._pipeline = pipeline
        self._intake = intake
        self._reports = reports
        self._open_streams = 0
        self._quiet_at = 0.0

    @property
    def busy(self) -> bool:
        """Requests are judged or leased, or Envoy may not have stopped sending them."""
        return bool(self._open_streams) or time.monotonic() < self._quiet_at

    def handler(self) -> grpc.GenericRpcHandler:
        process: grpc.RpcMethodHandler[bytes, Any] = grpc.stream_stream_rpc_method_handler(
            self.process, None, ProcessingResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(SERVICE, {"Process": process})

    async def process(self, _: object, context: Context) -> None:
        self._open_streams += 1
        self._quiet_at = time.monotonic() + QUIET_SECONDS
        try:
            if (first := await self._read(context, size=0)) is not None:
                await self._process(first, context)
        finally:
            self._open_streams -= 1

    async def _process(self, first: ProcessingRequest, context: Context) -> None:
        headers = envoy.headers_of(first.request_headers)
        if not (path := headers.get(":path")):
            return await context.write(envoy.refusal(MISCONFIGURED))
        caller = Caller("ExtProc", headers.get("x-tenant", ""), headers.get("x-request-id", ""))
        limits = self._pipeline.terms(caller.tenant).limits
        method, has_body = headers.get(":method", ""), not first.request_headers.end_of_stream
        dialect = dialect_of(path)
        if not dialect and is_barred(method, path, limits):
            return await context.write(await self._judge_on_headers(caller, UNKNOWN, None))
        if not dialect or not (has_body or method == "POST"):
            self._pipeline.metrics.unchecked.inc()
            return await context.write(envoy.stamped(envoy.after_headers()))
        # Envoy's default sends no body at all, and everything would pass unchecked.
        body_mode = first.protocol_config.request_body_mode
        if first.HasField("protocol_config") and body_mode != BODY_MODE_BUFFERED:
            return await context.write(envoy.refusal(MISCONFIGURED))

        length = headers.get("content-length", "")
        declared = int(length) if length.isdecimal() else None
        # An empty body has no phase of its own, and an oversized one needs no upload.
        if not has_body or (declared or 0) > limits.of(pb.BOUND_REQUEST_BYTES):
            unread = dialect.received(b"", headers.get("content-encoding", ""), declared or 0)
            return await context.write(await self._judge_on_headers(caller, unread, dialect))

        await context.write(envoy.after_headers())
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        if patience := metadata.get(LEASE_KEY):
            deadline = time.monotonic() + int(patience) if patience.isdecimal() else None
            caller = caller._replace(waits=True, deadline=deadline)
        body = partial(self._read_body, context, declared, dialect, headers)
        return await self._judge_body(caller, body, dialect, context)

    async def _judge_on_headers(
        self, caller: Caller, submission: Submission, dialect: Dialect | None
    ) -> ProcessingResponse:
        verdict = await self._pipeline.admit(caller, submission)
        if isinstance(verdict, pb.Refusal):
            return envoy.refusal((dialect.error if dialect else openai_error)(verdict))
        return envoy.stamped(envoy.after_headers())

    async def _judge_body(
        self,
        caller: Caller,
        read: Callable[[], Awaitable[Submission | None]],
        dialect: Dialect,
        context: Context,
    ) -> None:
        if not (submission := await read()):
            return None
        async with self._while_open(context) as closed:
            verdict = await self._pipeline.admit(caller, submission)
            del submission
            if isinstance(verdict, pb.Refusal):
                return await context.write(envoy.refusal(dialect.error(verdict)))
            try:
                leased = caller.waits and not verdict.measured.free
                await context.write(self._admission(verdict, leased))
                verdict.forget_input()
                if leased:
                    await closed
            finally:
                verdict.release()

    @asynccontextmanager
    async def _while_open(self, context: Context) -> AsyncIterator[asyncio.Task[None]]:
        """Ends its block early if Envoy closes its half of the stream, as when a client leaves."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as scope:
                closed = asyncio.create_task(self._until_closed(context, scope))
                try:
                    yield closed
                finally:
                    closed.cancel()

    async def _until_closed(self, context: Context, scope: asyncio.Timeout) -> None:
        with suppress(grpc.aio.BaseError):
            while (message := await self._read(context, size=0)) is not None:
                if not (answer := envoy.after_reply_phase(message)):
                    break
                await context.write(answer)
        scope.reschedule(0)

    def _admission(self, lease: Lease, leased: bool) -> ProcessingResponse:
        adjusted = lease.measured.adjusted
        answer = envoy.after_body(adjusted if isinstance(adjusted, bytes) else None)
        if not leased:
            return envoy.stamped(answer)
        headers = rate_limit_headers(lease.admission.allowances)
        return envoy.stamped(answer, lease=self._reports.expect(lease), headers=headers)

    async def _read_body(
        self, context: Context, declared: int | None, dialect: Dialect, headers: Mapping[str, str]
    ) -> Submission | None:
        message = await self._read(context, CHUNKED_SIZE if declared is None else declared)
        if message is None:
            return None
        body = message.request_body.body
        return dialect.received(body, headers.get("content-encoding", ""), len(body))

    async def _read(self, context: Context, size: int) -> ProcessingRequest | None:
        wire = await self._intake.read(context, size)
        return None if wire is None else ProcessingRequest.FromString(wire)
