"""One engine's queue: the life of a lease from joining to its bill. It does no I/O.

README.md in this folder explains the scheduling.
"""

import math
import time
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from itertools import islice

from admission.capacity.bill import ENGINE_FAULTS, Bill, Ending
from admission.capacity.conversations import Conversation, Conversations
from admission.capacity.dispatch import FIRST_TURN_LANE, NEW_LANE, RETRY_LANE, Dispatch
from admission.capacity.engine_time import BYTES_PER_UNIT, decode_time, prefill_time
from admission.capacity.headcount import Headcount
from admission.capacity.lease import Lease, State
from admission.capacity.pace import SMOOTHING
from admission.capacity.preemption import Claims
from admission.capacity.replica import Replica
from admission.capacity.room import ENDLESS, NO_ROOM, Lack, Room
from admission.capacity.shares import Shares
from admission.capacity.workload import Workload
from admission.policy.policy import Policy
from admission.turns import FairTurns

# How often `tick` should be called.
TICK_SECONDS = 0.05
# Running requests are charged and forecast this often, or less where there are thousands.
REVIEW_SECONDS, REVIEWS_PER_SECOND = 0.2, 5000
# A request's first steps are charged in advance, or one tenant could take every place that is
# free before any of them had cost it anything.
ADVANCE_STEPS = 128
# Nothing is taken back for a request that has waited less, since room may come by itself.
GRACE_SECONDS = 0.25
# Stands for a position among the replicas, where a request is meant for none of them.
ANY_REPLICA = -1


class FairQueue:
    def __init__(
        self,
        headcount: Headcount,
        replicas: Sequence[Replica],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.replicas, self.clock = replicas, clock
        self.workloads: dict[str, Workload] = {}
        self._headcount = headcount
        headcount.queues.add(self)
        self._turns: FairTurns[Lease] = FairTurns()
        self._conversations = Conversations()
        self._active: dict[str, Workload] = {}
        # The requests whose turn it is, and what each lacks.
        self._blocked: Mapping[Lease, Lack] = {}
        # Waiting requests for which room has been taken back.
        self._claimants: dict[Lease, None] = {}
        # A wide request for which sequences stand empty, how many, and since when.
        self._saving: tuple[Lease, float, float] | None = None
        self._reviewed_at = clock()
        self._mean_hold: float | None = None
        self._shared = False
        self.refresh()

    def refresh(self) -> None:
        """Call it when a replica has come or gone, or its room has changed."""
        rooms = [replica.room for replica in self.replicas if replica.up]
        self.room = Room(*map(sum, zip(NO_ROOM, *rooms, strict=True)))
        self._update_shares()
        self._dispatch()

    def follow(self, policy: Policy) -> None:
        """A new policy's limits on running requests hold for those that already wait, too."""
        for name, workload in self.workloads.items():
            workload.tenant = policy.tenants.get(name, workload.tenant)
        self.refresh()

    def join(self, lease: Lease, patience: float = math.inf) -> None:
        """The lease keeps its place, and then its room, until it is released."""
        tenant, cost, now = lease.tenant, lease.measured.cost, self.clock()
        workload = self.workloads.get(tenant.name) or Workload(tenant)
        self.workloads[tenant.name], workload.tenant = workload, tenant
        lease.queue, lease.joined_at, lease.overdue_at = self, now, now + patience / 2
        lease.quantile = workload.outputs.next_quantile()
        exact = any(replica.exact for replica in self.replicas[:1])
        lease.likely_steps = lease.most_steps if exact else workload.outputs.likely(lease)
        output = round(cost.sequences * lease.likely_steps)
        lease.size = Room(cost.sequences, cost.prompt_tokens + output)
        self._conversations.recognize(lease, now)
        if self._shared:
            self._conversations.agree_on_home(lease, self.replicas)
        self._line_up(lease)
        workload.waiting[lease] = None
        workload.ask(lease, 1)
        self._headcount.count(lease, waiting=1)
        if tenant.name not in self._active:
            self._active[tenant.name] = workload
            self._update_shares()
        self._dispatch()
        if lease.state is State.WAITING:
            lease.lack = workload.lack

    def displace_for(self, lease: Lease) -> bool:
        """In a tenant's full queue, a teammate who has more waiting gives up a place."""
        if other := self.workloads[lease.tenant.name].newest_of_longest_line(lease.user):
            other.displaced = True
            self.release(other)
            other.notify()
        return bool(other)

    def force(self, lease: Lease) -> None:
        """Start a waiting lease although there is no room."""
        replicas = [each for each in self.replicas if each.takes(lease.engine)] or self.replicas
        if replicas:
            self._start(lease, lease.first_choice or min(replicas, key=lambda r: r.sequences))

    def release(self, lease: Lease) -> None:
        if lease.state not in (State.WAITING, State.RUNNING):
            return
        now, workload = self.clock(), self.workloads[lease.tenant.name]
        if replica := lease.replica:
            replica.count_steps(lease, now)
            replica.release(lease, now)
            lease.seconds_run = now - lease.started_at
            lease.steps_held = lease.seconds_run * replica.pace.tokens_per_second
            mean = lease.seconds_run if self._mean_hold is None else self._mean_hold
            self._mean_hold = mean + SMOOTHING * (lease.seconds_run - mean)
            workload.held = workload.held.plus(lease.size, -1)
            self._headcount.count(lease, running=-1)
        else:
            self._leave_line(lease)
        lease.state = State.RELEASED
        workload.ask(lease, -1)
        self._conversations.end_turn(lease, now)
        # A tenant that was at its running_requests may wait for any engine.
        queues = [queue for queue in self._headcount.queues if queue._turns.waiting]
        for queue in sorted(queues, key=lambda each: each._oldest_of(lease.tenant.name)):
            queue._dispatch()

    def settle(self, lease: Lease, bill: Bill) -> None:
        self._charge(lease, bill.engine_time)
        self._charge_share(lease, 0, -lease.advance)
        if not (replica := lease.replica):
            return
        replica.cache.see_hit(bill.cached_tokens, expected=lease.cached_tokens)
        if bill.served and (bill.output_tokens or bill.ending is Ending.FINISHED):
            room = replica.room.cache_tokens - replica.cache.now
            replica.recent.add(lease.measured.blocks, room)
        if bill.ending is Ending.FINISHED and bill.output_tokens:
            replica.recent.reported = bill.tells_cached
        if bill.ending in (Ending.FINISHED, Ending.REJECTED):
            replica.tokenizing.answered(lease)
        if bill.ending is Ending.ENGINE_FULL:
            replica.on_full()
        elif bill.ending in ENGINE_FAULTS:
            replica.on_fault(bill.ending)
        elif bill.ending is Ending.FINISHED and bill.output_tokens:
            steps = bill.output_tokens / lease.measured.cost.sequences
            self.workloads[lease.tenant.name].outputs.add(steps)
            replica.pace.observe_request(steps, lease.seconds_run)

    def tick(self) -> None:
        """Time alone frees room, as prompts are read and conversations lapse."""
        now = self.clock()
        running = sum(len(replica.running) for replica in self.replicas)
        if now - self._reviewed_at >= max(REVIEW_SECONDS, running / REVIEWS_PER_SECOND):
            self._review(now)
            self._reclaim(now)
        self._dispatch()

    def turn_away_waiting(self, but_for: Container[str] = ()) -> None:
        """`but_for` names the engines whose requests stay."""
        waiting = [lease for each in self._active.values() for lease in each.waiting]
        # None may start in the place of another that leaves.
        replicas, self.replicas = self.replicas, []
        for lease in (each for each in waiting if each.engine not in but_for):
            self.release(lease)
            lease.notify()
        self.replicas = replicas

    def has_line(self, tenant: str, user: str) -> bool:
        """Its request would wait, and could take no teammate's place."""
        return tenant in self._turns.waiting and not self._active[tenant].newest_of_longest_line(
            user
        )

    def short_of(self, lack: Lack) -> bool:
        return any(self._active[name].lack is lack for name in self._turns.waiting)

    @property
    def spares_room(self) -> bool:
        return any(map(self._shares.has_rivals, self._active.values()))

    @property
    def tokens_per_second(self) -> float:
        """For each sequence, on the slowest replica that has been timed."""
        return min(filter(None, (r.pace.tokens_per_second for r in self.replicas)), default=0)

    def seconds_to_clear(self, tenant: str) -> float:
        """How long the tenant's line should take to be served, at the present pace."""
        now = self.clock()
        if not (ages := [now - each.started_at for r in self.replicas for each in r.running]):
            return 0.0
        hold = max(self._mean_hold or 0.0, sum(ages) / len(ages))
        weights = {tenant: 1.0} | {name: each.weight for name, each in self._turns.waiting.items()}
        line = len(self.workloads[tenant].waiting) if tenant in self.workloads else 0
        return hold / len(ages) * (line + 1) * sum(weights.values()) / weights[tenant]

    def _oldest_of(self, tenant: str) -> float:
        waiting = self._active[tenant].waiting if tenant in self._turns.waiting else ()
        return next((lease.joined_at for lease in waiting), math.inf)

    def _update_shares(self) -> None:
        unexplored = Room(sum(replica.unexplored for replica in self.replicas if replica.up), 0)
        self._shares = Shares(self._active.values(), self.room.plus(unexplored), self._turns)

    def _line_up(self, lease: Lease) -> None:
        tenant, (sequences, tokens) = lease.tenant, map(int, lease.size)
        lane = RETRY_LANE if lease.caller.attempt > 1 else NEW_LANE
        position = ANY_REPLICA
        if (replica := lease.first_choice) in self.replicas:
            position = self.replicas.index(replica)
            if lease.continues:
                lane = FIRST_TURN_LANE + position
        self._turns.join(tenant.name, lease, lane, tenant.weight, tenant.priority)
        if lane == NEW_LANE:
            # Requests of a like size that may use the same replicas share a lane, so only the first
            # of each needs looking at.
            kind = position, sequences.bit_length(), tokens.bit_length() // 3
            self.workloads[tenant.name].users.join(lease.user, lease, kind)

    def _step_out(self, lease: Lease) -> None:
        self._turns.leave(lease.tenant.name, lease)
        self.workloads[lease.tenant.name].users.leave(lease.user, lease)

    def _leave_line(self, lease: Lease) -> None:
        workload = self.workloads[lease.tenant.name]
        del workload.waiting[lease]
        self._claimants.pop(lease, None)
        self._headcount.count(lease, waiting=-1)
        self._step_out(lease)
        # Sequences that stood empty for this request are charged only now. An earlier charge would
        # cost its tenant the turn that they were kept for.
        self._charge_share(lease, lease.empty_steps)

    def _in_turn(self) -> list[Workload]:
        able = []
        for workload in map(self._active.__getitem__, self._turns.in_order()):
            if self._headcount.may_start(workload.tenant):
                able.append(workload)
            else:
                workload.lack = Lack.RUNNING_REQUESTS
        return able

    def _dispatch(self) -> None:
        now = self.clock()
        if self._saving:
            (lease, empty, since), self._saving = self._saving, None
            lease.empty_steps += empty * (now - since) * self.tokens_per_second
        self._blocked = {}
        while self._turns.waiting:
            look = Dispatch(
                self.replicas, self._turns, self._shares, self._headcount, self._claimants, now
            )
            if found := look.next(self._in_turn()):
                self._start(*found)
            elif look.outgrown:
                self._queue_as_new(look.outgrown[0])
            else:
                self._blocked = look.blocked
                self._note_saving(look.blocked, now)
                return

    def _note_saving(self, blocked: Mapping[Lease, Lack], now: float) -> None:
        """Sequences that stand empty for a wide request are charged to its tenant."""
        for lease, lack in islice(blocked.items(), 1):
            if lack is Lack.SEQUENCES and lease.size.sequences > 1:
                empty = self.room.sequences - sum(each.sequences for each in self.replicas)
                self._saving = lease, min(max(0, empty), lease.size.sequences), now

    def _start(self, lease: Lease, replica: Replica) -> None:
        name, cost, now = lease.tenant.name, lease.measured.cost, self.clock()
        # Being held at running_requests buys no credit, as being idle buys none.
        for held in map(self._active.__getitem__, self._turns.waiting):
            if held.lack is Lack.RUNNING_REQUESTS and held.tenant.priority == lease.tenant.priority:
                self._turns.lift(held.tenant.name, self._turns.account(name).served)
        self._leave_line(lease)
        replica.start(lease, now)
        self._conversations.begin_turn(lease, replica, now)
        lease.state, lease.started_at, lease.counted_at = State.RUNNING, now, now
        self.workloads[name].held = self.workloads[name].held.plus(lease.size)
        self._headcount.count(lease, running=1)
        self._charge(lease, _time_so_far(lease))
        ahead = cost.sequences * min(lease.likely_steps, ADVANCE_STEPS)
        lease.advance = decode_time(cost.prompt_tokens, cost.sequences, ahead)
        self._charge_share(lease, 0, lease.advance)
        lease.notify()

    def _charge(self, lease: Lease, in_all: float) -> None:
        more, lease.charged = in_all - lease.charged, in_all
        covered = min(max(more, 0), lease.advance)
        lease.advance -= covered
        self._charge_share(lease, more, -covered)

    def _charge_share(self, lease: Lease, service: float, advance: float = 0) -> None:
        self._turns.charge(lease.tenant.name, service, advance)
        if workload := self.workloads.get(lease.tenant.name):
            workload.users.charge(lease.user, service, advance)
            workload.recent_time = max(0, workload.recent_time + service)

    def _review(self, now: float) -> None:
        seconds, self._reviewed_at = now - self._reviewed_at, now
        for name, workload in list(self._active.items()):
            workload.pass_time(seconds)
            if not workload.active:
                del self._active[name]
        for replica in (each for each in self.replicas if each.room != ENDLESS):
            for lease in replica.running:
                replica.count_steps(lease, now)
                self._charge(lease, _time_so_far(lease))
                if replica.limits_cache:
                    lease.likely_steps = self.workloads[lease.tenant.name].outputs.likely(lease)
            if replica.limits_cache:
                replica.cache.forecast()
        for turn in self._conversations.lapsed(now):
            self._evict(turn)
        self._shared = any(replica.shared for replica in self.replicas)
        self._update_shares()

    def _reclaim(self, now: float) -> None:
        self._claimants.clear()
        short = [each for each in self._in_turn() if each.lack in (Lack.SEQUENCES, Lack.CACHE)]
        for workload in short:
            able = partial(self._headcount.user_may_start, workload.tenant)
            waiting = [
                each
                for each in workload.waiting
                if now > each.joined_at + GRACE_SECONDS and able(each.user)
            ]
            if not waiting:
                continue
            claims = Claims(self._active, list(self._conversations.paused), self._shares)
            # Room that is made for a request behind the blocked one would not let the line move.
            heads = [lease for lease in self._blocked if lease in waiting]
            first = next((lease for lease in heads + waiting if not lease.home), None)
            if first and workload.lack is Lack.CACHE:
                for turn in claims.histories(first, self.replicas, now):
                    self._evict(turn)
            for lease, victims in claims.requests(waiting, self.replicas, self._turns):
                self._claimants[lease] = None
                for victim in victims:
                    victim.preempted = True
                    victim.notify()
            if self._claimants:
                return

    def _evict(self, turn: Conversation) -> None:
        if turn.next_turn:
            self._queue_as_new(turn.next_turn)
        else:
            self._conversations.evict(turn)

    def _queue_as_new(self, lease: Lease) -> None:
        if lease.conversation:
            self._conversations.evict(lease.conversation)
        lease.from_elsewhere = False
        self._step_out(lease)
        self._line_up(lease)


def _time_so_far(lease: Lease) -> float:
    prompt, sequences = lease.measured.cost.prompt_tokens, lease.measured.cost.sequences
    decoding = decode_time(prompt, sequences, sequences * lease.steps_run)
    tokenizing = lease.measured.cost.surplus_bytes / BYTES_PER_UNIT
    return tokenizing + prefill_time(prompt, lease.cached_tokens) + decoding
