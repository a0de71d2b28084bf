"""One tenant's requests in one queue, and what the queue has learned of them."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from admission.scheduler.headcount import add_or_drop
from admission.scheduler.lengths import Lengths
from admission.scheduler.room import NO_ROOM, Lack
from admission.scheduler.ticket import Terms, Ticket
from admission.scheduler.turns import FairTurns

# The half-lives of a tenant's recent engine time, and of its largest demand.
RECENT_SECONDS, PEAK_SECONDS = 5.0, 30.0
# Only so many tenants, and so many of each one's users, are looked at for a decision.
LOOKAHEAD = 8
# So many users who have nothing under way may keep their counters.
IDLE_USERS = 1000


@dataclass(slots=True)
class Fading:
    """A figure that halves again and again, at no cost while nobody reads it."""

    half_life: float
    _value: float = 0
    _at: float = 0

    def at(self, now: float) -> float:
        return float(self._value * 0.5 ** (max(0, now - self._at) / self.half_life))

    def per_second(self, now: float) -> float:
        return self.at(now) * math.log(2) / self.half_life

    def add(self, amount: float, now: float) -> None:
        self._value, self._at = max(0, self.at(now) + amount), now


class Workload:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.lengths = Lengths()
        self.waiting: OrderedDict[Ticket, None] = OrderedDict()
        # Its new requests wait in their users' lines. Those that go before them, because they are
        # run again or continue another, wait by the replica that they are meant for.
        self.users: FairTurns[Ticket] = FairTurns()
        self._ahead: dict[tuple[str | None, str], OrderedDict[Ticket, None]] = {}
        # Each user's sequences, waiting and running.
        self._user_demand: Counter[str] = Counter()
        # The room of its running requests, and of those and the waiting ones together.
        self.held = self.demand = NO_ROOM
        self.light = True
        self.recent_seconds, self.recent_ends = Fading(RECENT_SECONDS), Fading(RECENT_SECONDS)
        # The largest part of the room that it has lately asked for.
        self.peak = Fading(PEAK_SECONDS)
        self.lack = Lack.TURN
        self._waited: defaultdict[Lack, float] = defaultdict(float)
        self._waited_until = 0.0

    def ask(self, ticket: Ticket, times: int) -> None:
        add_or_drop(self._user_demand, ticket.user, times * ticket.sequences)
        if len(self.users) > IDLE_USERS + 2 * len(self._user_demand):
            self.users.forget_all_but(self._user_demand)
        self.demand = self.demand.plus(ticket.size, times) if self._user_demand else NO_ROOM

    def line_up(self, ticket: Ticket) -> None:
        if ticket.continues or ticket.attempt > 1:
            key = ticket.first_choice, ticket.adapter
            self._ahead.setdefault(key, OrderedDict())[ticket] = None
        else:
            # Only requests that wait for the same things hold each other up.
            lane = ticket.engine, ticket.home or "", ticket.adapter, bool(ticket.surplus_bytes)
            self.users.join(ticket.user, ticket, lane)

    def step_out(self, ticket: Ticket) -> None:
        self.users.leave(ticket.user, ticket)
        if (
            lane := self._ahead.get(key := (ticket.first_choice, ticket.adapter))
        ) and ticket in lane:
            del lane[ticket]
            if not lane:
                del self._ahead[key]

    def heads(self, may_start: Callable[[str], bool], now: float) -> list[Ticket]:
        """The requests that may go next, in their order. `may_start` takes a user."""
        ahead = (
            next((t for t in lane if may_start(t.user)), None) for lane in self._ahead.values()
        )
        new = [
            ticket
            for user in islice(filter(may_start, self.users.in_order()), LOOKAHEAD)
            for ticket in sorted(self.users.waiting[user].heads(), key=_by_age)
        ]
        first = [each for each in new if now > each.urgent_at or self.is_light_user(each.user)]
        rest = (each for each in new if each not in first)
        return [*first, *sorted(filter(None, ahead), key=_by_age), *rest]

    def is_light_user(self, user: str) -> bool:
        """It asks for under half as much as its teammates do. Many made-up names are all alike."""
        return 2 * self._user_demand[user] * len(self._user_demand) <= self.demand.sequences

    def has_teammates(self, user: str) -> bool:
        return bool(user) or len(self._user_demand) > 1

    def newest_of_longest_line(self, user: str) -> Ticket | None:
        """A waiting request of the user who has the most of them, unless that is about this one."""
        lines = {
            name: sum(map(len, each.lanes.values())) for name, each in self.users.waiting.items()
        }
        longest = max(lines, key=lines.__getitem__, default=user)
        if lines.get(longest, 0) <= lines.get(user, 0) + 1:
            return None
        newest = (next(reversed(lane)) for lane in self.users.waiting[longest].lanes.values())
        return max(newest, key=_by_age)

    def waits_for(self, lack: Lack, now: float) -> None:
        """Call it before the number of waiting requests changes, too."""
        if self.waiting:
            self._waited[self.lack] += (now - self._waited_until) * len(self.waiting)
        self.lack, self._waited_until = lack, now

    def seconds_waited(self, now: float) -> dict[Lack, float]:
        """Summed over its requests. A scrape calls it, on a thread of its own."""
        waited = dict(self._waited)
        if lately := (now - self._waited_until) * len(self.waiting):
            waited[self.lack] = waited.get(self.lack, 0) + lately
        return waited


def _by_age(ticket: Ticket) -> float:
    return ticket.joined_at
