"""What differs from one Envoy to the next."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from admission.errors import SetupError

MIB = 1 << 20


@dataclass(frozen=True)
class EnvoyOptions:
    # Each is HOST:PORT. Without an engine, the guard must choose a replica for every request.
    listen: str = "127.0.0.1:8080"
    guard: str = "127.0.0.1:50051"
    engine: str | None = "127.0.0.1:8000"
    # Leaves a caller's x-tenant and x-user in place.
    trust_headers: bool = False
    # The guard checks keys. It gets those two headers, and heeds them from a gateway's key alone.
    guard_has_keys: bool = False
    # The tenant of each key. None asks clients for no key.
    api_keys: Mapping[str, str] | None = field(default=None, repr=False)
    # A folder that `write_tls_secrets` has filled. It switches on HTTPS for clients, and mutual
    # TLS to the guard.
    tls_secrets: str | None = None
    # A file that gets each request that has a body.
    record: str | None = None
    # The path of a unix socket for Envoy's admin interface.
    admin_socket: str | None = None
    # The largest request_bytes of any tenant.
    request_bytes: int = 32 * MIB
    # The longest that a request may wait in the guard's queue.
    queue_seconds: int = 115

    @property
    def buffer_bytes(self) -> int:
        """More than a request may have, so that the guard words the refusal and counts it."""
        return self.request_bytes + MIB


def host_and_port(address: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not parts or int(parts[3]) > 65535:
        raise SetupError(f"An address must be HOST:PORT, not {address}.")
    return parts[1] or parts[2], int(parts[3])
