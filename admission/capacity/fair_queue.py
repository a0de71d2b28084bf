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
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from admission.bounds.limits import Room
from admission.capacity.ledger import Ledger

# The weight of the newest sample in the mean time that a request holds room.
SMOOTHING = 0.2


@dataclass(eq=False)
class Ticket:
    tenant: str
    weight: float
    room: Room
    prompt_tokens: int
    # Called once the ticket stops waiting because it holds room or the queue has closed.
    wake: Callable[[], None]
    passed_by_tokens: int = 0


class FairQueue:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.ledger = Ledger()
        self._clock = clock
        self._waiting: dict[str, deque[Ticket]] = {}
        self._running_since: dict[Ticket, float] = {}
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
            for ticket in line:
                ticket.wake()

    def join(self, ticket: Ticket) -> None:
        if not self.ledger.could_ever_fit(ticket.room):
            ticket.wake()
            return
        if ticket.tenant not in self._waiting:
            floor = min(self._counters[name] for name in self._waiting or [self._last_served])
            self._counters[ticket.tenant] = max(self._counters[ticket.tenant], floor)
        self._waiting.setdefault(ticket.tenant, deque()).append(ticket)
        self._dispatch()

    def leave(self, ticket: Ticket) -> None:
        """Give up a place in line, or room. Does nothing if the ticket has neither."""
        if ticket in self._running_since:
            held = self._clock() - self._running_since.pop(ticket)
            mean = held if self._mean_hold is None else self._mean_hold
            self._mean_hold = mean + SMOOTHING * (held - mean)
            self.ledger.give_back(ticket.room)
        elif ticket in self._waiting.get(ticket.tenant, ()):
            self._remove(ticket)
        self._dispatch()

    def count_served(self, ticket: Ticket, tokens: int) -> None:
        self._counters[ticket.tenant] += tokens / ticket.weight

    def holds_room(self, ticket: Ticket) -> bool:
        return ticket in self._running_since

    def waiting(self, tenant: str) -> int:
        return len(self._waiting.get(tenant, ()))

    def seconds_to_clear(self, tenant: str) -> float:
        """How long the tenant's line should take to be served, at the present pace."""
        if not self._running_since:
            return 0.0
        ages = [self._clock() - since for since in self._running_since.values()]
        hold = max(self._mean_hold or 0.0, sum(ages) / len(ages))
        weights = {name: line[0].weight for name, line in self._waiting.items()}
        share = (
            weights[tenant] / sum(weights.values()) if tenant in weights else 1 / (len(weights) + 1)
        )
        return hold / len(ages) * (self.waiting(tenant) + 1) / share

    def _dispatch(self) -> None:
        while ticket := self._next():
            self._remove(ticket)
            self.ledger.take(ticket.room)
            self._running_since[ticket] = self._clock()
            self._last_served = ticket.tenant
            self.count_served(ticket, ticket.prompt_tokens)
            ticket.wake()

    def _next(self) -> Ticket | None:
        if self.ledger.used.sequences == self.ledger.total.sequences:
            return None
        passed: list[Ticket] = []
        for tenant in sorted(self._waiting, key=self._counters.__getitem__):
            for ticket in self._waiting[tenant]:
                if self.ledger.fits(ticket.room):
                    for blocked in passed:
                        blocked.passed_by_tokens += ticket.room.cache_tokens
                    return ticket
                if ticket.passed_by_tokens >= ticket.room.cache_tokens:
                    return None
                passed.append(ticket)
        return None

    def _remove(self, ticket: Ticket) -> None:
        line = self._waiting[ticket.tenant]
        line.remove(ticket)
        if not line:
            del self._waiting[ticket.tenant]
