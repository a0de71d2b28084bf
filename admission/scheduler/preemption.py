"""Choosing what to take back from other tenants, for one whose requests find no room."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from admission.scheduler.conversations import Conversation
from admission.scheduler.headcount import Headcount
from admission.scheduler.replica import STEP_SECONDS, Replica
from admission.scheduler.room import NO_ROOM, Access, Room
from admission.scheduler.shares import Shares
from admission.scheduler.ticket import Ticket
from admission.scheduler.turns import FairTurns
from admission.scheduler.workload import Workload


def own_flex(
    running: Iterable[Ticket], workloads: Mapping[str, Workload], headcount: Headcount
) -> Iterator[Ticket]:
    """Flex requests that keep their own tenant's others waiting for its running_requests."""
    flex: defaultdict[str, list[Ticket]] = defaultdict(list)
    for ticket in (each for each in running if each.terms.flex):
        flex[ticket.terms.tenant].append(ticket)
    for tenant, tickets in flex.items():
        terms = workloads[tickets[0].terms.line].terms
        # Those that have been told to end come first, so that no place is taken twice.
        tickets.sort(key=lambda each: (not each.preempted, each.engine_seconds))
        for waiting in list(islice(headcount.ordinary.get(tenant, ()), len(tickets))):
            anyones = headcount.user_may_start(terms, waiting.user)
            if anyones and headcount.may_start(terms):
                continue
            able = (each for each in tickets if each.preempted or each.may_be_taken_back)
            if victim := next((t for t in able if anyones or t.user == waiting.user), None):
                tickets.remove(victim)
                yield from [victim] if not victim.preempted else ()


class Claims:
    """Who may take room from whom, with the holdings as they will be after each claim so far."""

    def __init__(
        self,
        taker: Workload,
        workloads: Mapping[str, Workload],
        paused: Sequence[Conversation],
        shares: Shares,
    ) -> None:
        self._taker, self._workloads, self._paused, self._shares = taker, workloads, paused, shares
        # What each tenant has beyond its running requests.
        self._more: defaultdict[str, Room] = defaultdict(lambda: NO_ROOM)
        for each in paused:
            self._add(each.tenant, Room(0, each.tokens))

    def histories(self, ticket: Ticket, now: float) -> Iterator[Conversation]:
        """Conversations whose cache must go for a request. The caller evicts each as it comes."""

        def surplus(replica: Replica) -> float:
            free = replica.free(ticket, self._shares.access(self._taker, ticket.user, replica.room))
            return free.cache_tokens - replica.need(ticket).cache_tokens

        def gives_way(turn: Conversation) -> bool:
            outranks = self._workloads[turn.tenant].terms.priority > ticket.terms.priority
            # It has had its cache for at least as long as the request has waited for some. Or it
            # can make no use of it, since no turn passes an urgent request.
            stuck = turn.next_turn and now > max(turn.next_turn.joined_at, ticket.urgent_at) + 1
            has_had_it = turn.kept_since <= ticket.joined_at or stuck
            if now > ticket.urgent_at and has_had_it and not outranks:
                return True
            return self._may_take(ticket, turn.tenant, Room(0, turn.tokens))

        homes = dict.fromkeys(turn.home for turn in self._paused if gives_way(turn))
        replica = max(
            (each for each in homes if each.takes(ticket.engine)), key=surplus, default=None
        )
        for turn in sorted(self._paused, key=lambda each: each.kept_since):
            if replica and turn.home is replica and surplus(replica) < 0 and gives_way(turn):
                self._add(turn.tenant, Room(0, turn.tokens), -1)
                yield turn

    def requests(
        self, waiting: Sequence[Ticket], replicas: Sequence[Replica], turns: FairTurns[Workload]
    ) -> Iterator[tuple[Ticket, list[Ticket]]]:
        """Each of the taker's requests that can be given room, with those that must end for it."""
        ours, light = self._taker.terms, self._taker.light
        had = turns.account(ours.line).counter

        def gives(ticket: Ticket) -> bool:
            # A tenant that holds little but has had its share of the time, by reading, takes
            # nothing.
            theirs = ticket.terms
            owes = (
                light or theirs.priority < ours.priority or turns.account(theirs.line).counter > had
            )
            return owes and theirs.line != ours.line and ticket.may_be_taken_back

        free = {each: each.free(waiting[0], Access(light=light)) for each in replicas}
        candidates: defaultdict[Replica, list[Ticket]] = defaultdict(list)
        for replica in replicas:
            preemptible = (each for each in replica.running if each.terms.preemptible)
            for each in sorted(preemptible, key=lambda each: each.engine_seconds):
                if each.preempted:
                    # Its room is on its way back.
                    free[replica] = free[replica].plus(each.size)
                    candidates.setdefault(replica, [])
                elif gives(each):
                    candidates[replica].append(each)
        # Room that is taken back for more prompts than can be read at once would only stand empty.
        readable = sum(
            2 * STEP_SECONDS / each.batch.model.token_seconds
            if each.batch.follows_prompts
            else math.inf
            for each in replicas
        )
        for ticket in waiting if candidates else ():
            plans = [
                (replica, plan)
                for replica in replicas
                if ticket.pinned in (None, replica.address)
                and replica.takes(ticket.engine)
                and (plan := self._plan(ticket, replica, free[replica], candidates[replica]))
                is not None
            ]
            if not plans or readable < 0:
                return
            readable -= ticket.prompt_tokens
            replica, plan = min(plans, key=lambda each: sum(v.engine_seconds for v in each[1]))
            for victim in plan:
                candidates[replica].remove(victim)
                free[replica] = free[replica].plus(victim.size)
                self._add(victim.terms.line, victim.size, -1)
            free[replica] = free[replica].plus(replica.need(ticket), -1)
            self._add(ours.line, ticket.size)
            yield ticket, plan

    def _plan(
        self, ticket: Ticket, replica: Replica, free: Room, candidates: list[Ticket]
    ) -> list[Ticket] | None:
        """The requests with the least work to lose that make enough room. None if none do."""
        plan, need = list[Ticket](), replica.need(ticket)
        taken: defaultdict[str, Room] = defaultdict(lambda: NO_ROOM)
        for each in candidates:
            if free.holds(need):
                break
            owner = each.terms.line
            if self._may_take(ticket, owner, taken[owner].plus(each.size)):
                plan.append(each)
                free, taken[owner] = free.plus(each.size), taken[owner].plus(each.size)
        return plan if free.holds(need) else None

    def _may_take(self, ticket: Ticket, owner: str, room: Room) -> bool:
        """From a lower priority, or within one until either tenant is at its share."""
        taker, giver = self._taker, self._workloads[owner]
        if giver.terms.priority != taker.terms.priority:
            return giver.terms.priority < taker.terms.priority
        whole, share = self._shares.room, self._shares.of
        gains = taker.held.plus(self._more[taker.terms.line]).plus(ticket.size)
        keeps = giver.held.plus(self._more[owner]).plus(room, -1)
        apart = giver is not taker
        return (
            apart and gains.part_of(whole) <= share(taker) and keeps.part_of(whole) >= share(giver)
        )

    def _add(self, tenant: str, room: Room, times: int = 1) -> None:
        self._more[tenant] = self._more[tenant].plus(room, times)
