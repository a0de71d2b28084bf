"""`admission guard` before several replicas.

The parts `agents` and `kill` need two engines from benchmarks/simulated/serve.sh, and `kill` ends
the second, whose process id it must be given. The part `ranks` needs one such engine, started with
--data-parallel-size 4 --api-server-count 1. The part `replicas` uses mocks.
"""

import asyncio
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import click

from benchmarks.measure import cost, in_turn
from benchmarks.rig import cpu_seconds
from benchmarks.simulated import loads
from benchmarks.streams import until_idle
from tests.support.gateway import OwnEnvoy
from tests.support.processes import Envoy, eventually, free_port
from tests.support.upstream import Upstream

LIMITS = {"queue_seconds": 115, "queued_requests": 1000}
POLICY = {"limits": LIMITS, "tenants": {"batch": {}, "chat": {"priority": 1}}}
# Their histories grow to 85% of both caches together.
SESSIONS = 30
OUR_FILTERS = ("ext_proc", "rbac", "lua", "ratelimit")


def guard(urls: list[str]) -> OwnEnvoy:
    return OwnEnvoy(POLICY | {"engine": {"url": urls}}, "--trust-headers")


def least_request(ports: list[int]) -> Envoy:
    """The same Envoy without a guard."""
    lines = [f"                  - name: envoy.filters.http.{name}\n" for name in OUR_FILTERS]
    edits = {line: f"{line}                    disabled: true\n" for line in lines}
    return Envoy("ext-proc.yaml", {50051: free_port(), 8000: ports}, edits)


def agents(
    ports: list[int], seconds: float, ways: tuple[int, ...], sessions: int, **_: object
) -> None:
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    for way, guards in (("least request", 0), ("one guard", 1), ("two guards", 2)):
        if ways and guards not in ways:
            continue
        for port in ports:
            asyncio.run(until_idle(port))
        with ExitStack() as stack:
            doors = [stack.enter_context(guard(urls)).http_port for _ in range(guards)]
            doors = doors or [stack.enter_context(least_request(ports)).port]
            time.sleep(2)
            run = loads.Run(doors, seconds, {} if guards else {"chat": {"priority": -1}})
            figures = asyncio.run(run.run(partial(loads.agents, sessions=sessions)))
            print(way, json.dumps(figures), flush=True)


def ranks(ports: list[int], seconds: float, **_: object) -> None:
    async def documents(run: loads.Run) -> None:
        await run.keep(32, lambda: run.ask("batch", 20_000, 20, 1024), 0.2)

    url = f"http://127.0.0.1:{ports[0]}"
    for way, engine in (("direct", None), ("url", url), ("metrics_url", f"{url}/metrics")):
        asyncio.run(until_idle(ports[0]))
        with ExitStack() as stack:
            door = ports[0]
            if engine:
                flags = "--trust-headers", "--model", loads.MODEL, "--context-tokens", 131_072
                policy = POLICY | {"engine": {way: engine}}
                door = stack.enter_context(OwnEnvoy(policy, *flags)).http_port
                time.sleep(2)
            print(
                way, json.dumps(asyncio.run(loads.Run([door], seconds).run(documents))), flush=True
            )


def kill(ports: list[int], seconds: float, pid: int | None, **_: object) -> None:
    if not pid:
        return print("The part kill needs --pid.")

    async def load(run: loads.Run) -> None:
        flood = asyncio.create_task(
            run.keep(600, lambda: run.ask("batch", 300, run.random.randint(50, 400), 1024), 0.01)
        )
        await asyncio.sleep(seconds / 2)
        labels = {"replica": f"127.0.0.1:{ports[1]}", "resource": "sequences"}
        running = await asyncio.to_thread(service.metric, "admission_replica_room_used", **labels)
        os.kill(pid, signal.SIGKILL)
        print(f"Killed a replica that ran {running:g} requests.")
        await flood

    with guard([f"http://127.0.0.1:{port}" for port in ports]) as service:
        return print(json.dumps(asyncio.run(loads.Run([service.http_port], seconds).run(load))))


def replicas(**_: object) -> None:
    asked = {"model": "m", "prompt": "word " * 200, "max_tokens": 16}
    with ExitStack() as stack, ThreadPoolExecutor(16) as pool:

        def before(count: int) -> partial[float]:
            engines = [stack.enter_context(Upstream(model="m")) for _ in range(count)]
            service = stack.enter_context(guard([each.url for each in engines]))
            eventually(lambda: service.metric("admission_replica_up") == count)
            return partial(trial, service)

        def trial(service: OwnEnvoy) -> float:
            began = cpu_seconds(service.process.pid) - cpu_seconds(service.envoy.pid)
            replies = pool.map(lambda _: service.post("/v1/completions", asked), range(1000))
            assert {reply.status for reply in replies} == {200}
            return (
                cpu_seconds(service.process.pid) - cpu_seconds(service.envoy.pid) - began
            ) / 1000

        cost(
            "The guard's CPU for a request, 64 replicas / 1",
            *in_turn(3, before(64), before(1)),
            1.5,
        )


PARTS = {part.__name__: part for part in (replicas, agents, ranks, kill)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--port", "ports", multiple=True, default=[8000, 8001], help="Of an engine.")
@click.option("--seconds", default=60.0)
@click.option("--guards", "ways", multiple=True, type=int, help="Run agents only with so many.")
@click.option("--sessions", default=SESSIONS, help="The number of agents.")
@click.option("--pid", type=int, help="Of the second engine's API server.")
def main(parts: tuple[str, ...], ports: tuple[int, ...], **options: object) -> None:
    for name in parts or ("replicas", "agents", "kill"):
        PARTS[name](ports=list(ports), **options)


if __name__ == "__main__":
    main()
