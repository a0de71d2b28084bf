"""How many sequences a replica keeps in an engine whose capacity nobody has stated.

The aim is an engine that is full, with next to nothing in its own queue, where there is no
fairness. The rule is that of delay-based congestion control (TCP Vegas, FAST):

- While the engine queues, the window moves to the part of our sequences that are running,
  plus a cushion. Each replica then keeps the same few in the engine's queue, so replicas
  converge on equal shares without knowing of each other.
- While the engine queues nothing and we do, the window grows. Its step doubles as long as
  the engine is seen to take up what the last step let in.

A page that reads as it did at the last change says nothing new. So one that has frozen, or
that lags behind a long step of the engine, moves the window neither way.
"""

import math

from admission.backends.external.metrics_page import Load

FIRST = 4
# Without a page, and never having seen the engine full.
BLIND = 64
# The most that one reading takes off. A page that lags repeats an old queue several times.
LARGEST_CUT = 0.05
# Above this share of the cache, more sequences would only be preempted.
FULL_CACHE = 0.95
# How long a step may go unseen before the next, smallest one is tried.
PATIENCE_SECONDS = 1.0


class Window:
    def __init__(self, size: float = FIRST) -> None:
        self.size = size
        self.growing = False
        self._seen_full = False
        self._last: Load | None = None
        self._step = 0.5
        self._awaited = 0.0
        self._grew_at = 0.0

    def follow(self, load: Load, used: float, short_of_room: bool, now: float) -> None:
        self.growing = short_of_room and not load.waiting and load.cache < FULL_CACHE
        if load == self._last:
            return
        if load.waiting:
            self._last, self._seen_full, self._step, self._awaited = load, True, 0.5, 0
            ours = used * load.running / (load.running + load.waiting)
            # A large engine frees several sequences at once. Growing more slowly than the
            # window, the cushion also favours the smaller replica.
            cushion = max(load.addresses, math.sqrt(ours) / 3)
            # Half way, since a burst of arrivals also shows as a queue for a moment.
            if load.waiting > cushion or ours + cushion > self.size:
                self.size += max((ours + cushion - self.size) / 2, -LARGEST_CUT * self.size)
        elif self.growing:
            taken_up = load.running >= self._awaited
            if taken_up or now - self._grew_at > PATIENCE_SECONDS:
                self._step = min(2 * self._step, max(used / 2, FIRST)) if taken_up else 1
                self._last, self._grew_at = load, now
                self._awaited = load.running + self._step / 2
                self.size = max(self.size, used) + self._step
        elif load.cache >= FULL_CACHE and used:
            self._seen_full, self.size = True, min(self.size, used)

    def go_blind(self, stated: int | None) -> None:
        """The last size that the engine confirmed is the best that is known."""
        self.growing = False
        if not self._seen_full:
            self.size = max(self.size, stated or BLIND)

    def see_again(self, used: float) -> None:
        """A guess must not outlast the blindness, as when a guard starts before its engine."""
        if not self._seen_full:
            self.size = max(FIRST, used)
