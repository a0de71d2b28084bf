"""What the scheduler learns about each tenant's SLO while it serves it."""

import math
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from admission.scheduler.decay import DecayingSum
from admission.scheduler.fairness.flow import Flow
from admission.scheduler.replica.replica import Replica
from admission.scheduler.request import Request
from admission.scheduler.ticket import SLO

# The fraction of an SLO's requests that we aim to let be late. The manual promises at most 5%.
LATE = 0.025
# An SLO holds other requests back until its tenant has been quiet for so long.
QUIET_SECONDS = 20.0
# The risk at first, and its limits. Each late request takes a GAIN of it away.
INITIAL_RISK, MIN_RISK, MAX_RISK, GAIN = 0.04, 0.002, 1.0, 0.25
# For bursts and the model's errors, steps stay this far under the TPOT at the initial risk.
MARGIN = 0.15
# The work that an SLO holds back still gets this fraction of a replica's time.
MINIMUM_SHARE = 0.05
# A TPOT is out of reach once this fraction of its requests would miss it without any other work.
OUT_OF_REACH = 0.2
# The requests that the record of misses covers.
RECORD = 50


class SLOTracker:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        # The chance of being late that a request may be put to by another's prefill.
        self.risk = INITIAL_RISK
        # The fractions of its recent requests that were late, and that would have missed the TTFT
        # or the TPOT even without the work that the SLO holds back. At first, a few were on time.
        self.late = self.too_long = self.too_slow = 0.0
        self._judged = RECORD // 4
        self.asked_at = self.held_back_at = -math.inf
        self.arrivals = DecayingSum(QUIET_SECONDS)
        # The time for the prefills that it can't hold back, such as its own.
        self.prefill_seconds = DecayingSum(QUIET_SECONDS)
        # The prefill time and the uncached tokens of each of its last prompts.
        self.prompts: deque[tuple[float, float]] = deque(maxlen=32)
        self.running: dict[Request, None] = {}

    @property
    def slo(self) -> SLO:
        return self.flow.settings.slo or SLO()

    @property
    def margin(self) -> float:
        return MARGIN * math.sqrt(INITIAL_RISK / self.risk)

    def is_active(self, now: float) -> bool:
        is_quiet = not self.running and now > self.asked_at + QUIET_SECONDS
        return bool(self.flow.settings.slo) and not is_quiet

    def holds_back(self, request: Request) -> bool:
        return request.settings.priority < self.flow.settings.priority

    def observe_arrival(self, now: float) -> None:
        self.asked_at = now
        self.arrivals.add(1, now)

    def observe_start(self, request: Request, replica: Replica, now: float) -> None:
        """For any flow's request."""
        uncached = request.prompt_tokens - request.cached_tokens
        seconds = replica.batch.delay_seconds(uncached, request.prompt_tokens)
        if self.holds_back(request):
            replica.minimum_share_at = max(replica.minimum_share_at, now + seconds / MINIMUM_SHARE)
            return
        self.prefill_seconds.add(seconds, now)
        if request.ticket.flow == self.flow.key:
            self.prompts.append((seconds, uncached))
            self.running[request] = None

    def learn(self, late: bool, too_long: bool = False, too_slow: bool = False) -> None:
        self._judged = min(self._judged + 1, RECORD)
        self.late += (late - self.late) / self._judged
        self.too_long += (too_long - self.too_long) / self._judged
        self.too_slow += (too_slow - self.too_slow) / self._judged
        # Holding others back can't help these, so where they are many they don't count.
        excused = (too_long or too_slow) and self.too_long + self.too_slow > 3 * LATE
        # Allow more late requests while the other work is throttled hard.
        aim = LATE * max(1, INITIAL_RISK / self.risk) ** 0.25
        risk = self.risk * math.exp(GAIN * (aim - (late and not excused)))
        # What is seen while nobody is held back says nothing of the risk that would be right.
        learns = self.asked_at < self.held_back_at + QUIET_SECONDS and self.too_slow < OUT_OF_REACH
        self.risk = min(max(risk, MIN_RISK), MAX_RISK) if learns else INITIAL_RISK


class Context(NamedTuple):
    """What is the same for every request and replica of one decision."""

    now: float
    slos: Collection[SLOTracker] = ()
    replicas: int = 1
