"""Somebody else's engines, to which a gateway sends the caller's own bytes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from prometheus_client import Metric

from admission.backends.backend import Backend, Want
from admission.backends.external.pool import Pool, stated_room
from admission.backends.external.rules import ExternalRules
from admission.bounds.findings import NOTHING, Findings, refusing, violation
from admission.bounds.table import Bound
from admission.capacity.room import Room
from admission.gauges import gauge_by
from admission.model import Model
from admission.policy.policy import Policy, Tenant
from admission.policy.schema import PolicyFile
from admission.tasks import Tasks
from admission.v1 import verdict_pb2 as pb

K = TypeVar("K")


class External(Backend):
    """Each engine goes by the name of the model that it belongs to, and the policy's own by ""."""

    rules = ExternalRules()

    def __init__(self, model: Model | None, tasks: Tasks) -> None:
        super().__init__(model)
        self._tasks = tasks
        self._pools: dict[str, Pool] = {}
        self._rooms: dict[str, dict[Bound, float]] = {}

    def configure(self, policy: Policy) -> None:
        pools = {
            name: self._pools.get(name) or Pool(self.headcount, self._tasks)
            for name in ("", *policy.engines)
        }
        for name, pool in pools.items():
            pool.configure(policy.engines.get(name))
        for pool in (pool for name, pool in self._pools.items() if name not in pools):
            pool.stop()
            pool.queue.turn_away_waiting()
        self._pools, self._rooms = pools, stated_rooms(policy)
        self.queues = {name: pool.queue for name, pool in pools.items()}

    @staticmethod
    def vet(file: PolicyFile) -> None:
        """A guard can follow any policy."""

    @staticmethod
    def observing(tenant: Tenant) -> Tenant:
        enforced, audited = dict(tenant.limits.enforced), dict(tenant.limits.audited)
        # This limit holds requests back without refusing them, so waving through can't lift it.
        if most := enforced.pop(pb.BOUND_RUNNING_REQUESTS, None):
            audited.setdefault(pb.BOUND_RUNNING_REQUESTS, most)
        limits = tenant.limits._replace(enforced=enforced, audited=audited)
        return replace(tenant, limits=limits, observes=True)

    def rooms(self) -> Mapping[str, Mapping[Bound, float]]:
        return self._rooms

    def turns_away(self, wants: Want, room: Room) -> Findings:
        # While it drains it still serves its queue, since a gateway can't retry for a client.
        if wants is Want.LEASE:
            return NOTHING
        message = "This service is a guard, and generates nothing. Call Check or Acquire."
        return refusing(violation(pb.REASON_UNSUPPORTED, pb.BOUND_SAMPLER, "", message))

    def gone(self) -> Findings:
        message = "The model's engine was removed while the request waited for it."
        return refusing(violation(pb.REASON_UNAVAILABLE, pb.BOUND_MODEL, "model", message), 1.0)

    def metrics(self) -> Iterator[Metric]:
        pools = {name or "default": pool for name, pool in self._pools.items()}
        total, used, room, taken = {}, {}, {}, {}
        for name, pool in pools.items():
            total["sequences", name] = pool.queue.room.sequences
            used["sequences", name] = sum(each.sequences for each in pool.queue.replicas)
            for replica in pool.queue.replicas:
                for resource, (size, part) in replica.gauges(pool.queue.clock()).items():
                    key = name, replica.address, resource
                    room[key], taken[key] = size, part
        yield gauge_by("resource engine", "room", "The engine's room.", _finite(total))
        yield gauge_by("resource engine", "room_used", "Room handed out.", used)
        labels = "engine replica resource"
        yield gauge_by(labels, "replica_room", "A replica's room.", _finite(room))
        yield gauge_by(labels, "replica_room_used", "How much of it is handed out.", taken)
        pages = {name: pool.follower.up for name, pool in pools.items() if pool.follower}
        yield gauge_by("engine", "engine_metrics_up", "0 while an engine's page is lost.", pages)


def stated_rooms(policy: Policy) -> dict[str, dict[Bound, float]]:
    """An engine that preempts needs no cache for all of max_tokens, so only sequences refuse."""
    return {
        name: stated_room(section)._replace(cache_tokens=math.inf).as_limits()
        for name, section in policy.engines.items()
    }


def _finite(values: Mapping[K, float]) -> dict[K, float]:
    return {key: value for key, value in values.items() if value < math.inf}
