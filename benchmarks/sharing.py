"""Tenants on a running vLLM: direct, behind a guard with a fixed room, and with metrics_url."""

import asyncio
import csv
import statistics
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import click

from benchmarks.load import stop
from benchmarks.measure import duration, report
from benchmarks.streams import Clients, Outcome, choose, tokens_computed, until_idle
from tests.cases.guard import CHAT, COMPLETIONS, QUESTION, an_object, chat, shaped
from tests.support.gateway import Guarded
from tests.support.models import SMOL

ROUNDS = 3
FLOOD = 200
WARM_UP, WINDOW = 10, 25
# The replies over which two tenants' shares are compared.
WEIGHED = 300
# The trace's token counts are divided by this, for an engine on a CPU.
TRACE_SHRINK = 8
TRACE_SECONDS, IN_TIME = 60, 5.0
TIGHTER = {"grammar_seconds": 1, "scored_tokens": 512}
TENANTS = {
    "light": {},
    "flood": {"limits": {"queue_seconds": 100}},
    "double": {"weight": 2},
    "single": {},
    **{name: {"limits": {"queue_seconds": IN_TIME - 1.5}} for name in ("a", "b", "batch")},
}


class Rig(ExitStack):
    def __init__(self, port: int, model: str, sequences: int) -> None:
        super().__init__()
        self.port, self.model, self.sequences = port, model, sequences
        self.ports = {"direct": port}
        for name, engine in (
            ("fixed room", {"max_sequences": sequences + 1}),
            ("metrics_url", {"metrics_url": f"http://127.0.0.1:{port}/metrics"}),
        ):
            policy = {"engine": engine, "tenants": TENANTS, "models": {model: {"path": SMOL}}}
            guarded = Guarded(policy, engine=SimpleNamespace(server_port=port))
            self.ports[name] = self.enter_context(guarded).envoy.port

    async def clients(self, way: str) -> Clients:
        await until_idle(self.port)
        return Clients(self.ports[way], self.model)


async def flood_once(rig: Rig, way: str) -> tuple[list[float], float]:
    """The light tenant's times to a first token, and the engine's tokens a second."""
    clients = await rig.clients(way)
    shape = (range(32, 96), range(16, 112))
    flood = [asyncio.create_task(clients.keep_calling("flood", *shape)) for _ in range(FLOOD)]
    await asyncio.sleep(WARM_UP)
    made, began, light = await tokens_computed(rig.port), time.monotonic(), []
    while time.monotonic() < began + WINDOW:
        light.append(asyncio.create_task(clients.call("light", 32, 8)))
        await asyncio.sleep(choose.uniform(1, 3))
    rate = (await tokens_computed(rig.port) - made) / (time.monotonic() - began)
    waits = [outcome.first_token for outcome in await asyncio.gather(*light)]
    await stop(flood)
    assert None not in waits
    return waits, rate


async def flood(rig: Rig, **_: object) -> None:
    rounds = [{way: await flood_once(rig, way) for way in rig.ports} for _ in range(ROUNDS)]
    wait = {way: statistics.median(w for r in rounds for w in r[way][0]) for way in rig.ports}
    rate = {way: statistics.mean(r[way][1] for r in rounds) for way in rig.ports}
    for way in list(rig.ports)[1:]:
        detail = f"{duration(wait[way])} against {duration(wait['direct'])}"
        report(f"Light tenant's first token, {way}", detail, wait["direct"] / wait[way], 10)
        detail = f"{rate[way]:.0f} against {rate['direct']:.0f} tokens/s"
        report(f"Throughput, {way} / direct", detail, rate[way] / rate["direct"], 0.9)


async def next_served(clients: Clients, count: int) -> list[Outcome]:
    clients.outcomes.clear()
    async with asyncio.timeout(5 * count):
        while len(done := [e for e in clients.outcomes if e.first_token is not None]) < count:
            await asyncio.sleep(0.5)
    return done


async def weights(rig: Rig, **_: object) -> None:
    shapes = {"double": (range(16, 48), range(32, 64)), "single": (range(100, 200), range(4, 16))}
    for way in list(rig.ports)[1:]:
        clients = await rig.clients(way)
        callers = [name for name in shapes for _ in range(2 * rig.sequences)]
        tasks = [asyncio.create_task(clients.keep_calling(name, *shapes[name])) for name in callers]
        # Whoever calls first fills the room. Counting replies gets past that at any engine's speed.
        await next_served(clients, len(callers))
        done = await next_served(clients, WEIGHED)
        await stop(tasks)
        double, single = (sum(each.tokens for each in done if each.tenant == n) for n in shapes)
        report(f"Weights 2 and 1, {way}", f"{double} and {single} tokens", double / single)


def read_trace(path: Path) -> list[tuple[float, int, int]]:
    with path.open(newline="") as file:
        return [
            (
                datetime.fromisoformat(row["TIMESTAMP"]).timestamp(),
                *(
                    1 + int(row[key]) // TRACE_SHRINK
                    for key in ("ContextTokens", "GeneratedTokens")
                ),
            )
            for row in csv.DictReader(file)
        ]


async def sustainable(rig: Rig, rows: list[tuple[float, int, int]]) -> float:
    clients, left = await rig.clients("direct"), iter(rows)

    async def caller() -> None:
        for _, prompt, output in left:
            await clients.call("a", prompt, output)

    tasks = [asyncio.create_task(caller()) for _ in range(2 * rig.sequences)]
    await asyncio.sleep(WARM_UP)
    clients.outcomes.clear()
    await asyncio.sleep(WINDOW)
    await stop(tasks)
    return len(clients.outcomes) / WINDOW


async def replay(rig: Rig, way: str, rows: list[tuple[float, int, int]]) -> list[Outcome]:
    """Outcomes on a clock that starts with the replay. A request without one was late."""
    clients, began, calls = await rig.clients(way), time.monotonic(), []
    squeeze = TRACE_SECONDS / (rows[-1][0] - rows[0][0])
    for number, (at, prompt, output) in enumerate(rows):
        due, tenant = (at - rows[0][0]) * squeeze, {0: "a", 6: "b"}.get(number % 12, "batch")
        await asyncio.sleep(began + due - time.monotonic())
        calls.append((tenant, due, asyncio.create_task(clients.call(tenant, prompt, output))))
    await asyncio.wait([task for *_, task in calls], timeout=WINDOW)
    outcomes = [
        task.result()._replace(sent_at=due) if task.done() else Outcome(tenant, due, None, 0, 0)
        for tenant, due, task in calls
    ]
    await stop([task for *_, task in calls])
    return outcomes


def in_time(outcomes: list[Outcome]) -> float:
    return statistics.mean((each.first_token or 1e9) <= IN_TIME for each in outcomes)


async def overload(rig: Rig, trace: Path | None, plot: Path | None) -> None:
    if not trace:
        return print("The replay needs --trace.")
    rows = read_trace(trace)
    rate = await sustainable(rig, rows)
    results = {
        way: await replay(rig, way, rows[: int(3 * rate * TRACE_SECONDS)]) for way in rig.ports
    }
    for way, outcomes in results.items():
        light = in_time([each for each in outcomes if each.tenant != "batch"])
        detail = f"light tenants {light:.0%}"
        report(f"First token in time at 3 x {rate:.1f}/s, {way}", detail, in_time(outcomes))
    return draw(results, plot) if plot else None


def draw(results: dict[str, list[Outcome]], file: Path) -> None:
    from matplotlib import pyplot, ticker

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    groups = {"Two light tenants": {"a", "b"}, "All requests": {"a", "b", "batch"}}
    edges = range(0, TRACE_SECONDS, 10)
    for panel, (title, tenants) in zip(panels, groups.items(), strict=True):
        for (way, outcomes), style in zip(results.items(), ("s-", "o-", "^--"), strict=True):
            own = [each for each in outcomes if each.tenant in tenants]
            shares = [in_time([e for e in own if at <= e.sent_at < at + 10]) for at in edges]
            label = way if way == "direct" else f"guarded, {way}"
            panel.plot([at + 5 for at in edges], shares, style, label=label)
        panel.set(title=title, xlabel="seconds at three times the sustainable load")
        panel.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        panel.grid(alpha=0.3)
    panels[0].set(ylabel=f"first token within {IN_TIME:g} s", ylim=(-0.03, 1.03))
    panels[1].legend()
    figure.savefig(file, dpi=110)


def harmful(model: str) -> dict[str, tuple[str, dict]]:
    """Bodies that are within vLLM's own limits, and stall it."""
    optional = an_object({f"p{n}": {"type": "string"} for n in range(2000)})
    scored = {"prompt": choose.choices(range(100, 49000), k=6000), "prompt_logprobs": 20}
    bodies = {
        "n = 1,000": (CHAT, chat(n=1000)),
        "2,000 optional properties": (CHAT, shaped(optional)),
        "an enum of 20,000": (
            CHAT,
            shaped({"enum": [f"{choose.random()}" for _ in range(20_000)]}),
        ),
        "a batch of 1,000 chats": (f"{CHAT}/batch", chat(*[[QUESTION]] * 1000)),
        "prompt_logprobs of 6,000 tokens": (COMPLETIONS, scored | {"max_tokens": 1}),
    }
    return {name: (path, body | {"model": model}) for name, (path, body) in bodies.items()}


async def bystanders(rig: Rig, **_: object) -> None:
    for name, limits in (("the vllm profile", {}), (f"with {TIGHTER}", TIGHTER)):
        print(f"A bystander's longest wait for a first token, in seconds: {name}")
        policy = {
            "profile": "vllm",
            "limits": limits,
            "engine": {"max_sequences": rig.sequences},
            "models": {rig.model: {"path": SMOL}},
            "tenants": TENANTS,
        }
        with Guarded(policy, engine=SimpleNamespace(server_port=rig.port)) as guarded:
            for harm, request in harmful(rig.model).items():
                await until_idle(rig.port)
                clients = Clients(guarded.envoy.port, rig.model)
                sent = asyncio.create_task(asyncio.to_thread(guarded.post, *request, "flood"))
                while len(clients.outcomes) < 3 or not sent.done():
                    await clients.call("light", 32, 1)
                    await asyncio.sleep(0.2)
                longest = max(each.first_token for each in clients.outcomes)
                report(f"  {harm}", sent.result().verdict, longest, at_most=2)


PARTS = {part.__name__: part for part in (flood, weights, overload, bystanders)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--port", default=8000, help="Where the engine listens on loopback.")
@click.option("--model", default=SMOL, help="The name under which it serves SmolLM2.")
@click.option("--max-num-seqs", "sequences", default=16, help="As the engine was started.")
@click.option("--trace", type=Path, help="A CSV file of the Azure LLM inference trace.")
@click.option("--plot", type=Path, help="Draw the replay here.")
def main(parts: tuple[str, ...], port: int, model: str, sequences: int, **options: Path) -> None:
    with Rig(port, model, sequences) as rig:
        for name in parts or PARTS:
            asyncio.run(PARTS[name](rig, **options))


if __name__ == "__main__":
    main()
