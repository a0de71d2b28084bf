"""An engine's room, and how much of it has been handed out."""

import math

from admission.bounds.limits import Room

NO_ROOM = Room(0, 0)
ENDLESS = Room(math.inf, math.inf)


class Ledger:
    def __init__(self, total: Room = NO_ROOM) -> None:
        self.total = total
        self.used = NO_ROOM

    @property
    def full(self) -> bool:
        return self.used.sequences >= self.total.sequences

    def could_ever_fit(self, room: Room) -> bool:
        return (
            room.sequences <= self.total.sequences and room.cache_tokens <= self.total.cache_tokens
        )

    def fits(self, room: Room) -> bool:
        """A room that has shrunk below a waiting request still takes it, alone."""
        return self.used == NO_ROOM or self.could_ever_fit(self._used_with(room, 1))

    def take(self, room: Room) -> None:
        self.used = self._used_with(room, 1)

    def give_back(self, room: Room) -> None:
        self.used = self._used_with(room, -1)

    def _used_with(self, room: Room, sign: int) -> Room:
        return Room(
            self.used.sequences + sign * room.sequences,
            self.used.cache_tokens + sign * room.cache_tokens,
        )
