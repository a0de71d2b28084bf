"""A latency target beside a backlog, on a real vLLM that generates on a CPU.

A way is `guard`, or a number, which is no guard and so many of the backlog's requests at once.
"""

import asyncio
import random
import time
from contextlib import ExitStack

import click

from benchmarks.streams import Clients, until_idle
from tests.support.gateway import OwnEnvoy
from tests.support.models import SMOL

CALLERS, CHATS_A_SECOND = 24, 0.6


async def day(port: int, callers: int, seconds: float, first: float, pace: float) -> str:
    clients, chance, began = Clients(port, SMOL), random.Random(0), time.monotonic()
    backlog = [
        asyncio.create_task(clients.keep_calling("batch", range(100, 600), range(16, 96)))
        for _ in range(callers)
    ]

    async def chat(output: int) -> bool:
        got = await clients.call("chat", chance.randint(20, 150), output)
        if got.first_token is None:
            return False
        later = got.ended_at - got.sent_at - got.first_token
        return got.first_token <= first and later <= (output - 1) / pace

    chats, due = [], began
    while (due := due + chance.expovariate(CHATS_A_SECOND)) < began + seconds:
        await asyncio.sleep(due - time.monotonic())
        chats.append(asyncio.create_task(chat(chance.randint(20, 80))))
    done = sum(e.tenant == "batch" and e.first_token is not None for e in clients.outcomes)
    kept = await asyncio.gather(*chats)
    for each in backlog:
        each.cancel()
    marks = "".join(".X"[not each] for each in kept)
    return f"{sum(kept)} of {len(kept)} on time, and {done} of the backlog done\n{marks}"


@click.command(help=__doc__)
@click.argument("ways", nargs=-1)
@click.option("--port", default=8000, help="vLLM's, on loopback.")
@click.option("--seconds", default=300.0)
@click.option("--first-token-seconds", default=2.0)
@click.option("--tokens-per-second", default=10.0)
def main(ways: tuple[str, ...], port: int, seconds: float, **target: float) -> None:
    terms = seconds, target["first_token_seconds"], target["tokens_per_second"]
    batch = {"preemptible": True, "limits": {"queue_seconds": 600}}
    tenants = {"chat": {"priority": 1, "target": target}, "batch": batch}
    for way in ways or ("guard", "2"):
        asyncio.run(until_idle(port))
        with ExitStack() as stack:
            if way == "guard":
                policy = {"engine": {"url": f"127.0.0.1:{port}"}, "tenants": tenants}
                guard = stack.enter_context(OwnEnvoy(policy, "--trust-headers"))
                print(f"admission top {guard.metrics_address}", flush=True)
            where = (guard.http_port, CALLERS) if way == "guard" else (port, int(way))
            print(f"{way}: {asyncio.run(day(*where, *terms))}", flush=True)


if __name__ == "__main__":
    main()
