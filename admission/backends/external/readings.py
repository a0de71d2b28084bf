"""What the readings of an engine's metrics page teach us about its replica. It does no I/O."""

import math
from collections import deque

from admission.backends.external.metrics_page import Load
from admission.backends.external.window import FIRST, FULL_CACHE, OTHERS_SECONDS, Demand, Window
from admission.capacity.fair_queue import FairQueue
from admission.capacity.prefill import LEAST_BUDGET
from admission.capacity.replica import Replica
from admission.capacity.room import Lack, Room
from admission.capacity.shares import MOST_HEADROOM

# A page costs its engine some milliseconds, so it is read often only while requests wait for it.
GROWING_SECONDS, READING_SECONDS, BUSY_SECONDS, IDLE_SECONDS = 0.1, 0.2, 0.5, 2.0
SMALL_FLEET = 8
# A replica counts as shared with other guards for this long after they were last seen.
SHARED_SECONDS = 60.0
# A page may still show a request that ended this long ago.
LAG_SECONDS = 2.0


class Readings:
    def __init__(
        self, queue: FairQueue, replica: Replica, stated: Room, trusted: bool = False
    ) -> None:
        """The room never exceeds the `stated` one, and starts there if that is `trusted`."""
        self._queue, self._replica, self._stated = queue, replica, stated
        known = trusted and stated.sequences < math.inf
        self._window = Window(stated.sequences if known else max(FIRST, replica.sequences))
        self._last: tuple[Load, float] | None = None
        self._cache_tokens = math.inf
        self._blind, self._shared_until = False, -math.inf
        # The time and `sequences_released` of recent readings.
        self._released: deque[tuple[float, int]] = deque()
        replica.on_full = self._see_refusal
        self._resize()

    @property
    def interval(self) -> float:
        """The seconds after which the page should be read again."""
        replica = self._replica
        if self._short and not self._blind:
            if replica.unexplored or self._window.growing:
                return GROWING_SECONDS
            return READING_SECONDS if self._window.exploring else BUSY_SECONDS
        unread = replica.prefill.unread or (replica.shared and replica.shared_prefill.unread)
        if unread and self._queue.short_of(Lack.PREFILL):
            return READING_SECONDS if replica.prefill.has_large_request else GROWING_SECONDS
        # Nobody waits for this reading, so a large fleet's pages are read less often.
        leisure = max(1, len(self._queue.replicas) / SMALL_FLEET)
        return leisure * (BUSY_SECONDS if replica.running else IDLE_SECONDS)

    def see(self, load: Load) -> None:
        replica, queue, now = self._replica, self._queue, self._queue.clock()
        prefill = replica.prefill
        if self._blind:
            self._window.see_again(replica.sequences)
        before, then = self._last or (load, now)
        self._blind, self._last = False, (load, now)

        self._look_for_others(load, now)
        self._see_reading(load, before, now)
        if load.made and load.made >= before.made and before.running and load.running:
            being_read = sum(each.work > LEAST_BUDGET for each in prefill.unread.values())
            running = (before.running + load.running) / 2
            decoding = max(1, running / 2, running - being_read)
            replica.pace.followed = True
            replica.pace.observe((load.made - before.made) / decoding, now - then)
        if load.cache_tokens:
            self._cache_tokens = load.cache_tokens
            unread = sum(lease.measured.cost.prompt_tokens for lease in prefill.unread)
            # Requests that it has preempted are out of its figure, and still need their cache.
            if not (load.waiting and load.cache > FULL_CACHE):
                replica.cache.correct(load.cache * load.cache_tokens, unread)

        demand = Demand(
            replica.sequences,
            self._short,
            queue.spares_room,
            prefill.has_large_request,
            replica.departures,
        )
        self._window.follow(load, demand, now)
        self._resize()

    def go_blind(self) -> None:
        stated = self._stated.sequences
        self._window.go_blind(int(stated) if stated < math.inf else None)
        self._blind, self._last = True, None
        self._replica.unfollow()
        self._resize()

    @property
    def _short(self) -> bool:
        """More sequences are wanted. Those that stand empty for a wide request are no shortage."""
        room = self._replica.room.sequences
        in_use = self._replica.sequences + 1 >= (1 - MOST_HEADROOM) * room
        return in_use and room < self._stated.sequences and self._queue.short_of(Lack.SEQUENCES)

    def _look_for_others(self, load: Load, now: float) -> None:
        """A request that can't be ours counts at once, until the window's mean can confirm it."""
        replica, released = self._replica, self._released
        released.append((now, replica.sequences_released))
        while len(released) > 2 and now - released[1][0] > LAG_SECONDS:
            released.popleft()
        may_be_ours = replica.sequences + replica.sequences_released - released[0][1]
        if self._window.others:
            self._shared_until = now + SHARED_SECONDS
        elif load.running + load.waiting > may_be_ours:
            self._shared_until = max(self._shared_until, now + OTHERS_SECONDS)
        replica.shared = now < self._shared_until

    def _see_reading(self, load: Load, before: Load, now: float) -> None:
        if load.read is None:
            return
        replica = self._replica
        # Counters fall when an engine restarts.
        read = max(0, load.read - (before.read or 0))
        uncached = max(0, read - max(0, load.read_cached - before.read_cached))
        replica.shared_prefill.see(max(0, load.begun - before.begun), uncached, now)
        # The counter includes cached tokens, as our own count does. On a shared replica they
        # are left out, or another guard's cache hits would pass for our long prompts.
        if replica.shared:
            asked = max(load.running + load.waiting, replica.sequences, 1)
            read = uncached * replica.sequences / asked
        replica.prefill.followed = True
        replica.prefill.confirm(read, not replica.shared, bool(load.waiting), now)

    def _see_refusal(self) -> None:
        self._window.see_refusal(self._replica.sequences, self._queue.clock())
        self._resize()

    def _resize(self) -> None:
        learned = Room(self._window.size, self._cache_tokens)
        room = Room(*map(min, learned, self._stated))
        unexplored = min(self._window.unexplored, self._stated.sequences - room.sequences)
        if (room, unexplored) != (self._replica.room, self._replica.unexplored):
            self._replica.room, self._replica.unexplored = room, unexplored
            self._queue.refresh()
