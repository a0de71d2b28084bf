"""Throughput under overload, fairness between tenants, and one quota on two replicas."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
from matplotlib.figure import Figure

from admission.v1.admission_pb2 import GenerateRequest
from benchmarks.load import Callers, choose, sized, stop
from benchmarks.measure import report
from tests.support.processes import Service, Valkey, guard
from tests.support.requests import request

SEQUENCES, WARM_UP, ROUNDS = 16, 5, 5
LOADS = (0.5, 1, 2, 3)
POLICY = """
limits: {queued_requests: 32, queue_seconds: 10}
tenants:
  double: {weight: 2, limits: {queue_seconds: 600}}
  single: {weight: 1, limits: {queue_seconds: 600}}
"""
MEAN_TOKENS = 24 + 16


def usual() -> GenerateRequest:
    return sized(choose.randint(16, 32), choose.randint(8, 24))


async def at_capacity(callers: Callers, seconds: float) -> float:
    """The sampler is always full, and nobody is refused."""
    tasks = [asyncio.create_task(callers.keep_calling(usual)) for _ in range(SEQUENCES + 4)]
    rate = await callers.rates_over(WARM_UP, seconds)
    await stop(tasks)
    return rate("")


async def at_rate(callers: Callers, tokens_per_second: float, seconds: float) -> float:
    """Poisson arrivals, which don't wait for earlier calls."""
    rates = asyncio.create_task(callers.rates_over(WARM_UP, seconds))
    tasks, due = [], time.monotonic()
    while not rates.done():
        tasks.append(asyncio.create_task(callers.call(usual())))
        due += choose.expovariate(tokens_per_second / MEAN_TOKENS)
        await asyncio.sleep(due - time.monotonic())
    await stop(tasks)
    return rates.result()("")


async def each_load(callers: Callers, seconds: float) -> list[float]:
    """The loads take turns, since a machine's speed can drift by more than they differ."""
    capacity = await at_capacity(callers, seconds)
    return [capacity] + [await at_rate(callers, load * capacity, seconds) for load in LOADS]


async def throughput(callers: Callers, seconds: float, plot: Path | None) -> None:
    rounds = [await each_load(callers, seconds) for _ in range(ROUNDS)]
    capacity, *delivered = map(statistics.median, zip(*rounds, strict=True))
    peak = max(capacity, *delivered)
    detail = f"{delivered[-1]:.0f} against {peak:.0f} tokens/s"
    report("Delivered at 3 times the load / the peak", detail, delivered[-1] / peak, at_least=0.9)
    if plot:
        figure = Figure(figsize=(6, 3), layout="constrained")
        axes = figure.subplots()
        axes.plot([0, 1, LOADS[-1]], [0, capacity, capacity], "--", color="grey", label="ideal")
        axes.plot(LOADS, delivered, "o-", label="measured")
        axes.set(xlabel="Offered load / sustainable load", ylabel="Tokens a second delivered")
        axes.set(xlim=0, ylim=(0, 1.2 * peak))
        axes.legend(loc="lower right")
        figure.savefig(plot, dpi=120)


async def fairness(callers: Callers, seconds: float) -> None:
    sizes = {"double": partial(sized, 12, 8), "single": partial(sized, 48, 24)}
    tasks = [
        asyncio.create_task(callers.keep_calling(make, tenant))
        for tenant, make in sizes.items()
        for _ in range(SEQUENCES + 8)
    ]
    rate = await callers.rates_over(WARM_UP, ROUNDS * seconds)
    await stop(tasks)
    shares = rate("double") / rate("single")
    detail = f"{rate('double'):.0f} and {rate('single'):.0f} tokens/s: {shares:.2f}"
    report(
        "Weights 2 and 1: the shares' distance from 2:1, %",
        detail,
        abs(shares / 2 - 1) * 100,
        at_most=10,
    )


def shared_quota(seconds: float = 15, per_minute: int = 60_000) -> None:
    policy = f"limits: {{tokens_per_minute: {per_minute}}}"
    sent = request([5] * 10, max_tokens=90)
    with (
        Valkey() as store,
        guard("--quota-store", store.url, policy=policy) as first,
        guard("--quota-store", store.url, policy=policy) as second,
    ):
        began = time.monotonic()

        def spend(replica: Service) -> int:
            tokens = 0
            while time.monotonic() - began < seconds:
                cost = replica.check(sent, charge_quota=True).admission.cost
                tokens += cost.prompt_tokens + cost.output_tokens
            return tokens

        with ThreadPoolExecutor(16) as pool:
            admitted = sum(pool.map(spend, [first, second] * 8))
        allowed = per_minute * (1 + (time.monotonic() - began) / 60)
    detail = f"{admitted} of {allowed:.0f} tokens"
    report("Admitted by two replicas / the shared quota", detail, admitted / allowed, at_most=1)


@click.command(help=__doc__)
@click.option("--seconds", default=20, show_default=True, help="For each load, in each round.")
@click.option("--plot", type=Path, help="Draw throughput against load in this file.")
def main(seconds: int, plot: Path | None) -> None:
    async def under_load(address: str) -> None:
        callers = Callers(address)
        await throughput(callers, seconds, plot)
        await fairness(callers, seconds)

    with Service("--max-sequences", SEQUENCES, policy=POLICY) as service:
        asyncio.run(under_load(service.address))
    shared_quota()


if __name__ == "__main__":
    main()
