"""Keeping latency targets, by holding back or ending the work that ranks below them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from admission.scheduler.outlook import Outlook, without
from admission.scheduler.promise import CRUMB, QUIET_SECONDS, Promise
from admission.scheduler.replica import Replica
from admission.scheduler.ticket import Ticket, Usage
from admission.scheduler.workload import Workload

# A request that is held back for longer waits for more than a quiet moment.
HOLD_SECONDS = 1.0


class Ceiling(NamedTuple):
    """How many preemptible requests below a priority a replica may run, until a time."""

    priority: int
    most: int
    until: float


class Promises:
    def __init__(self) -> None:
        self._all: dict[Workload, Promise] = {}
        # Those whose tenants are not quiet.
        self.active: dict[Promise, None] = {}
        # For each replica, when it may next be given a crumb.
        self._crumb_at: dict[Replica, float] = {}
        self._ceilings: dict[Replica, Ceiling] = {}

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
            alone = batch.model.seconds(without(batch.decoding_step(), lower))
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
        self._ceilings = {r: c for r, c in self._ceilings.items() if c.until > now and self.active}

    def allow(self, ticket: Ticket, replica: Replica, replicas: int, now: float) -> bool:
        ceiling = self._ceilings.get(replica)
        is_below = ceiling and _gives_way(ticket, ceiling.priority)
        if ceiling and is_below and len(_below(replica, ceiling.priority)) >= ceiling.most:
            return False
        for promise in (each for each in self.active if each.outranks(ticket)):
            outlook = Outlook(promise, replica, replicas, now)
            crumb = not outlook.lower and replica not in self._crumb_at
            if not (crumb and now > ticket.joined_at + HOLD_SECONDS) and not outlook.allows(ticket):
                promise.held_back_at = now
                return False
        return True

    def victims(self, replica: Replica, replicas: int, now: float) -> Iterable[Ticket]:
        """Requests that must end, since their decoding alone makes steps too long for a pace."""
        for promise in (each for each in self.active if each.running):
            outlook = Outlook(promise, replica, replicas, now)
            step = without(outlook.step, (each for each in outlook.lower if each.preempted))
            able = (each for each in outlook.lower if each.may_be_taken_back)
            # One is left, as its crumb.
            for ticket in sorted(able, key=lambda each: each.dearness)[:-1]:
                if outlook.token_seconds(step) <= (1 - promise.margin / 2) * outlook.pace:
                    break
                step = without(step, [ticket])
                yield ticket

    def make_way(self, ticket: Ticket, replicas: Iterable[Replica], now: float) -> list[Ticket]:
        """Requests that must end for one that is held back, since they use what a target can spare.

        How many is not known, so a tenth go at a time. Their places then stay empty for a while.
        """
        priority, able = ticket.terms.priority, [r for r in replicas if r.takes(ticket.engine)]
        homes = [each for each in able if each.address == ticket.first_choice]
        choices = {r: below for r in homes or able if (below := _below(r, priority))}
        for replica, below in sorted(choices.items(), key=lambda each: len(each[1])):
            ready = sorted((t for t in below if t.may_be_taken_back), key=lambda t: t.dearness)
            if victims := ready[: math.ceil(len(below) / 10)]:
                most = max(1, len(below) - len(victims))
                self._ceilings[replica] = Ceiling(priority, most, now + QUIET_SECONDS)
                return victims
        return []


def _gives_way(ticket: Ticket, priority: int) -> bool:
    return ticket.terms.preemptible and ticket.terms.priority < priority


def _below(replica: Replica, priority: int) -> list[Ticket]:
    return [each for each in replica.running if _gives_way(each, priority) and not each.preempted]
