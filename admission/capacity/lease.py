"""The record of one admitted request: whose it is, what it holds, and how far it has come."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from admission.bounds.findings import Findings
from admission.bounds.validation import Measured
from admission.policy.policy import Tenant
from admission.v1 import verdict_pb2 as pb

if TYPE_CHECKING:
    from admission.capacity.fair_queue import FairQueue
    from admission.capacity.quota import Reservation


class State(Enum):
    WAITING = auto()
    RUNNING = auto()
    # It holds no room any more, but what it used may not be known yet.
    RELEASED = auto()
    SETTLED = auto()


@dataclass(eq=False, slots=True)
class Lease:
    """Only the pipeline makes one, and only `Settlement.settle` ends it."""

    tenant: Tenant
    measured: Measured
    state: State = State.WAITING
    admission: pb.Admission = field(default_factory=pb.Admission)
    # What it takes from quotas. It is a task, since a store may answer after the caller has left.
    reserving: "asyncio.Task[tuple[Findings, list[Reservation]]] | None" = None
    queue: "FairQueue | None" = None
    # Tells its holder that the queue has changed its state.
    notify: Callable[[], None] = lambda: None

    # On the queue's clock.
    started_at: float = 0
    seconds_run: float = 0
    # The tokens that each of its sequences has made, as far as the queue can tell.
    steps_run: float = 0
    # The engine time that its tenant's share has been promised for it.
    advance: float = 0

    def forget_input(self) -> None:
        """Once the request is sent on, a long reply must not keep its megabytes in memory."""
        self.measured = self.measured._replace(adjusted=None, job=None)
