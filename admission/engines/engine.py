"""What the pipeline asks of either kind of engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from admission.bounds.findings import NOTHING, Findings
from admission.bounds.limits import Room
from admission.bounds.terms import Rules, Terms
from admission.capacity.fair_queue import FairQueue
from admission.model import Catalog, Model
from admission.policy.policy import Policy, Tenant
from admission.policy.schema import PolicyFile


class Engine(ABC):
    rules: ClassVar[Rules]

    def __init__(self, model: Model | None, queue: FairQueue) -> None:
        self.model = model
        self.queue = queue
        self.draining = False

    def terms(self, policy: Policy, tenant: Tenant) -> Terms:
        return Terms(tenant.limits, Catalog(self.model, policy.models), self.rules, self.rooms())

    def drain(self) -> None:
        """The service is stopping. What is running goes on."""
        self.draining = True
        self.queue.turn_away_waiting()

    @property
    def ready(self) -> bool:
        return not self.draining

    @staticmethod  # noqa: B027 (a kind that follows any policy has nothing to add)
    def vet(file: PolicyFile) -> None:
        """Raises SetupError for a policy that this kind of engine can't follow."""

    def rooms(self) -> Mapping[str, Room]:
        return {}

    def turns_away(self) -> Findings:
        """Why a request can't wait for room now, if it can't."""
        return NOTHING if self.ready else self.unavailable()

    @abstractmethod
    def unavailable(self) -> Findings: ...
