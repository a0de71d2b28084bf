"""Somebody else's engine, to which a gateway sends the caller's own bytes."""

from admission.bounds.findings import Findings, refusing, violation
from admission.engines.engine import Engine
from admission.engines.external_rules import ExternalRules
from admission.v1 import verdict_pb2 as pb


class External(Engine):
    rules = ExternalRules()

    def turns_away(self) -> Findings:
        return self.unavailable()

    def unavailable(self) -> Findings:
        message = "This service is a guard, and generates nothing. Call Check."
        return refusing(violation(pb.REASON_UNSUPPORTED, pb.BOUND_SAMPLER, "", message))
