"""One copy of an engine, what it has been given, and whether a request fits beside that."""

import math
from collections.abc import Collection

from admission.scheduler.adapters import Adapters
from admission.scheduler.batch import CHUNK, RunningBatch
from admission.scheduler.cache import CacheForecast
from admission.scheduler.room import ENDLESS, NO_ROOM, Access, Lack, Room
from admission.scheduler.steps import StepModel
from admission.scheduler.ticket import Ticket
from admission.scheduler.tokenizing import Tokenizing

# Prompts may make a step this long. A newcomer waits for the step under way, and then for its own.
STEP_SECONDS = 0.18
# Outputs are only forecast, so at least this much of the cache is left for the forecast's errors.
SAFETY = 0.02
# The part of a shared cache that is left to histories between turns, which no guard sees all of.
BETWEEN_TURNS = 0.1


class Replica:
    def __init__(
        self, model: StepModel, room: Room = NO_ROOM, address: str = "", exact: bool = False
    ) -> None:
        """An `exact` one can't preempt, so each request reserves its whole max_tokens."""
        self.room, self.exact = room, exact
        # Further sequences that it probably has. Shares are judged by them, too.
        self.unexplored = 0.0
        # It is empty where the gateway chooses among replicas, and `parts` is then their number.
        self.address, self.parts = address, 1
        self.up = True
        # The engines of its queue that it is no replica of.
        self.foreign: Collection[str] = ()
        # It has failed requests, and gets no other until it has passed a health check.
        self.in_doubt = False
        # Its metrics page is being read, and shows that other guards send it requests too.
        self.followed = self.shared = False
        self.running: dict[Ticket, None] = {}
        self.sequences = 0
        self.batch, self.cache, self.tokenizing = RunningBatch(model), CacheForecast(), Tokenizing()
        self.adapters = Adapters()
        # What its conversations are expected to add in their next turns.
        self.room_to_grow = 0.0
        # Of all time: the requests that ran the model and have ended, and the sequences of all.
        self.departures = self.sequences_released = 0

    @property
    def used(self) -> Room:
        return Room(self.sequences, self.cache.at_peak)

    @property
    def limits_cache(self) -> bool:
        return not self.exact and self.room.cache_tokens < math.inf

    def takes(self, engine: str) -> bool:
        return self.up and engine not in self.foreign

    def gauges(self) -> dict[str, tuple[float, float]]:
        """Each resource's size, and how much of it is handed out."""
        return {
            "sequences": (self.room.sequences, self.sequences),
            "cache_tokens": (self.room.cache_tokens, self.cache.at_peak),
            "unread_tokens": (
                max(CHUNK, STEP_SECONDS / self.batch.model.token_seconds),
                self.batch.unread_tokens,
            ),
        }

    def held_for(self, ticket: Ticket) -> int:
        """The tokens of its prompt that have their room here already."""
        matched = self.cache.kept.matched(ticket.blocks)
        if self.shared and ticket.expected and ticket.home == self.address:
            # Another guard may have sent the turns since the last that we saw.
            return max(matched, ticket.prompt_tokens - CHUNK)
        return matched

    def cached(self, ticket: Ticket) -> int:
        """The tokens of its prompt that the engine should find in its cache."""
        if self.shared:
            return max(self.held_for(ticket), self.cache.left_behind.matched(ticket.blocks))
        return max(
            each.matched(ticket.blocks) for each in (self.cache.running, self.cache.left_behind)
        )

    def need(self, ticket: Ticket) -> Room:
        steps = ticket.most_steps if self.exact else ticket.likely_steps
        tokens = ticket.prompt_tokens - self.held_for(ticket) + ticket.sequences * steps
        return Room(ticket.sequences, tokens)

    def free(self, ticket: Ticket, access: Access) -> Room:
        headroom, cache = access.headroom, self.room.cache_tokens
        sequences = self.room.sequences - self.sequences - headroom.sequences
        if access.light:
            return Room(sequences, cache - self.cache.now - self.exact * headroom.cache_tokens)
        # What is kept for the forecast's errors serves light tenants as well.
        peak, margin = self.cache.at_peak, 0.0
        if self.limits_cache:
            # A short request is gone before the others have grown much.
            growth = self.sequences * ticket.likely_steps
            peak = min(peak, self.cache.with_kept + growth)
            margin = max(SAFETY * cache, min(self.cache.doubt, growth))
        if not (ticket.expected and ticket.home == self.address):
            margin = max(margin, headroom.cache_tokens) + self.room_to_grow
        tokens = cache - peak - margin
        if self.shared and ticket.continues:
            # A conversation that we keep cached may be running through another guard, and the
            # forecast then counts it twice. So it is enough that it fits beside what runs now.
            tokens = max(tokens, (1 - BETWEEN_TURNS) * cache - self.cache.now)
        return Room(sequences, tokens)

    def lacks(self, ticket: Ticket, access: Access, now: float) -> Lack | None:
        if self.in_doubt:
            return Lack.SEQUENCES
        if ticket.adapter and not self.adapters.admit(ticket, now):
            return Lack.ADAPTER
        if self.room == ENDLESS:
            return None
        if ticket.surplus_bytes and self.tokenizing.done_at > now + STEP_SECONDS:
            return Lack.TOKENIZER
        if not self.running and not self.cache.kept.tokens and self.room.sequences:
            # Even a request that is larger than the room runs, alone.
            return None
        need, free = self.need(ticket), self.free(ticket, access)
        # A wide request need not wait for a room that has not been found out to grow.
        places = free.sequences + (self.unexplored if free.sequences >= 1 else 0)
        if need.sequences > places and (self.running or not self.room.sequences):
            return Lack.SEQUENCES
        if not ticket.runs_model:
            return None
        # An engine that can preempt finds room for a small request sooner than we could.
        small = access.light and need.cache_tokens < SAFETY * self.room.cache_tokens
        if need.cache_tokens > free.cache_tokens and (self.exact or not small):
            return Lack.CACHE
        return None if self._can_read(ticket, access, now) else Lack.PREFILL

    def start(self, ticket: Ticket, now: float) -> None:
        ticket.address, ticket.cached_tokens = self.address, self.cached(ticket)
        self.running[ticket] = None
        self.sequences += ticket.sequences
        if self.exact:
            self.cache.add(ticket, ticket.sequences * ticket.most_steps, 0)
        else:
            self.cache.add(ticket, 0, ticket.sequences * ticket.likely_steps)
        if ticket.runs_model:
            self.batch.add(ticket, now)
        if ticket.adapter:
            self.adapters.count(ticket.adapter, 1, now)
        self.tokenizing.add(ticket, now)

    def release(self, ticket: Ticket, now: float) -> None:
        # A request that runs to its end has been read, even if the engine was ahead of our copy.
        was_read = not (ticket.preempted and self.batch.unread_of(ticket))
        self.batch.remove(ticket, now)
        del self.running[ticket]
        if ticket.adapter:
            self.adapters.count(ticket.adapter, -1, now)
        self.sequences -= ticket.sequences
        self.sequences_released += ticket.sequences
        self.departures += ticket.runs_model
        self.cache.remove(ticket, was_read)
        self.cache.left_behind.shrink_to(self.room.cache_tokens - self.cache.now)

    def unfollow(self) -> None:
        """Its metrics page is gone, and with it all that corrects our own counts."""
        self.batch.unfollow()
        self.cache.forget_error()
        self.followed, self.shared, self.unexplored = False, False, 0

    def _can_read(self, ticket: Ticket, access: Access, now: float) -> bool:
        """However slow an engine is, a step may read one chunk, and another of light tenants.

        A step may take twice as long for a light tenant's short prompt, where there is nobody to
        protect, and for a turn that other guards must see running, or they would give its cache
        away.
        """
        batch, cached = self.batch, self.cached(ticket)
        batch.advance(now)
        if access.light:
            twice, chunks = ticket.prompt_tokens - cached <= CHUNK, 1
        else:
            twice = access.headroom is NO_ROOM or (self.shared and ticket.continues)
            chunks = 1 + twice
        if batch.chunks(only_light=access.light) < chunks * self.parts:
            return True
        step = batch.longest_step(ticket, cached)
        return batch.model.seconds(step) <= (1 + twice) * STEP_SECONDS
