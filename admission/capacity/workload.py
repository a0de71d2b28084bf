"""What a queue has learned of one tenant's requests."""

from bisect import bisect_right, insort
from collections import defaultdict, deque

from admission.capacity.lease import Lease
from admission.capacity.room import NO_ROOM, Lack, Room
from admission.policy.policy import Tenant

# A tenant's output until its own are known. It ages out like any other sample.
FIRST_OUTPUT = 1024
OUTPUTS_KEPT = 200
# Multiples of it, modulo 1, spread evenly however many are taken.
GOLDEN_RATIO = 0.6180339887
# The half-lives of a tenant's recent engine time, and of its largest demand.
RECENT_SECONDS, PEAK_SECONDS = 5.0, 30.0


class Outputs:
    """The lengths of a tenant's latest outputs."""

    def __init__(self) -> None:
        self._latest = deque([float(FIRST_OUTPUT)])
        self._sorted = list(self._latest)
        self._quantile = 0.0

    def add(self, length: float) -> None:
        self._latest.append(length)
        insort(self._sorted, length)
        if len(self._latest) > OUTPUTS_KEPT:
            self._sorted.remove(self._latest.popleft())

    def next_quantile(self) -> float:
        self._quantile = (self._quantile + GOLDEN_RATIO) % 1
        return self._quantile

    def likely(self, lease: Lease) -> float:
        """One of the lengths that it has not yet outrun, chosen by its own quantile.

        The mean would have a batch of requests all end at once, which overstates their peak.
        """
        outrun = bisect_right(self._sorted, lease.steps_run)
        if longer := len(self._sorted) - outrun:
            return min(self._sorted[outrun + int(lease.quantile * longer)], lease.most_steps)
        return min(lease.steps_run * (1 + lease.quantile), lease.most_steps)


class Workload:
    def __init__(self, tenant: Tenant) -> None:
        # As its newest request found it in the policy.
        self.tenant = tenant
        self.outputs = Outputs()
        self.waiting: dict[Lease, None] = {}
        self.lack = Lack.TURN
        # Summed over its requests.
        self.seconds_waited: defaultdict[Lack, float] = defaultdict(float)
        # The room of its running requests, and of those and the waiting ones together.
        self.held = self.demand = NO_ROOM
        self.peak_demand = NO_ROOM
        self.recent_time = 0.0

    def ask(self, room: Room, times: int) -> None:
        self.demand = self.demand.plus(room, times)
        self.peak_demand = Room(*map(max, self.peak_demand, self.demand))

    def pass_time(self, seconds: float) -> None:
        if self.waiting:
            self.seconds_waited[self.lack] += seconds * len(self.waiting)
        self.recent_time *= 0.5 ** (seconds / RECENT_SECONDS)
        faded = NO_ROOM.plus(self.peak_demand, 0.5 ** (seconds / PEAK_SECONDS))
        self.peak_demand = Room(*map(max, faded, self.demand))

    @property
    def active(self) -> bool:
        return self.peak_demand.sequences > 0.25
