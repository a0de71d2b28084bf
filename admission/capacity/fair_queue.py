"""Who gets an engine's room next.

This is the virtual token counter of Sheng et al., "Fairness in Serving Large Language
Models". Each tenant has a counter of the tokens that it has been served, divided by its
weight. Among the waiting tenants of the highest priority, the one with the lowest counter
goes next, oldest request first.

A tenant that begins to wait has its counter lifted to the lowest among those waiting,
or to that of the last one served. Time spent idle therefore buys no credit.

The request whose turn it is may not fit yet. Making everyone wait for it would idle
the engine, and letting everyone pass would starve it. So others may pass it until
their sizes add up to its own. After that, room is saved up until it fits, and is lent
meanwhile only to requests that must end before that room could be free anyway.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from weakref import WeakSet

from admission.bounds.limits import Room
from admission.capacity.lease import Lease
from admission.capacity.ledger import NO_ROOM, Ledger
from admission.capacity.share import SMOOTHING, Share
from admission.policy.policy import Tenant
from admission.v1 import verdict_pb2 as pb


class Headcount:
    """Each tenant's requests in all the queues, which is what its limits count."""

    def __init__(self) -> None:
        self.waiting: Counter[str] = Counter()
        self.running: Counter[str] = Counter()
        self.queues: WeakSet[FairQueue] = WeakSet()

    def may_start(self, tenant: Tenant) -> bool:
        return self.running[tenant.name] < tenant.limits.of(pb.BOUND_RUNNING_REQUESTS)


@dataclass(slots=True)
class _Place:
    """A lease's place in its tenant's line."""

    # Called once it stops waiting, because it holds room or is turned away.
    wake: Callable[[], None]
    passed_by_tokens: float = 0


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
        self._lines: dict[str, dict[Lease, _Place]] = {}
        # Each tenant as its newest request found it in the policy.
        self._tenants: dict[str, Tenant] = {}
        self._running_since: dict[Lease, float] = {}
        self._shares: defaultdict[str, Share] = defaultdict(Share)
        # By priority.
        self._last_served: dict[int, str] = {}
        self._mean_hold: float | None = None

    def resize(self, room: Room) -> None:
        self.ledger.total = room
        self._dispatch()

    def close(self) -> None:
        """The engine is gone, and all that it held with it."""
        self.ledger.total = NO_ROOM
        self.turn_away_waiting()
        for lease in list(self._running_since):
            lease.release()

    def turn_away_waiting(self) -> None:
        for lease in [lease for line in self._lines.values() for lease in line]:
            self._remove(lease).wake()

    def join(self, lease: Lease, wake: Callable[[], None]) -> None:
        """The lease keeps its place, and then its room, until it is released."""
        tenant = lease.tenant
        self._tenants[tenant.name] = tenant
        if tenant.name not in self._lines:
            rivals = [each.name for each in self._in_turn() if each.priority == tenant.priority]
            rival = rivals[0] if rivals else self._last_served.get(tenant.priority, "")
            self._shares[tenant.name].lift_to(self._shares[rival])
        self._lines.setdefault(tenant.name, {})[lease] = _Place(wake)
        self._headcount.waiting[tenant.name] += 1
        lease.on_release.append(lambda: self._leave(lease))
        self._dispatch()

    def start(self, lease: Lease) -> None:
        """Give room to a lease that is in line, whether or not there is any."""
        tenant, cost = lease.tenant, lease.measured.cost
        place = self._remove(lease)
        self.ledger.take(cost.room)
        self._running_since[lease] = self._clock()
        self._headcount.running[tenant.name] += 1
        self._last_served[tenant.priority] = tenant.name
        self._shares[tenant.name].count(lease)
        place.wake()

    def holds_room(self, lease: Lease) -> bool:
        return lease in self._running_since

    def has_line(self, tenant: str) -> bool:
        return tenant in self._lines

    @property
    def short_of_room(self) -> bool:
        """Somebody waits who would start if the room were larger."""
        return bool(self._in_turn())

    def seconds_to_clear(self, tenant: str) -> float:
        """How long the tenant's line should take to be served, at the present pace."""
        if not self._running_since:
            return 0.0
        ages = [self._clock() - since for since in self._running_since.values()]
        hold = max(self._mean_hold or 0.0, sum(ages) / len(ages))
        weights = {name: self._tenants[name].weight for name in self._lines}
        share = (
            weights[tenant] / sum(weights.values()) if tenant in weights else 1 / (len(weights) + 1)
        )
        return hold / len(ages) * (len(self._lines.get(tenant, ())) + 1) / share

    def _leave(self, lease: Lease) -> None:
        if lease in self._running_since:
            held = self._clock() - self._running_since.pop(lease)
            mean = held if self._mean_hold is None else self._mean_hold
            self._mean_hold = mean + SMOOTHING * (held - mean)
            self.ledger.give_back(lease.measured.cost.room)
            self._headcount.running[lease.tenant.name] -= 1
            self.departures += 1
        elif lease in self._lines.get(lease.tenant.name, ()):
            self._remove(lease)
        # A tenant that was at its running_requests may wait for any engine.
        for queue in self._headcount.queues:
            queue._dispatch()

    def _dispatch(self) -> None:
        while lease := self._next():
            # Being held at running_requests buys no credit, as being idle buys none.
            for held in map(self._tenants.__getitem__, self._lines):
                if held.priority == lease.tenant.priority and not self._headcount.may_start(held):
                    self._shares[held.name].lift_to(self._shares[lease.tenant.name])
            self.start(lease)

    def _next(self) -> Lease | None:
        if self.ledger.full:
            return None
        passed: list[_Place] = []
        most_steps = math.inf
        for tenant in self._in_turn():
            for lease, place in self._lines[tenant.name].items():
                room = lease.measured.cost.room
                if not self.ledger.fits(room):
                    passed.append(place)
                    if place.passed_by_tokens >= room.cache_tokens and most_steps == math.inf:
                        most_steps = self._steps_until_free(room)
                elif lease.steps_left < most_steps:
                    for blocked in passed:
                        blocked.passed_by_tokens += room.cache_tokens
                    return lease
        return None

    def _steps_until_free(self, room: Room) -> float:
        """If every running request makes all the tokens that it may."""
        then = copy(self.ledger)
        for lease in sorted(self._running_since, key=lambda each: each.steps_left):
            then.give_back(lease.measured.cost.room)
            if then.fits(room):
                return lease.steps_left
        return 0

    def _in_turn(self) -> list[Tenant]:
        able = filter(self._headcount.may_start, map(self._tenants.__getitem__, self._lines))
        return sorted(able, key=lambda each: (-each.priority, self._shares[each.name].counter))

    def _remove(self, lease: Lease) -> _Place:
        name = lease.tenant.name
        self._headcount.waiting[name] -= 1
        line = self._lines.pop(name) if len(self._lines[name]) == 1 else self._lines[name]
        return line.pop(lease)
