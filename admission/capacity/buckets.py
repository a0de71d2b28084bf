"""Token buckets that hold a minute's worth and refill evenly.

A request takes its whole cost or nothing. One that is larger than the bucket passes
when the bucket is full, and leaves a debt.
"""

import time
from collections.abc import Callable
from typing import Protocol


class Buckets(Protocol):
    async def take(self, key: str, per_minute: float, need: float, amount: float) -> float:
        """Take `amount` if the bucket holds `need`, and return what it held before.

        An amount of 0 only looks, and a negative one gives back. A negative need takes
        from a bucket that is in debt.
        """


class LocalBuckets:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._levels: dict[str, tuple[float, float]] = {}

    async def take(self, key: str, per_minute: float, need: float, amount: float) -> float:
        now = self._clock()
        level, then = self._levels.get(key, (per_minute, now))
        level = min(per_minute, level + (now - then) * per_minute / 60)
        self._levels[key] = (level - amount if amount < 0 or level >= need else level, now)
        return level
