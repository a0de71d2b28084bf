"""The record of one admitted request: whose it is, what it holds, and how far it has come."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from admission.bounds.findings import Findings
from admission.bounds.validation import Measured
from admission.caller import Caller
from admission.capacity.room import NO_ROOM, Lack, Room
from admission.policy.policy import Tenant
from admission.v1 import verdict_pb2 as pb

if TYPE_CHECKING:
    from admission.capacity.conversations import Conversation
    from admission.capacity.fair_queue import FairQueue
    from admission.capacity.quota import Reservation
    from admission.capacity.replica import Replica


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
    caller: Caller = field(default_factory=Caller)
    state: State = State.WAITING
    admission: pb.Admission = field(default_factory=pb.Admission)
    # What it takes from quotas. It is a task, since a store may answer after the caller has left.
    reserving: "asyncio.Task[tuple[Findings, list[Reservation]]] | None" = None
    queue: "FairQueue | None" = None
    # Tells its holder that the queue has changed its state.
    notify: Callable[[], None] = lambda: None

    # The key of its engine's section in the policy.
    engine: str = ""
    # What it holds of budgets.
    budgeted: int = 0
    # When it arrived, by the wall clock.
    arrived_at: float = 0
    queue_seconds: float = 0
    # What it last waited for, if it had to.
    lack: Lack | None = None
    # The queue has let it go, to make a place for a user who has fewer waiting.
    displaced: bool = False
    # Set where no other replica can run it.
    only_replica: "Replica | None" = None
    # The queue wants its room back. Its holder must end it.
    preempted: bool = False

    # The rest is the queue's. Times are on its clock, and a step is one token of each sequence.
    replica: "Replica | None" = None
    # The turn that it continues while it waits, and its own once it runs.
    conversation: "Conversation | None" = None
    # Where guards share replicas: the one that they all choose for its conversation, and whether
    # it is a later turn of one that this guard has not been keeping.
    agreed_home: "Replica | None" = None
    from_elsewhere: bool = False
    # Its sequences, and its prompt with its likely output.
    size: Room = NO_ROOM
    joined_at: float = 0
    # Half of its patience is gone by then.
    overdue_at: float = math.inf
    # The tokens of the requests that have started while it was this one's turn.
    passed_by: float = 0
    # The sequences that have stood empty for it, times their steps.
    empty_steps: float = 0
    started_at: float = 0
    seconds_run: float = 0
    # The part of its prompt that we expect the replica to have cached.
    cached_tokens: int = 0
    # The part that the engine would report as cached, if the request ran to its end.
    likely_cached: int = 0
    # Where among its tenant's outputs its own is taken to lie, from 0 to 1, and that length.
    quantile: float = 0
    likely_steps: float = 0
    # The steps in which it has made tokens, up to `counted_at`, and all in which it held room.
    steps_run: float = 0
    counted_at: float = 0
    steps_held: float = 0
    # The engine time that its tenant's share has been charged for it, and been promised.
    charged: float = 0
    advance: float = 0

    @property
    def user(self) -> str:
        return self.caller.user or self.measured.user

    @property
    def will_be_settled(self) -> bool:
        return self.caller.waits and not self.measured.free

    @property
    def most_steps(self) -> float:
        cost = self.measured.cost
        return cost.most_output / max(cost.sequences, 1)

    @property
    def steps_left(self) -> float:
        return max(0, self.likely_steps - self.steps_run)

    @property
    def home(self) -> "Replica | None":
        """The replica that keeps its history cached, while it waits."""
        earlier = self.conversation
        kept = earlier and earlier.next_turn is self and earlier.blocks
        return earlier.home if earlier and kept and earlier.home.up else None

    @property
    def bound_to(self) -> "Replica | None":
        """The replica that it waits for, whatever room the others have."""
        replica = self.only_replica or self.agreed_home
        return replica if replica and replica.up else None

    @property
    def first_choice(self) -> "Replica | None":
        """The replica that it is meant for, unless any will do."""
        return self.bound_to or self.home

    @property
    def continues(self) -> bool:
        """It goes on from an earlier request, on that one's replica."""
        return bool(self.home or self.only_replica or self.from_elsewhere)

    def forget_input(self) -> None:
        """Once the request is sent on, a long reply must not keep its megabytes in memory."""
        self.measured = self.measured._replace(adjusted=None, job=None)
