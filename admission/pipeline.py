"""The one road that every request takes, and the only place that counts and logs verdicts.

decode -> cheap bounds -> any room? -> tokenize -> cost -> quota -> fair queue -> sampler
"""

import asyncio
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from admission.bounds.findings import Findings, in_order
from admission.bounds.job import Admitted
from admission.bounds.limits import Limits
from admission.bounds.review import Passed, Review, Screened, Submission, Target
from admission.bounds.table import Bound
from admission.capacity.fair_queue import Ticket
from admission.capacity.lanes import Lanes
from admission.capacity.quota import Charge, Quotas
from admission.capacity.waiting import WaitingRoom
from admission.model import Catalog, Model
from admission.policy.policy import Policy, Tenant
from admission.policy.source import PolicySource
from admission.telemetry.metrics import Metrics
from admission.telemetry.refusal_log import RefusalLog
from admission.v1 import verdict_pb2 as pb
from admission.v1.generation_pb2 import GenerationRequest
from admission.worker.client import SamplerClient
from admission.worker.generation import Generation


class Caller(NamedTuple):
    rpc: str
    tenant: str
    request_id: str = ""
    # On the clock of time.monotonic.
    deadline: float | None = None


class Cleared(NamedTuple):
    """The caller may run the request itself."""

    admission: pb.Admission
    adjusted: GenerationRequest | bytes | None


class Started(NamedTuple):
    """The sampler is running the request. The caller must close the generation."""

    admission: pb.Admission
    generation: Generation


@dataclass(slots=True)
class _Case:
    """One request on the road. It keeps the policy that it arrived under."""

    caller: Caller
    policy: Policy
    tenant: Tenant
    review: Review
    findings: Findings
    to_run: bool
    # The bytes that it keeps in memory while it waits.
    weight: int
    charged: bool = False
    charges: list[Charge] = field(default_factory=list)


@dataclass
class Pipeline:
    policies: PolicySource
    model: Model | None
    # None in a guard.
    sampler: SamplerClient | None
    quotas: Quotas
    waiting: WaitingRoom
    metrics: Metrics
    draining: bool = False
    _lanes: Lanes = field(default_factory=Lanes)
    _log: RefusalLog = field(default_factory=RefusalLog)

    async def check(self, caller: Caller, submission: Submission) -> Cleared | pb.Refusal:
        case = self._open(caller, submission, to_run=False)
        with self.waiting.holding(case.tenant, case.weight, case.findings) as held:
            passed = await self._judge(case, submission) if held else None
        if case.policy.observe:
            return Cleared(self._wave_through(case, passed), None)
        if not passed:
            return self._refuse(case)
        return Cleared(self._admit(case, passed.cost), passed.adjusted)

    async def generate(self, caller: Caller, submission: Submission) -> Started | pb.Refusal:
        case = self._open(caller, submission, to_run=True)
        started = None
        try:
            with self.waiting.holding(case.tenant, case.weight, case.findings) as held:
                passed = await self._judge(case, submission) if held else None
                if passed and passed.admitted:
                    started = await self._queue_and_start(case, passed.admitted)
        except asyncio.CancelledError:
            self.metrics.abandoned.labels(case.tenant.name).inc()
            raise
        finally:
            if not started:
                self.quotas.settle(case.charges, used=0)
        return started or self._refuse(case)

    def limits(self, tenant: str, model_name: str) -> tuple[Model | None, Limits]:
        policy = self.policies.current
        target = self._target(policy)
        model = target.models.find(model_name)
        return model, policy.tenant(tenant).limits.within(model, target.room)

    def drain(self) -> None:
        """Start nothing more. What is running goes on."""
        self.draining = True
        self.waiting.queue.turn_away_waiting()

    # The stages.

    def _open(self, caller: Caller, submission: Submission, to_run: bool) -> _Case:
        policy = self.policies.current
        tenant = policy.tenant(caller.tenant)
        review = Review(tenant.limits, self._target(policy))
        # An oversized request is refused unread. It must not wait, or be told to retry.
        oversized = submission.size > review.findings.limit(pb.BOUND_REQUEST_BYTES)
        weight = 0 if oversized else submission.size
        return _Case(caller, policy, tenant, review, review.findings, to_run, weight)

    def _target(self, policy: Policy) -> Target:
        room = self.sampler.room if self.sampler else None
        return Target(Catalog(self.model, policy.models), guard=not self.sampler, room=room)

    async def _judge(self, case: _Case, submission: Submission) -> Passed | None:
        began = time.perf_counter()
        passed = None
        async with self._lanes.for_size(case.weight) as lane:
            screened = await lane.run(case.review.screen, submission)
            if screened and await self._worth_tokenizing(case, screened):
                passed = await lane.run(case.review.measure, screened, case.to_run)
        if passed and case.charged:
            tokens = passed.cost.prompt_tokens + passed.cost.output_tokens
            case.charges = await self.quotas.reserve(case.tenant, tokens, case.findings)
        self.metrics.decision_seconds.observe(time.perf_counter() - began)
        return None if case.findings.violations else passed

    async def _worth_tokenizing(self, case: _Case, screened: Screened) -> bool:
        tenant, findings = case.tenant, case.findings
        if case.to_run and not (
            self._can_run(findings) and self.waiting.has_place(tenant, findings)
        ):
            return False
        if not (case.to_run or screened.request.charge_quota) or not self.quotas.applies_to(tenant):
            return True
        case.charged = True
        return await self.quotas.might_afford(tenant, case.review.forecast(screened), findings)

    async def _queue_and_start(self, case: _Case, admitted: Admitted) -> Started | None:
        findings = case.findings
        if not self._can_run(findings):
            return None
        with self.metrics.queue_seconds.time():
            deadline = case.caller.deadline
            ticket = await self.waiting.wait_for_room(case.tenant, admitted, deadline, findings)
        if ticket:
            generation = self._start(admitted, ticket, case.charges)
            return Started(self._admit(case, admitted.cost), generation)
        if not findings.violations:
            self._unavailable(findings)
        return None

    def _start(self, admitted: Admitted, ticket: Ticket, charges: list[Charge]) -> Generation:
        assert self.sampler
        queue, served = self.waiting.queue, self.metrics.served.labels(ticket.tenant)
        served.inc(ticket.prompt_tokens)

        def on_tokens(tokens: int) -> None:
            queue.count_served(ticket, tokens)
            served.inc(tokens)

        def on_gone(generated_tokens: int) -> None:
            queue.leave(ticket)
            self.quotas.settle(charges, used=ticket.prompt_tokens + generated_tokens)

        return self.sampler.submit(admitted, on_tokens, on_gone)

    def _can_run(self, findings: Findings) -> bool:
        if not self.sampler:
            message = "This service is a guard, and generates nothing. Call Check."
            findings.refuse(pb.REASON_UNSUPPORTED, pb.BOUND_SAMPLER, "", message)
        elif self.draining or not self.sampler.up:
            self._unavailable(findings)
        return not findings.violations

    def _unavailable(self, findings: Findings) -> None:
        assert self.sampler
        message = "This replica is shutting down." if self.draining else "The sampler is not ready."
        findings.refuse(pb.REASON_UNAVAILABLE, pb.BOUND_SAMPLER, "", message)
        findings.retry_after = self.sampler.seconds_until_back()

    # The verdicts.

    def _admit(self, case: _Case, cost: pb.Cost) -> pb.Admission:
        audited = self._record(case, "audited", case.findings.audited)
        return pb.Admission(cost=cost, adjustments=case.findings.adjustments, audited=audited)

    def _wave_through(self, case: _Case, passed: Passed | None) -> pb.Admission:
        findings = case.findings
        findings.audited |= findings.violations
        findings.violations.clear()
        findings.adjustments.clear()
        return self._admit(case, passed.cost if passed else pb.Cost(estimated=True))

    def _refuse(self, case: _Case) -> pb.Refusal:
        refusal = pb.Refusal(violations=self._record(case, "refused", case.findings.violations))
        if case.findings.retry_after is not None:
            refusal.retry_after.FromMilliseconds(math.ceil(case.findings.retry_after * 1000))
        return refusal

    def _record(
        self, case: _Case, event: str, found: dict[Bound, pb.Violation]
    ) -> list[pb.Violation]:
        caller, tenant, violations = case.caller, case.tenant.name, in_order(found)
        self.metrics.count(caller.rpc, tenant, case.findings)
        if violations:
            self._log.write(event, caller.rpc, tenant, caller.request_id, violations)
        return violations
