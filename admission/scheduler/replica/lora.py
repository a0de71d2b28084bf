"""Sharing a replica's few LoRA slots.

vLLM skips a request whose adapter has no slot, so a steady stream for another adapter would starve
it. Here a request that has waited claims a slot, and the adapter that has been loaded longest gets
no new requests until its running ones have ended.
"""

import math
from collections import Counter
from collections.abc import Collection

from admission.scheduler.request import Request

# Each swap drains a part of the batch. So a request waits this long before it claims a slot, and
# an adapter keeps its slot for at least as long. A claim that is not renewed expires as soon.
SWAP_SECONDS = 2.0


class LoraSlots:
    def __init__(self) -> None:
        self.max_loras = math.inf
        # The adapters that the replica lists, or None if that is not known.
        self.offered: Collection[str] | None = None
        # The running requests of each adapter, the oldest adapter first.
        self._running: Counter[str] = Counter()
        self._swapped_at = self._claimed_at = -math.inf
        self._claimant = ""

    def has_slot(self, adapter: str, now: float) -> bool:
        if not self._is_offered(adapter):
            return False
        yields, free = self._is_claimed_by_other(adapter, now), self.max_loras - len(self._running)
        if adapter in self._running:
            return not (yields and free < 1 and adapter == next(iter(self._running)))
        return free >= 1 + yields

    def claim(self, request: Request, now: float) -> None:
        """Call it for a request that has found no slot."""
        adapter = request.ticket.adapter
        loadable = adapter not in self._running and self._is_offered(adapter)
        is_due = now > max(request.submitted_at, self._swapped_at) + SWAP_SECONDS
        if loadable and is_due and not self._is_claimed_by_other(adapter, now):
            self._claimant, self._claimed_at = adapter, now

    def count(self, adapter: str, change: int, now: float) -> None:
        if adapter not in self._running:
            self._swapped_at = now
        if adapter == self._claimant:
            self._claimant = ""
        self._running += Counter({adapter: change})

    def _is_offered(self, adapter: str) -> bool:
        return self.offered is None or adapter in self.offered

    def _is_claimed_by_other(self, adapter: str, now: float) -> bool:
        return self._claimant not in ("", adapter) and now < self._claimed_at + SWAP_SECONDS
