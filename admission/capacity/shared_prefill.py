"""The prompts that a replica has yet to read, whoever sent them.

A guard that counted only its own would add its prompts to those of every other guard, and each step
would take as long as all their chunks together. vLLM counts a prompt's tokens once when it is first
scheduled, and again when it has been read. The difference is being read now.
"""

from admission.capacity.reading_speed import ReadingSpeed

# An aborted prompt is never counted as read. So what is unread is taken for read after this
# many times the time that it should need.
PATIENCE = 2


class SharedPrefill:
    """Its figures are in uncached tokens."""

    def __init__(self) -> None:
        self.unread = 0.0
        self._speed = ReadingSpeed()
        # No prompt among the unread ones is longer.
        self._longest = 0.0
        self._done_at = self._given_up_at = 0.0

    def left(self, now: float) -> float:
        return max(0, self._done_at - now) * self._speed.per_second

    def see(self, begun: float, finished: float, now: float) -> None:
        """The two counters have risen by so much since the last page."""
        left = self.left(now) + begun
        if now > self._given_up_at:
            # This also lowers the speed, in case the engine is slower than we thought.
            finished = max(finished, self.unread)
        if self.unread:
            self._speed.finish(min(finished, self.unread), now)
        else:
            self._speed.begin(now)
        speed, unread = self._speed.per_second, max(0, self.unread + begun - finished)
        later = max(self._given_up_at, now) + PATIENCE * begun / speed
        self._given_up_at = min(later, now + PATIENCE * unread / speed)
        self.unread, self._longest = unread, min(max(self._longest, begun), unread)
        self._done_at = now + min(max(left, unread - self._longest), unread) / speed
