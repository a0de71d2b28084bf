"""Predicting what one more request would do to the streams of an SLO. It changes nothing.

A stream that runs ahead of its TPOT has slack, and each prefill beside it uses some up. A stream
without slack is late only if it ends before it has caught up.
"""

import math
from collections.abc import Collection

from admission.scheduler.fit.slo_tracker import (
    REACHABLE,
    MINIMUM_SHARE,
    OUT_OF_REACH,
    Context,
    SLOTracker,
)
from admission.scheduler.replica.replica import Replica
from admission.scheduler.replica.step_model import Step
from admission.scheduler.request import Request

# A request that an SLO has held back for longer waits for more than a quiet moment.
HOLD_SECONDS = 1.0
# For the model's errors, a stream is assumed to have this much less slack than it has.
RESERVE_SECONDS = 0.05
# Where a TPOT is out of reach anyway, other work may slow its streams by this factor.
LEEWAY = 2.0
SPAN, NEW, POW = 2.0, True, 0.5


class SLOPredictor:
    """For one SLO on one replica, as if the victims were gone."""

    def __init__(
        self, tracker: SLOTracker, replica: Replica, context: Context, victims: Collection[Request]
    ) -> None:
        self._tracker, self._replica, self._batch = tracker, replica, replica.batch
        self._now = now = context.now
        self._arrival_rate = tracker.starts.per_second(now) / context.replicas
        self._prefill_fraction, self._held_fraction = (
            each.sustained(now) / context.replicas
            for each in (tracker.prefill_seconds, tracker.held_prefill_seconds)
        )
        self.margin = tracker.margin(replica.batch.model)
        self._replicas = context.replicas
        self._held_back = [r for r in replica.running if tracker.holds_back(r) and r not in victims]
        self._step = self._batch.decode_step(after_prefills=True).plus(victims, -1)
        # What is admitted now is still there when the outputs have grown.
        gone = sum(each.sequences * each.remaining_tokens for each in victims)
        self._growth_tokens = max(0, replica.cache.growth_tokens - gone)
        self._alone_seconds = self._tpot_of(self._step.plus(self._held_back, -1))
        self.max_tpot_seconds = wanted = tracker.slo.tpot_seconds
        if tracker.too_slow > OUT_OF_REACH and REACHABLE * self._alone_seconds > wanted:
            self.max_tpot_seconds = max(wanted, LEEWAY * self._alone_seconds)
        self._free_slots = (
            replica.capacity.sequences
            + replica.unexplored_sequences
            - replica.sequences
            + sum(r.sequences for r in victims)
        )

    def tpot_seconds(self, request: Request | None = None) -> float:
        """As it is now, or with one more request once the outputs have grown."""
        if not request:
            return self._tpot_of(self._step)
        size = request.sequences * (request.prompt_tokens + request.expected_tokens / 2)
        tokens, context, _ = self._step
        step = Step(tokens + request.sequences, context + self._growth_tokens + size)
        return self._tpot_of(step, own=request.ticket.flow == self._tracker.flow.key)

    def is_endangered_by(self, request: Request) -> bool:
        """A flow that has nothing running gets its minimum share, whatever the prefill's risk."""
        tracker, flow = self._tracker, request.ticket.flow
        due_at = max(self._replica.minimum_share_at, request.submitted_at + HOLD_SECONDS)
        starves = self._now > due_at and all(r.ticket.flow != flow for r in self._held_back)
        too_slow = self.tpot_seconds(request) > (1 - self.margin) * self.max_tpot_seconds
        if too_slow or self._takes_last_slots(request):
            return not starves or bool(self._held_back)
        return not starves and self._late_chance(request) > tracker.risk

    def is_late(self, request: Request) -> bool:
        """Whether one of the SLO's own requests would miss it, if it started now."""
        slo, batch = self._tracker.slo, self._batch
        too_slow = request.ticket.max_tokens > 1 and self.tpot_seconds(request) > slo.tpot_seconds
        return (
            too_slow
            or request.age_seconds(self._now) + self.ttft_seconds(request) > slo.ttft_seconds
        )

    def ttft_seconds(self, request: Request) -> float:
        batch, tokens = self._batch, request.prompt_tokens - self._replica.cached(request)
        steps = batch.steps_to_prefill(tokens) + 1
        beside = sum(
            batch.delay_seconds(min(p.tokens_left, steps * p.tokens_per_step), p.depth)
            for p in batch.prefills
        )
        own = batch.delay_seconds(tokens, request.prompt_tokens)
        return own + beside + steps * batch.model.seconds(self._step)

    def _takes_last_slots(self, request: Request) -> bool:
        """Slots that can't be preempted must be left free for as many as the SLO has lately had."""
        flow, capacity = self._tracker.flow, self._replica.capacity.sequences
        if request.settings.preemptible or request.ticket.flow == flow.key or capacity == math.inf:
            return False
        wanted = flow.peak.at(self._now) * capacity - flow.held.sequences / self._replicas
        return self._free_slots - request.sequences < min(wanted + 1, capacity // 2)

    def hopeless(self, request: Request) -> tuple[bool, bool]:
        """Whether a request would miss its TTFT, and its TPOT, even without the held-back work."""
        tokens, slo = request.prompt_tokens - request.cached_tokens, self._tracker.slo
        ttft = self._batch.delay_seconds(tokens, request.prompt_tokens)
        ttft += (self._batch.steps_to_prefill(tokens) + 1) * self._alone_seconds
        return ttft > slo.ttft_seconds, self._alone_seconds > slo.tpot_seconds

    def _late_chance(self, request: Request) -> float:
        """The chance that a request of the SLO is late for this one's prefill, while that lasts."""
        batch, cached = self._batch, self._replica.cached(request)
        seconds = batch.delay_seconds(request.prompt_tokens - cached, request.prompt_tokens)
        if (
            request.ticket.sheds_late
            and request.ticket.flow == self._tracker.flow.key
            and self._tracker.prompts
        ):
            mean = sum(each for each, _ in self._tracker.prompts) / len(self._tracker.prompts)
            seconds = mean * (seconds / mean) ** POW
        ahead = sum(batch.delay_seconds(each.tokens_left, each.depth) for each in batch.prefills)
        # The slack that a stream gains with each token.
        gain = self.max_tpot_seconds - self.tpot_seconds(request)
        streams = (each for each in self._tracker.running if each in self._replica.running)
        harm = sum(self._harm(each, ahead, seconds, gain) for each in streams)
        step_seconds = batch.model.seconds(batch.longest_step(request, cached))
        newcomers = self._late_newcomers(step_seconds, ahead + seconds, gain)
        span = seconds + min(
            self._now - max(self._replica.held_back_started_at, request.submitted_at), SPAN
        )
        return (
            harm / (span * max(self._arrival_rate, 1e-3)) + newcomers * seconds / span
            if NEW
            else harm / (span * max(self._arrival_rate, 1e-3)) + newcomers
        )

    def _tpot_of(self, step: Step, own: bool = False) -> float:
        """Each of the SLO's own prefills that it holds back is tested by itself."""
        prefill_fraction = self._prefill_fraction + (0 if own else self._held_fraction)
        return self._batch.model.seconds(step) / max(1 - prefill_fraction, MINIMUM_SHARE)

    def _harm(self, stream: Request, ahead: float, seconds: float, gain: float) -> float:
        """By how much so many more seconds of prefill raise the chance that a stream is late."""
        batch, tracker = self._batch, self._tracker
        generated = batch.generated_tokens_of(stream)
        if pending := batch.pending_tokens_of(stream):
            # It will wait for the prefills beside it, as far as their chunks keep up with its own.
            own = batch.delay_seconds(pending, stream.prompt_tokens)
            beside = min(ahead + seconds - own, own * len(batch.prefills))
            waited = stream.age_seconds(self._now)
            soonest = waited + own + batch.steps_to_prefill(pending) * self._alone_seconds
            if 0 < tracker.slo.ttft_seconds - soonest < beside + RESERVE_SECONDS:
                return 1
            debt = max(0, ahead - own - beside)
        elif self.max_tpot_seconds == math.inf:
            return 0
        else:
            # Our count of its tokens may be a little high, and its client sees them a little late.
            earned = generated * self.max_tpot_seconds * (1 - self.margin / 4)
            debt = self._now - stream.first_token_at - earned + ahead
        debt, survival = debt + RESERVE_SECONDS, tracker.flow.lengths.survival
        # The lengths at which it has caught up, without this prefill and with it.
        before, after = (generated + max(0, each) / gain for each in (debt, debt + seconds))
        if before < stream.ticket.max_tokens <= after:
            return survival(generated, before)
        return survival(generated, before) - survival(generated, after)

    def _late_newcomers(self, step_seconds: float, seconds: float, gain: float) -> float:
        """The fraction of those who arrive during so many seconds of prefill that would be late."""
        tracker, late = self._tracker, 0
        for own, tokens in tracker.prompts:
            steps = self._batch.steps_to_prefill(tokens) + 1
            soonest = own + steps * self._alone_seconds
            slack = tracker.slo.ttft_seconds - soonest
            late += 0 < slack < min(steps * step_seconds, seconds)
        catches_up_at = max(0, seconds - step_seconds) / 2 / gain
        too_short = 1 - tracker.flow.lengths.survival(0, catches_up_at)
        return late / max(len(tracker.prompts), 1) + too_short
