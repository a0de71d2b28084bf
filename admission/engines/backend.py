"""What the pipeline asks of either kind of engine."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import ClassVar

from cachetools import TTLCache
from prometheus_client import Metric

from admission.accounts.bill import Ending
from admission.accounts.caller import Want
from admission.accounts.lease import Lease
from admission.bounds.config import EngineRules, ValidationConfig
from admission.bounds.findings import Findings
from admission.bounds.table import Bound
from admission.model import Catalog, Model
from admission.policy.documents import Mistake
from admission.policy.policy import Policy, Tenant
from admission.policy.schema import PolicyFile
from admission.scheduler.capacity import Capacity
from admission.scheduler.fairness.tenants import Tenants
from admission.scheduler.fit.slo_tracker import OUT_OF_REACH, SLOTracker
from admission.scheduler.scheduler import TICK_SECONDS, Scheduler
from admission.v1 import verdict_pb2 as pb

log = logging.getLogger(__name__)

# A fault that comes with every tick is logged this often, and a target that is missed this often.
LOG_SECONDS, TARGET_LOG_SECONDS = 10.0, 300.0


def as_limits(room: Capacity) -> dict[Bound, float]:
    """No request may be larger than the room."""
    limits = {pb.BOUND_SEQUENCES: room.sequences, pb.BOUND_CACHE_TOKENS: room.cache_tokens}
    return {bound: limit for bound, limit in limits.items() if limit < math.inf}


def why_missed(slo: SLOTracker) -> str:
    if slo.too_slow > slo.late / 2:
        return "the engine is slower than its pace, even without the work of lower priority"
    if slo.too_long > slo.late / 2:
        return "its prompts take longer to prefill than its first_token_seconds"
    return (
        "it waits for its own requests, for tenants of its priority or above, or for work that is "
        "not preemptible"
    )


class Backend(ABC):
    rules: ClassVar[EngineRules]

    def __init__(self, model: Model | None) -> None:
        self.model = model
        self.tenants = Tenants()
        self.draining = False
        self.scheduler_faults, self._logged_at = 0, -math.inf
        self._told: MutableMapping[str, None] = TTLCache(math.inf, TARGET_LOG_SECONDS)
        # It is replaced and never changed, since a scrape reads it on another thread.
        self.schedulers: Sequence[Scheduler] = ()

    def config(self, policy: Policy, tenant: Tenant, owner: str = "") -> ValidationConfig:
        """`owner` is the tenant as its caller names it."""
        models = Catalog(self.model, policy.models)
        return ValidationConfig(
            tenant.name, tenant.limits, models, self.rules, self.rooms(), tenant.observes
        )

    def engine_of(self, model: str) -> str:
        """The key of the policy's section for the engine that runs a model."""
        return ""

    def engine_name(self, model: str) -> str:
        """As metrics have it."""
        return "sampler"

    def scheduler(self, model: str) -> Scheduler:
        """Where a request for the model of this name waits."""
        return self.schedulers[0]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for scheduler in self.schedulers:
                self.guarded(scheduler.tick)
                for slo in (each for each in scheduler.slos.active if each.late >= OUT_OF_REACH):
                    self._tell_of(slo)

    def _tell_of(self, slo: SLOTracker) -> None:
        if (tenant := slo.flow.key.tenant) not in self._told:
            self._told[tenant] = None
            says = "The target of tenant %r is missed for %.0f%% of its recent requests: %s."
            log.warning(says, tenant, 100 * slo.late, why_missed(slo))

    def guarded(self, work: Callable[[], None]) -> None:
        """A fault in the scheduler must not end the process, and every stream with it."""
        try:
            work()
        except Exception:
            self.scheduler_faults += 1
            if time.monotonic() - self._logged_at > LOG_SECONDS:
                self._logged_at = time.monotonic()
                log.exception("The scheduler met a fault, and goes on.")

    def note_ending(self, lease: Lease, ending: Ending) -> None:  # noqa: B027
        """Called for each request that a replica was given."""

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
    def vet(file: PolicyFile) -> Iterator[Mistake]:
        """What this kind of engine can't follow."""

    @staticmethod
    @abstractmethod
    def observing(tenant: Tenant) -> Tenant:
        """What `mode: observe` makes of a tenant."""

    @abstractmethod
    def rooms(self) -> Mapping[str, Mapping[Bound, float]]:
        """The most that a request can ever get, by its model's name. "" is for any other."""

    @abstractmethod
    def turns_away(self, wants: Want, model: str, room: Capacity) -> Findings:
        """Why a call can't wait for so much room now, if it can't."""

    async def replica_for(self, lease: Lease) -> str | None:
        """The address of the one replica that can run a request, where not any can."""
        return None

    @abstractmethod
    def gone(self) -> Findings:
        """The refusal for a request that its queue has turned away."""

    @abstractmethod
    def metrics(self) -> Iterator[Metric]:
        """Called on the scrape's own thread."""
