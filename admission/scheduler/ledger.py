"""Charging each request's engine time to its tenant and user, which decides whose turn it is."""

import math
from dataclasses import dataclass

from admission.scheduler.batch import RunningBatch
from admission.scheduler.shares import Shares
from admission.scheduler.ticket import Ticket
from admission.scheduler.turns import FairTurns
from admission.scheduler.workload import Workload


@dataclass(slots=True)
class _Entry:
    charged: float = 0
    advance: float = 0
    # The length that its tenant's table has been told of.
    steps: float = 0


class Ledger:
    """A running request can't be slowed, so it is also charged in advance for what it will take.

    The advance reaches as far as the shortest output that is waiting. Two tenants with long outputs
    are so compared by all that they have begun, and a tenant that only reads by what has been used.
    """

    def __init__(self, turns: FairTurns[Workload], shares: Shares) -> None:
        self._turns, self._shares = turns, shares
        self._entries: dict[Ticket, _Entry] = {}
        # In steps.
        self.horizon = math.inf

    def update(
        self, workload: Workload, tickets: list[Ticket], batch: RunningBatch, now: float
    ) -> None:
        """For some of a tenant's running requests on one replica."""
        step = batch.decoding_step()
        per_token = batch.model.compute(step.tokens) / max(step.tokens, 1)
        sums: dict[str, tuple[float, float]] = {}
        for ticket in tickets:
            entry = self._entries.get(ticket) or self._entries.setdefault(ticket, _Entry())
            workload.lengths.grow(entry.steps, ticket.steps_run)
            steps = min(ticket.steps_left, self.horizon)
            context = ticket.prompt_tokens + ticket.steps_run + steps / 2
            advance = ticket.sequences * steps * (per_token + batch.model.attention(context))
            if unread := batch.unread_of(ticket):
                advance += batch.reading_seconds(unread, ticket.prompt_tokens - unread / 2)
            service, promise = sums.get(ticket.user, (0, 0))
            service += ticket.engine_seconds - entry.charged
            sums[ticket.user] = service, promise + advance - entry.advance
            entry.charged, entry.advance = ticket.engine_seconds, advance
            entry.steps = ticket.steps_run
        for user, (service, promise) in sums.items():
            self.charge(workload, user, service, promise, now)

    def close(self, workload: Workload, ticket: Ticket, now: float) -> None:
        entry = self._entries.pop(ticket)
        workload.lengths.grow(entry.steps, ticket.steps_run)
        service = ticket.engine_seconds - entry.charged
        self.charge(workload, ticket.user, service, -entry.advance, now)

    def charge(
        self, workload: Workload, user: str, service: float, advance: float, now: float
    ) -> None:
        self._turns.charge(workload.terms.line, service, advance)
        workload.users.charge(user, service, advance)
        workload.recent_seconds.add(service, now)
        self._shares.recent_seconds.add(service, now)
