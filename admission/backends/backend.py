"""What the pipeline asks of either kind of engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import ClassVar

from prometheus_client import Metric

from admission.bounds.config import EngineRules, ValidationConfig
from admission.bounds.findings import Findings
from admission.bounds.table import Bound
from admission.capacity.fair_queue import FairQueue, Headcount
from admission.capacity.room import Room
from admission.model import Catalog, Model
from admission.policy.policy import Policy, Tenant
from admission.policy.schema import PolicyFile


class Want(Enum):
    """What a caller asks for."""

    VERDICT = auto()
    # Room in an engine on which the caller will run the request itself.
    LEASE = auto()
    OUTPUT = auto()


class Backend(ABC):
    rules: ClassVar[EngineRules]

    def __init__(self, model: Model | None) -> None:
        self.model = model
        self.headcount = Headcount()
        self.draining = False

    def config(self, policy: Policy, tenant: Tenant, hides_usage: bool = False) -> ValidationConfig:
        models, rooms = Catalog(self.model, policy.models), self.rooms()
        return ValidationConfig(
            tenant.name, tenant.limits, models, self.rules, rooms, tenant.observes, hides_usage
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
    def rooms(self) -> Mapping[str, Mapping[Bound, float]]:
        """The most that a request can ever get, by its model's name. "" is for any other."""

    @abstractmethod
    def queue(self, model: str) -> FairQueue:
        """Where a request for the model of this name waits."""

    @abstractmethod
    def turns_away(self, wants: Want, room: Room) -> Findings:
        """Why a call can't wait for so much room now, if it can't."""

    @abstractmethod
    def metrics(self) -> Iterator[Metric]:
        """Called on the scrape's own thread."""
