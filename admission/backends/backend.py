"""What the pipeline asks of either kind of engine."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from prometheus_client import Metric

from admission.bounds.config import EngineRules, ValidationConfig
from admission.bounds.findings import Findings
from admission.bounds.table import Bound
from admission.caller import Want
from admission.capacity.fair_queue import TICK_SECONDS, FairQueue
from admission.capacity.headcount import Headcount
from admission.capacity.lease import Lease
from admission.capacity.replica import Replica
from admission.capacity.room import Room
from admission.model import Catalog, Model
from admission.policy.policy import Policy, Tenant
from admission.policy.schema import PolicyFile


class Backend(ABC):
    rules: ClassVar[EngineRules]

    def __init__(self, model: Model | None) -> None:
        self.model = model
        self.headcount = Headcount()
        self.draining = False
        # It is replaced and never changed, since a scrape reads it on another thread.
        self.queues: Sequence[FairQueue] = ()

    def config(self, policy: Policy, tenant: Tenant, owner: str = "") -> ValidationConfig:
        """`owner` is the tenant as its caller names it."""
        models = Catalog(self.model, policy.models)
        return ValidationConfig(
            tenant.name, tenant.limits, models, self.rules, self.rooms(), tenant.observes
        )

    def engine_of(self, model: str) -> str:
        """The key of the policy's section for the engine that runs a model."""
        return ""

    def queue(self, model: str) -> FairQueue:
        """Where a request for the model of this name waits."""
        return self.queues[0]

    async def run(self) -> None:
        """Ends only by failing."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for queue in list(self.headcount.queues):
                queue.tick()

    @property
    def ready(self) -> bool:
        return not self.draining

    def drain(self) -> None:
        """The service is stopping. What is running goes on."""
        self.draining = True

    async def prepare(self, policy: Policy) -> None:  # noqa: B027 (the sampler has flags instead)
        """Called with each policy before it comes into force."""

    def configure(self, policy: Policy) -> None:  # noqa: B027
        """Called with each policy that comes into force."""

    @staticmethod
    @abstractmethod
    def vet(file: PolicyFile) -> None:
        """Raises SetupError for a policy that this kind of engine can't follow."""

    @staticmethod
    @abstractmethod
    def observing(tenant: Tenant) -> Tenant:
        """What `mode: observe` makes of a tenant."""

    @abstractmethod
    def rooms(self) -> Mapping[str, Mapping[Bound, float]]:
        """The most that a request can ever get, by its model's name. "" is for any other."""

    @abstractmethod
    def turns_away(self, wants: Want, model: str, room: Room) -> Findings:
        """Why a call can't wait for so much room now, if it can't."""

    async def replica_for(self, lease: Lease) -> Replica | None:
        """The one replica that can run a request, where not any can."""
        return None

    @abstractmethod
    def gone(self) -> Findings:
        """The refusal for a request that its queue has turned away."""

    @abstractmethod
    def metrics(self) -> Iterator[Metric]:
        """Called on the scrape's own thread."""
