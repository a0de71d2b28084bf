"""The end of the road: every lease, however it ends, becomes one bill here."""

from dataclasses import dataclass

from admission.capacity.bill import Bill, Ending, Outcome, bill_for
from admission.capacity.lease import Lease, State
from admission.capacity.quota import Quotas
from admission.telemetry.metrics import Metrics


@dataclass
class Settlement:
    quotas: Quotas
    metrics: Metrics

    def release(self, lease: Lease) -> None:
        """The engine has let go of the request, so its room can go to the next."""
        if lease.queue:
            lease.queue.release(lease)

    def settle(self, lease: Lease, outcome: Outcome) -> Bill:
        assert lease.state is not State.SETTLED
        self.release(lease)
        lease.state = State.SETTLED
        bill = bill_for(lease, outcome)
        self.quotas.settle(lease, bill)
        if lease.queue:
            lease.queue.settle(lease, bill)
        if bill.ending is Ending.PREEMPTED:
            self.metrics.preempted.labels(lease.tenant.name).inc()
        if bill.served:
            self.metrics.count_bill(lease.tenant.name, lease.measured.model, bill)
        return bill
