"""The end of the road: every lease, however it ends, becomes one bill here."""

from collections import OrderedDict
from dataclasses import dataclass, field

from admission.capacity.bill import Bill, Ending, Outcome, bill_for
from admission.capacity.budgets import Budgets
from admission.capacity.lease import Lease, State
from admission.capacity.quota import Quotas
from admission.telemetry.metrics import UNKNOWN_MODEL, Metrics
from admission.telemetry.request_log import RequestLog

RETRIES_REMEMBERED = 10_000


@dataclass
class Settlement:
    quotas: Quotas
    budgets: Budgets
    metrics: Metrics
    request_log: RequestLog | None = None
    # The service is cutting what still runs, which is not its clients' doing.
    stopping: bool = False
    # The waits so far of the requests that will be run again, by their ids.
    _waits: OrderedDict[str, float] = field(default_factory=OrderedDict)

    def release(self, lease: Lease) -> None:
        """The engine has let go of the request, so its room can go to the next."""
        if lease.queue:
            lease.queue.release(lease)

    def settle(self, lease: Lease, outcome: Outcome) -> Bill:
        assert lease.state is not State.SETTLED
        self.release(lease)
        lease.state = State.SETTLED
        if self.stopping and outcome.ending is Ending.ABANDONED:
            outcome = Outcome(Ending.SHUT_DOWN)
        bill = bill_for(lease, outcome)
        self.quotas.settle(lease, bill)
        if lease.queue:
            lease.queue.settle(lease, bill)
        if bill.ending is Ending.PREEMPTED:
            self.metrics.preempted.labels(lease.tenant.name).inc()
        if bill.served:
            self.metrics.count_bill(lease.tenant.name, lease.measured.model, bill)
            self.record(lease, bill)
        self.budgets.give_back(lease)
        if outcome.runs_again:
            self._waits[lease.caller.request_id] = lease.queue_seconds
            if len(self._waits) > RETRIES_REMEMBERED:
                self._waits.popitem(last=False)
        elif self.request_log and bill.ending is not Ending.REFUSED:
            self.request_log.write(lease, bill.ending.name.lower(), bill)
        return bill

    def record(self, lease: Lease, bill: Bill) -> None:
        model = lease.measured.model or UNKNOWN_MODEL
        self.budgets.record.add(lease.tenant.name, lease.user, model, bill.totals)

    def earlier_wait(self, request_id: str) -> float:
        return self._waits.pop(request_id, 0)
