"""Choosing whom to preempt. Victims go in one order, and only if that is enough to help."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from admission.scheduler.capacity import ZERO, Capacity, WaitReason
from admission.scheduler.fairness.flow import Flow
from admission.scheduler.fairness.flows import Flows
from admission.scheduler.fairness.sessions import Session, Sessions
from admission.scheduler.fairness.shares import Access
from admission.scheduler.fit.dispatch import Dispatch
from admission.scheduler.fit.fit import check_fit, is_below, need, spare_cache_tokens
from admission.scheduler.fit.slo_predictor import HOLD_SECONDS, SLOPredictor
from admission.scheduler.fit.slo_tracker import QUIET_SECONDS, Context, SLOTracker
from admission.scheduler.replica.replica import MAX_STEP_SECONDS, Ceiling, Replica
from admission.scheduler.request import Request
from admission.scheduler.ticket import MAX_ATTEMPTS, FlowKey, Preempted

# How long a request waits before others are preempted for it, since it may soon fit by itself.
PATIENCE_SECONDS = {
    WaitReason.SEQUENCES: 0.2,
    WaitReason.CACHE: 0.2,
    WaitReason.TARGET: HOLD_SECONDS,
}


def preempt(
    last: Dispatch, flows: Flows, sessions: Sessions, up: Collection[Replica], context: Context
) -> list[Request]:
    """Tells the victims, and returns the waiting requests that their capacity is to be held for."""
    now, slots = context.now, int(min(flows.shares.capacity.sequences, 1024))
    for replica in up:
        replica.batch.advance(now)
        for tracker in (each for each in context.slos if each.running or each.flow.waiting):
            _abort(for_tpot(tracker, replica, context))
    _abort(for_running_limits(flows))
    for flow, reason in last.reasons.items():
        for_slo, patience = reason is WaitReason.TARGET, PATIENCE_SECONDS.get(reason, math.inf)
        if for_slo and (slo := flow.settings.slo):
            patience = min(patience, slo.ttft_seconds / 5)
        due = (each for each in islice(flow.waiting, slots) if each.submitted_at < now - patience)
        if not (waiting := list(filter(flows.may_start, due))[: 1 if for_slo else None]):
            continue
        claims, claimants = Claims(flow, flows, sessions.paused, context), []
        # Cache that is freed for a request behind the blocked one would not let the queue move.
        heads = [each for each in last.blocked if each in waiting] + waiting
        if reason is WaitReason.CACHE and (new := [r for r in heads if not r.has_reservation]):
            sessions.revoke(claims.sessions(new[0]))
        for request, replica, victims in claims.requests(waiting, up):
            claimants.append(request)
            _abort(victims)
            if for_slo and victims:
                # Their slots stay empty, or the next such request would preempt their successors.
                left = sum(is_below(each, flow.settings.priority) for each in replica.running)
                replica.ceiling = Ceiling(flow.settings.priority, max(1, left), now + QUIET_SECONDS)
        if claimants:
            return claimants
    return []


def _abort(victims: Iterable[Request]) -> None:
    for victim in [each for each in victims if not each.preempted]:
        victim.preempted = True
        victim.notify(Preempted())


def in_victim_order(requests: Iterable[Request]) -> list[Request]:
    """Those that are ending already, and then the lowest priority, and the least work lost."""

    def cost(each: Request) -> tuple[float, ...]:
        is_last_try = each.ticket.attempt >= MAX_ATTEMPTS
        return not each.preempted, each.settings.priority, is_last_try, each.engine_seconds

    return sorted((each for each in requests if each.settings.preemptible), key=cost)


def fewest(
    candidates: list[Request], enough: Callable[[Collection[Request]], bool], at_least: int = 0
) -> list[Request] | None:
    """The shortest beginning of the candidates that is enough, or None if all of them are not."""

    def suffices(count: int) -> bool:
        return enough(dict.fromkeys(candidates[:count]))

    # The first two are the usual answers.
    for most in (at_least, at_least + 1, len(candidates)):
        if suffices(most):
            least = min(at_least + 2, most)
            return candidates[: bisect_left(range(most), True, least, key=suffices)]
    return None


def for_tpot(slo: SLOTracker, replica: Replica, context: Context) -> list[Request]:
    """The requests that must go because their decode alone makes steps too long for an SLO."""
    predict = partial(SLOPredictor, slo, replica, context)
    # One request is left running, as the minimum share.
    candidates = in_victim_order(filter(slo.holds_back, replica.running))[:-1]
    if not candidates:
        return []
    best, left = (
        predict(dict.fromkeys(candidates)),
        replica.sequences - sum(r.sequences for r in candidates),
    )
    # A model that has never seen so small a batch may overestimate it severalfold, as for experts.
    doubt = 1 if replica.batch.model.fewest_tokens <= 2 * left else 5
    if best.tpot_seconds() > doubt * best.max_tpot_seconds:
        return []
    limit = max(best.tpot_seconds(), (1 - best.margin / 2) * best.max_tpot_seconds)
    return fewest(candidates, lambda gone: predict(gone).tpot_seconds() <= limit) or []


def for_running_limits(flows: Flows) -> Iterator[Request]:
    """Flex requests, on any engine, that keep their own tenant at its `running_requests`."""
    by_tenant: defaultdict[str, list[Request]] = defaultdict(list)
    for request in in_victim_order(flows.tenants.running_flex):
        by_tenant[request.ticket.flow.tenant].append(request)
    for tenant, flex in by_tenant.items():
        waiting = flow.waiting if (flow := flows.by_key.get(FlowKey(tenant))) else {}
        for request in (r for r in islice(waiting, len(flex)) if not flows.may_start(r)):
            anyones = flows.tenants.user_may_start(tenant, user := request.ticket.user)
            if victim := next((r for r in flex if anyones or r.ticket.user == user), None):
                flex.remove(victim)
                yield victim


class Claim(NamedTuple):
    request: Request
    replica: Replica
    victims: list[Request]


class Claims:
    """What one flow may take from the others, for its requests that don't fit."""

    def __init__(self, taker: Flow, flows: Flows, paused: Collection[Session], context: Context):
        self._taker, self._flows, self._context = taker, flows, context
        self._paused = sorted(paused, key=lambda each: each.reserved_since)
        # What each flow has beyond its running requests, once the claims so far are carried out.
        self._extra: defaultdict[FlowKey, Capacity] = defaultdict(lambda: ZERO)
        for session in paused:
            self._count(session.flow, Capacity(0, session.tokens))

    def sessions(self, request: Request) -> Iterator[Session]:
        """Those whose reservations must end for a request. The caller evicts each as it comes."""
        now, shares = self._context.now, self._flows.shares

        def spare_tokens(replica: Replica) -> float:
            access = shares.access(self._taker, request.ticket.user, replica.capacity)
            return spare_cache_tokens(request, replica, access)

        def gives_way(session: Session) -> bool:
            giver, follow_up = self._flows.by_key[session.flow], session.follow_up
            # It has had its cache for at least as long as the request has waited for some. Or it
            # can make no use of it, since no follow-up passes an urgent request.
            stuck = follow_up and now > max(follow_up.submitted_at, request.urgent_at) + 1
            has_had_it = stuck or session.reserved_since <= request.submitted_at
            outranks = giver.settings.priority > request.settings.priority
            if now > request.urgent_at and has_had_it and not outranks:
                return True
            size = Capacity(0, session.tokens)
            return self._may_gain(request, giver) and self._may_lose(giver, size)

        homes = dict.fromkeys(each.home for each in self._paused if gives_way(each))
        able = (each for each in homes if each.serves(request.ticket.engine))
        home = max(able, key=spare_tokens, default=None)
        for session in self._paused:
            if session.home is home and spare_tokens(session.home) < 0 and gives_way(session):
                self._count(session.flow, Capacity(0, session.tokens), -1)
                yield session

    def requests(self, waiting: list[Request], replicas: Collection[Replica]) -> Iterator[Claim]:
        """For each waiting request in order, until one can't be helped. Victims accumulate."""
        candidates = {r: found for r in replicas if (found := self._candidates(r))}
        taken = {r: [each for each in found if each.preempted] for r, found in candidates.items()}
        claimed = dict.fromkeys(candidates, ZERO)
        # Capacity that is freed for more prompts than can be prefilled at once would stand idle.
        prefill_tokens = sum(2 * MAX_STEP_SECONDS / r.batch.model.token_seconds for r in candidates)

        def plan(request: Request, replica: Replica) -> Iterator[Claim]:
            access = Access(ZERO, self._taker.light, claimed[replica])
            fits = partial(check_fit, request, replica, access, self._context)
            before = len(taken[replica])
            victims = fewest(candidates[replica], lambda gone: not fits(gone), before)
            givers = {self._flows.of(each) for each in (victims or ())[before:]}
            if victims is not None and all(self._may_gain(request, each) for each in givers):
                yield Claim(request, replica, victims[before:])

        def cost(claim: Claim) -> tuple[float, float]:
            highest = max((each.settings.priority for each in claim.victims), default=-math.inf)
            return highest, sum(each.engine_seconds for each in claim.victims)

        for request in waiting:
            able = (r for r in candidates if request.ticket.pinned in (None, r.address))
            claims = [c for r in able if r.serves(request.ticket.engine) for c in plan(request, r)]
            if not claims or prefill_tokens < 0:
                return
            _, replica, victims = claim = min(claims, key=cost)
            prefill_tokens -= request.prompt_tokens
            taken[replica] += victims
            claimed[replica] = claimed[replica].plus(need(request, replica))
            self._count(self._taker.key, request.size)
            yield claim

    def _candidates(self, replica: Replica) -> list[Request]:
        """Those of a lower priority, and of an equal one as far as their flow exceeds its share."""
        taker, accounts, found = self._taker, self._flows.order.accounts, []
        for request in in_victim_order(replica.running):
            giver = self._flows.of(request)
            # A flow that holds little but has had its share of the time, by prefill, takes nothing.
            behind = accounts[giver].virtual_time > accounts[taker].virtual_time
            owes = taker.light or behind or giver.settings.priority < taker.settings.priority
            if request.preempted or (owes and self._may_lose(giver, request.size)):
                self._count(giver.key, request.size, -1)
                found.append(request)
        return found

    def _may_lose(self, giver: Flow, size: Capacity) -> bool:
        if giver.settings.priority != self._taker.settings.priority:
            return giver.settings.priority < self._taker.settings.priority
        return giver is not self._taker and self._excess(giver, ZERO.plus(size, -1)) >= 0

    def _may_gain(self, request: Request, giver: Flow) -> bool:
        outranks = giver.settings.priority < request.settings.priority
        return outranks or self._excess(self._taker, request.size) <= 0

    def _excess(self, flow: Flow, change: Capacity) -> float:
        """The fraction of the capacity that a flow would hold beyond its share."""
        shares, held = self._flows.shares, flow.held.plus(self._extra[flow.key]).plus(change)
        return held.fraction_of(shares.capacity) - shares.of(flow)

    def _count(self, key: FlowKey, size: Capacity, times: int = 1) -> None:
        self._extra[key] = self._extra[key].plus(size, times)
