"""Choosing the next request to start, and its replica. README.md in this folder says why so."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice

from admission.capacity.engine_time import prefill_time
from admission.capacity.headcount import Headcount
from admission.capacity.lease import Lease
from admission.capacity.replica import Replica
from admission.capacity.room import NO_ROOM, Access, Lack
from admission.capacity.shares import Shares
from admission.capacity.workload import Workload
from admission.turns import FairTurns

# A tenant's new requests, which also wait in their users' lines for their order; those that are run
# again; and for each replica, those that continue an earlier request there.
NEW_LANE, RETRY_LANE, FIRST_TURN_LANE = range(3)
# So many users' first requests are looked at.
USERS_AHEAD = 3


class Dispatch:
    """One look at a queue. It notes on each workload what that waits for."""

    def __init__(
        self,
        replicas: Sequence[Replica],
        turns: FairTurns[Lease],
        shares: Shares,
        headcount: Headcount,
        claimants: Collection[Lease],
        now: float,
    ) -> None:
        self._replicas = [replica for replica in replicas if replica.up]
        self._turns, self._shares, self._claimants, self._now = turns, shares, claimants, now
        self._headcount = headcount
        # The requests whose turn it is and that don't fit, with what each lacks.
        self.blocked: dict[Lease, Lack] = {}
        # Turns for which their replica has no more cache.
        self.outgrown: list[Lease] = []

    def next(self, in_turn: Sequence[Workload]) -> tuple[Lease, Replica] | None:
        for workload, lease in self._in_order(in_turn):
            light = self._shares.is_light(workload)
            if not all(self._may_pass(lease, light, each) for each in self.blocked):
                continue
            found = self._place(lease, partial(self._access, workload, lease))
            if isinstance(found, Replica):
                for each in self.blocked:
                    each.passed_by += lease.size.cache_tokens
                return lease, found
            if workload.lack is Lack.TURN:
                workload.lack = found
            lease.lack = found
            # A request that waits for one replica holds nobody up from the others, and one that
            # waits for the tokenizer holds up nobody who needs little of it.
            if not lease.continues and found not in (Lack.TOKENIZER, Lack.REPLICA):
                self.blocked[lease] = found
        return None

    def _in_order(self, in_turn: Sequence[Workload]) -> Iterator[tuple[Workload, Lease]]:
        for workload in in_turn:
            workload.lack = Lack.TURN
        for lease in self._claimants:
            yield from ((each, lease) for each in in_turn if lease in each.waiting)
        for workload in in_turn:
            yield from ((workload, e) for e in self._heads(workload) if e not in self._claimants)

    def _heads(self, workload: Workload) -> list[Lease]:
        """The requests of one tenant that may go next, in their order."""
        able = partial(self._headcount.user_may_start, workload.tenant)
        lanes, users = self._turns.waiting[workload.tenant.name].lanes, workload.users
        heads = {
            lane: head
            for lane in lanes.keys() - {NEW_LANE}
            if (head := next((each for each in lanes[lane] if able(each.user)), None))
        }
        retry = [heads.pop(RETRY_LANE)] if RETRY_LANE in heads else []
        turn = sorted(heads.values(), key=lambda each: each.joined_at)
        new = [
            lease
            for user in islice(filter(able, users.in_order()), USERS_AHEAD)
            for lease in sorted(users.waiting[user].heads(), key=lambda each: each.joined_at)
        ]
        if not (retry or turn or new):
            workload.lack = Lack.RUNNING_REQUESTS
        light = [lease for lease in new if workload.is_light_user(lease.user)]
        new = [lease for lease in new if lease not in light]
        overdue = [lease for lease in new if self._now > lease.overdue_at]
        if turn and overdue and self._has_had_its_time(turn[0], overdue[0]):
            # A turn that has itself waited longer still goes first.
            behind = turn[0].joined_at > overdue[0].joined_at
            return light + retry + (new + turn if behind else turn + new)
        return light + retry + turn + new

    def _has_had_its_time(self, turn: Lease, waiting: Lease) -> bool:
        return bool(turn.conversation and turn.conversation.may_rotate(waiting, self._now))

    def _may_pass(self, lease: Lease, light: bool, blocked: Lease) -> bool:
        lack, overdue = self.blocked[blocked], self._now > blocked.overdue_at
        rank = lease.tenant.priority - blocked.tenant.priority
        if light and rank >= 0 and lease.tenant.name != blocked.tenant.name:
            # A request that needs most of the room would never get it beside a steady trickle.
            return not (overdue and blocked.size.part_of(self._shares.room) > 0.5)
        if blocked.bound_to and lease.first_choice not in (None, blocked.bound_to):
            return True
        if blocked in self._claimants:
            return False
        if lease.continues and lack is Lack.CACHE:
            return not (overdue and self._has_had_its_time(lease, blocked))
        ours, theirs = (self._turns.account(each.tenant.name) for each in (lease, blocked))
        lead = (ours.counter - theirs.counter) * ours.weight if rank == 0 else 0
        if max(blocked.passed_by, lead) < blocked.size.cache_tokens:
            return True
        # From here on room is saved up. It is lent to those who are sure to give it back in time.
        wide = lack is Lack.SEQUENCES and blocked.size.sequences > 1
        return any(
            (wide or each.exact) and lease.most_steps < each.steps_until_free(blocked)
            for each in self._replicas[:1]
        )

    def _access(self, workload: Workload, lease: Lease, replica: Replica) -> Access:
        access = self._shares.access(workload, lease.user, replica.room)
        return access._replace(headroom=NO_ROOM) if lease in self._claimants else access

    def _waits_for_home(self, lease: Lease, home: Replica, lack: Lack) -> bool:
        """Elsewhere its history would be read again, so it waits for as long as that would take."""
        if lease.agreed_home:
            # Another guard would not find it elsewhere.
            return self._now < lease.overdue_at
        reading = prefill_time(lease.measured.cost.prompt_tokens, 0)
        if lack is Lack.PREFILL:
            # Reading the history again would also delay the other replica's requests, so it waits
            # for up to twice that time.
            return home.prefill.left(self._now) < 2 * reading
        return lack is Lack.SEQUENCES and self._now - lease.joined_at < reading / home.prefill.speed

    def _place(self, lease: Lease, access: Callable[[Replica], Access]) -> Replica | Lack:
        now, lack = self._now, None
        if (only := lease.only_replica) and only.up:
            return only.lacks(lease, access(only), now) or only
        home = lease.agreed_home or (lease.conversation.home if lease.conversation else None)
        if home and home.up:
            if not (lack := home.lacks(lease, access(home), now)):
                return home
            if (lease.home is home or lease.from_elsewhere) and lack is Lack.CACHE:
                self.outgrown.append(lease)
            if self._waits_for_home(lease, home, lack):
                return lack
        # A shared prefix plays no part in this choice, or all who have it would crowd one replica.
        for replica in sorted(self._replicas, key=lambda r: r.left_to_read(now) + r.sequences):
            if not replica.takes(lease.engine):
                continue
            if not (found := replica.lacks(lease, access(replica), now)):
                return replica
            lack = lack or found
        return lack or Lack.REPLICA
