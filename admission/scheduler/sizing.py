"""How many replicas the demand needs, for an autoscaler to follow.

It goes by the work that is asked for, and not by the queue. A queue is empty with one replica too
many and endless with one too few, so whoever follows it swings between the two.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable

from admission.scheduler.batch import CHUNK
from admission.scheduler.replica import Replica
from admission.scheduler.room import NO_ROOM, Room
from admission.scheduler.steps import Step, StepModel
from admission.scheduler.ticket import Terms, Ticket
from admission.scheduler.workload import Fading, Workload

SIZING_SECONDS = 1.0
# Work comes in bursts, so waits are short only while a replica is used no more than this.
BUSIEST = 0.8
# The half-life of the demand, and how long the highest need stands. A lower count must also leave
# this part of it to spare.
DEMAND_SECONDS, HOLD_SECONDS, SPARE = 30.0, 300.0, 0.1


class Sizing:
    def __init__(self, model: StepModel) -> None:
        self._model = model
        self.wanted = 0
        # As last seen: what the queue takes for one replica, and how that relates to an address.
        self._room, self._parts, self._ranks = NO_ROOM, 1, 1.0
        self._arrivals, self._ends, self._held = (Fading(DEMAND_SECONDS) for _ in range(3))
        # Of the requests that have ended: their uncached prompt tokens, their output tokens, and
        # the context that each of the two attended to.
        self._work = [Fading(DEMAND_SECONDS) for _ in range(4)]
        self._asked_at = -math.inf
        # Recent needs, each with its time, from the highest down.
        self._peaks: deque[tuple[float, float]] = deque()

    def arrive(self, terms: Terms, requests: float, now: float) -> None:
        self._asked_at = now
        if not terms.flex:
            self._arrivals.add(requests, now)

    def end(self, ticket: Ticket, now: float) -> None:
        if ticket.terms.flex or ticket.preempted:
            return
        self._ends.add(1, now)
        unread, steps = ticket.prompt_tokens - ticket.cached_tokens, ticket.steps_run
        made = ticket.sequences * steps
        # A batch of embeddings is many short prompts.
        depth = (ticket.prompt_tokens - unread / 2) / (1 if steps else max(ticket.sequences, 1))
        amounts = unread, made, unread * depth, made * (ticket.prompt_tokens + steps / 2)
        for figure, amount in zip(self._work, amounts, strict=True):
            figure.add(amount, now)

    def review(self, workloads: Iterable[Workload], up: Collection[Replica], now: float) -> None:
        """Call it every SIZING_SECONDS."""
        if best := max(up, key=lambda each: each.room, default=None):
            self._room, self._parts = best.room.plus(Room(best.unexplored, 0)), best.parts
            self._ranks = len(up) / len({each.address.partition("/")[0] for each in up})
        pace = math.inf
        for workload in workloads:
            if workload.demand.sequences:
                self._asked_at = now
            # Flex keeps one replica, and asks for no more.
            if workload.demand.sequences and not workload.terms.flex:
                self._held.add(SIZING_SECONDS * workload.held.sequences, now)
            if (target := workload.terms.target) and workload.recent_ends.at(now) > 1e-3:
                pace = min(pace, target.token_seconds)
        need, room = 0.0, self._room
        if 0 < room.sequences < math.inf:
            # Outputs that last for minutes hold their room long before they are counted. An engine
            # that only embeds shows no steps to fit, so its room is all that we can go by.
            need = self._held.per_second(now) / room.sequences
            need = max(need, self._need(room, pace, now) if self._model.fitted else 0)
            need *= self._parts / self._ranks / BUSIEST
        while self._peaks and self._peaks[-1][0] <= need:
            self._peaks.pop()
        self._peaks.append((need, now))
        while self._peaks[0][1] < now - HOLD_SECONDS:
            self._peaks.popleft()
        peak = self._peaks[0][0]
        kept = min(self.wanted, math.ceil(peak / (1 - SPARE)))
        self.wanted = max(kept, math.ceil(peak), 1) if now < self._asked_at + HOLD_SECONDS else 0

    def _need(self, room: Room, pace: float, now: float) -> float:
        """The fewest ranks that do the work, at any width of batch that fits and keeps the pace."""
        model = self._model
        # A backlog that is being worked off keeps the replicas that it has, and asks for no more.
        scale = max(self._arrivals.at(now) / max(self._ends.at(now), 1), BUSIEST)
        read, made, pairs, contexts = (scale * each.per_second(now) for each in self._work)
        context = contexts / made if made else 0
        # A pace that one stream alone would miss is no reason to buy replicas without end.
        pace = max(pace, 1.5 * model.seconds(Step(1, context)))
        width, needs = max(1, min(room.sequences, room.cache_tokens / max(context, 1))), []
        while width >= 1:
            step = model.seconds(Step(width, width * context))
            each = (model.compute(width + CHUNK) - model.compute(width)) / CHUNK
            reading = read * each + model.attention(pairs=pairs)
            if step < pace:
                needs.append(max(reading + made * step / width, reading / (1 - step / pace)))
            width /= 1.2
        return min(needs)
