"""Resident memory of both processes under mixed traffic, with cancels and refusals."""

import asyncio
import statistics
from contextlib import suppress

import click

from admission.v1.admission_pb2 import GenerateRequest
from benchmarks.load import Callers, choose, stop
from benchmarks.measure import report
from benchmarks.texts import Texts
from tests.support.processes import Service
from tests.support.requests import request

WARM_UP, CALLERS = 120, 24
WAYS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "stop": ["\n\n"], "logprobs": 5},
    {"top_k": 40, "n": 3, "bad_words": ["self", "return"], "repetition_penalty": 1.2},
    {"beam_width": 4},
    {"beam_width": 500},
    {"stop": ["x"] * 5000},
]


async def soak(service: Service, seconds: int) -> None:
    texts, callers, cancelled = Texts(), Callers(service.address), 0

    async def caller() -> None:
        nonlocal cancelled
        while True:
            text = texts.of_tokens(choose.randint(8, 120))
            if choose.random() < 0.03:
                text = texts.of_length(660_000, callers.refused)
            sent = request(text, max_tokens=choose.randint(4, 32), **choose.choice(WAYS))
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    choose.uniform(0, 10) if choose.random() < 0.4 else None
                ):
                    await callers.call(GenerateRequest(request=sent))
                continue
            cancelled += 1

    sampler = service.sampler
    readings = {"Admission": (service.process, []), "The sampler": (sampler, [])}
    tasks = [asyncio.create_task(caller()) for _ in range(CALLERS)]
    await asyncio.sleep(WARM_UP)
    for _ in range(seconds):
        await asyncio.sleep(1)
        for process, sizes in readings.values():
            sizes.append(process.memory_info().rss / 1e6)
    await stop(tasks)

    print(f"{len(callers.delivered)} served, {callers.refused} refused, {cancelled} cancelled")
    for name, (_, sizes) in readings.items():
        first, last = statistics.median(sizes[:30]), statistics.median(sizes[-30:])
        growth = (last / first - 1) * 100
        report(
            f"{name}: growth of resident memory, %",
            f"{first:.0f} to {last:.0f} MB",
            growth,
            at_most=5,
        )


@click.command(help=__doc__)
@click.option("--seconds", default=600, show_default=True, help="After two minutes of warm-up.")
def main(seconds: int) -> None:
    # A small cache, so that its fixed size hides no growth.
    with Service("--max-sequences", 32, "--cache-tokens", 4096) as service:
        asyncio.run(soak(service, seconds))


if __name__ == "__main__":
    main()
