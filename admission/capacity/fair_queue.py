"""Who gets the sampler's room next.

This is the virtual token counter of Sheng et al., "Fairness in Serving Large Language
Models". Each tenant has a counter of the tokens that it has been served, divided by its
weight. A prompt is counted when it starts and output as it is made, so a generous
max_tokens costs nothing until it is used. The waiting tenant with the lowest counter
goes next, oldest request first.

A tenant that begins to wait has its counter lifted to the lowest among those waiting,
or to that of the last one served. Time spent idle therefore buys no credit.

The request whose turn it is may not fit yet. Making everyone wait for it would idle
the sampler, and letting everyone pass would starve it. So others may pass it until
their sizes add up to its own. After that, room is saved up until it fits.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from admission.bounds.limits import Room
from admission.capacity.lease import Lease
from admission.capacity.ledger import Ledger

# The weight of the newest sample in the mean time that a request holds room.
SMOOTHING = 0.2


@dataclass(slots=True)
class _Place:
    """A lease's place in its tenant's line."""

    room: Room
    # Called once it stops waiting, because it holds room or is turned away.
    wake: Callable[[], None]
    passed_by_tokens: int = 0


class FairQueue:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.ledger = Ledger()
        self._clock = clock
        self._waiting: dict[str, dict[Lease, _Place]] = {}
        self._running_since: dict[Lease, float] = {}
        self._counters: defaultdict[str, float] = defaultdict(float)
        self._last_served = ""
        self._mean_hold: float | None = None

    def open(self, room: Room) -> None:
        self.ledger = Ledger(room)

    def close(self) -> None:
        """The sampler is gone, and all that it held with it."""
        self.ledger = Ledger()
        self._running_since.clear()
        self.turn_away_waiting()

    def turn_away_waiting(self) -> None:
        lines, self._waiting = self._waiting, {}
        for line in lines.values():
            for place in line.values():
                place.wake()

    def join(self, lease: Lease, wake: Callable[[], None]) -> None:
        """The lease keeps its place, and then its room, until it ends."""
        tenant, room = lease.tenant.name, lease.measured.cost.room
        if not self.ledger.could_ever_fit(room):
            wake()
            return
        if tenant not in self._waiting:
            floor = min(self._counters[name] for name in self._waiting or [self._last_served])
            self._counters[tenant] = max(self._counters[tenant], floor)
        self._waiting.setdefault(tenant, {})[lease] = _Place(room, wake)
        lease.on_use.append(lambda more: self._count(lease, more.output_tokens))
        lease.on_end.append(lambda _: self._leave(lease))
        self._dispatch()

    def holds_room(self, lease: Lease) -> bool:
        return lease in self._running_since

    def waiting(self, tenant: str) -> int:
        return len(self._waiting.get(tenant, ()))

    def seconds_to_clear(self, tenant: str) -> float:
        """How long the tenant's line should take to be served, at the present pace."""
        if not self._running_since:
            return 0.0
        ages = [self._clock() - since for since in self._running_since.values()]
        hold = max(self._mean_hold or 0.0, sum(ages) / len(ages))
        weights = {name: next(iter(line)).tenant.weight for name, line in self._waiting.items()}
        share = (
            weights[tenant] / sum(weights.values()) if tenant in weights else 1 / (len(weights) + 1)
        )
        return hold / len(ages) * (self.waiting(tenant) + 1) / share

    def _count(self, lease: Lease, tokens: int) -> None:
        self._counters[lease.tenant.name] += tokens / lease.tenant.weight

    def _leave(self, lease: Lease) -> None:
        if lease in self._running_since:
            held = self._clock() - self._running_since.pop(lease)
            mean = held if self._mean_hold is None else self._mean_hold
            self._mean_hold = mean + SMOOTHING * (held - mean)
            self.ledger.give_back(lease.measured.cost.room)
        elif lease in self._waiting.get(lease.tenant.name, ()):
            self._remove(lease)
        self._dispatch()

    def _dispatch(self) -> None:
        while lease := self._next():
            place = self._remove(lease)
            self.ledger.take(place.room)
            self._running_since[lease] = self._clock()
            self._last_served = lease.tenant.name
            self._count(lease, lease.measured.cost.prompt_tokens)
            place.wake()

    def _next(self) -> Lease | None:
        if self.ledger.used.sequences == self.ledger.total.sequences:
            return None
        passed: list[_Place] = []
        for tenant in sorted(self._waiting, key=self._counters.__getitem__):
            for lease, place in self._waiting[tenant].items():
                if self.ledger.fits(place.room):
                    for blocked in passed:
                        blocked.passed_by_tokens += place.room.cache_tokens
                    return lease
                if place.passed_by_tokens >= place.room.cache_tokens:
                    return None
                passed.append(place)
        return None

    def _remove(self, lease: Lease) -> _Place:
        line = self._waiting[lease.tenant.name]
        if len(line) == 1:
            del self._waiting[lease.tenant.name]
        return line.pop(lease)
