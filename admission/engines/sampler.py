"""Our own sampler, as an engine."""

from collections.abc import Mapping
from dataclasses import replace

from admission.bounds.findings import NOTHING, Findings, refusing, violation
from admission.bounds.limits import Room
from admission.bounds.table import DEFAULTS
from admission.capacity.fair_queue import FairQueue
from admission.engines.engine import Engine
from admission.engines.sampler_rules import SamplerRules
from admission.errors import SetupError
from admission.model import Model
from admission.policy.policy import Tenant
from admission.policy.schema import PolicyFile
from admission.v1 import verdict_pb2 as pb
from admission.worker.client import SamplerClient


class Sampler(Engine):
    rules = SamplerRules()

    def __init__(self, model: Model, silence_seconds: float = 30) -> None:
        if not model.tokenizer:
            raise SetupError(f"The sampler can't run {model.name} without its tokenizer.json.")
        super().__init__(model)
        self._queue = FairQueue(self.headcount)
        self.client = SamplerClient(model, self._queue, silence_seconds)

    @property
    def ready(self) -> bool:
        return self.client.up and not self.draining

    def drain(self) -> None:
        super().drain()
        self._queue.turn_away_waiting()

    @staticmethod
    def vet(file: PolicyFile) -> None:
        if file.mode == "observe":
            raise SetupError("mode: only a guard (--sampler none) may observe; use audit_limits")
        if file.models:
            raise SetupError("models: only a guard (--sampler none) has further models")
        if file.engine:
            raise SetupError("engine: only a guard (--sampler none) has one; use --max-sequences")

    @staticmethod
    def observing(tenant: Tenant) -> Tenant:
        """The defaults keep the sampler alive, so only what is stricter than them is observed."""
        own = tenant.limits
        enforced = {bound: max(limit, own.enforced[bound]) for bound, limit in DEFAULTS.items()}
        audited = {
            b: min(n, own.audited.get(b, n)) for b, n in {**own.audited, **own.enforced}.items()
        }
        limits = own._replace(enforced=enforced, audited=audited, refused_fields=())
        return replace(tenant, limits=limits)

    def rooms(self) -> Mapping[str, Room | None]:
        return {"": self.client.room}

    def queue(self, model: str) -> FairQueue:
        return self._queue

    def turns_away(self, rpc: str, room: Room) -> Findings:
        if rpc == "Acquire":
            message = "This service runs requests on its own sampler. Call Generate."
            return refusing(violation(pb.REASON_UNSUPPORTED, pb.BOUND_SAMPLER, "", message))
        # A request may have been judged for an earlier sampler, whose room was larger.
        if self.ready and self._queue.ledger.could_ever_fit(room):
            return NOTHING
        message = "This replica is shutting down." if self.draining else "The sampler is not ready."
        found = violation(pb.REASON_UNAVAILABLE, pb.BOUND_SAMPLER, "", message)
        return refusing(found, self.client.seconds_until_back())
