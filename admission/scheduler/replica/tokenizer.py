"""The text that a replica has been sent only to tokenize.

vLLM tokenizes on one thread for everybody. The KV cache and the step time limit the text that is
prefilled, but not a call that only counts tokens, nor the part of a prompt that is truncated.
"""

from admission.scheduler.request import Request

# As measured on vLLM 0.32. A faster engine shows itself by answering sooner.
SECONDS_PER_BYTE = 2e-6


class TokenizerQueue:
    def __init__(self) -> None:
        # When the engine should be done with each, in order. A client's leaving doesn't stop it.
        self._done_at: dict[Request, float] = {}

    @property
    def done_at(self) -> float:
        return next(reversed(self._done_at.values()), 0)

    def add(self, request: Request, now: float) -> None:
        if seconds := request.ticket.surplus_bytes * SECONDS_PER_BYTE:
            self._done_at = {each: end for each, end in self._done_at.items() if end > now}
            self._done_at[request] = max(now, self.done_at) + seconds
            request.engine_seconds += seconds

    def answered(self, request: Request) -> None:
        self._done_at.pop(request, None)
