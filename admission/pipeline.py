"""The one road that every request takes, and the only place that counts and logs verdicts.

Dialect -> screen -> measure -> quota -> fair queue -> Lease -> Engine
"""

import asyncio
import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from admission.bounds.cost import Cost
from admission.bounds.findings import NOTHING, Findings, in_order
from admission.bounds.review import Measured, Submission, measure, screen
from admission.bounds.terms import Terms
from admission.capacity.backlog import Backlog
from admission.capacity.lanes import Lanes
from admission.capacity.lease import Lease
from admission.capacity.quota import Quotas
from admission.engines import Engine
from admission.policy.policy import Tenant
from admission.policy.source import PolicySource
from admission.telemetry.metrics import Metrics
from admission.telemetry.refusal_log import RefusalLog
from admission.v1 import verdict_pb2 as pb

T = TypeVar("T")


class Caller(NamedTuple):
    rpc: str
    tenant: str
    request_id: str = ""
    # The request waits for room, and its lease will be ended. Otherwise it is only judged.
    waits: bool = False
    # On the clock of time.monotonic.
    deadline: float | None = None


class _Refused(Exception):
    pass


class _Trail:
    """What the stages have found so far. A violation ends the road."""

    findings = NOTHING
    lease: Lease | None = None

    def add(self, findings: Findings) -> None:
        if findings is not NOTHING:
            self.findings |= findings
        if findings.violations:
            raise _Refused

    def result(self, stage: tuple[Findings, T | None]) -> T:
        self.add(stage[0])
        assert stage[1] is not None
        return stage[1]


@dataclass
class Pipeline:
    policies: PolicySource
    engine: Engine
    quotas: Quotas
    backlog: Backlog
    metrics: Metrics
    _lanes: Lanes = field(default_factory=Lanes)
    _log: RefusalLog = field(default_factory=RefusalLog)

    async def admit(self, caller: Caller, submission: Submission) -> Lease | pb.Refusal:
        # A request keeps the policy that it arrived under.
        policy, trail = self.policies.current, _Trail()
        tenant = policy.tenant(caller.tenant)
        try:
            await self._travel(caller, tenant, submission, self.engine.terms(policy, tenant), trail)
        except BaseException as error:
            if trail.lease:
                trail.lease.end()
            if isinstance(error, asyncio.CancelledError) and caller.waits:
                self.metrics.abandoned.labels(tenant.name).inc()
            if not isinstance(error, _Refused):
                raise
        if policy.observe and not caller.waits:
            cost = trail.lease.measured.cost if trail.lease else Cost()
            trail.lease = Lease(tenant, Measured(cost, [], None, None))
            trail.findings = trail.findings.waved_through()
        return self._verdict(caller, tenant, trail)

    def terms(self, tenant: str) -> Terms:
        policy = self.policies.current
        return self.engine.terms(policy, policy.tenant(tenant))

    async def _travel(
        self, caller: Caller, tenant: Tenant, submission: Submission, terms: Terms, trail: _Trail
    ) -> None:
        # An oversized request is refused unread. It must not wait, or be told to retry.
        size = 0 if submission.size > terms.limits.of(pb.BOUND_REQUEST_BYTES) else submission.size
        trail.add(self.backlog.check_bytes(tenant, size))
        with self.backlog.holding(tenant, size):
            with self.metrics.decision_seconds.time():
                async with self._lanes.for_size(size) as lane:
                    screened = trail.result(await lane.run(screen, submission, terms))
                    charged = caller.waits or screened.request.charge_quota
                    # Tokenizing is the costly part, so what is sure to refuse later refuses now.
                    if caller.waits:
                        trail.add(self.engine.turns_away())
                        trail.add(self.backlog.look_ahead(tenant))
                    if charged:
                        trail.add(await self.quotas.look_ahead(tenant, screened))
                    trail.lease = Lease(tenant, trail.result(await lane.run(measure, screened)))
                    del screened  # A parsed body is too large to keep while waiting.
                if charged:
                    trail.add(await self.quotas.reserve(trail.lease))
            if caller.waits:
                trail.add(self.engine.turns_away())
                with self.metrics.queue_seconds.time():
                    trail.add(await self.backlog.wait_for_room(trail.lease, caller.deadline))
                if not self.engine.queue.holds_room(trail.lease):
                    trail.add(self.engine.unavailable())

    def _verdict(self, caller: Caller, tenant: Tenant, trail: _Trail) -> Lease | pb.Refusal:
        findings, lease = trail.findings, trail.lease
        self.metrics.count(caller.rpc, tenant.name, findings)
        if broken := in_order(findings.violations or findings.audited):
            event = "refused" if findings.violations else "audited"
            self._log.write(event, caller.rpc, tenant.name, caller.request_id, broken)
        if findings.violations or not lease:
            refusal = pb.Refusal(violations=broken)
            if findings.retry_after is not None:
                refusal.retry_after.FromMilliseconds(math.ceil(findings.retry_after * 1000))
            return refusal
        cost, adjustments = lease.measured.cost.as_message(), lease.measured.adjustments
        lease.admission = pb.Admission(cost=cost, adjustments=adjustments, audited=broken)
        lease.on_use.append(lambda more: self.metrics.served.labels(tenant.name).inc(sum(more)))
        return lease
