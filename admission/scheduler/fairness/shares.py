"""Which flows are light, that is below their share, and what headroom the others leave for them."""

import math
from collections import defaultdict
from typing import NamedTuple

from admission.scheduler.capacity import MAX_HEADROOM, MIN_HEADROOM, ZERO, Capacity
from admission.scheduler.decay import DecayingSum
from admission.scheduler.fairness.flow import LOOKAHEAD, RECENT_SECONDS, Flow


class Access(NamedTuple):
    """How much of a replica a request may use."""

    headroom: Capacity = ZERO
    # A light request may use KV cache that is only forecast or reserved, and prefill beside others.
    light: bool = False
    # What preemption is freeing for other requests.
    claimed: Capacity = ZERO


class Shares:
    def __init__(self) -> None:
        # These two are of all replicas and all flows together.
        self.capacity, self.engine_seconds = ZERO, DecayingSum(RECENT_SECONDS)
        # The priority and weight of each flow that has requests in flight, and their sums.
        self.present: dict[Flow, tuple[int, float]] = {}
        self._weights: defaultdict[int, float] = defaultdict(float)
        # The last few light flows, what they have lately asked for beyond what they hold now, as a
        # fraction of the capacity, and their highest priority.
        self._lately_light: dict[Flow, None] = {}
        self._bursts, self._highest_light = 0.0, -math.inf

    def update(self, flow: Flow, now: float) -> None:
        """Call it when a flow's demand or settings have changed, and now and then for its time."""
        if counted := self.present.pop(flow, None):
            self._weights[counted[0]] -= counted[1]
        if flow.demand.sequences:
            self.present[flow] = flow.settings.priority, flow.settings.weight
            self._weights[flow.settings.priority] += flow.settings.weight
        # A flow that is alone for now must still leave headroom for the next to come.
        share, asked = min(self.of(flow), 0.5), flow.demand.fraction_of(self.capacity)
        had = flow.engine_seconds.at(now)
        flow.light = asked <= share and had <= share * self.engine_seconds.at(now)
        flow.peak.add(max(0, asked - flow.peak.at(now)), now)
        self._lately_light.pop(flow, None)
        if flow.light:
            self._lately_light[flow] = None
            if len(self._lately_light) > LOOKAHEAD:
                del self._lately_light[next(iter(self._lately_light))]

    def review(self, now: float) -> None:
        one_slot = 1 / max(self.capacity.sequences, 1)
        lately = [each for each in self._lately_light if each.peak.at(now) > one_slot / 4]
        self._bursts = sum(f.peak.at(now) - f.held.fraction_of(self.capacity) for f in lately)
        self._highest_light = max((each.settings.priority for each in lately), default=-math.inf)

    def of(self, flow: Flow) -> float:
        """A flow's share, among the flows of its priority and above that have requests."""
        own = flow.settings
        rivals = sum(each for priority, each in self._weights.items() if priority >= own.priority)
        return own.weight / max(rivals, own.weight)

    def has_rivals(self, flow: Flow) -> bool:
        lately = self._highest_light >= flow.settings.priority and not flow.light
        return flow.settings.has_rivals or lately or self.of(flow) < 0.999

    def access(self, flow: Flow, user: str, capacity: Capacity) -> Access:
        """A user leaves headroom for its teammates, on top of that for other tenants."""
        if flow.light:
            return Access(light=True)
        headroom, light = self._headroom(flow, capacity), flow.is_light_user(user)
        if (user or len(flow.user_sequences) > 1) and not light:
            headroom = headroom.plus(_part(capacity, MIN_HEADROOM))
        return Access(headroom, light)

    def _headroom(self, flow: Flow, capacity: Capacity) -> Capacity:
        if not self.has_rivals(flow):
            return ZERO
        whole = _part(capacity, min(max(MIN_HEADROOM, self._bursts), MAX_HEADROOM))
        if flow.held.sequences < whole.sequences / 2:
            # A flow that has next to nothing running, such as one that only prefills, gets a part.
            return Capacity(math.ceil(whole.sequences / 2), whole.cache_tokens / 2)
        return whole


def _part(capacity: Capacity, fraction: float) -> Capacity:
    """A replica that is too small to spare one slot spares none."""
    sequences, cache = (fraction * each if each < math.inf else 0 for each in capacity)
    return Capacity(int(sequences) if MIN_HEADROOM * capacity.sequences >= 1 else 0, cache)
