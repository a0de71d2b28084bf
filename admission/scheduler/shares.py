"""Which tenants are below their share, and how much room the others leave free for them."""

import math
from collections import defaultdict

from admission.scheduler.room import NO_ROOM, Access, Room
from admission.scheduler.workload import LOOKAHEAD, RECENT_SECONDS, Fading, Workload

# The least and the most of a room that is left free. A room too small for one place spares none.
LEAST_HEADROOM, MOST_HEADROOM = 0.04, 0.125


class Shares:
    def __init__(self) -> None:
        # That of all the replicas together.
        self.room = NO_ROOM
        self.recent_seconds = Fading(RECENT_SECONDS)
        # The tenants that have requests here: each one's priority and weight, and their sums.
        self._present: dict[Workload, tuple[int, float]] = {}
        self._weights: defaultdict[int, float] = defaultdict(float)
        # The last few tenants that were seen to be light.
        self._lately_light: dict[Workload, None] = {}
        # The part of the room that those have lately asked for, beyond what they hold now.
        self._bursts = 0.0
        self._highest_light = -math.inf

    def note(self, workload: Workload, now: float) -> None:
        """Call it when a tenant's demand or terms have changed, and now and then for its time."""
        if counted := self._present.pop(workload, None):
            self._weights[counted[0]] -= counted[1]
        if workload.demand.sequences:
            self._present[workload] = workload.terms.priority, workload.terms.weight
            self._weights[workload.terms.priority] += workload.terms.weight
        # A tenant that is alone for now must still leave room for the next to come.
        share, asked = min(self.of(workload), 0.5), workload.demand.part_of(self.room)
        had = workload.recent_seconds.at(now)
        workload.light = asked <= share and had <= share * self.recent_seconds.at(now)
        workload.peak.add(max(0, asked - workload.peak.at(now)), now)
        self._lately_light.pop(workload, None)
        if workload.light:
            self._lately_light[workload] = None
            if len(self._lately_light) > LOOKAHEAD:
                del self._lately_light[next(iter(self._lately_light))]

    def review(self, now: float) -> None:
        one_place = 1 / max(self.room.sequences, 1)
        lately = [each for each in self._lately_light if each.peak.at(now) > one_place / 4]
        self._bursts = sum(each.peak.at(now) - each.held.part_of(self.room) for each in lately)
        self._highest_light = max((each.terms.priority for each in lately), default=-math.inf)

    def of(self, workload: Workload) -> float:
        """A tenant's share, among those of its priority and above that have requests here."""
        terms = workload.terms
        rivals = sum(each for priority, each in self._weights.items() if priority >= terms.priority)
        return terms.weight / max(rivals, terms.weight)

    def has_rivals(self, workload: Workload) -> bool:
        terms = workload.terms
        lately = self._highest_light >= terms.priority and not workload.light
        return terms.has_rivals or lately or self.of(workload) < 0.999

    def access(self, workload: Workload, user: str, room: Room) -> Access:
        """Users leave room for their teammates, on top of what is left for other tenants."""
        if workload.light:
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
        sequences, cache = _part(room, min(max(LEAST_HEADROOM, self._bursts), MOST_HEADROOM))
        if workload.held.sequences < sequences / 2:
            # A tenant that has next to nothing running, such as one that only reads, gets a part.
            sequences = math.ceil(sequences / 2)
            cache /= 2
        return Room(sequences, cache)


def _part(room: Room, part: float) -> Room:
    sequences, cache = (part * each if each < math.inf else 0 for each in room)
    return Room(int(sequences) if LEAST_HEADROOM * room.sequences >= 1 else 0, cache)
