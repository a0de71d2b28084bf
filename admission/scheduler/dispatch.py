"""Choosing the next request to start, and its replica. README.md in this folder says why so."""

from collections.abc import Collection, Iterable, Mapping

from admission.scheduler.replica import Replica
from admission.scheduler.room import NO_ROOM, Lack
from admission.scheduler.shares import Shares
from admission.scheduler.targets import Promises
from admission.scheduler.ticket import Ticket
from admission.scheduler.workload import Workload


class Dispatch:
    """One look at a queue."""

    def __init__(
        self,
        replicas: Mapping[str, Replica],
        shares: Shares,
        promises: Promises,
        claimants: Collection[Ticket],
        now: float,
    ) -> None:
        """`replicas` are those that are up. Room has been taken back for the `claimants`."""
        self._replicas, self._shares, self._claimants, self._now = replicas, shares, claimants, now
        self._promises = promises
        # The requests whose turn it is and that don't fit, each with its tenant.
        self.blocked: dict[Ticket, Workload] = {}
        # What the first request of each tenant that was looked at lacks.
        self.lacks: dict[Workload, Lack] = {}
        # Turns for which their replica has no more cache.
        self.outgrown: list[Ticket] = []

    def next(self, in_turn: Iterable[tuple[Workload, Ticket]]) -> tuple[Ticket, Replica] | None:
        for workload, ticket in in_turn:
            if not all(self._may_pass(workload, ticket, each) for each in self.blocked):
                self.lacks.setdefault(workload, Lack.TURN)
                continue
            if isinstance(found := self._place(workload, ticket), Replica):
                return ticket, found
            ticket.lack = found
            if self.lacks.get(workload, Lack.TURN) is Lack.TURN:
                self.lacks[workload] = found
            # One that waits for its own replica, or for what few need, is in nobody else's way.
            if not ticket.continues and found not in (Lack.TOKENIZER, Lack.ADAPTER, Lack.REPLICA):
                self.blocked[ticket] = workload
        return None

    def _may_pass(self, workload: Workload, ticket: Ticket, blocked: Ticket) -> bool:
        if self._bound_to(blocked) not in (None, ticket.first_choice) and ticket.first_choice:
            return True
        urgent, others = self._now > blocked.urgent_at, self.blocked[blocked]
        if workload.light and workload is not others:
            # A request that needs most of the room would never get it beside a steady trickle.
            starves = urgent and blocked.size.part_of(self._shares.room) > 0.5
            return ticket.terms.priority >= blocked.terms.priority and not starves
        needs_less = ticket.continues and blocked.lack in (Lack.CACHE, Lack.TARGET)
        return needs_less and not urgent and blocked not in self._claimants

    def _bound_to(self, ticket: Ticket) -> str | None:
        """The replica that it waits for, whatever room the others have."""
        if ticket.pinned in self._replicas:
            return ticket.pinned
        home = self._replicas.get(ticket.home) if ticket.home is not None else None
        # Another guard would not find its conversation elsewhere.
        return home.address if home and home.shared and self._now < ticket.urgent_at else None

    def _place(self, workload: Workload, ticket: Ticket) -> Replica | Lack:
        def lacks(replica: Replica) -> Lack | None:
            access = self._shares.access(workload, ticket.user, replica.room)
            if ticket in self._claimants:
                access = access._replace(headroom=NO_ROOM)
            if lack := replica.lacks(ticket, access, self._now):
                return lack
            allowed = self._promises.allow(ticket, replica, len(self._replicas), self._now)
            return None if allowed else Lack.TARGET

        lack, choice = None, ticket.first_choice
        home = self._replicas.get(choice) if choice is not None else None
        if home and home.takes(ticket.engine):
            if not (lack := lacks(home)):
                return home
            if ticket.expected and lack is Lack.CACHE:
                self.outgrown.append(ticket)
            if self._bound_to(ticket) is not None or self._waits_for_home(ticket, home, lack):
                return lack
        # A common prefix plays no part in this choice, or all who have it would crowd one replica.
        able = (each for each in self._replicas.values() if each.takes(ticket.engine))
        for replica in sorted(able, key=lambda each: each.batch.unread_tokens + each.sequences):
            if not (found := lacks(replica)):
                return replica
            lack = found if lack in (None, Lack.ADAPTER) else lack
        return lack or Lack.REPLICA

    def _waits_for_home(self, ticket: Ticket, home: Replica, lack: Lack) -> bool:
        """Elsewhere its history would be read again, so it waits for as long as that would take."""
        if lack is Lack.PREFILL:
            # That would also delay the other replica's requests, so it is worth twice the wait.
            return home.batch.unread_tokens < 2 * ticket.prompt_tokens
        reading = home.batch.reading_seconds(ticket.prompt_tokens, ticket.prompt_tokens / 2)
        waited = self._now - ticket.joined_at
        return lack is Lack.TARGET or (lack is Lack.SEQUENCES and waited < reading)
