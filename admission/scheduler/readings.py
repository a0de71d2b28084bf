"""What the readings of an engine's metrics page teach us about its replica."""

import math
from collections import deque

from admission.scheduler.load import Load
from admission.scheduler.replica import SAFETY, Replica
from admission.scheduler.room import Room
from admission.scheduler.shares import MOST_HEADROOM
from admission.scheduler.window import FIRST, FULL, LONGEST_PAUSE, SURE_SECONDS, Demand, Window


class Readings:
    def __init__(self, replica: Replica, stated: Room, trusted: bool = False) -> None:
        """The room never exceeds the `stated` one, and starts there if that is `trusted`."""
        self.replica, self._stated = replica, stated
        known = trusted and stated.sequences < math.inf
        self.window = Window(stated.sequences if known else max(FIRST, replica.sequences))
        self._last: Load | None = None
        self._blind, self._shared_until = False, -math.inf
        # The cache's size by its page, and how much of that one of our tokens takes: as recent
        # sums of what the engine used, and of what we counted.
        self._cache_tokens = math.inf
        self._used = self._counted = 0.0
        # The time and `sequences_released` of recent readings.
        self._history: deque[tuple[float, int]] = deque()
        self._resize()

    @property
    def could_grow(self) -> bool:
        """Its sequences are in use, and none is stated as its last. Those that stand empty for a
        wide request are no shortage.
        """
        replica, room = self.replica, self.replica.room.sequences
        in_use = replica.sequences + 1 >= (1 - MOST_HEADROOM) * room
        return in_use and room < self._stated.sequences and not self._blind

    def see(self, load: Load, demand: Demand, now: float) -> None:
        """`demand` is that of the whole queue."""
        replica, history = self.replica, self._history
        if self._blind:
            self.window.see_again(replica.sequences)
        rise, self._last = load.since(self._last or load), load
        self._blind, replica.followed = False, True
        replica.parts, replica.adapters.places = load.parts, load.adapters or math.inf
        history.append((now, replica.sequences_released))
        while len(history) > 2 and now - history[1][0] > SURE_SECONDS / 2:
            history.popleft()
        may_be_ours = replica.sequences + replica.sequences_released - history[0][1]

        # A page may still show requests that have just ended. One that can't be ours counts at
        # once, until the window's mean can confirm it.
        if self.window.others:
            self._shared_until = now + LONGEST_PAUSE / 10
        elif load.running + load.waiting > may_be_ours:
            self._shared_until = max(self._shared_until, now + SURE_SECONDS)
        replica.shared = now < self._shared_until
        replica.batch.see(rise, replica.shared, now)
        replica.batch.others = self.window.others
        if load.cache_tokens:
            self._see_cache(load)

        own = demand._replace(
            sequences=replica.sequences,
            short=demand.short and self.could_grow,
            reading=replica.batch.holds_others_up,
        )
        self.window.follow(load, own, now)
        self._resize()

    def see_refusal(self, now: float) -> None:
        self.window.see_refusal(self.replica.sequences, now)
        self._resize()

    def go_blind(self) -> None:
        stated = self._stated.sequences
        self.window.go_blind(int(stated) if stated < math.inf else None)
        self._blind, self._last = True, None
        self.replica.unfollow()
        self._resize()

    @property
    def _cost(self) -> float:
        """With sliding windows, a short request takes several times what the page implies."""
        # An engine that is nearly empty says nothing, since it rounds each request up to a block.
        least = SAFETY * self._cache_tokens
        return max(1, (self._used + least) / (self._counted + least)) if self._counted else 1

    def _see_cache(self, load: Load) -> None:
        replica, cache = self.replica, self.replica.cache
        self._cache_tokens, used = load.cache_tokens, load.cache * load.cache_tokens
        # Requests that it has preempted are out of its figure, and still need their cache.
        if load.waiting and load.cache > FULL:
            return
        # It may hold any part of the prompts that it is reading.
        least, most = cache.counted - replica.batch.unconfirmed_tokens, cache.counted
        if not replica.shared:
            ours = min(max(used / self._cost, least), most)
            self._used, self._counted = self._used / 2 + used, self._counted / 2 + ours
        used /= self._cost
        cache.correct(used - min(max(used, least), most))

    def _resize(self) -> None:
        learned = Room(self.window.size, self._cache_tokens / self._cost)
        room = self.replica.room = Room(*map(min, learned, self._stated))
        self.replica.unexplored = min(
            self.window.unexplored, self._stated.sequences - room.sequences
        )
