"""Somebody else's engines, to which a gateway sends the caller's own bytes."""

import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from prometheus_client import Metric

from admission.backends.backend import Backend
from admission.backends.external.directory import Directory, healthy
from admission.backends.external.gauges import pool_metrics
from admission.backends.external.pool import Pool, stated_room
from admission.backends.external.rules import ExternalRules
from admission.bounds.config import ValidationConfig
from admission.bounds.findings import NOTHING, Findings, refusing, violation
from admission.bounds.limits import Limits
from admission.bounds.table import Bound
from admission.caller import Want
from admission.capacity.fair_queue import FairQueue
from admission.capacity.lease import Lease
from admission.capacity.replica import Replica
from admission.capacity.room import Room
from admission.model import Model
from admission.policy.policy import Policy, Tenant
from admission.policy.schema import PolicyFile
from admission.tasks import Tasks
from admission.v1 import verdict_pb2 as pb


class Route(NamedTuple):
    # Empty where the gateway chooses.
    address: str
    # What the engine is to be sent.
    headers: Mapping[str, str]


class External(Backend):
    """Each engine goes by the name of the model that it belongs to, and the policy's own by ""."""

    rules = ExternalRules()

    def __init__(
        self,
        model: Model | None,
        tasks: Tasks,
        aliases: tuple[str, ...] = (),
        alone: bool = False,
        cache_secret: str | None = None,
    ) -> None:
        """`alone` says that the gateway has no engine of its own to fall back on."""
        super().__init__(model, aliases)
        self._tasks, self._alone = tasks, alone
        self._cache_secret = cache_secret or secrets.token_hex(32)
        self._pools: dict[str, Pool] = {}
        self._rooms: dict[str, dict[Bound, float]] = {}
        self._directory = Directory()

    def configure(self, policy: Policy) -> None:
        pools = {
            name: self._pools.get(name) or Pool(name, self.headcount, self._tasks)
            for name in ("", *policy.engines)
        }
        for name, pool in pools.items():
            pool.configure(policy.engines.get(name))
        for pool in (pool for name, pool in self._pools.items() if name not in pools):
            pool.close()
        self._pools, self._rooms = pools, stated_rooms(policy)
        self.queues = {name: pool.queue for name, pool in pools.items()}

    async def checked(self) -> None:
        """Returns once each replica is known to be up or down."""
        for pool in self._pools.values():
            await pool.known.wait()

    @property
    def is_fleet(self) -> bool:
        """No one engine can list all its models."""
        return any(pool.chooses for name, pool in self._pools.items() if name)

    async def models(self) -> list[Any]:
        return await self._directory.models(self._pools.values())

    async def route(self, lease: Lease | None = None, response_id: str = "") -> Route:
        model, pools = lease.measured.model if lease else "", self._pools.values()
        own = self._pool(model)
        if lease and lease.replica:
            return Route(lease.replica.address, own.key.headers)
        holder = await self._directory.holder(response_id, pools) if response_id else None
        members = [holder] if holder else healthy([own])
        # A path that names no model, such as /health, may go to any engine.
        members = members or (healthy(pools) if self._alone and not model else [])
        if not members:
            return Route("", own.key.headers)
        return Route(members[0].replica.address, members[0].key.headers)

    def queue(self, model: str) -> FairQueue:
        return self._pool(model).queue

    def config(self, policy: Policy, tenant: Tenant) -> ValidationConfig:
        config = super().config(policy, tenant)
        return config._replace(cache_secret=self._cache_secret) if tenant.isolate_cache else config

    async def replica_for(self, lease: Lease) -> Replica | None:
        if not (response_id := lease.measured.delivery.continues):
            return None
        holder = await self._directory.holder(response_id, [self._pool(lease.measured.model)])
        return holder.replica if holder else None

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
        own = {
            b: n for b, n in tenant.user_limits.enforced.items() if b != pb.BOUND_RUNNING_REQUESTS
        }
        return replace(tenant, limits=limits, user_limits=Limits(own), observes=True)

    def rooms(self) -> Mapping[str, Mapping[Bound, float]]:
        return self._rooms

    def turns_away(self, wants: Want, model: str, room: Room) -> Findings:
        # While it drains it still serves its queue, since a gateway can't retry for a client.
        if wants is Want.OUTPUT:
            message = "This service is a guard, and generates nothing. Call Check or Acquire."
            return refusing(violation(pb.REASON_UNSUPPORTED, pb.BOUND_SAMPLER, "", message))
        pool = self._pool(model)
        # A request that takes no room is the gateway's to send on, or to fail.
        if not room.sequences:
            return NOTHING
        # A call that only counts holds no cache, and need not name a model.
        if self._alone and not model and not self._pools[""].chooses and room.cache_tokens:
            message = "model is not served here. GET /v1/models lists those that are."
            return refusing(violation(pb.REASON_UNSUPPORTED, pb.BOUND_MODEL, "model", message))
        return self.gone() if pool.down else NOTHING

    def gone(self) -> Findings:
        message = "No replica of the model's engine is up."
        return refusing(violation(pb.REASON_UNAVAILABLE, pb.BOUND_ENGINE, "", message), 1.0)

    def metrics(self) -> Iterator[Metric]:
        return pool_metrics(list(self._pools.values()))

    def _pool(self, model: str) -> Pool:
        pool = self._pools.get(model) or self._pools[""]
        if self._alone and not model and not pool.chooses:
            return next((each for each in self._pools.values() if each.chooses), pool)
        return pool


def stated_rooms(policy: Policy) -> dict[str, dict[Bound, float]]:
    """An engine that preempts needs no cache for all of max_tokens, so only sequences refuse."""
    return {
        name: stated_room(section)._replace(cache_tokens=math.inf).as_limits()
        for name, section in policy.engines.items()
    }
