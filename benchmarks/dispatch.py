"""What the queue costs for each request, and while it stands still, as more tenants wait."""

import time
from collections import deque

from admission.scheduler.capacity import Capacity
from admission.scheduler.fairness.tenants import Tenants
from admission.scheduler.replica.replica import Replica
from admission.scheduler.scheduler import TICK_SECONDS, Scheduler
from admission.scheduler.ticket import FlowKey, TenantSettings, Ticket, Usage

SEQUENCES, REQUESTS, TICKS = 256, 10_000, 2000


def costs(waiting: int) -> tuple[float, float]:
    """A request's seconds, and the part of a core that ticks take, before a full engine."""
    now, started = 0.0, deque()
    tenants = Tenants(
        **{str(n): TenantSettings(has_rivals=True) for n in range(SEQUENCES + waiting)}
    )
    scheduler = Scheduler(tenants, lambda: now)
    scheduler.refresh([Replica(scheduler.model, Capacity(SEQUENCES, 10**7))])

    def ask(flow: FlowKey) -> None:
        scheduler.submit(ticket := Ticket(flow, 200, 1, 100), lambda _: started.append(ticket))

    # Each tenant has one request, which it sends again when that ends.
    for tenant in tenants.settings:
        ask(FlowKey(tenant))
    began = time.process_time()
    for _ in range(REQUESTS):
        now += 0.005
        scheduler.finish(ticket := started.popleft(), Usage(100))
        ask(ticket.flow)
    served = time.process_time()
    for _ in range(TICKS):
        now += TICK_SECONDS
        scheduler.tick()
    return (served - began) / REQUESTS, (time.process_time() - served) / (TICKS * TICK_SECONDS)


if __name__ == "__main__":
    for waiting in (20, 200, 2000):
        request, idle = costs(waiting)
        print(f"{waiting} waiting tenants: {request * 1e6:.0f} µs a request, {idle:.1%} when still")
