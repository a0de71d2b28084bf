"""One request of a tenant, sent just after another tenant has opened thousands of streams."""

import asyncio
import json
import resource
import time
from collections import Counter

import click

from benchmarks.measure import report
from tests.support.gateway import OwnEnvoy
from tests.support.upstream import Upstream

BODY = json.dumps({"model": "m", "prompt": "word " * 200, "max_tokens": 16, "stream": True})


async def call(port: int, tenant: str, sent: list[float], statuses: Counter[str]) -> None:
    """It holds its stream open until it is cancelled."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-tenant: {tenant}\r\n"
        writer.write(f"{head}content-length: {len(BODY)}\r\n\r\n{BODY}".encode())
        sent.append(time.monotonic())
        statuses[(await reader.readline()).split()[1].decode()] += 1
        await asyncio.sleep(600 if tenant == "batch" else 0)
    finally:
        writer.close()


async def burst(guard: OwnEnvoy, streams: int) -> tuple[float, str]:
    """The longest wait of the other tenant's calls, which go on until the burst is all judged."""
    sent, theirs, ours, waits = [], Counter[str](), Counter[str](), []
    flood = [
        asyncio.create_task(call(guard.http_port, "batch", sent, theirs)) for _ in range(streams)
    ]
    while len(sent) < streams:
        await asyncio.sleep(0.01)
    queued = 0.0
    while not waits or (theirs.total() + queued < streams and len(waits) < 100):
        began = time.monotonic()
        await call(guard.http_port, "chat", [], ours)
        waits.append(time.monotonic() - began)
        await asyncio.sleep(0.3)
        queued = await asyncio.to_thread(guard.metric, "admission_queued_requests")
    for each in flood:
        each.cancel()
    assert ours.keys() == {"200"}, ours
    return max(waits), f"{dict(theirs)}, {queued:g} queued"


@click.command(help=__doc__)
@click.option("--streams", default=4000)
def main(streams: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for queued in (256, 5000):
        limits = {"queued_requests": queued, "queue_seconds": 115}
        policy = {"tenants": {"batch": {"limits": limits}, "chat": {}}}
        with Upstream(model="m") as engine:
            engine.go_on.clear()
            policy["engine"] = {"url": engine.url, "max_sequences": 256}
            with OwnEnvoy(policy, "--trust-headers") as guard:
                wait, fates = asyncio.run(burst(guard, streams))
        report(
            f"The longest wait in seconds, with queued_requests {queued}", fates, wait, at_most=2
        )


if __name__ == "__main__":
    main()
