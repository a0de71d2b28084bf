"""The one road that every request takes, and the only place that counts and logs verdicts.

Dialect -> screen -> measure -> quota -> fair queue -> Lease -> engine -> Settlement
"""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from admission.backends import Backend, Want
from admission.bounds.config import ValidationConfig
from admission.bounds.cost import Cost
from admission.bounds.findings import NOTHING, Findings, in_order
from admission.bounds.validation import Measured, Submission, Validation
from admission.capacity.backlog import Backlog, crowded_out
from admission.capacity.bill import Ending, Outcome
from admission.capacity.lease import Lease, State
from admission.capacity.quota import Quotas
from admission.capacity.room import NO_ROOM, Room
from admission.judging.executor import Executor, Unjudged
from admission.judging.judges import Judges
from admission.policy.policy import Tenant
from admission.policy.source import PolicySource
from admission.request import Purpose
from admission.settlement import Settlement
from admission.telemetry.metrics import Metrics
from admission.telemetry.refusal_log import RefusalLog
from admission.telemetry.tracing import Tracing, facts_of
from admission.v1 import verdict_pb2 as pb

T = TypeVar("T")


class Caller(NamedTuple):
    rpc: str
    tenant: str
    request_id: str = ""
    wants: Want = Want.VERDICT
    # On the clock of time.monotonic.
    deadline: float | None = None
    # The headers that name the gateway's span.
    trace: Mapping[str, str] = {}
    # Its gateway has our Envoy configuration, which can hide a usage event and retry a request.
    own_envoy: bool = False
    # Above 1 for a request that is run again.
    attempt: int = 1

    @property
    def waits(self) -> bool:
        """The request waits for room, and its lease will be settled."""
        return self.wants is not Want.VERDICT


class _Refused(Exception):
    pass


class _Decision:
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
    backend: Backend
    quotas: Quotas
    backlog: Backlog
    metrics: Metrics
    judges: Judges
    tracing: Tracing | None = None
    _log: RefusalLog = field(default_factory=RefusalLog)

    def __post_init__(self) -> None:
        self.settlement = Settlement(self.quotas, self.metrics)

    async def admit(self, caller: Caller, submission: Submission) -> Lease | pb.Refusal:
        # A request keeps the policy that it arrived under.
        policy = self.policies.current
        decision = _Decision(tenant := policy.tenant(caller.tenant))
        config = self.backend.config(policy, tenant)
        if caller.wants is Want.LEASE:
            queued = bool(policy.engines)
            config = config._replace(hides_usage=caller.own_envoy, hashes_prefixes=queued)
        try:
            await self._travel(caller, submission, config, decision)
        except BaseException as error:
            if decision.lease:
                self.settlement.settle(decision.lease, Outcome(Ending.NEVER_RAN))
            if isinstance(error, asyncio.CancelledError) and caller.waits:
                self.metrics.abandoned.labels(tenant.name).inc()
                self._trace(caller, decision, None)
            if not isinstance(error, _Refused):
                raise
        self._trace(caller, decision, verdict := self._verdict(caller, decision))
        return verdict

    def turn_away(self, caller: Caller, findings: Findings) -> pb.Refusal:
        """For a request that could not be received."""
        decision = _Decision(self.tenant(caller))
        decision.findings = findings
        self._trace(caller, decision, refusal := self._verdict(caller, decision))
        assert isinstance(refusal, pb.Refusal)
        return refusal

    def tenant(self, caller: Caller) -> Tenant:
        return self.policies.current.tenant(caller.tenant)

    def config(self, tenant: str) -> ValidationConfig:
        policy = self.policies.current
        return self.backend.config(policy, policy.tenant(tenant))

    def restore(self, tenant: str, measured: Measured, seconds_run: float) -> Lease:
        """The lease of a late report, which was given up or is another guard's."""
        queue = self.backend.queue(measured.model)
        lease = Lease(self.policies.current.tenant(tenant), measured, State.RELEASED, queue=queue)
        lease.seconds_run, lease.steps_run = seconds_run, seconds_run * queue.tokens_per_second
        return lease

    async def _travel(
        self, caller: Caller, submission: Submission, config: ValidationConfig, decision: _Decision
    ) -> None:
        # An oversized request is refused unread. It must not wait, or be told to retry.
        size = 0 if submission.size > config.largest_read else submission.size
        decision.add(self.backlog.check_bytes(decision.tenant, size))
        if not self.backlog.can_hold(decision.tenant, size):
            decision.add(crowded_out())
            # Its tenant observes. It goes on at once, since to judge it we would have to hold it.
            decision.lease = Lease(decision.tenant, Measured(Cost()))
            return
        with self.backlog.holding(decision.tenant, size):
            with self.metrics.decision_seconds.time():
                try:
                    async with self.judges.executor(decision.tenant, size) as executor:
                        measured, charged = await self._judge(
                            caller, submission, config, executor, decision
                        )
                except Unjudged as error:
                    decision.add(error.findings())
                    measured, charged = Measured(Cost()), False
                decision.lease = lease = Lease(decision.tenant, measured, attempt=caller.attempt)
                if charged:
                    decision.add(await self.quotas.reserve(lease, settles=caller.waits))
            if caller.waits and not measured.free:
                await self._queue(caller, lease, decision)

    async def _judge(
        self,
        caller: Caller,
        submission: Submission,
        config: ValidationConfig,
        executor: Executor,
        decision: _Decision,
    ) -> tuple[Measured, bool]:
        """What was measured, and whether the quota pays for it."""
        summary = decision.result(await executor.run(Validation.screen, submission, config))
        if not summary:
            return Measured(Cost()), False
        model = summary.model
        charged = (caller.waits or summary.charge_quota) and not summary.free
        if summary.purpose is Purpose.UNKNOWN:
            self.metrics.count_unchecked(may_run_a_model=True)
        # Tokenizing is the costly part, so what is sure to refuse later refuses now.
        if caller.waits:
            decision.enforce(self.backend.turns_away(caller.wants, model, NO_ROOM))
        if caller.waits and charged and caller.attempt == 1:
            decision.add(self.backlog.look_ahead(decision.tenant, self.backend.queue(model)))
        if charged:
            likely = partial(executor.run, Validation.likely_tokens)
            decision.add(
                await self.quotas.look_ahead(decision.tenant, summary.least_tokens, likely)
            )
        measured = decision.result(await executor.run(Validation.measure))
        if not measured:
            return Measured(Cost(), model), False
        return measured, charged

    async def _queue(self, caller: Caller, lease: Lease, decision: _Decision) -> None:
        cost = lease.measured.cost
        decision.enforce(
            self.backend.turns_away(
                caller.wants, lease.measured.model, Room(cost.sequences, cost.tokens)
            )
        )
        lease.only_replica = await self.backend.replica_for(lease)
        queue = self.backend.queue(lease.measured.model)
        began = time.monotonic()
        try:
            decision.add(await self.backlog.wait_for_room(lease, queue, caller.deadline))
        finally:
            decision.queue_seconds = time.monotonic() - began
            self.metrics.queue_seconds.observe(decision.queue_seconds)
        if lease.state is State.RELEASED:
            decision.enforce(self.backend.gone())

    def _verdict(self, caller: Caller, decision: _Decision) -> Lease | pb.Refusal:
        tenant, findings, lease = decision.tenant, decision.findings, decision.lease
        allowances = findings.allowances.values()
        if caller.attempt == 1 or findings.violations:
            self.metrics.count(caller.rpc, tenant.name, findings)
        if broken := in_order(findings.violations or findings.audited):
            event = "refused" if findings.violations else "audited"
            self._log.write(event, caller.rpc, tenant.name, caller.request_id, broken)
        if findings.violations or not lease:
            refusal = pb.Refusal(violations=broken, allowances=allowances, streams=findings.streams)
            if findings.retry_after is not None:
                refusal.retry_after.FromMilliseconds(math.ceil(findings.retry_after * 1000))
            return refusal
        cost, _, adjustments, *_ = lease.measured
        lease.admission = pb.Admission(
            cost=cost.as_message(), adjustments=adjustments, audited=broken, allowances=allowances
        )
        return lease

    def _trace(
        self, caller: Caller, decision: _Decision, verdict: Lease | pb.Refusal | None
    ) -> None:
        if self.tracing:
            facts = facts_of(verdict, decision.lease)
            facts |= {"rpc": caller.rpc, "request_id": caller.request_id}
            facts |= {"tenant": decision.tenant.name, "queue_seconds": decision.queue_seconds}
            self.tracing.record(caller.trace, decision.began_ns, facts)
