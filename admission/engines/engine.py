"""What the pipeline asks of either kind of engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from admission.bounds.findings import Findings
from admission.bounds.limits import Room
from admission.bounds.terms import Rules, Terms
from admission.capacity.fair_queue import FairQueue, Headcount
from admission.model import Catalog, Model
from admission.policy.policy import Policy, Tenant
from admission.policy.schema import PolicyFile


class Engine(ABC):
    rules: ClassVar[Rules]

    def __init__(self, model: Model | None) -> None:
        self.model = model
        self.headcount = Headcount()
        self.draining = False

    def terms(self, policy: Policy, tenant: Tenant) -> Terms:
        return Terms(
            tenant.name, tenant.limits, Catalog(self.model, policy.models), self.rules, self.rooms()
        )

    @property
    def ready(self) -> bool:
        return not self.draining

    def drain(self) -> None:
        """The service is stopping. What is running goes on."""
        self.draining = True

    def configure(self, policy: Policy) -> None:  # noqa: B027 (the sampler has flags instead)
        """Called with each policy that comes into force."""

    async def close(self) -> None:  # noqa: B027
        """Stop what `configure` has started."""

    @staticmethod
    @abstractmethod
    def vet(file: PolicyFile) -> None:
        """Raises SetupError for a policy that this kind of engine can't follow."""

    @staticmethod
    @abstractmethod
    def observing(tenant: Tenant) -> Tenant:
        """What `mode: observe` makes of a tenant."""

    @abstractmethod
    def rooms(self) -> Mapping[str, Room | None]:
        """The most that a request can ever get, by its model's name. "" is for any other."""

    @abstractmethod
    def queue(self, model: str) -> FairQueue:
        """Where a request for the model of this name waits."""

    @abstractmethod
    def turns_away(self, rpc: str, room: Room) -> Findings:
        """Why a call can't wait for so much room now, if it can't."""
