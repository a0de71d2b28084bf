"""What an engine runs out of."""

import math
from typing import NamedTuple

from admission.bounds.cost import Cost
from admission.bounds.table import Bound
from admission.v1 import verdict_pb2 as pb


class Room(NamedTuple):
    """What an engine can hold at once, or what one request takes of that."""

    # Either is infinite where it is not known.
    sequences: float
    cache_tokens: float

    @classmethod
    def for_the_most(cls, cost: Cost) -> "Room":
        return cls(cost.sequences, cost.tokens)

    def holds(self, other: "Room") -> bool:
        return other.sequences <= self.sequences and other.cache_tokens <= self.cache_tokens

    def as_limits(self) -> dict[Bound, float]:
        """No request may be larger than the room."""
        limits = {pb.BOUND_SEQUENCES: self.sequences, pb.BOUND_CACHE_TOKENS: self.cache_tokens}
        return {bound: limit for bound, limit in limits.items() if limit < math.inf}


NO_ROOM = Room(0, 0)
ENDLESS = Room(math.inf, math.inf)
