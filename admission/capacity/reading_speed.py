"""How fast an engine reads prompts, while it has any to read."""

import math

# The speed is averaged over about this much recent work.
WINDOW = 100_000
# Until it is measured, vLLM's smallest step is taken to last this long.
FIRST_WORK, FIRST_SECONDS = 2048.0, 0.25


class ReadingSpeed:
    def __init__(self) -> None:
        self._work, self._seconds, self._since = FIRST_WORK, FIRST_SECONDS, 0.0

    @property
    def per_second(self) -> float:
        return self._work / self._seconds

    def begin(self, now: float) -> None:
        """The engine has had nothing to read until now."""
        self._since = now

    def finish(self, work: float, now: float) -> None:
        if work and now > self._since:
            kept = math.exp(-work / WINDOW)
            self._work = kept * self._work + work
            self._seconds = kept * self._seconds + now - self._since
            self._since = now
