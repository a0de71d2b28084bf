"""A flood of short requests before a real vLLM with few slots: alone and guarded, in turns.

On a CPU, give vLLM's worker cores of its own. Its threads wait for each other, so whatever else
runs on one of its cores stalls them all.
"""

import asyncio
import time
from statistics import median

import click

from benchmarks.streams import Clients, tokens_computed, until_idle
from tests.support.gateway import OwnEnvoy
from tests.support.models import SMOL

CALLERS, WARM_UP_SECONDS = 64, 6


async def tokens_per_second(port: int, engine_port: int, seconds: float) -> float:
    await until_idle(engine_port)
    clients = Clients(port, SMOL)
    flood = [
        asyncio.create_task(clients.keep_calling("flood", range(16, 64), range(4, 24)))
        for _ in range(CALLERS)
    ]
    await asyncio.sleep(WARM_UP_SECONDS)
    before, began = await tokens_computed(engine_port), time.monotonic()
    await asyncio.sleep(seconds)
    rate = (await tokens_computed(engine_port) - before) / (time.monotonic() - began)
    for each in flood:
        each.cancel()
    return rate


@click.command(help=__doc__)
@click.option("--port", default=8000, help="vLLM's, on loopback.")
@click.option("--max-sequences", default=16, help="vLLM's --max-num-seqs.")
@click.option("--seconds", default=20.0)
@click.option("--rounds", default=4)
def main(port: int, max_sequences: int, seconds: float, rounds: int) -> None:
    engine = {"url": f"127.0.0.1:{port}", "max_sequences": max_sequences}
    policy, ratios = {"engine": engine, "tenants": {"flood": {}, "chat": {}}}, []
    with OwnEnvoy(policy, "--trust-headers") as guard:
        for _ in range(rounds):
            direct, guarded = (
                asyncio.run(tokens_per_second(each, port, seconds))
                for each in (port, guard.http_port)
            )
            ratios.append(guarded / direct)
            print(f"{direct:.0f} tokens a second alone, and {guarded:.0f} guarded", flush=True)
    print(f"The median ratio is {median(ratios):.2f}.")


if __name__ == "__main__":
    main()
