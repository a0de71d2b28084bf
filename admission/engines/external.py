"""Somebody else's engines, to which a gateway sends the caller's own bytes."""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import replace

from admission.bounds.findings import NOTHING, Findings, refusing, violation
from admission.bounds.limits import Room
from admission.capacity.fair_queue import FairQueue
from admission.capacity.ledger import ENDLESS
from admission.engines.engine import Engine
from admission.engines.external_rules import ExternalRules
from admission.engines.follower import Follower
from admission.model import Model
from admission.policy.policy import Policy, Tenant
from admission.policy.schema import EngineSection, PolicyFile
from admission.v1 import verdict_pb2 as pb


class External(Engine):
    """Each engine goes by the name of the model that it belongs to, and the policy's own by ""."""

    rules = ExternalRules()

    def __init__(self, model: Model | None) -> None:
        super().__init__(model)
        self.queues = {"": FairQueue(self.headcount, ENDLESS)}
        self.followers: dict[str, Follower] = {}
        self._sections: Mapping[str, EngineSection] = {}
        self._rooms: dict[str, Room | None] = {}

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
                queue.resize(_room(section) or ENDLESS)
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

    def rooms(self) -> Mapping[str, Room | None]:
        return self._rooms

    def queue(self, model: str) -> FairQueue:
        return self.queues.get(model) or self.queues[""]

    def turns_away(self, rpc: str, room: Room) -> Findings:
        # While it drains it still serves its queue, since a gateway can't retry for a client.
        if rpc != "Generate":
            return NOTHING
        message = "This service is a guard, and generates nothing. Call Check or Acquire."
        return refusing(violation(pb.REASON_UNSUPPORTED, pb.BOUND_SAMPLER, "", message))


def stated_rooms(policy: Policy) -> dict[str, Room | None]:
    return {name: _room(section) for name, section in policy.engines.items()}


def _room(section: EngineSection | None) -> Room | None:
    return Room(section.max_sequences, math.inf) if section and section.max_sequences else None
