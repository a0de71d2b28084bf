"""What the queue costs for each request, and while it stands still, as more tenants wait."""

import time
from collections import deque

from admission.scheduler.fair_queue import TICK_SECONDS, FairQueue
from admission.scheduler.headcount import Headcount
from admission.scheduler.replica import Replica
from admission.scheduler.room import Room
from admission.scheduler.ticket import Terms, Ticket, Usage

SEQUENCES, REQUESTS, TICKS = 256, 10_000, 2000


def costs(waiting: int) -> tuple[float, float]:
    """A request's seconds, and the part of a core that ticks take, before a full engine."""
    now, started = 0.0, deque()
    queue = FairQueue(Headcount(), lambda: now)
    queue.refresh([Replica(queue.model, Room(SEQUENCES, 10**7))])

    def ask(terms: Terms) -> None:
        ticket = Ticket(terms, 200, 1, 100)
        ticket.notify = lambda: started.append(ticket)
        queue.join(ticket)

    # Each tenant has one request, which it sends again when that ends.
    for tenant in range(SEQUENCES + waiting):
        ask(Terms(str(tenant), has_rivals=True))
    began = time.process_time()
    for _ in range(REQUESTS):
        now += 0.005
        queue.release(ticket := started.popleft())
        queue.settle(ticket, Usage(100))
        ask(ticket.terms)
    served = time.process_time()
    for _ in range(TICKS):
        now += TICK_SECONDS
        queue.tick()
    return (served - began) / REQUESTS, (time.process_time() - served) / (TICKS * TICK_SECONDS)


if __name__ == "__main__":
    for waiting in (20, 200, 2000):
        request, idle = costs(waiting)
        print(f"{waiting} waiting tenants: {request * 1e6:.0f} µs a request, {idle:.1%} when still")
