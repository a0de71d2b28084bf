"""Who an HTTP request is from, where the service has keys of its own."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from admission.bounds.findings import Findings, refusing, violation
from admission.caller import Caller, user_name
from admission.policy.keys import KeySource, digest
from admission.policy.policy import Policy
from admission.v1 import verdict_pb2 as pb

log = logging.getLogger(__name__)

KEY_HEADERS = ("authorization", "x-api-key")


@dataclass
class Authentication:
    keys: KeySource
    # A caller's x-user is believed where its key names no user.
    trusts_user: bool = False

    def identify(
        self, caller: Caller, headers: Mapping[str, str]
    ) -> tuple[Caller, Findings | None]:
        """The caller as its key has it, and the refusal if there is one."""
        scheme, _, bearer = headers.get("authorization", "").strip().partition(" ")
        sent = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        known = (self.keys.current.get(digest(each.strip())) for each in sent if each)
        if not (key := next(filter(None, known), None)):
            problem = "is unknown" if any(sent) else "is missing. Send it as a Bearer token"
            return caller._replace(tenant="", user=""), _refusal(problem)
        tenant, user = key.tenant, key.user or (caller.user if self.trusts_user else "")
        if key.gateway:
            tenant = headers.get(key.gateway.tenant_header) or tenant
            user = user_name(headers.get(key.gateway.user_header)) or user
        caller = caller._replace(tenant=tenant, user=user, key_id=key.id)
        return caller, _refusal("has expired") if key.expired else None

    def warn_of_unlisted(self, policy: Policy) -> None:
        for key in self.keys.current.values():
            if key.tenant not in policy.tenants and not key.gateway:
                says = (
                    "The key %s is for the tenant %r, which the policy doesn't list. It is other."
                )
                log.warning(says, key.id, key.tenant)


def _refusal(problem: str) -> Findings:
    message = f"The API key {problem}."
    return refusing(violation(pb.REASON_UNAUTHENTICATED, pb.BOUND_API_KEY, "", message))
