"""Taking turns at a replica's few places for LoRA adapters.

vLLM passes over a request whose adapter has no place, so a steady stream for another adapter would
keep it waiting for ever. Here a request that has waited claims a place, and the adapter that has
had one longest gets no new requests until its running ones have ended.
"""

import math
from collections import Counter
from collections.abc import Collection

from admission.scheduler.headcount import add_or_drop
from admission.scheduler.ticket import Ticket

# Each change empties a part of the batch. So a request waits this long before it claims a place,
# and an adapter keeps one for at least as long. A claim that is not renewed lapses as soon.
TURN_SECONDS = 2.0


class Adapters:
    def __init__(self) -> None:
        self.places = math.inf
        # Those that the replica lists, or None if that is not known.
        self.offered: Collection[str] | None = None
        # The running requests of each, the oldest adapter first.
        self._running: Counter[str] = Counter()
        self._changed_at = self._claimed_at = -math.inf
        self._claimant = ""

    def admit(self, ticket: Ticket, now: float) -> bool:
        """A request that is not admitted may leave its claim."""
        name, free = ticket.adapter, self.places - len(self._running)
        if self.offered is not None and name not in self.offered:
            return False
        claimant = self._claimant if now < self._claimed_at + TURN_SECONDS else ""
        if name in self._running:
            return not (claimant and free < 1 and name == next(iter(self._running)))
        is_next = claimant in ("", name)
        if is_next and now > max(ticket.joined_at, self._changed_at) + TURN_SECONDS:
            self._claimant, self._claimed_at = name, now
        return free >= (1 if is_next else 2)

    def count(self, name: str, change: int, now: float) -> None:
        if name not in self._running:
            self._changed_at = now
        if name == self._claimant:
            self._claimant = ""
        add_or_drop(self._running, name, change)
