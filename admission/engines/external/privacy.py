"""Keeping apart what tenants leave in an engine: cached prompts and stored responses.

Neither needs a secret or a record, so both hold across restarts and guards. A client may work out
another tenant's salt or mark, but a guard writes its own over whatever a client sends.
"""

import hmac
import re
import secrets

from admission.bounds.findings import violation
from admission.v1 import verdict_pb2 as pb

# The tokens of its prompt and a random part, and then its owner's mark.
MARKED = re.compile(r"resp_(([0-9a-f]{8})[0-9a-f]{32})m[0-9a-f]{24}")


def cache_salt(owner: str, own: str, secret: str) -> str:
    """A caller's `own` salt goes on dividing its owner's cache, and can't name another's."""
    return hmac.digest(secret.encode(), repr((owner, own)).encode(), "sha256").hex()


def response_id(owner: str, prompt_tokens: int) -> str:
    return _marked(owner, f"{min(prompt_tokens, 2**32 - 1):08x}{secrets.token_hex(16)}")


def history_tokens(id_: str) -> int:
    """An id with another number in it would name no response."""
    return int(found[2], 16) if (found := MARKED.fullmatch(id_)) else 0


def _marked(owner: str, name: str) -> str:
    return f"resp_{name}m{hmac.digest(name.encode(), repr(owner).encode(), 'sha256').hex()[:24]}"


def is_anothers(id_: str, owner: str, marks: bool) -> bool:
    """`marks` says that the guard has given its own id to each of this owner's responses."""
    if found := MARKED.fullmatch(id_):
        return id_ != _marked(owner, found[1])
    return marks and bool(id_)


def not_found(field: str) -> pb.Violation:
    """It doesn't tell whether the response exists."""
    message = "This tenant has no stored response with that id."
    return violation(pb.REASON_INVALID_VALUE, pb.BOUND_STORED_RESPONSE, field, message)
