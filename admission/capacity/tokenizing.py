"""The text that a replica has been sent only to tokenize.

vLLM tokenizes on one thread for everybody. The cache and the prefill budget limit the text that a
model reads, but not a call that only counts tokens, nor the part of a prompt that is cut off.
"""

from admission.capacity.lease import Lease

# As measured on vLLM 0.32. A faster engine shows itself by answering sooner.
SECONDS_PER_BYTE = 2e-6
# More is sent while the engine has less than this to do.
BUDGET_SECONDS = 0.25


class Tokenizing:
    def __init__(self) -> None:
        # When the engine should be done with each, in order. A client's leaving doesn't stop it.
        self._done_at: dict[Lease, float] = {}

    def is_busy(self, now: float) -> bool:
        return self._end() > now + BUDGET_SECONDS

    def add(self, lease: Lease, now: float) -> None:
        if size := lease.measured.cost.surplus_bytes:
            self._done_at = {each: end for each, end in self._done_at.items() if end > now}
            self._done_at[lease] = max(now, self._end()) + size * SECONDS_PER_BYTE

    def answered(self, lease: Lease) -> None:
        self._done_at.pop(lease, None)

    def _end(self) -> float:
        return next(reversed(self._done_at.values()), 0)
