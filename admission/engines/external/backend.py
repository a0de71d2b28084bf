"""Somebody else's engines, to which a gateway sends the caller's own bytes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from prometheus_client import Metric

from admission.accounts.bill import Ending
from admission.accounts.caller import Want
from admission.accounts.lease import Lease
from admission.bounds.config import ValidationConfig
from admission.bounds.findings import NOTHING, Findings, refusing, violation
from admission.bounds.limits import Limits
from admission.bounds.table import Bound
from admission.engines.backend import Backend, as_limits
from admission.engines.external.directory import Directory, healthy
from admission.engines.external.gauges import pool_metrics
from admission.engines.external.grouping import EngineGroup, grouped, resolve
from admission.engines.external.pool import Pool, stated_room
from admission.engines.external.rules import ExternalRules
from admission.model import Catalog, Model
from admission.policy.policy import Policy, Tenant
from admission.policy.schema import PolicyFile
from admission.process.tasks import Tasks
from admission.scheduler.fair_queue import FairQueue
from admission.scheduler.room import Room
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
        alone: bool = False,
        cache_secret: str | None = None,
    ) -> None:
        """`alone` says that the gateway has no engine of its own to fall back on."""
        super().__init__(model)
        self._tasks, self._alone, self._cache_secret = tasks, alone, cache_secret or ""
        self._pools: list[Pool] = []
        self._pool_of: dict[str, Pool] = {}
        self._addresses: dict[str, list[str]] = {}
        self._rooms: dict[str, dict[Bound, float]] = {}
        # Each model that an engine lists, with that engine's key, and whether all of them list any.
        self._listed: dict[str, str] = {}
        self._all_listed = False
        self._directory = Directory()

    async def prepare(self, policy: Policy) -> None:
        self._addresses = await resolve(policy.engines)

    def configure(self, policy: Policy) -> None:
        groups = grouped(policy.engines, self._addresses)
        groups += [] if "" in policy.engines else [EngineGroup({})]
        unused, self._pools = self._pools.copy(), []
        for group in groups:
            # What runs at an address is known to the pool that had it, whatever its name was.
            alike = [each for each in unused if each.group.places & group.places]
            alike += [each for each in unused if {*_keys(each.group)} & {*_keys(group)}]
            pool = (
                alike[0]
                if alike
                else Pool(self.headcount, self._tasks, self._take_stock, self.guarded)
            )
            unused = [each for each in unused if each is not pool]
            pool.configure(group)
            self._pools.append(pool)
        for pool in unused:
            pool.close()
        self._pool_of = {key: pool for pool in self._pools for key in _keys(pool.group)}
        self._rooms, self.queues = stated_rooms(policy), [pool.queue for pool in self._pools]
        self._take_stock()

    async def checked(self) -> None:
        """Returns once each replica is known to be up or down."""
        for pool in self._pools:
            await pool.known.wait()

    @property
    def is_fleet(self) -> bool:
        """No one engine can list all its models."""
        return any(pool.chooses for key, pool in self._pool_of.items() if key)

    def models(self) -> list[Any]:
        """The engines' own entries, each id once. One that has never answered has its name."""
        entries = [each for pool in self._pools for each in pool.listing()]
        silent = self._pool_of.keys() - {"", *(key for key, _ in entries)}
        named = {key: {"id": key, "object": "model"} for key in sorted(silent)}
        return list(({entry["id"]: entry for _, entry in entries} | named).values())

    async def route(self, lease: Lease | None = None, response_id: str = "") -> Route:
        model = lease.measured.model if lease else ""
        own = self._pool(model)
        if lease and lease.ticket.address is not None:
            return Route(lease.ticket.address, own.key.headers)
        holder = await self._directory.holder(response_id, self._pools) if response_id else None
        members = [holder] if holder else healthy([own])
        # A path that names no model, such as /health, may go to any engine.
        members = members or (healthy(self._pools) if self._alone and not model else [])
        if not members:
            return Route("", own.key.headers)
        return Route(members[0].replica.address, members[0].key.headers)

    def engine_of(self, model: str) -> str:
        if self._alone and not model and not self._pool_of[""].chooses:
            return next((key for key, pool in self._pool_of.items() if pool.chooses), "")
        return model if model in self._pool_of else ""

    def queue(self, model: str) -> FairQueue:
        return self._pool(model).queue

    def config(self, policy: Policy, tenant: Tenant, owner: str = "") -> ValidationConfig:
        limits = tenant.limits
        if limits.known_models_only is None and self._all_listed:
            limits = limits._replace(known_models_only=True)
        return ValidationConfig(
            tenant.name,
            limits,
            Catalog(self.model, policy.models, self._listed),
            self.rules,
            self._rooms,
            tenant.observes,
            owner=owner,
            priority=tenant.priority,
            isolates_cache=tenant.isolate_cache,
            cache_secret=self._cache_secret,
        )

    def note_ending(self, lease: Lease, ending: Ending) -> None:
        for pool in (each for each in self._pools if each.queue is lease.queue):
            pool.note_ending(lease.ticket.address or "", ending)

    async def replica_for(self, lease: Lease) -> str | None:
        if not (response_id := lease.measured.delivery.continues):
            return None
        holder = await self._directory.holder(response_id, [self._pool(lease.measured.model)])
        return holder.replica.address if holder else None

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
        # A request that takes no room is the gateway's to send on, or to fail.
        if not room.sequences:
            return NOTHING
        # A call that only counts holds no cache, and need not name a model.
        if self._alone and not model and not self._pool_of[""].chooses and room.cache_tokens:
            message = "model is not served here. GET /v1/models lists those that are."
            return refusing(violation(pb.REASON_UNSUPPORTED, pb.BOUND_MODEL, "model", message))
        return self.gone() if self._pool(model).is_down(self.engine_of(model)) else NOTHING

    def gone(self) -> Findings:
        message = "No replica of the model's engine is up."
        return refusing(violation(pb.REASON_UNAVAILABLE, pb.BOUND_ENGINE, "", message), 1.0)

    def metrics(self) -> Iterator[Metric]:
        return pool_metrics(list(self._pools))

    def _pool(self, model: str) -> Pool:
        return self._pool_of[self.engine_of(model)]

    def _take_stock(self) -> None:
        self._listed = {entry["id"]: key for pool in self._pools for key, entry in pool.listing()}
        # A name that no model has goes to the policy's own engine, or else to the gateway's.
        fallback = self._pool_of.get("")
        if fallback and fallback.chooses:
            self._all_listed = any(member.listing for member in fallback.members.values())
        else:
            self._all_listed = self._alone


def _keys(group: EngineGroup) -> list[str]:
    return list(group.sections) or [""]


def stated_rooms(policy: Policy) -> dict[str, dict[Bound, float]]:
    """An engine that preempts needs no cache for all of max_tokens, so only sequences refuse."""
    return {
        name: as_limits(stated_room(section)._replace(cache_tokens=math.inf))
        for name, section in policy.engines.items()
    }
