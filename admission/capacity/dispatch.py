"""Choosing the next request to start, and its replica. README.md in this folder says why so."""

from collections.abc import Callable, Collection, Iterator, Sequence

from admission.capacity.engine_time import prefill_time
from admission.capacity.lease import Lease
from admission.capacity.replica import Replica
from admission.capacity.room import NO_ROOM, Lack, Room
from admission.capacity.shares import Shares
from admission.capacity.workload import Workload
from admission.turns import FairTurns


class Dispatch:
    """One look at a queue. It notes on each workload what that waits for."""

    def __init__(
        self,
        replicas: Sequence[Replica],
        turns: FairTurns[Lease],
        shares: Shares,
        claimants: Collection[Lease],
        now: float,
    ) -> None:
        self._replicas = [replica for replica in replicas if replica.up]
        self._turns, self._shares, self._claimants, self._now = turns, shares, claimants, now
        # The requests whose turn it is and that don't fit, with what each lacks.
        self.blocked: dict[Lease, Lack] = {}
        # Turns for which their replica has no more cache.
        self.outgrown: list[Lease] = []

    def next(self, in_turn: Sequence[Workload]) -> tuple[Lease, Replica] | None:
        for workload, lease in self._in_order(in_turn):
            light = self._shares.is_light(workload)
            if not all(self._may_pass(lease, light, each) for each in self.blocked):
                continue
            found = self._place(lease, self._headroom(workload, lease, light))
            if isinstance(found, Replica):
                for each in self.blocked:
                    each.passed_by += lease.size.cache_tokens
                return lease, found
            if workload.lack is Lack.TURN:
                workload.lack = found
            # A request that waits for one replica holds nobody up from the others.
            if not lease.continues:
                self.blocked[lease] = found
        return None

    def _in_order(self, in_turn: Sequence[Workload]) -> Iterator[tuple[Workload, Lease]]:
        for workload in in_turn:
            workload.lack = Lack.TURN
        for lease in self._claimants:
            yield from ((each, lease) for each in in_turn if lease in each.waiting)
        for workload in in_turn:
            heads = self._turns.waiting[workload.tenant.name].heads()
            for lease in sorted(heads, key=lambda each: (self._rank(each), each.joined_at)):
                if lease not in self._claimants:
                    yield workload, lease

    def _rank(self, lease: Lease) -> int:
        """The order within a tenant."""
        if lease.attempt > 1:
            return 0
        if lease.home and not self._has_had_its_time(lease, lease):
            return 1
        if self._now > lease.overdue_at:
            return 2
        return 3 if lease.continues else 4

    def _has_had_its_time(self, turn: Lease, waiting: Lease) -> bool:
        return bool(turn.conversation and turn.conversation.may_rotate(waiting, self._now))

    def _may_pass(self, lease: Lease, light: bool, blocked: Lease) -> bool:
        lack, overdue = self.blocked[blocked], self._now > blocked.overdue_at
        rank = lease.tenant.priority - blocked.tenant.priority
        if light and rank >= 0 and lease.tenant.name != blocked.tenant.name:
            # A request that needs most of the room would never get it beside a steady trickle.
            return not (overdue and blocked.size.part_of(self._shares.room) > 0.5)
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

    def _headroom(
        self, workload: Workload, lease: Lease, light: bool
    ) -> Callable[[Room], Room | None]:
        if light:
            return lambda _: None
        if lease in self._claimants:
            return lambda _: NO_ROOM
        return lambda room: self._shares.headroom(workload, room)

    def _waits_for_home(self, lease: Lease, home: Replica, lack: Lack) -> bool:
        """Elsewhere its history would be read again, so it waits for as long as that would take."""
        if lease.agreed_home:
            # Another guard would not find it elsewhere.
            return self._now < lease.overdue_at
        reading = prefill_time(lease.measured.cost.prompt_tokens, 0)
        if lack is Lack.PREFILL:
            # It would also take that much from everybody else there.
            return home.prefill.left(self._now) < 2 * reading
        return lack is Lack.SEQUENCES and self._now - lease.joined_at < reading / home.prefill.speed

    def _place(self, lease: Lease, headroom: Callable[[Room], Room | None]) -> Replica | Lack:
        now, lack = self._now, None
        if (only := lease.only_replica) and only.up:
            return only.lacks(lease, headroom(only.room), now) or only
        home = lease.agreed_home or (lease.conversation.home if lease.conversation else None)
        if home and home.up:
            if not (lack := home.lacks(lease, headroom(home.room), now)):
                return home
            if lease.home is home and lack is Lack.CACHE:
                self.outgrown.append(lease)
            if self._waits_for_home(lease, home, lack):
                return lack
        # A shared prefix plays no part in this choice, or all who have it would crowd one replica.
        for replica in sorted(self._replicas, key=lambda r: r.prefill.left(now) + r.sequences):
            if not (found := replica.lacks(lease, headroom(replica.room), now)):
                return replica
            lack = lack or found
        return lack or Lack.REPLICA
