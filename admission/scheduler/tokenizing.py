"""The text that a replica has been sent only to tokenize.

vLLM tokenizes on one thread for everybody. The cache and the length of a step limit the text that a
model reads, but not a call that only counts tokens, nor the part of a prompt that is cut off.
"""

from admission.scheduler.ticket import Ticket

# As measured on vLLM 0.32. A faster engine shows itself by answering sooner.
SECONDS_PER_BYTE = 2e-6


class Tokenizing:
    def __init__(self) -> None:
        # When the engine should be done with each, in order. A client's leaving doesn't stop it.
        self._done_at: dict[Ticket, float] = {}

    @property
    def done_at(self) -> float:
        return next(reversed(self._done_at.values()), 0)

    def add(self, ticket: Ticket, now: float) -> None:
        if seconds := ticket.surplus_bytes * SECONDS_PER_BYTE:
            self._done_at = {each: end for each, end in self._done_at.items() if end > now}
            self._done_at[ticket] = max(now, self.done_at) + seconds
            ticket.engine_seconds += seconds

    def answered(self, ticket: Ticket) -> None:
        self._done_at.pop(ticket, None)
