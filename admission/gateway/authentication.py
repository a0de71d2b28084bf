"""Who an HTTP request is from, where the service has keys of its own."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from admission.accounts.caller import Caller, user_name
from admission.accounts.keys import Key, KeySource, digest
from admission.bounds.findings import Findings, refusing, violation
from admission.policy.policy import Policy
from admission.v1 import verdict_pb2 as pb

log = logging.getLogger(__name__)

KEY_HEADERS = ("authorization", "x-api-key")


@dataclass
class Authentication:
    keys: KeySource
    # A caller's x-user is believed where its key names no user.
    trusts_user: bool = False
    # Without a policy file there are no limits that a key could escape.
    has_policy: bool = True
    _unlisted: set[Key] = field(default_factory=set)

    def identify(
        self, caller: Caller, headers: Mapping[str, str], policy: Policy
    ) -> tuple[Caller, Findings | None]:
        """The caller as its key has it, and the refusal if there is one."""
        scheme, _, bearer = headers.get("authorization", "").strip().partition(" ")
        sent = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        known = (self.keys.current.get(digest(each.strip())) for each in sent if each)
        if not (key := next(filter(None, known), None)):
            problem = "is unknown" if any(sent) else "is missing. Send it as a Bearer token"
            return caller._replace(tenant="", user=""), _refusal(problem)
        user = key.user or (caller.user if self.trusts_user else "")
        named = ""
        if key.gateway:
            named = headers.get(key.gateway.tenant_header, "")
            user = user_name(headers.get(key.gateway.user_header)) or user
        caller = caller._replace(tenant=named or key.tenant, user=user, key_id=key.id)
        if key.expired:
            return caller, _refusal("has expired")
        if not named and self._is_unlisted(key, policy):
            problem = f"is for the tenant {key.tenant}, which the policy doesn't list"
            if key.gateway:
                problem = f"is a gateway's, which must name a tenant in {key.gateway.tenant_header}"
            return caller, _refusal(problem)
        return caller, None

    def warn_of_unlisted(self, policy: Policy) -> None:
        known, keys = self._unlisted, self.keys.current.values()
        self._unlisted = {key for key in keys if self._is_unlisted(key, policy) and not key.gateway}
        for key in self._unlisted - known:
            says = "The key %s is refused, since the policy doesn't list its tenant %r."
            log.warning(says, key.id, key.tenant)

    def _is_unlisted(self, key: Key, policy: Policy) -> bool:
        return self.has_policy and key.tenant not in policy.tenants


def _refusal(problem: str) -> Findings:
    message = f"The API key {problem}."
    return refusing(violation(pb.REASON_UNAUTHENTICATED, pb.BOUND_API_KEY, "", message))
