"""What a leased request used, as Envoy reports it once the request has ended in any way.

The meter in deploy/envoy/ext-proc.yaml reads the reply. Envoy's rate limit filter then sends
its figures here, with the stamp that the guard gave the request. The stamp says all that
settling needs, so a report that finds another replica is still charged.
"""

import asyncio
import json
import secrets
from typing import Any, NamedTuple

import grpc

from admission.capacity.lease import Lease, Usage
from admission.dialects.usage import Metered, read_report
from admission.internal.v1.rate_limit_pb2 import RateLimitRequest
from admission.pipeline import Pipeline

SERVICE = "envoy.service.ratelimit.v3.RateLimitService"
# A RateLimitResponse whose overall_code is OK. Envoy acts on no answer to a report.
OK = b"\x08\x01"
# A report follows its request's end at once, unless it went elsewhere or Envoy has died.
PATIENCE_SECONDS = 2.0

# Envoy's words for a reply that the engine broke off or left hanging.
ENGINE_FAULTS = ("upstream_", "stream_idle_timeout")


class Stamp(NamedTuple):
    id: str
    tenant: str
    model: str
    # As they were reserved.
    prompt_tokens: int
    output_tokens: int
    # No report is believed past this many tokens, whatever a reply's own text imitates.
    ceiling: int

    def usage(self, metered: Metered, ending: str) -> Usage:
        if metered.failed or ending.startswith(ENGINE_FAULTS):
            return Usage()
        if metered.output_tokens is None and ending == "via_upstream":
            # A whole reply that says nothing of its usage.
            return Usage(self.prompt_tokens, self.output_tokens)
        prompt = max(metered.prompt_tokens or 0, 0 if metered.final else self.prompt_tokens)
        return Usage(min(prompt, self.ceiling), min(metered.output_tokens or 0, self.ceiling))


class Reports:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._awaited: dict[str, Lease] = {}

    @property
    def busy(self) -> bool:
        return bool(self._awaited)

    def handler(self) -> grpc.GenericRpcHandler:
        report: grpc.RpcMethodHandler[Any, bytes] = grpc.unary_unary_rpc_method_handler(
            self.report, RateLimitRequest.FromString
        )
        return grpc.method_handlers_generic_handler(SERVICE, {"ShouldRateLimit": report})

    def expect(self, lease: Lease) -> str:
        """The stamp for a lease, which will end with its report or soon after it is released."""
        id_, (cost, model, *_) = secrets.token_hex(8), lease.measured
        self._awaited[id_] = lease
        later = asyncio.get_running_loop().call_later

        def wait_for_report() -> None:
            if id_ in self._awaited:
                later(PATIENCE_SECONDS, self._give_up, id_)

        lease.on_release.append(wait_for_report)
        tenant, ceiling = lease.tenant.name, cost.ceiling
        return json.dumps(
            Stamp(id_, tenant, model, cost.prompt_tokens, cost.output_tokens, ceiling)
        )

    def give_up_all(self) -> None:
        """This replica is stopping, so another will get the reports."""
        while self._awaited:
            self._awaited.popitem()[1].end()

    async def report(
        self, sent: RateLimitRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> bytes:
        entries = {entry.key: entry.value for each in sent.descriptors for entry in each.entries}
        try:
            stamp = Stamp(*json.loads(entries["lease"]))
            # The stamp doesn't name its API, so the one whose figures the report has is taken.
            readings = (read_report(entries, api) for api in ("openai", "messages", "responses"))
            metered = max(readings, key=lambda each: each.prompt_tokens or 0)
        except (KeyError, TypeError, ValueError):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "This is no report of a lease.")
        usage = stamp.usage(metered, entries.get("ending", ""))
        if lease := self._awaited.pop(stamp.id, None):
            lease.use(usage)
            lease.end()
        else:
            self._pipeline.charge(stamp.tenant, stamp.model, usage)
        return OK

    def _give_up(self, id_: str) -> None:
        if lease := self._awaited.pop(id_, None):
            self._pipeline.metrics.unreported.inc()
            lease.end()
