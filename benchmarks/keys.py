"""A storm of calls with a revoked key, and revoking one of many keys."""

import asyncio
import hashlib
import statistics
import tempfile
import time
from pathlib import Path

import click

from benchmarks.measure import cost, in_turn, report, timed
from tests.support.crowds import allow_many_sockets
from tests.support.gateway import OwnEnvoy
from tests.support.processes import eventually, run
from tests.support.upstream import Upstream

BODY = b'{"model": "m", "prompt": "Hi", "max_tokens": 2}'
TENANTS = {"good": {}, "limited": {"limits": {"requests_per_minute": 1}}}


def add(keys: Path, tenant: str) -> str:
    return run("admission", "keys", "add", tenant, "--keys", keys).stdout.strip()


async def call_until(end: float, port: int, key: str, pause: float = 0) -> list[float]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\n"
    latencies = []
    while (began := time.monotonic()) < end:
        writer.write(f"{head}content-length: {len(BODY)}\r\n\r\n".encode() + BODY)
        answer = (await reader.readuntil(b"\r\n\r\n")).lower()
        if b"chunked" in answer:
            await reader.readuntil(b"0\r\n\r\n")
        else:
            await reader.readexactly(int(answer.partition(b"content-length:")[2].split()[0]))
        latencies.append(time.monotonic() - began)
        await asyncio.sleep(pause)
    writer.close()
    return latencies


async def beside_storm(port: int, good: str, bad: str) -> float:
    end = time.monotonic() + 15
    storm = asyncio.gather(*(call_until(end, port, bad) for _ in range(2000)))
    await asyncio.sleep(4)
    latencies = await call_until(end, port, good, pause=0.1)
    await storm
    return statistics.median(latencies)


def storms(folder: Path, engine: Upstream) -> None:
    good, limited, revoked = (add(folder / "few.yaml", t) for t in ("good", "limited", "good"))
    run("admission", "keys", "revoke", revoked, "--keys", folder / "few.yaml")
    policy = {"engine": {"url": engine.url}, "tenants": TENANTS}
    with OwnEnvoy(policy, "--keys", folder / "few.yaml") as guard:
        trials = (
            lambda bad=bad: asyncio.run(beside_storm(guard.http_port, good, bad))
            for bad in (revoked, limited)
        )
        cost("A call beside 2,000 callers who get 401 / who get 429", *in_turn(2, *trials), 2)


def revoking(folder: Path, engine: Upstream, count: int) -> None:
    digests = (hashlib.sha256(b"%d" % n).hexdigest() for n in range(count))
    entries = (f"- id: k{n}\n  sha256: '{d}'\n  tenant: good\n" for n, d in enumerate(digests))
    (keys := folder / "many.yaml").write_text("version: 1\nkeys:\n" + "".join(entries))
    key = add(keys, "good")
    with OwnEnvoy({"engine": {"url": engine.url}, "tenants": TENANTS}, "--keys", keys) as guard:

        def status() -> int:
            return guard.post("/v1/completions", BODY, headers={"x-api-key": key}).status

        def revoke() -> None:
            run("admission", "keys", "revoke", key, "--keys", keys)
            eventually(lambda: status() == 401)

        assert status() == 200
        report("Seconds until a key is revoked", f"among {count:,}", timed(revoke)(), at_most=10)


@click.command(help=__doc__)
@click.option("--keys", default=100_000)
def main(keys: int) -> None:
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as folder, Upstream(model="m") as engine:
        storms(Path(folder), engine)
        revoking(Path(folder), engine, keys)


if __name__ == "__main__":
    main()
