"""Keeping latency targets, by holding back or ending the work that ranks below them."""

from collections.abc import Iterable

from admission.scheduler.outlook import Outlook, without
from admission.scheduler.promise import CRUMB, QUIET_SECONDS, Promise
from admission.scheduler.replica import Replica
from admission.scheduler.ticket import Ticket, Usage
from admission.scheduler.workload import Workload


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
            step = without(outlook.step, (each for each in outlook.lower if each.preempted))
            able = (each for each in outlook.lower if each.may_be_taken_back)
            # One is left, as its crumb.
            for ticket in sorted(able, key=lambda each: each.engine_seconds)[:-1]:
                if outlook.token_seconds(step) <= (1 - promise.margin / 2) * outlook.pace:
                    break
                step = without(step, [ticket])
                yield ticket
