"""Which tenants ask for less than their share, and how much room the others leave free for them."""

import math
from collections.abc import Iterable

from admission.capacity.lease import Lease
from admission.capacity.room import NO_ROOM, Access, Room
from admission.capacity.workload import Workload
from admission.turns import FairTurns

# The least and the most of a room that is left free. A room too small for one place spares none.
LEAST_HEADROOM, MOST_HEADROOM = 0.04, 0.125


class Shares:
    """A view of one moment."""

    def __init__(self, active: Iterable[Workload], room: Room, turns: FairTurns[Lease]) -> None:
        self._active, self.room = list(active), room
        # A request that has just begun counts by its advance.
        self._times = {
            each: each.recent_time + turns.account(each.tenant.name).advance * each.tenant.weight
            for each in self._active
        }
        self._all_time = sum(self._times.values())
        self._weights: dict[int, float] = {}
        # The most that light tenants have lately asked for, beyond what they hold now.
        self._bursts = NO_ROOM
        for each in filter(self.is_light, self._active):
            self._bursts = self._bursts.plus(each.peak_demand).plus(each.held, -1)

    def of(self, workload: Workload) -> float:
        """A tenant's share, among the active ones of its priority and above."""
        priority = workload.tenant.priority
        if priority not in self._weights:
            rivals = (each.tenant for each in self._active if each.tenant.priority >= priority)
            self._weights[priority] = sum(each.weight for each in rivals)
        return workload.tenant.weight / max(self._weights[priority], workload.tenant.weight)

    def is_light(self, workload: Workload) -> bool:
        """It asks for less than its share of the room, and has had less than that of the time."""
        # A tenant that is alone for now must still leave room for the next to come.
        share = min(self.of(workload), 0.5)
        modest = workload.demand.part_of(self.room) <= share
        return modest and self._times.get(workload, 0) <= share * self._all_time

    def has_rivals(self, workload: Workload) -> bool:
        return workload.tenant.has_rivals or self.of(workload) < 1

    def access(self, workload: Workload, user: str, room: Room) -> Access:
        """Users leave room for their teammates, on top of what is left for other tenants."""
        if self.is_light(workload):
            return Access(light=True)
        headroom = self._headroom(workload, room)
        if workload.is_light_user(user):
            return Access(headroom, light=True)
        if workload.has_teammates(user):
            return Access(headroom.plus(_part(room, LEAST_HEADROOM)))
        return Access(headroom)

    def _headroom(self, workload: Workload, room: Room) -> Room:
        """What a tenant that is not light leaves free of one replica's room."""
        if not self.has_rivals(workload):
            return NO_ROOM
        part = min(max(LEAST_HEADROOM, self._bursts.part_of(self.room)), MOST_HEADROOM)
        sequences, cache = _part(room, part)
        if workload.held.sequences < sequences / 2:
            # A tenant that has next to nothing running, such as one that only reads, gets a part.
            sequences = math.ceil(sequences / 2)
        return Room(sequences, cache)


def _part(room: Room, part: float) -> Room:
    sequences, cache = (part * each if each < math.inf else 0 for each in room)
    return Room(int(sequences) if LEAST_HEADROOM * room.sequences >= 1 else 0, cache)
