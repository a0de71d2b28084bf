"""Each tenant's and user's requests in all the queues, which is what their limits count."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from admission.scheduler.ticket import Terms, Ticket

K = TypeVar("K")


class Headcount:
    def __init__(self) -> None:
        self.waiting: Counter[str] = Counter()
        self.running: Counter[str] = Counter()
        # A tenant's flex requests wait in a line of their own.
        self.in_line: Counter[str] = Counter()
        # By line and user, and by tenant and user.
        self.users_waiting: Counter[tuple[str, str]] = Counter()
        self.users_running: Counter[tuple[str, str]] = Counter()
        # By tenant: its waiting requests that are not flex, oldest first.
        self.ordinary: dict[str, dict[Ticket, None]] = {}
        # By tenant: how to wake each queue in which it waits only for its own requests to end.
        self._sleepers: dict[str, dict[Callable[[str], None], None]] = {}

    def count(self, ticket: Ticket, waiting: int = 0, running: int = 0) -> None:
        name = ticket.terms.tenant
        self.waiting[name] += waiting
        self.running[name] += running
        self.in_line[ticket.terms.line] += waiting
        if waiting > 0 and not ticket.terms.flex:
            self.ordinary.setdefault(name, {})[ticket] = None
        elif waiting:
            self.ordinary.get(name, {}).pop(ticket, None)
        add_or_drop(self.users_waiting, (ticket.terms.line, ticket.user), waiting)
        add_or_drop(self.users_running, (name, ticket.user), running)

    def may_start(self, terms: Terms) -> bool:
        return self.running[terms.tenant] < terms.most_running

    def user_may_start(self, terms: Terms, user: str) -> bool:
        return self.users_running[terms.tenant, user] < terms.most_running_per_user

    def call_on_end(self, tenant: str, wake: Callable[[str], None]) -> None:
        self._sleepers.setdefault(tenant, {})[wake] = None

    def wake(self, tenant: str) -> None:
        """The queue that is served goes to sleep last, so a tenant's queues take turns."""
        sleepers = self._sleepers.get(tenant, {})
        for wake in list(sleepers):
            before = self.running[tenant]
            del sleepers[wake]
            wake(tenant)
            if self.running[tenant] > before:
                return


def add_or_drop(counts: Counter[K], key: K, amount: int) -> None:
    """A count of 0 is not kept, since there is no end to the users."""
    counts[key] += amount
    if not counts[key]:
        del counts[key]
