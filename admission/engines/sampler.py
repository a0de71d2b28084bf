"""Our own sampler, as an engine."""

from collections.abc import Mapping

from admission.bounds.findings import Findings, refusing, violation
from admission.bounds.limits import Room
from admission.capacity.fair_queue import FairQueue
from admission.engines.engine import Engine
from admission.engines.sampler_rules import SamplerRules
from admission.errors import SetupError
from admission.model import Model
from admission.policy.schema import PolicyFile
from admission.v1 import verdict_pb2 as pb
from admission.worker.client import SamplerClient


class Sampler(Engine):
    rules = SamplerRules()

    def __init__(self, model: Model, queue: FairQueue, silence_seconds: float = 30) -> None:
        super().__init__(model, queue)
        self.client = SamplerClient(model, queue, silence_seconds)

    @property
    def ready(self) -> bool:
        return self.client.up and not self.draining

    @staticmethod
    def vet(file: PolicyFile) -> None:
        if file.mode == "observe":
            raise SetupError("mode: only a guard (--sampler none) may observe; use audit_limits")
        if file.models:
            raise SetupError("models: only a guard (--sampler none) has further models")

    def rooms(self) -> Mapping[str, Room]:
        return {self.model.name: self.client.room} if self.model and self.client.room else {}

    def unavailable(self) -> Findings:
        message = "This replica is shutting down." if self.draining else "The sampler is not ready."
        found = violation(pb.REASON_UNAVAILABLE, pb.BOUND_SAMPLER, "", message)
        return refusing(found, self.client.seconds_until_back())
