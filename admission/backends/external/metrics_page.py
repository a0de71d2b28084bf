"""An engine's load, from the Prometheus page of every address that its name has."""

import asyncio
import socket
from collections import defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

TIMEOUT_SECONDS = 3.0
# vLLM's names and SGLang's.
SERIES = {
    **dict.fromkeys(("vllm:num_requests_running", "sglang:num_running_reqs"), "running"),
    **dict.fromkeys(("vllm:num_requests_waiting", "sglang:num_queue_reqs"), "waiting"),
    **dict.fromkeys(("vllm:kv_cache_usage_perc", "sglang:token_usage"), "cache"),
    **dict.fromkeys(("vllm:generation_tokens_total", "sglang:generation_tokens_total"), "made"),
}


class Load(NamedTuple):
    running: float
    waiting: float
    # The share of the cache that is in use.
    cache: float = 0
    # Tokens ever made. It tells a steady engine from a page that has frozen.
    made: float = 0
    addresses: int = 1


class PageLost(Exception):
    pass


class MetricsPage:
    def __init__(self, url: str) -> None:
        # Imported here so that a guard without a metrics_url doesn't pay for an HTTP client.
        import httpx2

        self._url = httpx2.URL(url)
        self._client = httpx2.AsyncClient(trust_env=False, timeout=None)

    async def read(self) -> Load:
        """The sum over the addresses that answer. Raises PageLost if none does."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                found = await loop.getaddrinfo(self._url.host, None, type=socket.SOCK_STREAM)
        except OSError as error:
            raise PageLost(f"its name does not resolve: {error}") from error
        # An engine with an address of each family must count once.
        family = min(each[0] for each in found)
        addresses = {str(each[4][0]) for each in found if each[0] == family}
        results = await asyncio.gather(*map(self._fetch, addresses), return_exceptions=True)
        loads = [each for each in results if isinstance(each, Load)]
        if not loads:
            raise PageLost(str(results[0]).partition("\n")[0] or "it is too slow")
        running, waiting, cache, made, _ = map(sum, zip(*loads, strict=True))
        return Load(running, waiting, cache / len(loads), made, len(loads))

    async def close(self) -> None:
        await self._client.aclose()

    async def _fetch(self, address: str) -> Load:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            reply = await self._client.get(
                self._url.copy_with(host=address),
                headers={"host": self._url.netloc.decode()},
                extensions={"sni_hostname": self._url.host},
            )
        if reply.status_code != 200:
            raise PageLost(f"it answers {reply.status_code}")
        return parse(reply.text)


def parse(page: str) -> Load:
    # A page has thousands of lines, and the parser is slow.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(tuple(SERIES)))
    values = defaultdict(list)
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            if sample.name in SERIES and sample.value >= 0:
                values[SERIES[sample.name]].append(sample.value)
    if not (values["running"] and values["waiting"]):
        raise PageLost("it shows neither vLLM's queue nor SGLang's")
    cache = sum(values["cache"]) / max(len(values["cache"]), 1)
    return Load(sum(values["running"]), sum(values["waiting"]), cache, sum(values["made"]))
