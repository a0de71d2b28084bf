"""What a guard's callers suffer from another tenant's bodies, and from a policy's size."""

import itertools
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.synchronize import Event

import click
import grpc
import psutil

from admission.bounds.table import MIB
from benchmarks.costliest import COSTLIEST
from benchmarks.measure import cost, in_turn, report, speed_up, timed
from benchmarks.rig import CHECK, wire
from benchmarks.texts import Texts
from tests.support.models import SMOL
from tests.support.processes import Service, guard, http_get
from tests.support.requests import request

FLAGS = ("--model", SMOL, "--context-tokens", 262_144)
POLICY = "tenants: {flood: {}, honest: {}, a: {}, b: {}, c: {}, d: {}}"
choose = random.Random(0)


def call(service: Service, sent: bytes, tenant: str = "honest") -> bytes:
    return service.channel.unary_unary(CHECK)(sent, metadata=[("x-tenant", tenant)], timeout=300)


def flood(address: str, bodies: list[bytes], tenants: list[str], begun: Event, stop: Event) -> None:
    """Each caller sends its next body as soon as it has an answer, a refusal or not."""

    def send(start: int, tenant: str) -> None:
        check = grpc.insecure_channel(address).unary_unary(CHECK)
        for sent in itertools.islice(itertools.cycle(bodies), start, 100_000):
            if stop.is_set():
                return
            check(sent, metadata=[("x-tenant", tenant)], timeout=300)

    begun.set()
    with ThreadPoolExecutor(len(tenants)) as pool:
        list(pool.map(send, itertools.count(), tenants))


@contextmanager
def flooding(service: Service, bodies: list[bytes], tenants: list[str]) -> Iterator[None]:
    """From another process, so that the flood doesn't hold up the measuring client itself."""
    context = multiprocessing.get_context("spawn")
    begun, stop = context.Event(), context.Event()
    sender = context.Process(target=flood, args=(service.address, bodies, tenants, begun, stop))
    sender.start()
    try:
        begun.wait(60)
        time.sleep(3)
        yield
        assert sender.is_alive()
    finally:
        stop.set()
        sender.join()
    assert sender.exitcode == 0


def chats(texts: Texts, count: int) -> list[bytes]:
    """Each is new from its first word on, so no cache of histories helps."""
    text = texts.of_tokens(80_000)
    return [
        wire(request([("user", f"{choose.random()} {text}")], max_tokens=1)) for _ in range(count)
    ]


def latencies(service: Service, texts: Texts) -> tuple[float, float]:
    small = wire(request(texts.of_tokens(200)))
    quick = [timed(partial(call, service, small))() for _ in range(3000)]
    long = [timed(partial(call, service, each))() for each in chats(texts, 15)]
    return statistics.quantiles(quick, n=100)[-1], statistics.median(long)


def beside_floods(texts: Texts) -> None:
    floods = {
        'chats of 8 MB of "#"': [wire(request([("user", "#" * 8 * MIB)]))],
        "the costliest bodies in turn": [wire(make()) for make in COSTLIEST.values()],
        "costly bodies of 4 KB": [wire(request(*"a" * 780, max_tokens=1))],
    }
    with guard(*FLAGS, policy=POLICY) as service:
        latencies(service, texts)
        for name, bodies in floods.items():
            quiet = latencies(service, texts)
            with flooding(service, bodies, ["flood"] * 4):
                beside = latencies(service, texts)
            cost(f"A small Check's p99 beside {name}", beside[0], quiet[0], 5)
            cost(f"An 80,000-token chat beside {name}", beside[1], quiet[1], 3)


def on_more_cores(texts: Texts) -> None:
    """The guard and its judges get one core or two. Their callers run on any."""
    every = sorted(os.sched_getaffinity(0))

    def on(cores: list[int]) -> Service:
        os.sched_setaffinity(0, cores)
        try:
            return guard(*FLAGS)
        finally:
            os.sched_setaffinity(0, every)

    def trial(service: Service) -> float:
        sent = chats(texts, 60)
        return timed(lambda: list(pool.map(partial(call, service), sent)))()

    with on(every[:1]) as one, on(every[:2]) as two, ThreadPoolExecutor(4) as pool:
        trials = [partial(trial, two), partial(trial, one)]
        in_turn(1, *trials)
        speed_up("Long chats on two cores / on one", *in_turn(5, *trials), 1.6)


def resident(service: Service) -> int:
    total = 0
    for process in (service.process, *service.judges):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def with_tenants(count: int) -> list[float]:
    """Start-up, a scrape, the service's own memory, and the slowest call during a reload."""
    policy = "tenants:\n" + "".join(
        f"  t{n}: {{weight: 2, limits: {{tokens_per_minute: {100_000 + n}}}}}\n"
        for n in range(count)
    )
    began, small = time.perf_counter(), wire(request())
    with guard(*FLAGS, policy=policy) as service:
        start_up = time.perf_counter() - began
        time.sleep(3)
        for n in range(100):
            call(service, small, f"t{n}"), call(service, wire(request(n=0)), f"t{n}")
        (scrape,) = in_turn(5, timed(lambda: http_get(f"http://{service.metrics_address}/metrics")))
        memory, pause = service.process.memory_info().rss, 0.0
        service.policy.write_text(policy + "limits: {n: 64}\n")
        while "Reloaded" not in service.log:
            pause = max(pause, timed(partial(call, service, small))())
        pause = max(pause, *(timed(partial(call, service, small))() for _ in range(500)))
    return [start_up, scrape, memory, pause]


def with_many_tenants() -> None:
    runs = [[with_tenants(count) for count in (10_000, 100)] for _ in range(3)]
    many, few = (
        [*map(statistics.median, zip(*side, strict=True))] for side in zip(*runs, strict=True)
    )
    cost("Start-up with 10,000 tenants / 100", many[0], few[0], 2)
    cost("A scrape with 10,000 tenants / 100", many[1], few[1], 2)
    report(
        "Memory with 10,000 tenants / 100", f"{many[2] / MIB:.0f} MiB", many[2] / few[2], at_most=2
    )
    report(
        "The slowest call during a reload, seconds", "", max(run[0][3] for run in runs), at_most=0.2
    )


def peak_memory() -> None:
    def unique(size: int) -> str:
        return choose.randbytes(size // 2).hex(" ", 4)[:size]

    bodies = [
        *(wire(request(unique(size))) for size in (4000, 200_000, MIB, 30 * MIB) for _ in range(3)),
        wire(request("a" * 63 * MIB)),
        wire(b'{"prompt":"a","x":[' + b'"ab",' * 6_000_000 + b"0]}"),
        wire(b'{"truncate_prompt_tokens":9,"prompt":[' + b"1.0," * 7_500_000 + b"1]}"),
        wire(request([("user", "#" * 30 * MIB)])),
    ]
    with guard(*FLAGS, "--judges", 2, policy=POLICY) as service:
        time.sleep(3)
        loaded, most = service.process.memory_info().rss, 0
        with flooding(service, bodies, ["a", "b", "c", "d"] * 12):
            for _ in range(3000):
                most = max(most, resident(service))
                time.sleep(0.02)
    bound = 3 * loaded + (1024 + 2 * 512) * MIB
    report(
        "Peak memory with 2 judges / its bound",
        f"{most / MIB:.0f} of {bound / MIB:.0f} MiB",
        most / bound,
        at_most=1,
    )


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["floods", "cores", "tenants", "memory"]))
def main(parts: tuple[str, ...]) -> None:
    every: dict[str, Callable[[], None]] = {
        "floods": lambda: beside_floods(Texts()),
        "cores": lambda: on_more_cores(Texts()),
        "tenants": with_many_tenants,
        "memory": peak_memory,
    }
    for name in parts or every:
        every[name]()


if __name__ == "__main__":
    main()
