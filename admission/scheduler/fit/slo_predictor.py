"""Predicting what one more request would do to the streams of an SLO. It changes nothing.

A stream that runs ahead of its TPOT has slack, and each prefill beside it uses some up. A stream
without slack is late only if it ends before it has caught up.
"""

import math
from collections.abc import Collection
from statistics import fmean

from admission.scheduler.fit.slo_tracker import (
    LONG_TOKENS,
    OUT_OF_REACH,
    REACHABLE,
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
# Traffic changes while a long output runs. One that lasts so long and can't be preempted must
# leave this further margin.
LASTING_SECONDS, LASTING_MARGIN = 30.0, 0.12
# The risk that a request leaves unused while it waits is saved up for at most this long.
SAVING_SECONDS, LONG_SAVING_SECONDS = 2.0, 20.0


class SLOPredictor:
    """For one SLO on one replica, as if the victims were gone."""

    def __init__(
        self, tracker: SLOTracker, replica: Replica, context: Context, victims: Collection[Request]
    ) -> None:
        self._tracker, self._replica, self._batch = tracker, replica, replica.batch
        self._now, self._replicas, self._victims = context.now, context.replicas, victims
        self._prefill_fraction = tracker.prefill_seconds.sustained(self._now) / self._replicas
        self._held_back = [r for r in replica.running if tracker.holds_back(r) and r not in victims]
        self._step = self._batch.decode_step(after_prefills=True).plus(victims, -1)
        self._alone_seconds = self._tpot_of(self._step.plus(self._held_back, -1))
        self.margin = tracker.margin(replica.batch.model)
        self.max_tpot_seconds = wanted = tracker.slo.tpot_seconds
        if tracker.too_slow > OUT_OF_REACH and REACHABLE * self._alone_seconds > wanted:
            self.max_tpot_seconds = max(wanted, LEEWAY * self._alone_seconds)

    def tpot_seconds(self, request: Request | None = None) -> float:
        """As it is now, or with one more request once all the outputs have grown."""
        if not (request and request.ticket.max_tokens):
            return self._tpot_of(self._step)
        gone = sum(each.sequences * each.remaining_tokens for each in self._victims)
        context = self._step.context_tokens + max(0, self._replica.cache.growth_tokens - gone)
        context += request.sequences * (request.depth + request.expected_tokens / 2)
        step = Step(self._step.tokens + request.sequences, context)
        return self._tpot_of(step, self._is_own(request))

    def is_endangered_by(self, request: Request) -> bool:
        """A flow that has nothing running gets its minimum share, whatever the prefill's risk."""
        flow = request.ticket.flow
        due_at = max(self._replica.minimum_share_at, request.submitted_at + HOLD_SECONDS)
        starves = self._now > due_at and all(r.ticket.flow != flow for r in self._held_back)
        tpot, usable = self.tpot_seconds(request), 1 - self.margin
        if not (request.settings.preemptible or self._is_own(request)):
            lasts = min(1, (request.expected_tokens * tpot / LASTING_SECONDS) ** 2)
            usable *= 1 - LASTING_MARGIN * lasts
        too_slow = tpot > usable * self.max_tpot_seconds
        if too_slow or self._is_unsafe_to_commit(request):
            return not starves or bool(self._held_back)
        return not starves and self._late_chance(request) > self._tracker.risk

    def would_be_late(self, request: Request) -> bool:
        """For one of the SLO's own requests, if it started now."""
        slo, batch = self._tracker.slo, self._batch
        tokens = request.prompt_tokens - self._replica.cached(request)
        steps = batch.steps_to_prefill(tokens) + 1
        beside = [(min(p.tokens_left, steps * p.tokens_per_step), p.depth) for p in batch.prefills]
        ttft = request.age_seconds(self._now) + steps * batch.model.seconds(self._step)
        ttft += sum(batch.delay_seconds(*e) for e in (*beside, (tokens, request.depth)))
        too_slow = request.ticket.max_tokens > 1 and self.tpot_seconds(request) > slo.tpot_seconds
        return too_slow or ttft > slo.ttft_seconds

    def hopeless(self, request: Request) -> tuple[bool, bool]:
        """Whether a request would miss its TTFT, and its TPOT, even without the held-back work."""
        tokens, slo = request.prompt_tokens - request.cached_tokens, self._tracker.slo
        ttft = self._batch.delay_seconds(tokens, request.depth)
        ttft += (self._batch.steps_to_prefill(tokens) + 1) * self._alone_seconds
        return ttft > slo.ttft_seconds, self._alone_seconds > slo.tpot_seconds

    def _is_own(self, request: Request) -> bool:
        return request.ticket.flow == self._tracker.flow.key

    def _tpot_of(self, step: Step, for_own: bool = False) -> float:
        """Each of the SLO's own prefills that it holds back is tested by itself when it comes."""
        held = 0 if for_own else self._tracker.held_prefill_seconds.sustained(self._now)
        decode_fraction = 1 - self._prefill_fraction - held / self._replicas
        return self._batch.model.seconds(step) / max(decode_fraction, 0.05)

    def _is_unsafe_to_commit(self, request: Request) -> bool:
        """A request that can't be preempted is a mistake that lasts for all of its output.

        So it may widen the batch only a little beyond what the step model has seen, and it must
        leave as many slots free as the SLO has lately needed.
        """
        flow, replica = self._tracker.flow, self._replica
        slots = replica.capacity.sequences + replica.unexplored_sequences
        if request.settings.preemptible or self._is_own(request) or slots == math.inf:
            return False
        used = replica.sequences + request.sequences - sum(r.sequences for r in self._victims)
        known = 1.5 * max(self._batch.model.most_sequences, 2)
        if replica.has_metrics and request.ticket.max_tokens and used - request.sequences > known:
            return True
        wanted = flow.peak.at(self._now) * slots - flow.held.sequences / self._replicas
        return slots - used < min(wanted + 1, slots // 2)

    def _late_chance(self, request: Request) -> float:
        """The fraction of the SLO's requests that prefills such as this one would make late."""
        tracker, batch, cached = self._tracker, self._batch, self._replica.cached(request)
        seconds = batch.delay_seconds(request.prompt_tokens - cached, request.depth)
        if request.ticket.sheds_late and self._is_own(request) and tracker.prompts:
            # By its true size, an overload would shed nearly every long prompt.
            seconds = math.sqrt(seconds * fmean(each for each, _ in tracker.prompts))
        ahead = sum(batch.delay_seconds(each.tokens_left, each.depth) for each in batch.prefills)
        # The slack that a stream gains with each token.
        gain = self.max_tpot_seconds - self.tpot_seconds(request)
        streams = (each for each in tracker.running if each in self._replica.running)
        harm = sum(self._harm(each, ahead, seconds, gain) for each in streams)
        step_seconds = batch.model.seconds(batch.longest_step(request, cached))
        newcomers = self._late_newcomers(step_seconds, ahead + seconds, gain)
        rate = max(tracker.starts.per_second(self._now) / self._replicas, 1e-3)
        since, most = self._replica.held_back_started_at, SAVING_SECONDS
        if request.prompt_tokens - cached > LONG_TOKENS and not self._is_own(request):
            # Short prompts that start meanwhile, such as follow-ups, must not use up its savings.
            since, most = self._replica.long_started_at, LONG_SAVING_SECONDS
        saved = min(self._now - max(since, request.submitted_at), most)
        return (harm / rate + newcomers * seconds) / (seconds + saved)

    def _harm(self, stream: Request, ahead: float, seconds: float, gain: float) -> float:
        """By how much so many more seconds of prefill raise the chance that a stream is late."""
        batch, tracker = self._batch, self._tracker
        generated = batch.generated_tokens_of(stream)
        if pending := batch.pending_tokens_of(stream):
            # It will wait for the prefills beside it, as far as their chunks keep up with its own.
            own = batch.delay_seconds(pending, stream.depth)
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
