"""The prompts that a replica has been sent and has yet to read.

An engine says nothing of a prompt until it has read all of it, and then only by a counter on its
metrics page. Waiting for that would leave the engine idle between prompts. So reading is predicted
from the engine's recent speed, and each page corrects the prediction.
"""

from typing import NamedTuple

from admission.capacity.lease import Lease
from admission.capacity.reading_speed import ReadingSpeed

# An engine is given this long's worth to read, and no less than vLLM's smallest step.
BUDGET_SECONDS, LEAST_BUDGET = 0.25, 2048
# Our count of a prompt may be an estimate, so this much of it on the counter confirms it.
CONFIRMING_PART = 0.8
# A prompt that the counter never confirms is given up after this many times its predicted time.
PATIENCE = 5


class _Unread(NamedTuple):
    # In engine time.
    work: float
    given_up_at: float


class Prefill:
    def __init__(self) -> None:
        # Without a counter to follow, no prompt is taken to be unread.
        self.followed = False
        self.unread: dict[Lease, _Unread] = {}
        self._work = 0.0
        # Those that ended before a page confirmed them. The counter's next rise includes them.
        self._ended: dict[Lease, _Unread] = {}
        self._unexplained_tokens = 0.0
        self._done_at = 0.0
        self._speed = ReadingSpeed()

    @property
    def speed(self) -> float:
        return self._speed.per_second

    @property
    def budget(self) -> float:
        return max(LEAST_BUDGET, self.speed * BUDGET_SECONDS)

    @property
    def has_large_request(self) -> bool:
        """It is given more than a step can take, in tokens or maybe in sequences."""
        large = (
            lease.size.sequences > 1 or u.work > LEAST_BUDGET for lease, u in self.unread.items()
        )
        return any(large)

    def left(self, now: float) -> float:
        return max(0, self._done_at - now) * self.speed

    def ahead_of(self, work: float, now: float) -> float:
        """What delays a prompt in an engine that reads several side by side, a chunk of each."""
        return min(self.left(now), sum(min(each.work, work) for each in self.unread.values()))

    def add(self, lease: Lease, work: float, now: float) -> None:
        if not self.followed:
            return
        if not (self.unread or self._ended):
            self._speed.begin(now)
        self._work += work
        self._done_at = max(self._done_at, now) + work / self.speed
        seconds = max(self._work, LEAST_BUDGET) / self.speed
        self.unread[lease] = _Unread(work, now + PATIENCE * (seconds + BUDGET_SECONDS))

    def remove(self, lease: Lease, now: float) -> None:
        if unread := self.unread.pop(lease, None):
            self._ended[lease] = unread
            self._work -= unread.work
            self._done_at = min(self._done_at, now + self._work / self.speed)

    def confirm(self, tokens: float, with_cached: bool, engine_queues: bool, now: float) -> None:
        """The engine has finished prompts of so many tokens, with the cached ones or without."""
        tokens, work = tokens + self._unexplained_tokens, 0.0
        waiting = sorted(self.unread.items(), key=lambda each: each[1].work)
        for lease, unread in [*self._ended.items(), *waiting]:
            prompt = lease.measured.cost.prompt_tokens - (0 if with_cached else lease.cached_tokens)
            if tokens >= CONFIRMING_PART * prompt:
                tokens, work = max(0, tokens - prompt), work + unread.work
                self.unread.pop(lease, None)
            elif now > unread.given_up_at and not engine_queues:
                self.unread.pop(lease, None)
        self._ended.clear()
        self._unexplained_tokens = tokens if self.unread else 0
        self._speed.finish(work, now)

        # At most, all unconfirmed prompts are still unread. At least, all but the longest are.
        works = [each.work for each in self.unread.values()]
        self._work = sum(works)
        least = self._work - max(works, default=0)
        self._done_at = now + min(max(self.left(now), least), self._work) / self.speed

    def stop_following(self) -> None:
        self.followed, self._work, self._done_at = False, 0, 0
        self.unread.clear()
        self._ended.clear()
