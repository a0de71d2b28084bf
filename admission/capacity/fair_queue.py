"""Who gets an engine's room next.

Tenants take fair turns, and their service is the engine time of their bills. A request that
starts is counted in advance, since a guard learns its output only at the end.

The request whose turn it is may not fit yet. Making everyone wait for it would idle
the engine, and letting everyone pass would starve it. So others may pass it until
their sizes add up to its own. After that, room is saved up until it fits, and is lent
meanwhile only to requests that must end before that room could be free anyway.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from copy import copy
from weakref import WeakSet

from admission.capacity.bill import Bill, Ending
from admission.capacity.lease import Lease, State
from admission.capacity.ledger import Ledger
from admission.capacity.pace import SMOOTHING, Pace
from admission.capacity.room import NO_ROOM, Room
from admission.policy.policy import Tenant
from admission.turns import FairTurns
from admission.v1 import verdict_pb2 as pb

# The most output that is counted in advance.
ADVANCE_TOKENS = 128


class Headcount:
    """Each tenant's requests in all the queues, which is what its limits count."""

    def __init__(self) -> None:
        self.waiting: Counter[str] = Counter()
        self.running: Counter[str] = Counter()
        self.queues: WeakSet[FairQueue] = WeakSet()

    def may_start(self, tenant: Tenant) -> bool:
        return self.running[tenant.name] < tenant.limits.of(pb.BOUND_RUNNING_REQUESTS)


class FairQueue:
    def __init__(
        self,
        headcount: Headcount,
        room: Room = NO_ROOM,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.ledger = Ledger(room)
        # How many requests have ever given their room back.
        self.departures = 0
        self._headcount = headcount
        headcount.queues.add(self)
        self._clock = clock
        self.pace = Pace()
        self._turns: FairTurns[Lease] = FairTurns()
        # Each tenant as its newest request found it in the policy.
        self._tenants: dict[str, Tenant] = {}
        # The tokens of the requests that have passed each one that waits.
        self._passed_by: dict[Lease, float] = {}
        self._running: set[Lease] = set()
        self._mean_hold: float | None = None

    def resize(self, room: Room) -> None:
        self.ledger.total = room
        self._dispatch()

    def close(self) -> None:
        """The engine is gone, and all that it held with it."""
        self.ledger.total = NO_ROOM
        self.turn_away_waiting()
        for lease in list(self._running):
            self.release(lease)

    def turn_away_waiting(self) -> None:
        for lease in list(self._passed_by):
            self._remove(lease, State.RELEASED)
            lease.notify()

    def join(self, lease: Lease) -> None:
        """The lease keeps its place, and then its room, until it is released."""
        tenant, lease.queue = lease.tenant, self
        self._tenants[tenant.name], self._passed_by[lease] = tenant, 0
        self._turns.join(tenant.name, lease, weight=tenant.weight, priority=tenant.priority)
        self._headcount.waiting[tenant.name] += 1
        self._dispatch()

    def start(self, lease: Lease) -> None:
        """Give room to a lease that is in line, whether or not there is any."""
        name, cost = lease.tenant.name, lease.measured.cost
        self._remove(lease, State.RUNNING)
        self.ledger.take(Room.for_the_most(cost))
        self._running.add(lease)
        self._headcount.running[name] += 1
        lease.started_at = self._clock()
        lease.advance = cost.prompt_tokens + min(cost.output_tokens, ADVANCE_TOKENS)
        self._turns.charge(name, 0, lease.advance)
        lease.notify()

    def release(self, lease: Lease) -> None:
        if lease.state is State.WAITING:
            self._remove(lease, State.RELEASED)
        elif lease.state is State.RUNNING:
            lease.state, lease.seconds_run = State.RELEASED, self._clock() - lease.started_at
            lease.steps_run = lease.steps_run or lease.seconds_run * self.pace.tokens_per_second
            mean = lease.seconds_run if self._mean_hold is None else self._mean_hold
            self._mean_hold = mean + SMOOTHING * (lease.seconds_run - mean)
            self._running.remove(lease)
            self.ledger.give_back(Room.for_the_most(lease.measured.cost))
            self._headcount.running[lease.tenant.name] -= 1
            self.departures += 1
        # A tenant that was at its running_requests may wait for any engine.
        for queue in self._headcount.queues:
            queue._dispatch()

    def settle(self, lease: Lease, bill: Bill) -> None:
        self._turns.charge(lease.tenant.name, bill.engine_time, -lease.advance)
        if bill.ending is Ending.FINISHED and bill.output_tokens:
            self.pace.observe(bill.output_tokens / lease.measured.cost.sequences, lease.seconds_run)

    def has_line(self, tenant: str) -> bool:
        return tenant in self._turns.waiting

    @property
    def short_of_room(self) -> bool:
        """Somebody waits who would start if the room were larger."""
        return bool(self._in_turn())

    def seconds_to_clear(self, tenant: str) -> float:
        """How long the tenant's line should take to be served, at the present pace."""
        if not self._running:
            return 0.0
        ages = [self._clock() - lease.started_at for lease in self._running]
        hold = max(self._mean_hold or 0.0, sum(ages) / len(ages))
        weights = {name: account.weight for name, account in self._turns.waiting.items()}
        share = (
            weights[tenant] / sum(weights.values()) if tenant in weights else 1 / (len(weights) + 1)
        )
        return hold / len(ages) * (self._headcount.waiting[tenant] + 1) / share

    def _dispatch(self) -> None:
        while lease := self._next():
            # Being held at running_requests buys no credit, as being idle buys none.
            for held in map(self._tenants.__getitem__, self._turns.waiting):
                if held.priority == lease.tenant.priority and not self._headcount.may_start(held):
                    self._turns.lift(held.name, self._turns.account(lease.tenant.name).served)
            self.start(lease)

    def _next(self) -> Lease | None:
        if self.ledger.full:
            return None
        passed: list[Lease] = []
        most_steps = math.inf
        for name in self._in_turn():
            for lease in self._turns.waiting[name].lanes[0]:
                room = Room.for_the_most(lease.measured.cost)
                if not self.ledger.fits(room):
                    passed.append(lease)
                    if self._passed_by[lease] >= room.cache_tokens and most_steps == math.inf:
                        most_steps = self._steps_until_free(room)
                elif _steps_left(lease) < most_steps:
                    for blocked in passed:
                        self._passed_by[blocked] += room.cache_tokens
                    return lease
        return None

    def _steps_until_free(self, room: Room) -> float:
        """If every running request makes all the tokens that it may."""
        then = copy(self.ledger)
        for lease in sorted(self._running, key=_steps_left):
            then.give_back(Room.for_the_most(lease.measured.cost))
            if then.fits(room):
                return _steps_left(lease)
        return 0

    def _in_turn(self) -> list[str]:
        able = self._headcount.may_start
        return [name for name in self._turns.in_order() if able(self._tenants[name])]

    def _remove(self, lease: Lease, state: State) -> None:
        lease.state = state
        del self._passed_by[lease]
        self._headcount.waiting[lease.tenant.name] -= 1
        self._turns.leave(lease.tenant.name, lease)


def _steps_left(lease: Lease) -> float:
    cost = lease.measured.cost
    return cost.output_tokens / cost.sequences - lease.steps_run
