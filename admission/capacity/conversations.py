"""Requests that continue an earlier one, and keeping their histories cached between turns.

A turn's prompt begins with the whole prompt of the turn before, so it has that one's last hash.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from admission.bounds.prefix import Block
from admission.capacity.lease import Lease
from admission.capacity.pace import SMOOTHING
from admission.capacity.replica import Replica

# About 20 MB. Only those whose cache is kept hold their hashes, and the cache bounds those.
MOST_REMEMBERED = 65_536
# A history is kept for a few of its tenant's usual pauses. Past the longest, the cache that it
# takes is worth more than the prefill that it saves.
USUAL_PAUSES, SHORTEST_WAIT, LONGEST_WAIT = 3, 2.0, 15.0
# Histories are kept if so many of the tenant's are continued in time.
WORTH_KEEPING = 0.3
# Each conversation has room for what so many turns add.
TURNS_AHEAD = 4
# Each turn that ends multiplies the earlier counts by this, so old habits fade.
MEMORY = 0.98


@dataclass(slots=True)
class _Habits:
    # For first turns, and for later ones. Until they show otherwise, all are taken to go on.
    ended: list[float] = field(default_factory=lambda: [3, 3])
    continued: list[float] = field(default_factory=lambda: [3, 3])
    pause: float = 1.5
    growth: float = 0

    def go_on(self, later: bool) -> bool:
        return self.continued[later] > WORTH_KEEPING * self.ended[later]


@dataclass(eq=False, slots=True)
class Conversation:
    """It stands for its latest turn."""

    tenant: str
    home: Replica
    tokens: int
    # Empty once its cache is no longer kept.
    blocks: Sequence[Block]
    kept_since: float
    later_turn: bool
    # Its cache is to be kept when this turn ends.
    lingers: bool
    room_to_grow: float
    ended_at: float = math.inf
    # How many tokens other requests had left in its home's cache by the time that it ended.
    left_behind: float = math.inf
    next_turn: Lease | None = None

    @property
    def is_lost(self) -> bool:
        """The engine has evicted most of it, if it is the longest unused of those kept there.

        An engine doesn't know which prompts we want kept, and evicts the least recently used.
        """
        cache = self.home.cache
        since = cache.left_behind - self.left_behind
        excess = cache.with_kept + since - self.home.room.cache_tokens
        # Where other guards' requests run, a history may be counted twice.
        return min(since, excess) > self.tokens / 2 and not self.home.shared

    def may_rotate(self, waiting: Lease, now: float) -> bool:
        """It has had its cache for long enough to give way to a request with that patience."""
        return now - self.kept_since > (waiting.overdue_at - waiting.joined_at) / 2


class Conversations:
    def __init__(self) -> None:
        self._by_last_hash: OrderedDict[bytes, Conversation] = OrderedDict()
        # Those between turns whose cache is kept, each with the time until which.
        self.paused: dict[Conversation, float] = {}
        self._habits: defaultdict[str, _Habits] = defaultdict(_Habits)

    def recognize(self, lease: Lease, now: float) -> None:
        """Each turn has one successor, so requests that only begin alike don't share a home."""
        hashes = (block.hash for block in reversed(lease.measured.blocks[:-1]))
        if not (found := next(filter(self._by_last_hash.__contains__, hashes), None)):
            return
        earlier = lease.conversation = self._by_last_hash.pop(found)
        earlier.next_turn, habits = lease, self._habits[earlier.tenant]
        if (pause := max(0, now - earlier.ended_at)) < LONGEST_WAIT:
            habits.continued[earlier.later_turn] += 1
            habits.pause += SMOOTHING * (pause - habits.pause)
        growth = max(0, lease.measured.cost.prompt_tokens - earlier.tokens)
        habits.growth += SMOOTHING * (growth - habits.growth)

    def agree_on_home(self, lease: Lease, replicas: Sequence[Replica]) -> None:
        """Each of several guards sees only some turns, so all find the home by one hash."""
        opening, blocks = lease.measured.opening, lease.measured.blocks
        if not (opening and (up := [each for each in replicas if each.takes(lease.engine)])):
            return
        later = opening != blocks[-1].hash
        if later or self._habits[lease.tenant.name].go_on(later=False):
            lease.agreed_home = max(
                up, key=lambda each: sha256(opening + each.address.encode()).digest()
            )
            lease.from_elsewhere = later and lease.home is not lease.agreed_home

    def begin_turn(self, lease: Lease, replica: Replica, now: float) -> None:
        earlier, blocks = lease.conversation, lease.measured.blocks
        if not blocks:
            return
        habits, later = self._habits[lease.tenant.name], bool(earlier) or lease.from_elsewhere
        lingers = habits.go_on(later) and replica.limits_cache
        turn = lease.conversation = Conversation(
            tenant=lease.tenant.name,
            home=replica,
            tokens=lease.measured.cost.prompt_tokens,
            blocks=blocks,
            kept_since=earlier.kept_since if earlier and lease.home is replica else now,
            later_turn=later,
            lingers=lingers,
            room_to_grow=TURNS_AHEAD * habits.growth if lingers else 0,
        )
        replica.cache.kept.add(blocks)
        replica.room_to_grow += turn.room_to_grow
        if earlier:
            self.evict(earlier)
            earlier.next_turn = None
        self._by_last_hash[blocks[-1].hash] = turn
        if len(self._by_last_hash) > MOST_REMEMBERED:
            self._by_last_hash.popitem(last=False)

    def end_turn(self, lease: Lease, now: float) -> None:
        if not (turn := lease.conversation):
            return
        if turn.next_turn is lease:
            # It left the queue without having run.
            turn.next_turn = None
            return
        habits, later = self._habits[turn.tenant], turn.later_turn
        habits.ended[later] = MEMORY * habits.ended[later] + 1
        habits.continued[later] *= MEMORY
        turn.ended_at, turn.left_behind = now, turn.home.cache.left_behind
        if turn.blocks and turn.lingers and not lease.preempted:
            wait = min(max(USUAL_PAUSES * habits.pause, SHORTEST_WAIT), LONGEST_WAIT)
            self.paused[turn] = now + wait
        else:
            self.evict(turn)

    def lapsed(self, now: float) -> Iterator[Conversation]:
        """Those not worth keeping any more, oldest first. The caller evicts each as it comes."""
        for turn, until in list(self.paused.items()):
            if turn.is_lost or (until < now and not turn.next_turn):
                yield turn

    def evict(self, turn: Conversation) -> None:
        """Stop keeping its cache. Its home is remembered, where some may be left."""
        self.paused.pop(turn, None)
        turn.home.cache.stop_keeping(turn.blocks, still_cached=not turn.is_lost)
        turn.home.room_to_grow -= turn.room_to_grow
        turn.blocks, turn.room_to_grow = (), 0
