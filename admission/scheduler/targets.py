"""Keeping a tenant's latency target, by holding back the work that ranks below it.

A stream that runs ahead of its pace has slack, and a prompt that is read beside it uses some up. So
a prompt goes when it is unlikely to make a request late, and how unlikely is learned from how many
have been late.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from admission.scheduler.replica import Replica
from admission.scheduler.steps import Step
from admission.scheduler.ticket import Target, Ticket, Usage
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
        self.late += (late - self.late) / RECORD
        self.too_long += (too_long - self.too_long) / RECORD
        self.too_slow += (too_slow - self.too_slow) / RECORD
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
        own = _without(self.step, self.lower)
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
        self._batch.count(stream)
        if unread := self._batch.unread_of(stream):
            # It will wait for the prompts beside it, as far as their chunks keep up with its own.
            own = self._batch.added_seconds(unread, stream.prompt_tokens - unread / 2)
            beside = min(ahead + seconds - own, own * len(self._batch.being_read))
            waited = (
                self._now
                - stream.joined_at
                + stream.age
                + self._batch.steps_for(unread) * self.alone
            )
            if (
                waited + own
                < self._promise.target.first_token_seconds
                < waited + own + beside + RESERVE_SECONDS
            ):
                return 1
            debt = max(0, ahead - own - beside)
        elif self.pace == math.inf:
            return 0
        else:
            debt = self._now - stream.first_token_at - stream.steps_run * self.pace + ahead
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


class Promises:
    def __init__(self) -> None:
        self._all: dict[Workload, Promise] = {}
        # Those whose tenants are not quiet.
        self.active: dict[Promise, None] = {}
        # For each replica, when it may next be given a crumb.
        self._crumb_at: dict[Replica, float] = {}

    def join(self, workload: Workload, now: float) -> None:
        if workload.terms.target:
            promise = self._all.get(workload) or self._all.setdefault(workload, Promise(workload))
            promise.asked_at, self.active[promise] = now, None
            promise.arrivals.add(1, now)

    def start(self, workload: Workload, ticket: Ticket, replica: Replica, now: float) -> None:
        unread = ticket.prompt_tokens - ticket.cached_tokens
        seconds = replica.batch.added_seconds(unread, ticket.cached_tokens + unread / 2)
        for promise in self.active:
            if promise.outranks(ticket):
                self._crumb_at[replica] = now + seconds / CRUMB
                continue
            promise.reading.add(seconds, now)
            promise.all_reading += seconds
            if promise.workload is workload:
                promise.prompts.append((seconds, unread))
                promise.running[ticket] = promise.all_reading

    def release(self, workload: Workload, ticket: Ticket, replicas: int) -> None:
        if (promise := self._all.get(workload)) and ticket in promise.running:
            ticket.reading_beside = (promise.all_reading - promise.running.pop(ticket)) / replicas

    def learn(self, workload: Workload, ticket: Ticket, usage: Usage, replica: Replica) -> None:
        if usage.on_time is None or not (promise := self._all.get(workload)):
            return
        too_long, too_slow, batch, target = False, False, replica.batch, promise.target
        steps = (usage.output_tokens or 0) / ticket.sequences
        if not usage.on_time:
            lower = (each for each in replica.running if promise.outranks(each))
            alone = batch.model.seconds(_without(batch.decoding_step(), lower))
            unread = ticket.prompt_tokens - ticket.cached_tokens
            first = batch.added_seconds(unread, ticket.cached_tokens + unread / 2)
            first += (batch.steps_for(unread) + 1) * alone
            too_long = first > target.first_token_seconds
            too_slow = alone + ticket.reading_beside / max(steps, 1) > target.token_seconds
        promise.judge(not usage.on_time, too_long, too_slow and steps > 1)

    def review(self, now: float) -> None:
        self.active = {
            each: None
            for each in self.active
            if each.workload.terms.target and (each.running or now - each.asked_at < QUIET_SECONDS)
        }
        self._crumb_at = {each: at for each, at in self._crumb_at.items() if at > now}

    def allow(self, ticket: Ticket, replica: Replica, replicas: int, now: float) -> bool:
        for promise in (each for each in self.active if each.outranks(ticket)):
            outlook = Outlook(promise, replica, replicas, now)
            crumb = not outlook.lower and replica not in self._crumb_at
            if not (crumb and now > ticket.joined_at + 1) and not outlook.allows(ticket):
                promise.held_back_at = now
                return False
        return True

    def victims(self, replica: Replica, replicas: int, now: float) -> Iterable[Ticket]:
        """Requests that must end, since their decoding alone makes steps too long for a pace."""
        for promise in (each for each in self.active if each.running):
            outlook = Outlook(promise, replica, replicas, now)
            step = _without(outlook.step, (each for each in outlook.lower if each.preempted))
            able = (each for each in outlook.lower if each.may_be_taken_back)
            # One is left, as its crumb.
            for ticket in sorted(able, key=lambda each: each.engine_seconds)[:-1]:
                if outlook.token_seconds(step) <= (1 - promise.margin / 2) * outlook.pace:
                    break
                step = _without(step, [ticket])
                yield ticket


def _without(step: Step, tickets: Iterable[Ticket]) -> Step:
    tokens, context = step.tokens, step.context
    for each in (each for each in tickets if each.most_steps):
        tokens -= each.sequences
        context -= each.sequences * (each.prompt_tokens + each.steps_run)
    return Step(max(tokens, 1), max(context, 0))
