"""What the scheduler keeps about a ticket. Nothing outside the scheduler sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from admission.scheduler.capacity import ZERO, Capacity, WaitReason
from admission.scheduler.ticket import Event, TenantSettings, Ticket

# A request is urgent this long before its timeout, but not in the first half of its wait.
URGENT_SECONDS = 15.0


@dataclass(eq=False, slots=True)
class Request:
    """Times are on the scheduler's clock, and output tokens are those of one sequence."""

    ticket: Ticket
    notify: Callable[[Event], None]
    settings: TenantSettings
    submitted_at: float
    # Where among its flow's output lengths its own is assumed to lie, from 0 to 1, and that length.
    quantile: float = 0
    expected_tokens: float = 0
    size: Capacity = ZERO
    # The replica that has its session, and whether KV cache is reserved for it there.
    home: str | None = None
    has_reservation: bool = False
    wait_reason: WaitReason | None = None

    # These are set once it starts.
    address: str | None = None
    light: bool = False
    # Its tenant's SLO holds other requests back for it.
    protected: bool = False
    cached_tokens: int = 0
    started_at: float = 0
    first_token_at: float = 0
    generated_tokens: float = 0
    # Its part of the time of the steps that it was in.
    engine_seconds: float = 0
    preempted: bool = False

    @property
    def sequences(self) -> int:
        return self.ticket.sequences

    @property
    def prompt_tokens(self) -> int:
        return self.ticket.prompt_tokens

    @property
    def depth(self) -> float:
        """The prompt tokens that each of its sequences attends to."""
        return self.ticket.prompt_tokens / self.ticket.prompts

    @property
    def remaining_tokens(self) -> float:
        return max(0, self.expected_tokens - self.generated_tokens)

    @property
    def urgent_at(self) -> float:
        timeout = self.ticket.timeout_seconds
        return self.submitted_at + max(timeout - URGENT_SECONDS, timeout / 2)

    def age_seconds(self, now: float) -> float:
        return self.ticket.age_seconds + now - self.submitted_at

    @property
    def runs_model(self) -> bool:
        """Otherwise it only has text counted."""
        return bool(self.prompt_tokens or self.ticket.max_tokens)

    @property
    def is_follow_up(self) -> bool:
        """It continues an earlier request, on that request's replica."""
        return self.has_reservation or self.ticket.pinned is not None

    @property
    def preferred_address(self) -> str | None:
        return self.home if self.ticket.pinned is None else self.ticket.pinned
