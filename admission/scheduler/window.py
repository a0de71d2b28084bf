"""How many sequences an engine runs at once, which its metrics page does not say.

The only way to see the limit is to pass it, when the engine begins to queue. So the window grows
while our requests wait and the engine's don't, and falls back to the most that ever ran once they
do. It then probes now and again, in case the engine has grown.

Passing the limit fills the places that are kept free for light tenants, and those come back only as
requests end. So where there is such headroom, the window passes a limit that it has found, or
vLLM's smaller default, only while requests end often.
"""

import math
from collections import deque
from typing import NamedTuple

from admission.scheduler.load import Load
from admission.scheduler.shares import LEAST_HEADROOM

# It starts at FIRST, and keeps ahead of what runs by that many and this factor.
FIRST, AHEAD = 4, 1.25
# vLLM's default is this on most GPUs, and four times as much on an H100.
USUAL = 256
# A page is made after a step's finished requests have left, so a full engine shows only this much
# of its sequences or its cache.
FULL = 0.85
# What a page shows for this long is no accident of timing.
SURE_SECONDS = 5.0
# The pause before a probe. It doubles each time that one finds the same limit.
SHORTEST_PAUSE, LONGEST_PAUSE = 30.0, 600.0
# While requests end so often, a newcomer soon gets a place even without headroom.
ENDS_PER_SECOND = 2.0


class Demand(NamedTuple):
    """Our own side, at the time of a reading."""

    sequences: float
    # Requests wait here for want of sequences.
    short: bool = True
    spares_room: bool = False
    # A long prompt or a wide request is being read, which can hold others in the engine's queue.
    reading: bool = False
    ends_per_second: float = 0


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
        self._stalls = 0
        self._demand = Demand(0)
        # The engine's sequences that are not ours: the last readings, and a running mean.
        self._not_ours: deque[float] = deque([0], maxlen=3)
        self._others = self._followed_at = 0.0

    @property
    def unexplored(self) -> float:
        """The sequences that the engine probably has beyond those that we have tried."""
        return 0 if self._seen_full else max(0, USUAL - self.limit)

    @property
    def others(self) -> float:
        """A page is a little behind or ahead of our count, so a few strangers are only noise."""
        return self._others if self._others > max(0.5, LEAST_HEADROOM * self.limit) else 0

    @property
    def size(self) -> int:
        """The sequences that this guard may have in the engine."""
        # A freed place stays empty for a step or two, unless a request already waits for it.
        spares = self._demand.spares_room and LEAST_HEADROOM * self.limit >= 1
        cushioned = self._seen_full and not (spares or self._refuses)
        size = self.limit + (math.ceil(self.limit / 100) if cushioned else 0)
        if others := self.others:
            # A guard that runs more sequences than the others lowers its room a little, so that
            # their parts even out.
            ours = self._demand.sequences
            size -= others + max(1, math.sqrt(size) / 4) * (ours - others) / (ours + others)
        return max(1, round(size))

    def follow(self, load: Load, demand: Demand, now: float) -> None:
        roomy = not load.waiting and load.cache < FULL
        self.growing = demand.short and roomy and self._may_grow(demand, now)
        # A page that has frozen, or that lags behind a long step, says nothing new.
        if load == self._last:
            return
        if self._last and load.cache_tokens > self._last.cache_tokens:
            # It has gained a replica, or been restarted with other flags.
            self._probe_at = -math.inf
        # While one long prompt takes each step's whole budget, no prompt is finished.
        held_up = demand.reading and bool(self._last and load.read == self._last.read)
        self._last, self._demand = load, demand
        # Where the engine is overfull, each guard's part of it shrinks in proportion.
        asked = load.running + load.waiting
        places = max(self.limit, load.running)
        self._not_ours.append(max(0, asked - demand.sequences) * places / max(asked, places))
        weight, self._followed_at = min(1, (now - self._followed_at) / SURE_SECONDS), now
        self._others += weight * (min(self._not_ours) - self._others)
        rose = load.running > self._most_running
        # It has stopped taking more, though it is asked for more than it has ever run.
        if rose or asked <= self._most_running:
            self._stalls = 0
        elif not held_up and load.running >= FULL * self._most_running:
            self._stalls += 1
        self._most_running = max(self._most_running, load.running)
        if (beyond := load.running - self.limit) > 0:
            self.limit, self._others = load.running, self._others + min(beyond, self._not_ours[-1])
        if load.waiting:
            self._see_queue(load, now)
            return
        self._queued = None
        before = self.limit
        if roomy and self.unexplored:
            # It keeps ahead of what runs, but not far: whatever overshoots the engine's limit must
            # run before any headroom comes back.
            self.limit = max(before, min(int(AHEAD * load.running) + FIRST, USUAL))
        if self.growing and self.limit == before:
            self._grow(load, now)
        if before < USUAL <= self.limit and demand.spares_room:
            self.limit, self._step, self._probe_at = USUAL, 0.5, now

    def see_refusal(self, sent: float, now: float) -> None:
        """The engine refuses what it has no place for. We still have `sent` sequences in it."""
        # With so little running, the refusal must have had another cause.
        if sent < max(self._most_running, self.limit - FIRST) / 2:
            return
        self._refuses = True
        self._settle_on(max(self._most_running, sent), now)

    def go_blind(self, stated: int | None) -> None:
        """The last limit that the engine confirmed is the best that is known."""
        self.growing = False
        if not self._seen_full:
            self.limit = max(self.limit, stated or USUAL / 4)

    def see_again(self, used: float) -> None:
        """Drop the guess of `go_blind`, which a guard makes if it starts before its engine."""
        if not self._seen_full:
            self.limit = max(FIRST, used, self._most_running)

    def _may_grow(self, demand: Demand, now: float) -> bool:
        headroom = int(LEAST_HEADROOM * self.limit) if demand.spares_room else 0
        if not (headroom or self._refuses) or self._probe_at == -math.inf:
            return True
        quick = not headroom or demand.ends_per_second >= ENDS_PER_SECOND
        return now > self._probe_at + (0 if quick else LONGEST_PAUSE)

    def _grow(self, load: Load, now: float) -> None:
        taken_up = load.running >= max(self._awaited, FULL * self.limit - FIRST)
        if not (taken_up or now - self._grew_at > 1):
            return
        largest = max(int((AHEAD - 1) * self.limit), FIRST)
        self._step = min(2 * self._step, largest) if taken_up else 1
        self._awaited, self._grew_at = load.running + self._step / 2, now
        self.limit += self._step

    def _see_queue(self, load: Load, now: float) -> None:
        since, most = self._queued or (now, 0)
        self._queued = since, max(most, load.running)
        if load.cache >= FULL:
            self._queued = None
            # Where the cache's size is known, it is room of its own. Otherwise this must do.
            if not load.cache_tokens:
                self._settle_on(max(load.running, 1), now)
        elif now - since > SURE_SECONDS:
            self._most_running, self._queued = self._queued[1], None
            # A few requests behind a long prompt say nothing of how many the engine can run.
            if load.running + load.waiting > self.limit / 2 or not self._demand.reading:
                self._settle_on(max(self._most_running, 1), now)
        elif self._stalls >= 2 and self._most_running >= self.limit / 2:
            self._settle_on(self._most_running, now)

    def _settle_on(self, limit: float, now: float) -> None:
        if now > self._probe_at:
            self._probe_at, self._pause = now + self._pause, min(2 * self._pause, LONGEST_PAUSE)
        self.limit, self._seen_full, self._step, self._awaited = limit, True, 0.5, 0
