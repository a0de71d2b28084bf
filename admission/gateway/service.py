"""The public gRPC service: Check, Generate, Acquire and ListBounds."""

import asyncio
import time
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from admission.bounds.review import Submission
from admission.bounds.table import TABLE
from admission.capacity.lease import Lease, Usage
from admission.engines import Sampler
from admission.gateway import native, responses, status
from admission.gateway.entrance import Entrance, caller_of
from admission.gateway.intake import CrowdedOut, next_message
from admission.pipeline import Caller
from admission.v1 import admission_pb2 as api
from admission.v1 import verdict_pb2 as pb
from admission.worker.generation import Ending, Generation

SERVICE = api.DESCRIPTOR.services_by_name["AdmissionService"].full_name

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, Any]"


class AdmissionService:
    def __init__(self, entrance: Entrance, slow_reader_seconds: float) -> None:
        self._pipeline = entrance.pipeline
        self._entrance = entrance
        self._slow_reader_seconds = slow_reader_seconds
        self._open_streams = 0

    @property
    def busy(self) -> bool:
        return bool(self._open_streams)

    def handler(self) -> grpc.GenericRpcHandler:
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[bytes, Any]] = {
            "Check": unary(self.check, None, api.CheckResponse.SerializeToString),
            "Generate": stream(self.generate, None, api.GenerateResponse.SerializeToString),
            "Acquire": stream(self.acquire, None, api.AcquireResponse.SerializeToString),
            "ListBounds": unary(self.list_bounds, None, api.ListBoundsResponse.SerializeToString),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def check(self, _: object, context: Context) -> api.CheckResponse:
        verdict = await self._admit(_caller("Check", context), api.CheckRequest, context)
        return api.CheckResponse(**_fields(verdict))

    async def acquire(self, _: object, context: Context) -> None:
        self._open_streams += 1
        try:
            verdict = await self._admit(
                _waiting_caller("Acquire", context), api.AcquireRequest, context
            )
            if isinstance(verdict, pb.Refusal):
                await context.write(api.AcquireResponse(refusal=verdict))
            else:
                await self._hold(verdict, context)
        finally:
            self._open_streams -= 1

    async def generate(self, _: object, context: Context) -> None:
        caller = _waiting_caller("Generate", context)
        verdict = await self._admit(caller, api.GenerateRequest, context)
        if isinstance(verdict, pb.Refusal):
            code, message, trailers = status.as_grpc(verdict)
            await context.abort(code, message, (*trailers, ("x-request-id", caller.request_id)))
        engine = self._pipeline.engine
        assert isinstance(engine, Sampler)
        generation = engine.client.submit(verdict, caller.tenant)
        self._open_streams += 1
        try:
            ending = await self._stream(verdict.admission, generation, context)
        except TimeoutError:
            ending = None
        finally:
            self._open_streams -= 1
            generation.close()

        if ending is None:
            self._pipeline.metrics.slow_readers.inc()
            await context.abort(grpc.StatusCode.CANCELLED, "The stream was not read in time.")
        if ending is Ending.SAMPLER_LOST:
            await context.abort(grpc.StatusCode.UNAVAILABLE, ending.value)
        if ending is Ending.FAILED:
            await context.abort(grpc.StatusCode.INTERNAL, ending.value)

    async def list_bounds(self, _: object, context: Context) -> api.ListBoundsResponse:
        tenant = self._pipeline.tenant(_caller("ListBounds", context)).name
        try:
            wire = await self._entrance.intake.read(tenant, None, partial(self._read, context))
            name = api.ListBoundsRequest.FromString(wire).model
        except CrowdedOut:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The message came too slowly.")
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "This is no ListBoundsRequest.")
        terms = self._pipeline.terms(tenant)
        limits = terms.limits_for(model := terms.models.find(name))
        if not model and isinstance(self._pipeline.engine, Sampler):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "model is not served here.")
        bounds = [
            api.BoundInfo(
                bound=rule.bound,
                limit=limits.enforced.get(rule.bound),
                audit_limit=limits.audited.get(rule.bound),
                unit=rule.unit,
                description=rule.description,
            )
            for rule in TABLE
        ]
        return api.ListBoundsResponse(model=(name or model.name) if model else "", bounds=bounds)

    async def _admit(
        self, caller: Caller, kind: native.Envelope, context: Context
    ) -> Lease | pb.Refusal:
        async def read() -> Submission:
            return native.submission(kind, await self._read(context))

        return await self._entrance.admit(caller, None, read)

    async def _read(self, context: Context) -> bytes:
        wire = await next_message(context)
        if wire is None:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call has no message.")
        return wire

    async def _hold(self, lease: Lease, context: Context) -> None:
        usage = Usage()
        try:
            await context.write(api.AcquireResponse(**_fields(lease)))
            lease.forget_input()
            # A gateway that goes away without a word has probably sent the prompt on.
            usage = Usage(prompt_tokens=lease.measured.cost.prompt_tokens)
            if (wire := await next_message(context)) is not None:
                if not (reported := native.reported_usage(wire)):
                    problem = "The second message must be a usage, with no number below 0."
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
                usage = reported
        finally:
            lease.use(usage)
            lease.end()

    async def _stream(
        self, admission: pb.Admission, generation: Generation, context: Context
    ) -> Ending:
        await self._send([api.GenerateResponse(admission=admission)], context)
        ending = None
        while not ending:
            deltas, ending = await generation.take()
            batch = responses.pack(deltas)
            if ending is Ending.FINISHED:
                batch[-1].usage.CopyFrom(generation.usage)
            if deltas or ending is Ending.FINISHED:
                await self._send(batch, context)
        return ending

    async def _send(self, batch: list[api.GenerateResponse], context: Context) -> None:
        # The whole backlog shares one timeout, so a reader that trickles can't let it grow.
        async with asyncio.timeout(self._slow_reader_seconds):
            for response in batch:
                await context.write(response)


def _caller(rpc: str, context: Context) -> Caller:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    return caller_of(rpc, metadata)


def _waiting_caller(rpc: str, context: Context) -> Caller:
    remaining = context.time_remaining()
    deadline = None if remaining is None else time.monotonic() + remaining
    return _caller(rpc, context)._replace(waits=True, deadline=deadline)


def _fields(verdict: Lease | pb.Refusal) -> dict[str, Any]:
    """Of a CheckResponse or an AcquireResponse."""
    if isinstance(verdict, pb.Refusal):
        return {"refusal": verdict}
    adjusted = verdict.measured.adjusted
    key = "adjusted_openai_body" if isinstance(adjusted, bytes) else "adjusted_request"
    return {"admission": verdict.admission, key: adjusted}
