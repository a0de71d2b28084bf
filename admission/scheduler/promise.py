"""What the queue has learned of one tenant's latency target."""

import math
from collections import deque
from dataclasses import dataclass, field

from admission.scheduler.ticket import Target, Ticket
from admission.scheduler.workload import Fading, Workload

# The part of a target's requests that we aim to let be late. The promise is at most 5%.
LATE = 0.025
# A target holds others back until its tenant has been quiet for so long.
QUIET_SECONDS = 20.0
# The risk at first, and its limits. Each late request takes a GAIN of it away.
FIRST_RISK, LEAST_RISK, MOST_RISK, GAIN = 0.04, 0.002, 1.0, 0.25
# For bursts and for the model's errors, steps stay this far under a pace at the first risk, and a
# stream is taken to have so many seconds less slack than it has.
MARGIN, RESERVE_SECONDS = 0.15, 0.05
# Others keep this much of the engine's time, even beside a target that can't be kept.
CRUMB = 0.05
# A pace is out of reach once so many of its requests would miss it anyway. Others may then slow its
# streams by this factor.
OUT_OF_REACH, LEEWAY = 0.2, 2.0
# The requests that a tenant's recent record covers.
RECORD = 50


@dataclass(eq=False)
class Promise:
    """One tenant's target in one queue."""

    workload: Workload
    # The chance of being late that a request may be put to, while others' prompts are being read.
    risk: float = FIRST_RISK
    # The parts of its recent requests that were late, and that would have been late even without
    # any work below them, for their first token and for their pace.
    late: float = 0
    too_long: float = 0
    too_slow: float = 0
    # The record begins with a few that were on time.
    judged: int = RECORD // 4
    # When its tenant last asked, and when it last held a request back.
    asked_at: float = -math.inf
    held_back_at: float = -math.inf
    arrivals: Fading = field(default_factory=lambda: Fading(QUIET_SECONDS))
    # The time for reading its own prompts and all others that it can't hold back: lately and ever.
    reading: Fading = field(default_factory=lambda: Fading(QUIET_SECONDS))
    all_reading: float = 0
    # The time for reading each of its last prompts, and their tokens.
    prompts: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=32))
    # Its running requests, each with `all_reading` at its start.
    running: dict[Ticket, float] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        return self.workload.terms.target or Target()

    @property
    def margin(self) -> float:
        return MARGIN * math.sqrt(FIRST_RISK / self.risk)

    def outranks(self, ticket: Ticket) -> bool:
        return ticket.terms.priority < self.workload.terms.priority

    def judge(self, late: bool, too_long: bool, too_slow: bool) -> None:
        self.judged = min(self.judged + 1, RECORD)
        self.late += (late - self.late) / self.judged
        self.too_long += (too_long - self.too_long) / self.judged
        self.too_slow += (too_slow - self.too_slow) / self.judged
        # Holding others back can't help these, so where they are many they don't count.
        excused = (too_long or too_slow) and self.too_long + self.too_slow > 3 * LATE
        # The less that is left for others, the more of the promise is spent on them.
        aim = LATE * max(1, FIRST_RISK / self.risk) ** 0.25
        risk = self.risk * math.exp(GAIN * (aim - (late and not excused)))
        # What is seen while nobody is held back says nothing of the risk that would be right.
        learns = self.asked_at < self.held_back_at + QUIET_SECONDS and self.too_slow < OUT_OF_REACH
        self.risk = min(max(risk, LEAST_RISK), MOST_RISK) if learns else FIRST_RISK

    @property
    def why_missed(self) -> str | None:
        if self.late < OUT_OF_REACH:
            return None
        if self.too_slow > self.late / 2:
            return "the engine is slower than its pace, even without the work of lower priority"
        if self.too_long > self.late / 2:
            return "its prompts take longer to read than its first_token_seconds"
        return (
            "it waits for its own requests, for tenants of its priority or above, or for work that "
            "is not preemptible"
        )
