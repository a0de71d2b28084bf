"""Choosing what to take back from other tenants, for one whose requests find no room."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from admission.capacity.conversations import Conversation
from admission.capacity.lease import Lease
from admission.capacity.replica import Replica
from admission.capacity.room import NO_ROOM, Access, Room
from admission.capacity.shares import Shares
from admission.capacity.workload import Workload
from admission.turns import FairTurns

# A request that has been taken back so often is left to run. Envoy would not retry it for ever.
MOST_ATTEMPTS = 10


class Claims:
    """Who may take room from whom, with the holdings as they will be after each claim so far."""

    def __init__(
        self, workloads: Mapping[str, Workload], paused: Sequence[Conversation], shares: Shares
    ) -> None:
        self._workloads, self._paused, self._shares = workloads, paused, shares
        self._held = {name: each.held for name, each in workloads.items()}
        for each in paused:
            self._add(each.tenant, Room(0, each.tokens))

    def histories(
        self, lease: Lease, replicas: Sequence[Replica], now: float
    ) -> Iterator[Conversation]:
        """Conversations whose cache must go for a request. The caller evicts each as it comes."""
        workload = self._workloads[lease.tenant.name]

        def surplus(replica: Replica) -> float:
            free = replica.free(lease, self._shares.access(workload, lease.user, replica.room))
            return free.cache_tokens - replica.need(lease).cache_tokens

        def gives_way(turn: Conversation) -> bool:
            owner = self._workloads.get(turn.tenant, workload).tenant
            rotates = now > lease.overdue_at and owner.priority <= lease.tenant.priority
            if rotates and turn.may_rotate(lease, now):
                return True
            return self._may_take(lease, turn.tenant, Room(0, turn.tokens))

        homes = {turn.home for turn in self._paused if gives_way(turn)}
        replica = max((each for each in replicas if each in homes), key=surplus, default=None)
        for turn in sorted(self._paused, key=lambda each: each.kept_since):
            if replica and turn.home is replica and surplus(replica) < 0 and gives_way(turn):
                self._add(turn.tenant, Room(0, turn.tokens), -1)
                yield turn

    def requests(
        self, waiting: Sequence[Lease], replicas: Sequence[Replica], turns: FairTurns[Lease]
    ) -> Iterator[tuple[Lease, list[Lease]]]:
        """Each of one tenant's requests that can be given room, with those that must end for it."""
        taker = self._workloads[waiting[0].tenant.name]
        light, ours = self._shares.is_light(taker), turns.account(taker.tenant.name)
        # A tenant that holds little but has had its share of the time, by reading, takes nothing.
        owed = ours.counter + waiting[0].size.cache_tokens / ours.weight
        givers = {
            name
            for name, each in self._workloads.items()
            if each.tenant.preemptible and each is not taker
            if light or each.tenant.priority < ours.priority or turns.account(name).counter > owed
        }
        if not givers:
            return
        up = [replica for replica in replicas if replica.up]
        free = {each: each.free(waiting[0], Access(light=light)) for each in up}
        # Room that is taken back for more prompts than can be read at once would only stand empty.
        readable = sum(
            2 * each.prefill.budget if each.prefill.followed else math.inf for each in up
        )
        candidates: defaultdict[Replica, list[Lease]] = defaultdict(list)
        for replica in free:
            for each in sorted(replica.running, key=lambda each: each.charged):
                if each.preempted:
                    # Its room is on its way back.
                    free[replica] = free[replica].plus(each.size)
                elif each.tenant.name in givers and each.caller.attempt < MOST_ATTEMPTS:
                    candidates[replica].append(each)
        for lease in waiting:
            plans = [
                (replica, plan)
                for replica in free
                if lease.bound_to in (None, replica)
                and replica.takes(lease.engine)
                and (plan := self._plan(lease, replica, free[replica], candidates[replica]))
                is not None
            ]
            if not plans or readable < 0:
                return
            readable -= lease.measured.cost.prompt_tokens
            replica, plan = min(plans, key=lambda each: sum(v.charged for v in each[1]))
            for victim in plan:
                candidates[replica].remove(victim)
                free[replica] = free[replica].plus(victim.size)
                self._add(victim.tenant.name, victim.size, -1)
            free[replica] = free[replica].plus(replica.need(lease), -1)
            self._add(lease.tenant.name, lease.size)
            yield lease, plan

    def _plan(
        self, lease: Lease, replica: Replica, free: Room, candidates: list[Lease]
    ) -> list[Lease] | None:
        """The requests with the least work to lose that make enough room. None if none do."""
        plan, need = list[Lease](), replica.need(lease)
        taken: defaultdict[str, Room] = defaultdict(lambda: NO_ROOM)
        for each in candidates:
            if free.holds(need):
                break
            owner = each.tenant.name
            if self._may_take(lease, owner, taken[owner].plus(each.size)):
                plan.append(each)
                free, taken[owner] = free.plus(each.size), taken[owner].plus(each.size)
        return plan if free.holds(need) else None

    def _may_take(self, lease: Lease, owner: str, room: Room) -> bool:
        """From a lower priority, or within one until either tenant is at its share."""
        taker, giver = self._workloads[lease.tenant.name], self._workloads.get(owner)
        if not giver or giver.tenant.priority != taker.tenant.priority:
            return not giver or giver.tenant.priority < taker.tenant.priority
        whole, share = self._shares.room, self._shares.of
        gains = self._held[lease.tenant.name].plus(lease.size)
        keeps = self._held[owner].plus(room, -1)
        return gains.part_of(whole) <= share(taker) and keeps.part_of(whole) >= share(giver)

    def _add(self, tenant: str, room: Room, times: int = 1) -> None:
        self._held[tenant] = self._held.get(tenant, NO_ROOM).plus(room, times)
