"""Each tenant's and user's requests in all the queues, which is what their limits count."""

from collections import Counter
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakSet

from admission.capacity.lease import Lease
from admission.policy.policy import Tenant
from admission.v1.verdict_pb2 import BOUND_RUNNING_REQUESTS

if TYPE_CHECKING:
    from admission.capacity.fair_queue import FairQueue

K = TypeVar("K")


class Headcount:
    def __init__(self) -> None:
        self.waiting: Counter[str] = Counter()
        self.running: Counter[str] = Counter()
        # These two are by tenant and user.
        self.users_waiting: Counter[tuple[str, str]] = Counter()
        self.users_running: Counter[tuple[str, str]] = Counter()
        self.queues: WeakSet[FairQueue] = WeakSet()

    def count(self, lease: Lease, waiting: int = 0, running: int = 0) -> None:
        name = lease.tenant.name
        self.waiting[name] += waiting
        self.running[name] += running
        add_or_drop(self.users_waiting, (name, lease.user), waiting)
        add_or_drop(self.users_running, (name, lease.user), running)

    def may_start(self, tenant: Tenant) -> bool:
        return self.running[tenant.name] < tenant.limits.of(BOUND_RUNNING_REQUESTS)

    def user_may_start(self, tenant: Tenant, user: str) -> bool:
        return self.users_running[tenant.name, user] < tenant.user_limits.of(BOUND_RUNNING_REQUESTS)


def add_or_drop(counts: Counter[K], key: K, amount: int) -> None:
    """A count of 0 is not kept, since there is no end to the users."""
    counts[key] += amount
    if not counts[key]:
        del counts[key]
