"""One engine's queue: the life of a ticket from joining to its end."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

from admission.scheduler.conversations import Conversation, Conversations
from admission.scheduler.dispatch import Dispatch
from admission.scheduler.headcount import Headcount
from admission.scheduler.ledger import Ledger
from admission.scheduler.load import Load
from admission.scheduler.preemption import Claims, own_flex
from admission.scheduler.readings import Readings
from admission.scheduler.replica import Replica
from admission.scheduler.room import NO_ROOM, Lack, Room
from admission.scheduler.shares import Shares
from admission.scheduler.sizing import SIZING_SECONDS, Sizing
from admission.scheduler.steps import Step, StepModel
from admission.scheduler.targets import HOLD_SECONDS, Promises
from admission.scheduler.ticket import State, Terms, Ticket, Usage
from admission.scheduler.turns import FairTurns
from admission.scheduler.window import Demand
from admission.scheduler.workload import LOOKAHEAD, Workload

# How often `tick` should be called.
TICK_SECONDS = 0.05
# Running requests are charged and forecast this often, or less where they or their tenants are
# many. Nothing is taken back for a request that has waited less, since room may come by itself.
REVIEW_SECONDS = 0.2
# A request is urgent this long before it would be refused, but not in the first half of its wait.
URGENT_SECONDS = 15.0


class FairQueue:
    def __init__(self, headcount: Headcount, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock, self.model = clock, StepModel()
        self.replicas: Sequence[Replica] = ()
        self.room = NO_ROOM
        self.workloads: dict[str, Workload] = {}
        self._headcount, self._up = headcount, dict[str, Replica]()
        # The tenants that wait, and are not held by their own limits on running requests.
        self._turns: FairTurns[Workload] = FairTurns()
        self._shares, self._conversations = Shares(), Conversations()
        self._ledger, self.promises = Ledger(self._turns, self._shares), Promises()
        self.sizing = Sizing(self.model)
        self._running: dict[Ticket, Replica] = {}
        self._started_at_sum = 0.0
        # The last look that found nothing to start.
        self._look = Dispatch({}, self._shares, self.promises, (), 0)
        # Waiting requests for which room has been taken back.
        self._claimants: dict[Ticket, None] = {}
        # A wide request for which places stand empty, where, and that batch's `token_seconds`.
        self._saving: tuple[Ticket, Replica, float] | None = None
        self._review_at = self._reclaim_at = self._learn_at = self._size_at = -math.inf

    def refresh(self, replicas: Sequence[Replica] | None = None) -> None:
        """Call it when a replica has come or gone, or its room has changed."""
        self.replicas = self.replicas if replicas is None else replicas
        self._up = {each.address: each for each in self.replicas if each.up}
        rooms = (each.room for each in self._up.values())
        self.room = Room(*map(sum, zip(NO_ROOM, *rooms, strict=True)))
        unexplored = sum(each.unexplored for each in self._up.values())
        self._shares.room = self.room.plus(Room(unexplored, 0))
        self._dispatch()

    def see(self, readings: Readings, load: Load) -> None:
        now, ends = self.clock(), math.inf
        # The tenant that holds most would also take the places of a probe.
        waiting = [each for each in self._look.lacks if each.held.sequences]
        if main := max(waiting, key=lambda each: each.held.sequences, default=None):
            ends = main.recent_ends.per_second(now) * self.room.sequences / main.held.sequences
        spares = any(map(self._shares.has_rivals, self._look.lacks))
        readings.see(load, Demand(0, self.short_of(Lack.SEQUENCES), spares, False, ends), now)
        self.refresh()

    def follow(self, terms: Mapping[str, Terms]) -> None:
        """A new policy's limits on running requests hold for those that already wait, too."""
        for workload in self.workloads.values():
            if new := terms.get(workload.terms.tenant):
                workload.terms = new.for_flex() if workload.terms.flex else new
            self._take_turns(workload)
        self._dispatch()

    def join(self, ticket: Ticket, patience: float = math.inf) -> None:
        """The ticket keeps its place, and then its room, until it is released."""
        name, now = ticket.terms.line, self.clock()
        workload = self.workloads.get(name) or self.workloads.setdefault(
            name, Workload(ticket.terms)
        )
        workload.terms = ticket.terms
        ticket.state, ticket.joined_at = State.WAITING, now
        ticket.urgent_at = now + max(patience - URGENT_SECONDS, patience / 2)
        ticket.quantile = workload.lengths.next_quantile()
        _forecast(workload, ticket)
        exact = any(replica.exact for replica in self.replicas[:1])
        output = ticket.sequences * (ticket.most_steps if exact else ticket.likely_steps)
        ticket.size = Room(ticket.sequences, ticket.prompt_tokens + round(output))
        self.promises.join(workload, now)
        self.sizing.arrive(ticket.terms, ticket.attempt == 1, now)
        self._conversations.recognize(ticket, now)
        if ticket.opening and any(replica.shared for replica in self.replicas):
            self._conversations.agree_on_home(ticket, self.replicas)
        workload.waits_for(workload.lack if workload.waiting else Lack.TURN, now)
        workload.waiting[ticket] = None
        workload.line_up(ticket)
        workload.ask(ticket, 1)
        self._headcount.count(ticket, waiting=1)
        self._take_turns(workload)
        self._dispatch()
        if ticket.state is State.WAITING:
            ticket.lack = workload.lack

    def displace_for(self, ticket: Ticket) -> bool:
        """In a tenant's full queue, a teammate who has more waiting gives up a place."""
        if other := self._workload(ticket).newest_of_longest_line(ticket.user):
            other.displaced = True
            self.release(other)
            other.notify()
        return bool(other)

    def force(self, ticket: Ticket) -> None:
        """Start a waiting ticket although there is no room."""
        if able := [each for each in self.replicas if each.takes(ticket.engine)]:
            choice = ticket.first_choice
            self._start(ticket, min(able, key=lambda r: (r.address != choice, r.sequences)))

    def release(self, ticket: Ticket) -> None:
        if ticket.state not in (State.WAITING, State.RUNNING):
            return
        now, workload = self.clock(), self._workload(ticket)
        if not (replica := self._running.pop(ticket, None)):
            self._leave_line(ticket)
        self._conversations.end_turn(ticket, now)
        if replica:
            replica.release(ticket, now)
            ticket.seconds_run = now - ticket.started_at
            if not (replica.followed and self.model.fitted):
                # It is billed by this if nobody saw its output, so a guess must not stand.
                ticket.steps_run = min(self.steps_in(ticket.seconds_run), ticket.most_steps)
            self._ledger.close(workload, ticket, now)
            self.promises.release(workload, ticket, len(self._up) or 1)
            self.sizing.end(ticket, now)
            self._started_at_sum -= ticket.started_at
            workload.recent_ends.add(ticket.sequences, now)
            workload.held = workload.held.plus(ticket.size, -1)
            self._headcount.count(ticket, running=-1)
        ticket.state = State.RELEASED
        workload.ask(ticket, -1)
        self._shares.note(workload, now)
        # A tenant that was at its running_requests may wait for any engine.
        self._headcount.wake(ticket.terms.tenant)
        self._dispatch()

    def refund(self, ticket: Ticket) -> None:
        """The engine turned a released ticket's request down, or never got it."""
        if replica := self.replica_of(ticket):
            replica.tokenizing.answered(ticket)
            replica.cache.left_behind.discard(ticket.blocks)
        # It has held its place for that long all the same.
        refund = max(0, ticket.engine_seconds - ticket.seconds_run)
        self._ledger.charge(self._workload(ticket), ticket.user, -refund, 0, self.clock())
        ticket.engine_seconds = 0

    def settle(self, ticket: Ticket, usage: Usage) -> None:
        """Learn from a released ticket whose request the engine ran to its end."""
        if not (replica := self.replica_of(ticket)):
            return
        workload, batch = self._workload(ticket), replica.batch
        replica.tokenizing.answered(ticket)
        self.promises.learn(workload, ticket, usage, replica)
        if usage.cached_tokens is not None:
            missed = ticket.cached_tokens - min(usage.cached_tokens, ticket.prompt_tokens)
            seconds = batch.reading_seconds(abs(missed), ticket.cached_tokens - missed / 2)
            seconds = seconds if missed > 0 else -min(seconds, ticket.engine_seconds)
            ticket.engine_seconds += seconds
            self._ledger.charge(workload, ticket.user, seconds, 0, self.clock())
        if steps := (usage.output_tokens or 0) / ticket.sequences:
            workload.lengths.grow(ticket.steps_run, steps)
            workload.lengths.end(steps)
            if not replica.followed and self.clock() >= self._learn_at:
                self._learn_at = self.clock() + TICK_SECONDS
                # Without a page, a request's duration is all that there is to learn from.
                own = Step(ticket.sequences, ticket.sequences * (ticket.prompt_tokens + steps / 2))
                step = Step(*map(sum, zip(batch.decoding_step(), own, strict=True)))
                self.model.learn([(steps, step)], ticket.seconds_run)

    def tick(self) -> None:
        """Time alone frees room, as prompts are read and conversations lapse."""
        now = self.clock()
        if now >= self._review_at:
            self._review(now)
        if now >= self._reclaim_at:
            self._reclaim_at = now + REVIEW_SECONDS
            self._reclaim(now)
        if now >= self._size_at:
            self._size_at = now + SIZING_SECONDS
            self.sizing.review(self.workloads.values(), self._up.values(), now)
        self._dispatch()

    def turn_away_waiting(self, but_for: Container[str] = ()) -> None:
        """`but_for` names the engines whose requests stay."""
        waiting = [ticket for each in self.workloads.values() for ticket in each.waiting]
        # None may start in the place of another that leaves.
        up, self._up = self._up, {}
        for ticket in (each for each in waiting if each.engine not in but_for):
            self.release(ticket)
            ticket.notify()
        self._up = up

    def replica_of(self, ticket: Ticket) -> Replica | None:
        """The one that runs or ran it, unless that is gone."""
        known = (each for each in self.replicas if each.address == ticket.address)
        return self._running.get(ticket) or next(known, None)

    def running(self) -> list[Ticket]:
        return list(self._running)

    def has_line(self, line: str, user: str) -> bool:
        """Its request would wait, and could take no teammate's place."""
        workload = self.workloads.get(line)
        return bool(workload and workload.waiting and not workload.newest_of_longest_line(user))

    def short_of(self, lack: Lack) -> bool:
        return lack in self._look.lacks.values()

    def steps_in(self, seconds: float) -> float:
        """How many tokens a sequence gets in that time as things stand, or 0 if that is unknown."""
        steps = (each.batch.decoding_step() for each in self.replicas)
        slowest = max(map(self.model.seconds, steps), default=0)
        return seconds / slowest if self.model.fitted and slowest else 0

    def seconds_to_clear(self, line: str) -> float:
        """About how long a tenant's line should take to be served."""
        if not (running := len(self._running)) or not (workload := self.workloads.get(line)):
            return 0.0
        # On average, a running request is half done.
        hold = 2 * (self.clock() - self._started_at_sum / running)
        return hold / running * max(len(workload.waiting), 1) / self._shares.of(workload)

    def _workload(self, ticket: Ticket) -> Workload:
        return self.workloads[ticket.terms.line]

    def _take_turns(self, workload: Workload) -> None:
        terms = workload.terms
        self._shares.note(workload, self.clock())
        if workload.waiting:
            self._turns.join(terms.line, workload, 0, terms.weight, terms.priority, workload.light)

    def _wake(self, tenant: str) -> None:
        for line in (tenant, Terms(tenant, flex=True).line):
            if workload := self.workloads.get(line):
                self._take_turns(workload)
        self._dispatch()

    def _in_turn(self, now: float) -> Iterator[tuple[Workload, Ticket]]:
        """The requests that may go next, of the first few tenants."""
        for ticket in self._claimants:
            workload = self._workload(ticket)
            able = self._headcount.user_may_start(workload.terms, ticket.user)
            if able and self._headcount.may_start(workload.terms):
                yield workload, ticket
        looked_at = 0
        while looked_at < LOOKAHEAD and (name := self._turns.at(looked_at)) is not None:
            terms, heads = (workload := self.workloads[name]).terms, []
            if self._headcount.may_start(terms):
                heads = workload.heads(partial(self._headcount.user_may_start, terms), now)
            if not heads:
                # It comes back as one that was idle does, without credit for the time between.
                workload.waits_for(Lack.RUNNING_REQUESTS, now)
                self._turns.leave(name, workload)
                self._headcount.call_on_end(terms.tenant, self._wake)
            looked_at += bool(heads)
            yield from ((workload, each) for each in heads if each not in self._claimants)

    def _dispatch(self) -> None:
        now = self.clock()
        self._stop_saving(now)
        while True:
            look = self._look = Dispatch(
                self._up, self._shares, self.promises, self._claimants, now
            )
            if found := look.next(self._in_turn(now)):
                self._start(*found)
            elif look.outgrown:
                self._queue_as_new(look.outgrown[0])
            else:
                break
        for workload, lack in look.lacks.items():
            workload.waits_for(lack, now)
        for ticket in islice(look.blocked, 1):
            if ticket.lack is Lack.SEQUENCES and ticket.sequences > 1 and self._up:
                replica = max(self._up.values(), key=lambda r: r.room.sequences - r.sequences)
                replica.batch.advance(now)
                empty = replica.room.sequences - replica.sequences
                replica.batch.kept_empty = min(max(0, empty), ticket.sequences)
                self._saving = ticket, replica, replica.batch.token_seconds

    def _stop_saving(self, now: float) -> None:
        """Its tenant pays once it starts. An earlier charge would cost it the turn that it has."""
        if self._saving:
            (ticket, replica, before), self._saving = self._saving, None
            (batch := replica.batch).advance(now)
            ticket.engine_seconds += batch.kept_empty * (batch.token_seconds - before)
            batch.kept_empty = 0

    def _leave_line(self, ticket: Ticket) -> None:
        workload = self._workload(ticket)
        workload.waits_for(workload.lack, self.clock())
        del workload.waiting[ticket]
        workload.step_out(ticket)
        self._claimants.pop(ticket, None)
        self._headcount.count(ticket, waiting=-1)
        if not workload.waiting:
            self._turns.leave(ticket.terms.line, workload)

    def _start(self, ticket: Ticket, replica: Replica) -> None:
        workload, now = self._workload(ticket), self.clock()
        self._leave_line(ticket)
        ticket.state, ticket.started_at = State.RUNNING, now
        ticket.light = workload.light or workload.is_light_user(ticket.user)
        replica.start(ticket, now)
        self._running[ticket] = replica
        self._started_at_sum += now
        self._conversations.begin_turn(ticket, replica, now)
        self.promises.start(workload, ticket, replica, now)
        workload.held = workload.held.plus(ticket.size)
        self._headcount.count(ticket, running=1)
        self._ledger.update(workload, [ticket], replica.batch, now)
        ticket.notify()

    def _review(self, now: float) -> None:
        heads = list(self._in_turn(now))
        for workload, ticket in heads:
            _forecast(workload, ticket)
        if lengths := [ticket.likely_steps for workload, ticket in heads if not workload.light]:
            self._ledger.horizon = min(lengths)
        groups: defaultdict[tuple[Replica, Workload], list[Ticket]] = defaultdict(list)
        for ticket, replica in self._running.items():
            groups[replica, self._workload(ticket)].append(ticket)
        work = (len(self._running) + 20 * len(groups)) / 500
        self._review_at = now + REVIEW_SECONDS * min(max(1, work), 10)
        for (replica, workload), tickets in groups.items():
            replica.batch.advance(now)
            workload.lengths.refresh()
            for ticket in tickets:
                replica.batch.count(ticket)
                _forecast(workload, ticket)
            self._ledger.update(workload, tickets, replica.batch, now)
        for workload in {*(each for _, each in groups), *(each for each, _ in heads)}:
            self._shares.note(workload, now)
            self._turns.favour(workload.terms.line, workload.light)
        self._shares.review(now)
        self.promises.review(now)
        for replica in (each for each in self.replicas if each.limits_cache):
            replica.cache.forecast()
            replica.cache.left_behind.shrink_to(replica.room.cache_tokens - replica.cache.now)
        for turn in self._conversations.lapsed(now):
            self._evict(turn)

    def _reclaim(self, now: float) -> None:
        self._claimants.clear()
        for replica in self._up.values():
            for victim in self.promises.victims(replica, len(self._up), now):
                _take_back(victim)
        for victim in own_flex(self._running, self.workloads, self._headcount):
            _take_back(victim)
        look = self._look
        held = (t for w, e in look.lacks.items() if e is Lack.TARGET for t in islice(w.waiting, 1))
        for ticket in islice((each for each in held if now > each.joined_at + HOLD_SECONDS), 1):
            for victim in self.promises.make_way(ticket, self._up.values(), now):
                _take_back(victim)
        for workload in (w for w, e in look.lacks.items() if e in (Lack.SEQUENCES, Lack.CACHE)):
            able = partial(self._headcount.user_may_start, workload.terms)
            waiting = [
                each
                for each in islice(workload.waiting, int(min(self.room.sequences, 1024)))
                if now > each.joined_at + REVIEW_SECONDS and able(each.user)
            ]
            if not waiting:
                continue
            claims = Claims(
                workload, self.workloads, list(self._conversations.paused), self._shares
            )
            # Room that is made for a request behind the blocked one would not let the line move.
            heads = [ticket for ticket in look.blocked if ticket in waiting]
            first = next((ticket for ticket in heads + waiting if not ticket.expected), None)
            if first and look.lacks[workload] is Lack.CACHE:
                for turn in claims.histories(first, now):
                    self._evict(turn)
            for ticket, victims in claims.requests(waiting, list(self._up.values()), self._turns):
                self._claimants[ticket] = None
                for victim in victims:
                    _take_back(victim)
            if self._claimants:
                return

    def _evict(self, turn: Conversation) -> None:
        if turn.next_turn:
            self._queue_as_new(turn.next_turn)
        else:
            self._conversations.evict(turn)

    def _queue_as_new(self, ticket: Ticket) -> None:
        if earlier := self._conversations.before(ticket):
            self._conversations.evict(earlier)
        (workload := self._workload(ticket)).step_out(ticket)
        ticket.expected = False
        workload.line_up(ticket)


def _take_back(ticket: Ticket) -> None:
    ticket.preempted = True
    ticket.notify()


def _forecast(workload: Workload, ticket: Ticket) -> None:
    likely = workload.lengths.likely(ticket.steps_run, ticket.quantile)
    ticket.likely_steps = min(likely, ticket.most_steps)
