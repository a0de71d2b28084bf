"""Whether a request that ranks below a latency target may start beside that target's streams.

A stream that runs ahead of its pace has slack, and a prompt that is read beside it uses some up. So
a prompt goes when it is unlikely to make a request late, and how unlikely is learned from how many
have been late.
"""

import math
from collections.abc import Iterable

from admission.scheduler.promise import CRUMB, LEEWAY, OUT_OF_REACH, RESERVE_SECONDS, Promise
from admission.scheduler.replica import Replica
from admission.scheduler.steps import Step
from admission.scheduler.ticket import Ticket


class Outlook:
    """How one target's requests will fare on one replica."""

    def __init__(self, promise: Promise, replica: Replica, replicas: int, now: float) -> None:
        self._promise, self._replica, self._now = promise, replica, now
        self._batch, self._model = replica.batch, replica.batch.model
        self._batch.advance(now)
        self._rate = promise.arrivals.per_second(now) / replicas
        # The part of the time that is left for decoding.
        self._left = max(1 - promise.reading.per_second(now) / replicas, CRUMB)
        self._streams = [each for each in promise.running if each in replica.running]
        self.lower = [each for each in replica.running if promise.outranks(each)]
        self.step = self._batch.decoding_step(with_unread=True)
        own = without(self.step, self.lower)
        self.alone = self._model.seconds(own) / self._left
        self.pace = promise.target.token_seconds
        if promise.too_slow > OUT_OF_REACH:
            self.pace = max(self.pace, LEEWAY * self.alone)

    def token_seconds(self, step: Step) -> float:
        return self._model.seconds(step) / self._left

    def allows(self, ticket: Ticket) -> bool:
        batch, promise = self._batch, self._promise
        cached = self._replica.cached(ticket)
        unread = ticket.prompt_tokens - cached
        seconds = batch.added_seconds(unread, cached + unread / 2)
        # What is admitted now is still there when its outputs have grown.
        growth = self._replica.cache.at_peak - self._replica.cache.with_kept
        size = ticket.sequences * (ticket.prompt_tokens + ticket.likely_steps / 2)
        step = Step(self.step.tokens + ticket.sequences, self.step.context + growth + size)
        # The slack that a stream gains with each token.
        gain = self.pace - (slowest := self.token_seconds(step))
        if slowest > (1 - promise.margin) * self.pace:
            return False
        ahead = batch.seconds_to_read()
        harm = sum(self._harm(each, ahead, seconds, gain) for each in self._streams)
        newcomers = self._late_newcomers(ticket, cached, ahead + seconds, gain)
        return harm / (seconds * max(self._rate, 1e-3)) + newcomers <= promise.risk

    def _harm(self, stream: Ticket, ahead: float, seconds: float, gain: float) -> float:
        """By how much so many more seconds of reading raise the chance that it is late."""
        (batch := self._batch).count(stream)
        if unread := batch.unread_of(stream):
            # It will wait for the prompts beside it, as far as their chunks keep up with its own.
            own = batch.added_seconds(unread, stream.prompt_tokens - unread / 2)
            beside = min(ahead + seconds - own, own * len(batch.being_read))
            waited = self._now - stream.joined_at + stream.age
            soonest = waited + own + batch.steps_for(unread) * self.alone
            spare = self._promise.target.first_token_seconds - soonest
            if 0 < spare < beside + RESERVE_SECONDS:
                return 1
            debt = max(0, ahead - own - beside)
        elif self.pace == math.inf:
            return 0
        else:
            # Our count of its tokens may be a little high, and its client sees them a little late.
            earned = stream.steps_run * self.pace * (1 - self._promise.margin / 4)
            debt = self._now - stream.first_token_at - earned + ahead
        debt += RESERVE_SECONDS
        lengths, made = self._promise.workload.lengths, stream.steps_run
        before, after = (made + max(0, each) / gain for each in (debt, debt + seconds))
        if before < stream.most_steps <= after:
            return lengths.survival(made, before)
        return lengths.survival(made, before) - lengths.survival(made, after)

    def _late_newcomers(self, ticket: Ticket, cached: float, seconds: float, gain: float) -> float:
        """The part of those who come while it is read that would be late for it."""
        promise, batch = self._promise, self._batch
        step = self._model.seconds(batch.longest_step(ticket, cached))
        limit, late = promise.target.first_token_seconds, 0
        for own, tokens in promise.prompts:
            steps = batch.steps_for(tokens) + 1
            soonest = own + steps * self.alone
            late += soonest < limit < soonest + min(steps * step, seconds)
        too_short = 1 - promise.workload.lengths.survival(0, max(0, seconds - step) / 2 / gain)
        return late / max(len(promise.prompts), 1) + too_short


def without(step: Step, tickets: Iterable[Ticket]) -> Step:
    tokens, context = step.tokens, step.context
    for each in (each for each in tickets if each.most_steps):
        tokens -= each.sequences
        context -= each.sequences * (each.prompt_tokens + each.steps_run)
    return Step(max(tokens, 1), max(context, 0))
