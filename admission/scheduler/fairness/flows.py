"""All the flows of one engine, in the order of their service."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from admission.scheduler.capacity import WaitReason
from admission.scheduler.fairness.fair_queue import FairQueue
from admission.scheduler.fairness.flow import LOOKAHEAD, Flow, Lane
from admission.scheduler.fairness.shares import Shares
from admission.scheduler.fairness.tenants import Tenants
from admission.scheduler.request import Request
from admission.scheduler.ticket import FlowKey


class Flows:
    def __init__(self, tenants: Tenants) -> None:
        self.tenants, self.shares = tenants, Shares()
        self.by_key: dict[FlowKey, Flow] = {}
        # The flows that wait, apart from those that are at their own `running_requests`.
        self.order: FairQueue[Flow, None] = FairQueue()

    def open(self, key: FlowKey) -> Flow:
        if key not in self.by_key:
            self.by_key[key] = Flow(key, self.tenants.settings_of(key))
        return self.by_key[key]

    def every(self) -> list[Flow]:
        """A copy, which our own metrics may read on another thread."""
        return list(self.by_key.values())

    def of(self, request: Request) -> Flow:
        return self.by_key[request.ticket.flow]

    def enqueue(self, request: Request, now: float) -> None:
        flow = self.of(request)
        flow.note_reason(flow.wait_reason if flow.waiting else WaitReason.TURN, now)
        tokens = flow.waiting[request] = 0 if request.has_reservation else request.prompt_tokens
        flow.add_load(request.ticket.user, 0, now, tokens)
        flow.enter_lane(request)
        flow.count_demand(request, 1)
        self.tenants.count(request, waiting=1)
        self.resume(flow, now)

    def dequeue(self, request: Request, now: float) -> None:
        flow = self.of(request)
        flow.note_reason(flow.wait_reason, now)
        flow.add_load(request.ticket.user, 0, now, -flow.waiting.pop(request))
        flow.leave_lane(request)
        self.tenants.count(request, waiting=-1)
        if not flow.waiting:
            self.order.leave(flow, None)

    def update_share(self, flow: Flow, now: float) -> None:
        self.shares.update(flow, now)
        self.order.favour(flow, flow.light)

    def resume(self, flow: Flow, now: float) -> None:
        self.update_share(flow, now)
        if flow.waiting:
            self.order.join(flow, None, 0, flow.weight, flow.settings.priority)

    def suspend_those_at_limit(self, wake: Callable[[str], None], now: float) -> None:
        """Such a flow comes back as an idle one does, without credit for the time between."""
        while flow := next((f for f in self._first() if self._is_at_limit(f, now)), None):
            flow.note_reason(WaitReason.RUNNING_REQUESTS, now)
            self.order.leave(flow, None)
            self.tenants.call_on_end(flow.key.tenant, wake)

    def may_start(self, request: Request) -> bool:
        tenant, user = request.ticket.flow.tenant, request.ticket.user
        return self.tenants.may_start(tenant) and self.tenants.user_may_start(tenant, user)

    def heads(self, now: float) -> Iterator[Request]:
        """The requests that may go next, of the first few flows."""
        return (each for flow in self._first() for each in self.heads_of(flow, now))

    def heads_of(self, flow: Flow, now: float) -> list[Request]:
        return flow.heads(self._user_test(flow), now)

    def lane_heads(self, wanted: Callable[[Lane], bool]) -> Iterator[Request]:
        """The first request of each wanted lane, however far back its flow is."""
        for flow in self.order.in_order():
            for lane in filter(wanted, flow.lanes):
                if (head := flow.head_of(lane, self._user_test(flow))) and self.may_start(head):
                    yield head

    def _first(self) -> Iterator[Flow]:
        return islice(self.order.in_order(), LOOKAHEAD)

    def _user_test(self, flow: Flow) -> Callable[[str], bool]:
        return partial(self.tenants.user_may_start, flow.key.tenant)

    def _is_at_limit(self, flow: Flow, now: float) -> bool:
        if not self.tenants.may_start(flow.key.tenant):
            return True
        may_be = self.tenants.running[flow.key.tenant] >= flow.settings.max_running_per_user
        return may_be and not self.heads_of(flow, now)
