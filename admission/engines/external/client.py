"""Asking an engine's replicas for a page, each at its own address."""

import asyncio
import math
import socket
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from admission.engines.external.metrics_page import PageLost
from admission.policy.schema import EngineSection, authorization

TIMEOUT_SECONDS = 3.0
KEY_SECONDS = 1.0


async def addresses_of(url: str) -> list[str]:
    """Every IP:PORT that the URL's host has. Raises PageLost if it has none."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(parts.hostname, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise PageLost(f"the name {parts.hostname} does not resolve: {error}") from error
    # An engine with an address of each family must count once.
    family = min(each[0] for each in found)
    form = "{}:{}" if family == socket.AF_INET else "[{}]:{}"
    return sorted({form.format(each[4][0], port) for each in found if each[0] == family})


def trust_of(section: EngineSection | None) -> ssl.SSLContext | None:
    """None for an engine without TLS, since certificates are slow to load."""
    has_tls = section and section.has_tls
    return ssl.create_default_context(cafile=section.ca_file) if section and has_tls else None


class EngineKey:
    """The engine's own API key, which may be renewed on disk."""

    def __init__(self, file: Path | None = None) -> None:
        self.file = file
        self._headers: dict[str, str] = {}
        self._read_at = -math.inf

    @property
    def headers(self) -> Mapping[str, str]:
        if time.monotonic() - self._read_at > KEY_SECONDS:
            self._read_at = time.monotonic()
            # While the file is being replaced, the last key stays.
            with suppress(ValueError):
                self._headers = authorization(self.file)
        return self._headers


class EngineClient:
    def __init__(self, trust: ssl.SSLContext | None) -> None:
        # Imported here so that a guard that follows no engine doesn't pay for an HTTP client.
        import httpx2

        self._errors, self._refusal = (httpx2.HTTPError, OSError), httpx2.ConnectError
        # vLLM closes a connection that is idle for 5 seconds.
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=4)
        self._client = httpx2.AsyncClient(
            trust_env=False, timeout=None, limits=limits, verify=trust or False
        )

    async def ask(
        self, url: str, address: str, headers: Mapping[str, str], body: object = None
    ) -> str:
        """Raises PageLost unless the answer is 200."""
        parts = urlsplit(url)
        user, at, host = parts.netloc.rpartition("@")
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                reply = await self._client.request(
                    "POST" if body else "GET",
                    parts._replace(netloc=user + at + address).geturl(),
                    json=body,
                    headers={"host": host, **headers},
                    extensions={"sni_hostname": parts.hostname},
                )
        except self._errors as error:
            cause = str(error).partition("\n")[0] or "it is too slow"
            raise PageLost(cause, refused=isinstance(error, self._refusal)) from error
        if reply.status_code != 200:
            raise PageLost(f"it answers {reply.status_code}", reply.status_code)
        return reply.text

    async def aclose(self) -> None:
        await self._client.aclose()
