"""An engine's room, and how much of it has been handed out."""

from admission.capacity.room import NO_ROOM, Room


class Ledger:
    def __init__(self, total: Room = NO_ROOM) -> None:
        self.total = total
        self.used = NO_ROOM

    @property
    def full(self) -> bool:
        return self.used.sequences >= self.total.sequences

    def fits(self, room: Room) -> bool:
        """A room that has shrunk below a waiting request still takes it, alone."""
        return self.used == NO_ROOM or self.total.holds(self._used_with(room, 1))

    def take(self, room: Room) -> None:
        self.used = self._used_with(room, 1)

    def give_back(self, room: Room) -> None:
        self.used = self._used_with(room, -1)

    def _used_with(self, room: Room, sign: int) -> Room:
        return Room(
            self.used.sequences + sign * room.sequences,
            self.used.cache_tokens + sign * room.cache_tokens,
        )
