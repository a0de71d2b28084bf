"""One copy of an engine, and what it has been given."""

import math
from collections.abc import Callable, Collection

from admission.capacity.bill import Ending
from admission.capacity.cache import CacheForecast, RecentPrompts
from admission.capacity.engine_time import prefill_time
from admission.capacity.lease import Lease
from admission.capacity.pace import Pace
from admission.capacity.prefill import Prefill
from admission.capacity.room import ENDLESS, NO_ROOM, Access, Lack, Room
from admission.capacity.shared_prefill import SharedPrefill
from admission.capacity.tokenizing import Tokenizing

# Outputs are only forecast, so at least this much of the cache is left for the forecast's errors.
SAFETY = 0.02
# The part of a turn that is taken to be cached, if another guard sent the turn before it.
LIKELY_CACHED = 0.95
# The part of a shared cache that is left to histories between turns, which no guard sees all of.
BETWEEN_TURNS = 0.1


class Replica:
    def __init__(self, room: Room = NO_ROOM, address: str = "", exact: bool = False) -> None:
        """An `exact` one can't preempt, so each request reserves its whole max_tokens."""
        self.room = room
        # Further sequences that it probably has. Shares are judged by them, too.
        self.unexplored = 0.0
        # HOST:PORT where we choose among replicas, and otherwise empty.
        self.address = address
        self.exact = exact
        self.up = True
        # The engines of its queue that it is no replica of.
        self.foreign: Collection[str] = ()
        # It has broken a request off, and gets no other until it has passed a health check.
        self.in_doubt = False
        # Other guards send it requests too.
        self.shared = False
        self.running: dict[Lease, None] = {}
        self.sequences = 0
        self.cache, self.prefill, self.pace = CacheForecast(), Prefill(), Pace()
        self.shared_prefill, self.tokenizing = SharedPrefill(), Tokenizing()
        self.recent = RecentPrompts()
        # What its conversations are expected to add in their next turns.
        self.room_to_grow = 0.0
        # How many requests that ran the model have ever given their room back.
        self.departures = 0
        # The sequences of all the requests that have ever done so.
        self.sequences_released = 0
        # Called when the engine refuses a request for being full, and when it fails on one.
        self.on_full: Callable[[], None] = lambda: None
        self.on_fault: Callable[[Ending], None] = lambda _: None

    @property
    def used(self) -> Room:
        return Room(self.sequences, self.cache.at_peak)

    def takes(self, engine: str) -> bool:
        return self.up and engine not in self.foreign

    def left_to_read(self, now: float) -> float:
        return max(self.prefill.left(now), self.shared_prefill.left(now) if self.shared else 0)

    def gauges(self, now: float) -> dict[str, tuple[float, float]]:
        """Each resource's size, and how much of it is handed out."""
        return {
            "sequences": (self.room.sequences, self.sequences),
            "cache_tokens": (self.room.cache_tokens, self.cache.at_peak),
            "unread_tokens": (self.prefill.budget, self.prefill.left(now)),
        }

    def cached(self, lease: Lease) -> int:
        """The tokens of its prompt that should be in this replica's cache."""
        matched = self.cache.kept.matched(lease.measured.blocks)
        if lease.from_elsewhere and lease.agreed_home is self:
            return max(matched, int(LIKELY_CACHED * lease.measured.cost.prompt_tokens))
        return matched

    def need(self, lease: Lease) -> Room:
        return Room(lease.size.sequences, lease.size.cache_tokens - self.cached(lease))

    def free(self, lease: Lease, access: Access) -> Room:
        headroom, cache = access.headroom, self.room.cache_tokens
        sequences = self.room.sequences - self.sequences - headroom.sequences
        if access.light:
            return Room(sequences, cache - self.cache.now - self.exact * headroom.cache_tokens)
        # What is kept for the forecast's errors serves light tenants as well.
        margin = max(SAFETY * cache, self.cache.doubt) if self.limits_cache else 0
        if lease.home is not self:
            margin = max(margin, headroom.cache_tokens) + self.room_to_grow
        tokens = cache - self.cache.at_peak - margin
        if self.shared and lease.continues:
            # A conversation that we keep cached may be running through another guard, and the
            # forecast then counts it twice. So it is enough that it fits beside what runs now.
            tokens = max(tokens, (1 - BETWEEN_TURNS) * cache - self.cache.now)
        return Room(sequences, tokens)

    def lacks(self, lease: Lease, access: Access, now: float) -> Lack | None:
        if self.in_doubt:
            return Lack.SEQUENCES
        cost = lease.measured.cost
        if cost.surplus_bytes and self.room != ENDLESS and self.tokenizing.is_busy(now):
            return Lack.TOKENIZER
        if not self.running and not self.cache.kept.tokens and self.room.sequences:
            # Even a request that is larger than the room runs, alone.
            return None
        need, free = self.need(lease), self.free(lease, access)
        # A wide request need not wait for a room that has not been found out to grow.
        places = free.sequences + (self.unexplored if free.sequences >= 1 else 0)
        if need.sequences > places and (self.running or not self.room.sequences):
            return Lack.SEQUENCES
        if cost.only_counts:
            return None
        # An engine that can preempt finds room for a small request sooner than we could.
        small = access.light and need.cache_tokens < SAFETY * self.room.cache_tokens
        if need.cache_tokens > free.cache_tokens and (self.exact or not small):
            return Lack.CACHE
        if (left := self.left_to_read(now)) < (budget := self.prefill.budget):
            return None
        # A light tenant's short prompt is read beside a long one. So is a turn that other guards
        # must see running, or they would give its cache away.
        passes = access.light or (self.shared and lease.continues)
        if passes:
            left = self.prefill.ahead_of(self._work(lease), now)
        # With nobody to protect, a second budget keeps the engine's steps at their fullest.
        roomy = passes or access.headroom is NO_ROOM
        return None if roomy and left < 2 * budget else Lack.PREFILL

    def start(self, lease: Lease, now: float) -> None:
        cost = lease.measured.cost
        lease.replica, lease.cached_tokens = self, self.cached(lease)
        if self.recent.reported:
            lease.likely_cached = max(
                self.recent.matched(lease.measured.blocks), self.cached(lease)
            )
        self.running[lease] = None
        self.sequences += cost.sequences
        tokens = cost.tokens if self.exact else cost.prompt_tokens
        self.cache.add(lease, tokens, growth=lease.size.cache_tokens - tokens)
        self.prefill.add(lease, self._work(lease), now)
        self.tokenizing.add(lease, now)

    def release(self, lease: Lease, now: float) -> None:
        sequences = lease.measured.cost.sequences
        del self.running[lease]
        self.sequences -= sequences
        self.sequences_released += sequences
        self.departures += not lease.measured.cost.only_counts
        self.cache.remove(lease, growth=sequences * lease.steps_left)
        self.prefill.remove(lease, now)

    def steps_until_free(self, lease: Lease) -> float:
        """How long a request must wait for its room, if nothing else starts."""
        free = self.room.plus(self.used, -1)
        for other in sorted(self.running, key=lambda each: each.steps_left):
            if (free := free.plus(other.size)).holds(lease.size):
                return other.steps_left
        return 0

    def count_steps(self, lease: Lease, now: float) -> None:
        """Bring a request's output up to date. Only our sampler reports it as it is made."""
        if self.exact or not (pace := self.pace.tokens_per_second):
            return
        if lease not in self.prefill.unread:
            lease.steps_run = min(
                lease.steps_run + pace * (now - lease.counted_at), lease.most_steps
            )
        lease.counted_at = now

    def unfollow(self) -> None:
        """Its metrics page is gone, and with it all that corrects our own counts."""
        self.prefill.stop_following()
        self.cache.forget_error()
        self.pace.followed, self.unexplored = False, 0
        self.shared, self.on_full = False, lambda: None

    @property
    def limits_cache(self) -> bool:
        return not self.exact and self.room.cache_tokens < math.inf

    def _work(self, lease: Lease) -> float:
        return prefill_time(lease.measured.cost.prompt_tokens, self.cached(lease))
