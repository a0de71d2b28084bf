"""Somebody else's engines, to which a gateway sends the caller's own bytes."""

import asyncio
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from prometheus_client import Metric

from admission.backends.backend import Backend, Want
from admission.backends.external.follower import Follower
from admission.backends.external.rules import ExternalRules
from admission.bounds.findings import NOTHING, Findings, refusing, violation
from admission.bounds.table import Bound
from admission.capacity.fair_queue import FairQueue
from admission.capacity.room import ENDLESS, Room
from admission.gauges import gauge_by
from admission.model import Model
from admission.policy.policy import Policy, Tenant
from admission.policy.schema import EngineSection, PolicyFile
from admission.v1 import verdict_pb2 as pb


class External(Backend):
    """Each engine goes by the name of the model that it belongs to, and the policy's own by ""."""

    rules = ExternalRules()

    def __init__(self, model: Model | None) -> None:
        super().__init__(model)
        self.queues = {"": FairQueue(self.headcount, ENDLESS)}
        self.followers: dict[str, Follower] = {}
        self._sections: Mapping[str, EngineSection] = {}
        self._rooms: dict[str, dict[Bound, float]] = {}

    def configure(self, policy: Policy) -> None:
        """A queue outlives a change of its section, and with it every lease that it has given."""
        old, new = self._sections, policy.engines
        # Replaced and not changed in place, since a scrape reads them on another thread.
        queues, followers = dict(self.queues), dict(self.followers)
        for name in (name for name in {*old, *new} if old.get(name) != new.get(name)):
            if name in followers:
                followers.pop(name).task.cancel()
            section = new.get(name)
            queue = queues.setdefault(name, FairQueue(self.headcount))
            if section and section.metrics_url:
                followers[name] = Follower(queue, str(section.metrics_url), section.max_sequences)
            else:
                queue.resize(_room(section))
            if name and not section:
                del queues[name]
        self.queues, self.followers, self._sections = queues, followers, new
        self._rooms = stated_rooms(policy)

    async def close(self) -> None:
        tasks = [follower.task for follower in self.followers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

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

    def queue(self, model: str) -> FairQueue:
        return self.queues.get(model) or self.queues[""]

    def turns_away(self, wants: Want, room: Room) -> Findings:
        # While it drains it still serves its queue, since a gateway can't retry for a client.
        if wants is Want.LEASE:
            return NOTHING
        message = "This service is a guard, and generates nothing. Call Check or Acquire."
        return refusing(violation(pb.REASON_UNSUPPORTED, pb.BOUND_SAMPLER, "", message))

    def metrics(self) -> Iterator[Metric]:
        ledgers = {("sequences", name or "default"): q.ledger for name, q in self.queues.items()}
        total = {key: n for key, each in ledgers.items() if (n := each.total.sequences) < math.inf}
        used = {key: each.used.sequences for key, each in ledgers.items()}
        yield gauge_by("resource engine", "room", "The engine's room.", total)
        yield gauge_by("resource engine", "room_used", "Room handed out.", used)
        pages = {name or "default": each.up for name, each in self.followers.items()}
        yield gauge_by("engine", "engine_metrics_up", "0 while an engine's page is lost.", pages)


def stated_rooms(policy: Policy) -> dict[str, dict[Bound, float]]:
    return {name: _room(section).as_limits() for name, section in policy.engines.items()}


def _room(section: EngineSection | None) -> Room:
    return Room(section.max_sequences, math.inf) if section and section.max_sequences else ENDLESS
