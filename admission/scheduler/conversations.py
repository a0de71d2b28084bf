"""Requests that continue an earlier one, and keeping their histories cached between turns.

A turn's prompt begins with the whole prompt of the turn before, so it has that one's last hash.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from cachetools import LRUCache

from admission.scheduler.replica import Replica
from admission.scheduler.ticket import Blocks, Ticket

# About 20 MB. Only those whose cache is kept hold their hashes, and the cache bounds those.
MOST_REMEMBERED = 65_536
# A history is kept for a few of its tenant's usual pauses, with room for what as many turns add.
# Past the longest pause, the cache that it takes is worth more than the prefill that it saves.
TURNS_AHEAD, LONGEST_PAUSE = 4, 15.0
# Histories are kept if so many of the tenant's are continued in time.
WORTH_KEEPING = 0.3
# The weight of each new turn in a tenant's habits.
HABIT = 0.1


@dataclass(slots=True)
class _Habits:
    # For first turns, and for later ones. Until they show otherwise, all are taken to go on.
    ended: list[float] = field(default_factory=lambda: [3, 3])
    continued: list[float] = field(default_factory=lambda: [3, 3])
    pause: float = 1.0
    growth: float | None = None

    def go_on(self, later: bool) -> bool:
        return self.continued[later] > WORTH_KEEPING * self.ended[later]


@dataclass(eq=False, slots=True)
class Conversation:
    """It stands for its latest turn."""

    tenant: str
    home: Replica
    last_hash: bytes
    tokens: int
    # Empty once its cache is no longer kept.
    blocks: Blocks
    kept_since: float
    later_turn: bool
    room_to_grow: float
    ended_at: float = math.inf
    next_turn: Ticket | None = None

    @property
    def is_lost(self) -> bool:
        """The engine doesn't know which prompts we want kept, and has evicted most of this one."""
        cache = self.home.cache
        left = max(each.matched(self.blocks) for each in (cache.left_behind, cache.running))
        # Where other guards' requests run, a history may be counted twice.
        return left < self.tokens / 2 and not self.home.shared


class Conversations:
    def __init__(self) -> None:
        self._by_last_hash: LRUCache[bytes, Conversation] = LRUCache(MOST_REMEMBERED)
        # For a waiting request the turn that it continues, and for a running one its own.
        self._of: dict[Ticket, Conversation] = {}
        # Those between turns whose cache is kept, each with the time until which.
        self.paused: dict[Conversation, float] = {}
        self._habits: defaultdict[str, _Habits] = defaultdict(_Habits)

    def recognize(self, ticket: Ticket, now: float) -> None:
        """Each turn has one successor, so requests that only begin alike don't share a home."""
        # A request that is run again may have become a turn itself.
        blocks = ticket.blocks if ticket.attempt > 1 else ticket.blocks[:-1]
        hashes = (hash_ for hash_, _ in reversed(blocks))
        if not (found := next(filter(self._by_last_hash.__contains__, hashes), None)):
            return
        earlier = self._of[ticket] = self._by_last_hash.pop(found)
        earlier.next_turn, habits = ticket, self._habits[earlier.tenant]
        ticket.home, ticket.expected = earlier.home.address, bool(earlier.blocks)
        if not (growth := max(0, ticket.prompt_tokens - earlier.tokens)):
            return
        if (pause := max(0, now - earlier.ended_at)) < LONGEST_PAUSE:
            habits.continued[earlier.later_turn] += 1
            habits.pause += HABIT * (pause - habits.pause)
        usual = growth if habits.growth is None else habits.growth
        habits.growth = usual + HABIT * (growth - usual)

    def agree_on_home(self, ticket: Ticket, replicas: Sequence[Replica]) -> None:
        """Each of several guards sees only some turns, so all find the home by one hash."""
        up = [each.address for each in replicas if each.takes(ticket.engine)]
        if not (ticket.opening and up):
            return
        later = ticket.opening != ticket.blocks[-1][0]
        if later or self._habits[ticket.terms.line].go_on(later=False):
            ticket.home = max(up, key=lambda each: sha256(ticket.opening + each.encode()).digest())
            ticket.expected = later

    def begin_turn(self, ticket: Ticket, replica: Replica, now: float) -> None:
        if not ticket.blocks:
            return
        earlier, habits = self._of.get(ticket), self._habits[ticket.terms.line]
        later = bool(earlier) or ticket.expected
        if lingers := habits.go_on(later) and replica.limits_cache:
            replica.cache.lingering.add(ticket)
        stayed = earlier and earlier.blocks and earlier.home is replica
        turn = self._of[ticket] = Conversation(
            tenant=ticket.terms.line,
            home=replica,
            last_hash=ticket.blocks[-1][0],
            tokens=ticket.prompt_tokens,
            blocks=ticket.blocks,
            kept_since=earlier.kept_since if earlier and stayed else now,
            later_turn=later,
            room_to_grow=TURNS_AHEAD * (habits.growth or 0) * lingers,
        )
        replica.cache.kept.add(turn.blocks)
        replica.room_to_grow += turn.room_to_grow
        if earlier:
            earlier.next_turn = None
            self.evict(earlier)
        self._by_last_hash[turn.last_hash] = turn

    def end_turn(self, ticket: Ticket, now: float) -> None:
        """Call it before its replica lets go of it."""
        if not (turn := self._of.pop(ticket, None)):
            return
        if turn.next_turn is ticket:
            # It left the queue without having run, and may well be sent again.
            turn.next_turn, self._by_last_hash[turn.last_hash] = None, turn
            return
        habits, later = self._habits[turn.tenant], turn.later_turn
        # The turns that are paused have yet to be continued, so this fades more slowly.
        habits.ended[later] += 1 - HABIT / TURNS_AHEAD * habits.ended[later]
        habits.continued[later] -= HABIT / TURNS_AHEAD * habits.continued[later]
        turn.ended_at = now
        if turn.blocks and ticket in turn.home.cache.lingering and not ticket.preempted:
            self.paused[turn] = now + min(TURNS_AHEAD * max(habits.pause, 0.5), LONGEST_PAUSE)
        else:
            self.evict(turn)

    def lapsed(self, now: float) -> Iterator[Conversation]:
        """Those not worth keeping any more. The caller evicts each as it comes."""
        for turn, until in list(self.paused.items()):
            if turn.is_lost or (until < now and not turn.next_turn):
                yield turn

    def before(self, ticket: Ticket) -> Conversation | None:
        """The turn that a waiting request continues."""
        return self._of.get(ticket)

    def evict(self, turn: Conversation) -> None:
        """Stop keeping its cache. Its home is remembered, where some may be left."""
        self.paused.pop(turn, None)
        turn.home.cache.kept.remove(turn.blocks)
        turn.home.room_to_grow -= turn.room_to_grow
        turn.blocks, turn.room_to_grow = (), 0
