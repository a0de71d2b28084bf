"""The one road that every request takes, and the only place that counts and logs verdicts.

Dialect -> screen -> measure -> quota -> fair queue -> Lease -> Engine
"""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from admission.bounds.cost import Cost
from admission.bounds.findings import NOTHING, Findings, in_order
from admission.bounds.request import Purpose
from admission.bounds.review import Measured, Review, Submission
from admission.bounds.terms import Terms
from admission.capacity.backlog import Backlog, crowded_out
from admission.capacity.lease import Lease, Usage
from admission.capacity.ledger import ENDLESS, NO_ROOM
from admission.capacity.quota import Quotas
from admission.engines import Engine
from admission.judging.desk import Desk, Unjudged
from admission.judging.judges import Judges
from admission.policy.policy import Tenant
from admission.policy.source import PolicySource
from admission.telemetry.metrics import Metrics
from admission.telemetry.refusal_log import RefusalLog
from admission.telemetry.tracing import Tracing, facts_of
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
    # The headers that name the gateway's span.
    trace: Mapping[str, str] = {}


class _Refused(Exception):
    pass


class _Trail:
    """What the stages have found so far. A violation ends the road, unless the tenant observes."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self.findings = NOTHING
        self.lease: Lease | None = None
        self.began_ns = time.time_ns()
        self.queue_seconds = 0.0

    def add(self, findings: Findings) -> None:
        self.enforce(findings.waved_through() if self.tenant.observes else findings)

    def enforce(self, findings: Findings) -> None:
        if findings is not NOTHING:
            self.findings |= findings
        if findings.violations:
            raise _Refused

    def result(self, stage: tuple[Findings, T | None]) -> T | None:
        """None only where a violation was waved through."""
        self.add(stage[0])
        return stage[1]


@dataclass
class Pipeline:
    policies: PolicySource
    engine: Engine
    quotas: Quotas
    backlog: Backlog
    metrics: Metrics
    judges: Judges
    tracing: Tracing | None = None
    _log: RefusalLog = field(default_factory=RefusalLog)

    async def admit(self, caller: Caller, submission: Submission) -> Lease | pb.Refusal:
        # A request keeps the policy that it arrived under.
        policy = self.policies.current
        trail = _Trail(tenant := policy.tenant(caller.tenant))
        try:
            await self._travel(caller, submission, self.engine.terms(policy, tenant), trail)
        except BaseException as error:
            if trail.lease:
                trail.lease.end()
            if isinstance(error, asyncio.CancelledError) and caller.waits:
                self.metrics.abandoned.labels(tenant.name).inc()
                self._trace(caller, trail, None)
            if not isinstance(error, _Refused):
                raise
        self._trace(caller, trail, verdict := self._verdict(caller, trail))
        return verdict

    def turn_away(self, caller: Caller, findings: Findings) -> pb.Refusal:
        """For a request that could not be received."""
        trail = _Trail(self.tenant(caller))
        trail.findings = findings
        self._trace(caller, trail, refusal := self._verdict(caller, trail))
        assert isinstance(refusal, pb.Refusal)
        return refusal

    def tenant(self, caller: Caller) -> Tenant:
        return self.policies.current.tenant(caller.tenant)

    def terms(self, tenant: str) -> Terms:
        policy = self.policies.current
        return self.engine.terms(policy, policy.tenant(tenant))

    def charge(self, tenant_name: str, model: str, usage: Usage) -> None:
        """Settle a request whose lease was another replica's, or an earlier life's of this one."""
        tenant = self.policies.current.tenant(tenant_name)
        self.quotas.charge(tenant, sum(usage))
        self.metrics.count_usage(tenant.name, model, usage)

    async def _travel(
        self, caller: Caller, submission: Submission, terms: Terms, trail: _Trail
    ) -> None:
        # An oversized request is refused unread. It must not wait, or be told to retry.
        size = 0 if submission.size > terms.limits.of(pb.BOUND_REQUEST_BYTES) else submission.size
        trail.add(self.backlog.check_bytes(trail.tenant, size))
        if not self.backlog.can_hold(trail.tenant, size):
            trail.add(crowded_out())
            # Its tenant observes. It goes on at once, since to judge it we would have to hold it.
            trail.lease = Lease(trail.tenant, Measured(Cost()))
            return
        with self.backlog.holding(trail.tenant, size):
            with self.metrics.decision_seconds.time():
                try:
                    async with self.judges.desk(trail.tenant, size) as desk:
                        measured, charged = await self._judge(
                            caller, submission, terms, desk, trail
                        )
                except Unjudged as error:
                    trail.add(error.findings())
                    measured, charged = Measured(Cost()), False
                trail.lease = lease = Lease(trail.tenant, measured)
                if charged:
                    trail.add(await self.quotas.reserve(lease))
            if caller.waits and not measured.free:
                await self._queue(caller, lease, trail)

    async def _judge(
        self, caller: Caller, submission: Submission, terms: Terms, desk: Desk, trail: _Trail
    ) -> tuple[Measured, bool]:
        """What was measured, and whether the quota pays for it."""
        outline = trail.result(await desk.run(Review.screen, submission, terms))
        if not outline:
            return Measured(Cost()), False
        model = outline.model
        charged = (caller.waits or outline.charge_quota) and not outline.free
        if outline.purpose is Purpose.UNKNOWN:
            self.metrics.count_unchecked(may_run_a_model=True)
        # Tokenizing is the costly part, so what is sure to refuse later refuses now.
        if caller.waits:
            trail.enforce(self.engine.turns_away(caller.rpc, NO_ROOM))
        if caller.waits and charged:
            trail.add(self.backlog.look_ahead(trail.tenant, self.engine.queue(model)))
        if charged:
            likely = partial(desk.run, Review.likely_tokens)
            trail.add(await self.quotas.look_ahead(trail.tenant, outline.least_tokens, likely))
        measured = trail.result(await desk.run(Review.measure))
        if not measured:
            return Measured(Cost(), model), False
        if trail.tenant.observes:
            measured = measured._replace(adjustments=(), adjusted=None)
        return measured, charged

    async def _queue(self, caller: Caller, lease: Lease, trail: _Trail) -> None:
        trail.enforce(self.engine.turns_away(caller.rpc, lease.measured.cost.room))
        queue = self.engine.queue(lease.measured.model)
        began = time.monotonic()
        try:
            trail.add(await self.backlog.wait_for_room(lease, queue, caller.deadline))
        finally:
            trail.queue_seconds = time.monotonic() - began
            self.metrics.queue_seconds.observe(trail.queue_seconds)
        if not queue.holds_room(lease):
            # It was turned away. No engine that does so has endless room, so this says why.
            trail.enforce(self.engine.turns_away(caller.rpc, ENDLESS))

    def _verdict(self, caller: Caller, trail: _Trail) -> Lease | pb.Refusal:
        tenant, findings, lease = trail.tenant, trail.findings, trail.lease
        allowances = findings.allowances.values()
        self.metrics.count(caller.rpc, tenant.name, findings)
        if broken := in_order(findings.violations or findings.audited):
            event = "refused" if findings.violations else "audited"
            self._log.write(event, caller.rpc, tenant.name, caller.request_id, broken)
        if findings.violations or not lease:
            refusal = pb.Refusal(violations=broken, allowances=allowances, streams=findings.streams)
            if findings.retry_after is not None:
                refusal.retry_after.FromMilliseconds(math.ceil(findings.retry_after * 1000))
            return refusal
        cost, model, adjustments, *_ = lease.measured
        lease.admission = pb.Admission(
            cost=cost.as_message(), adjustments=adjustments, audited=broken, allowances=allowances
        )
        lease.on_use.append(partial(self.metrics.count_usage, tenant.name, model))
        return lease

    def _trace(self, caller: Caller, trail: _Trail, verdict: Lease | pb.Refusal | None) -> None:
        if self.tracing:
            facts = facts_of(verdict, trail.lease)
            facts |= {"rpc": caller.rpc, "request_id": caller.request_id}
            facts |= {"tenant": trail.tenant.name, "queue_seconds": trail.queue_seconds}
            self.tracing.record(caller.trace, trail.began_ns, facts)
