"""How many sequences an engine runs at once, which its metrics page does not say.

The only way to see the limit is to pass it, when the engine begins to queue. So the window grows
while our requests wait and the engine's don't, and falls back to the most that ever ran once they
do. It then probes now and again, in case the engine has grown.

A probe fills the places that are kept free for light tenants, and those come back only as requests
end. So where there is such headroom, it waits until requests end often. For the same reason the
first growth stops at vLLM's usual limit, and is not left to find it.
"""

import math
from collections import deque
from typing import NamedTuple

from admission.backends.external.metrics_page import Load
from admission.capacity.shares import LEAST_HEADROOM

FIRST = 4
# vLLM's default on most GPUs. It is also about where a GPU stops gaining from a larger batch.
USUAL = 256
# Without a page, and never having seen the engine full.
BLIND = 64
# Above this share of the cache, an engine queues for want of cache.
FULL_CACHE = 0.9
# How long a step may go unseen before the next, smallest one is tried.
PATIENCE_SECONDS = 1.0
# An engine that queues for this long is full, whatever it has run before.
SURE_SECONDS = 5.0
# The pause before a probe. It grows each time that one finds the same limit.
SHORTEST_PAUSE, LONGEST_PAUSE = 30.0, 600.0
# A probe goes ahead if the headroom would be back in the first of these, or after the second.
RECOVERY_SECONDS, OVERDUE_SECONDS = 2.0, 120.0


class Demand(NamedTuple):
    """Our own side, at the time of a reading."""

    sequences: float
    # Requests wait here for want of sequences.
    short: bool = True
    spares_room: bool = False
    # A long prompt is being read, which can hold others in the engine's queue.
    reading: bool = False
    # How many of our requests have ever ended.
    departures: int = 0


class Window:
    def __init__(self, limit: float = FIRST) -> None:
        self.limit = limit
        self.growing = False
        self._seen_full = self._refuses = False
        self._most_running = 0.0
        self._last: Load | None = None
        # When the engine began to queue, and the most that has run since.
        self._queued: tuple[float, float] | None = None
        self._step, self._awaited, self._grew_at = 0.5, 0.0, 0.0
        self._pause, self._probe_at = SHORTEST_PAUSE, -math.inf
        self._departures: deque[tuple[float, int]] = deque()
        self._others: deque[float] = deque([0], maxlen=3)
        self._ours = 0.0

    @property
    def unexplored(self) -> float:
        """The sequences that the engine probably has beyond those that we have tried."""
        return 0 if self._seen_full else max(0, USUAL - self.limit)

    @property
    def exploring(self) -> bool:
        """Its limit is one that the engine has not confirmed."""
        return self._step > 0.5

    @property
    def size(self) -> int:
        """The sequences that this guard may have in the engine."""
        # A freed place stays empty for a step or two, unless a request already waits for it.
        small = LEAST_HEADROOM * self.limit < 1
        size = self.limit + (small and self._seen_full and not self._refuses)
        if others := min(self._others):
            # Each of several guards yields a little if it has the larger part, until none has.
            yielded = max(1, math.sqrt(size) / 4) * (self._ours - others) / (self._ours + others)
            size -= others + yielded
        return max(1, round(size))

    def follow(self, load: Load, demand: Demand, now: float) -> None:
        self._departures.append((now, demand.departures))
        while now - self._departures[0][0] > 2 * RECOVERY_SECONDS:
            self._departures.popleft()
        roomy = not load.waiting and load.cache < FULL_CACHE
        self.growing = demand.short and roomy and self._may_grow(demand, now)
        # A page that has frozen, or that lags behind a long step, says nothing new.
        if load == self._last:
            return
        self._last, self._ours = load, demand.sequences
        self._others.append(max(0, load.running + load.waiting - demand.sequences))
        self._most_running = max(self._most_running, load.running)
        self.limit = max(self.limit, load.running)
        if load.waiting:
            self._see_queue(load, demand, now)
            return
        self._queued = None
        if self.growing:
            self._grow(load, demand, now)
        elif roomy and not self._seen_full:
            # It keeps ahead of a load that rises slowly, which then never waits for it.
            self.limit = max(self.limit, min(load.running + FIRST, USUAL))

    def see_refusal(self, now: float) -> None:
        """The engine refuses what it has no place for, so it can't be given one more."""
        self._refuses = True
        self._settle_on(max(self._most_running, 1), now)

    def go_blind(self, stated: int | None) -> None:
        """The last limit that the engine confirmed is the best that is known."""
        self.growing = False
        if not self._seen_full:
            self.limit = max(self.limit, stated or BLIND)

    def see_again(self, used: float) -> None:
        """Drop the guess of `go_blind`, which a guard makes if it starts before its engine."""
        if not self._seen_full:
            self.limit = max(FIRST, used, self._most_running)

    def _may_grow(self, demand: Demand, now: float) -> bool:
        headroom = int(LEAST_HEADROOM * self.limit) if demand.spares_room else 0
        if not (headroom or self._refuses) or self._probe_at == -math.inf:
            return True
        since, departures = self._departures[0]
        rate = (demand.departures - departures) / max(now - since, RECOVERY_SECONDS)
        quick = rate * RECOVERY_SECONDS >= headroom
        return now > self._probe_at + (0 if quick else OVERDUE_SECONDS)

    def _grow(self, load: Load, demand: Demand, now: float) -> None:
        taken_up = load.running >= self._awaited
        if not (taken_up or now - self._grew_at > PATIENCE_SECONDS):
            return
        # What overshoots the limit must run before any headroom comes back.
        largest = max(self.limit / (8 if demand.spares_room else 2), FIRST)
        self._step = min(2 * self._step, largest) if taken_up else 1
        self._awaited, self._grew_at = load.running + self._step / 2, now
        before, self.limit = self.limit, self.limit + self._step
        if before < USUAL <= self.limit and demand.spares_room:
            self.limit, self._step, self._probe_at = USUAL, 0.5, now

    def _see_queue(self, load: Load, demand: Demand, now: float) -> None:
        first = not self._queued
        since, most = self._queued or (now, 0)
        self._queued = since, max(most, load.running)
        if load.cache >= FULL_CACHE:
            self._queued = None
            # Where the cache's size is known, it is room of its own. Otherwise this must do.
            if not load.cache_tokens:
                self._settle_on(max(load.running, 1), now)
        elif now - since > SURE_SECONDS and load.running + load.waiting > self.limit / 2:
            self._most_running, self._queued = self._queued[1], None
            self._settle_on(max(self._most_running, 1), now)
        elif not (first or demand.reading or load.running > most):
            # It has stopped taking more, though it is asked for more than it has ever run.
            asked = load.running + load.waiting
            if asked > self._most_running >= self.limit / 2:
                self._settle_on(self._most_running, now)

    def _settle_on(self, limit: float, now: float) -> None:
        if now > self._probe_at:
            self._probe_at, self._pause = now + self._pause, min(4 * self._pause, LONGEST_PAUSE)
        self.limit, self._seen_full, self._step, self._awaited = limit, True, 0.5, 0
