"""What a queue has learned of one tenant's requests."""

from bisect import bisect_right, insort
from collections import Counter, OrderedDict, defaultdict, deque

from admission.capacity.headcount import add_or_drop
from admission.capacity.lease import Lease
from admission.capacity.room import NO_ROOM, Lack, Room
from admission.policy.policy import Tenant
from admission.turns import FairTurns

# A tenant's output until its own are known. It ages out like any other sample.
FIRST_OUTPUT = 1024
OUTPUTS_KEPT = 200
# Multiples of it, modulo 1, spread evenly however many are taken.
GOLDEN_RATIO = 0.6180339887
# The half-lives of a tenant's recent engine time, and of its largest demand.
RECENT_SECONDS, PEAK_SECONDS = 5.0, 30.0
# So many users who have nothing under way may keep their counters.
IDLE_USERS = 1000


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
        self.tenant = tenant
        self.outputs = Outputs()
        self.waiting: OrderedDict[Lease, None] = OrderedDict()
        self.users: FairTurns[Lease] = FairTurns()
        # Each user's sequences, waiting and running.
        self._user_demand: Counter[str] = Counter()
        self.lack = Lack.TURN
        # Summed over its requests.
        self.seconds_waited: defaultdict[Lack, float] = defaultdict(float)
        # The room of its running requests, and of those and the waiting ones together.
        self.held = self.demand = NO_ROOM
        self.peak_demand = NO_ROOM
        self.recent_time = 0.0

    def ask(self, lease: Lease, times: int) -> None:
        add_or_drop(self._user_demand, lease.user, times * int(lease.size.sequences))
        if len(self.users) > IDLE_USERS + 2 * len(self._user_demand):
            self.users.forget_all_but(self._user_demand)
        self.demand = self.demand.plus(lease.size, times)
        self.peak_demand = Room(*map(max, self.peak_demand, self.demand))

    def is_light_user(self, user: str) -> bool:
        """It asks for under half as much as its teammates do. Many made-up names are all alike."""
        return 2 * self._user_demand[user] * len(self._user_demand) <= self.demand.sequences

    def has_teammates(self, user: str) -> bool:
        return bool(user) or len(self._user_demand) > 1

    def newest_of_longest_line(self, user: str) -> Lease | None:
        """A waiting request of the user who has the most of them, unless that is about this one."""
        lines = {
            name: sum(map(len, each.lanes.values())) for name, each in self.users.waiting.items()
        }
        longest = max(lines, key=lines.__getitem__, default=user)
        if lines.get(longest, 0) <= lines.get(user, 0) + 1:
            return None
        newest = (next(reversed(lane)) for lane in self.users.waiting[longest].lanes.values())
        return max(newest, key=lambda lease: lease.joined_at)

    def pass_time(self, seconds: float) -> None:
        if self.waiting:
            self.seconds_waited[self.lack] += seconds * len(self.waiting)
        self.recent_time *= 0.5 ** (seconds / RECENT_SECONDS)
        faded = NO_ROOM.plus(self.peak_demand, 0.5 ** (seconds / PEAK_SECONDS))
        self.peak_demand = Room(*map(max, faded, self.demand))

    @property
    def active(self) -> bool:
        return self.peak_demand.sequences > 0.25
