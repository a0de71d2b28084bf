"""Surges and overloads on a simulated GPU engine: vLLM alone, a fixed cap, and a guard.

Start the engine with benchmarks/simulated/serve.sh. In the case `overload`, one tenant asks at
--rate. In `equal` and `teammate` it asks at --rate, and from the 20th second another tenant with
the same target, or a script of its own, asks at --surge. A way is `guard`, `alone`, or a number,
which refuses at once what exceeds so many of the surging requests in flight. Each run prints a line
of JSON, and --plot draws a file of those.
"""

import asyncio
import csv
import json
import math
import random
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import click

from benchmarks.simulated.loads import Run
from benchmarks.streams import until_idle
from tests.support.gateway import OwnEnvoy

SURGE_AT, SETTLING_SECONDS, LAST_SECONDS = 20, 20, 15
PROMPT_SIZES = ((0, 500), (500, 2000), (2000, 4000), (4000, 10**9))


@dataclass
class Options:
    trace: Path
    rate: float
    surge: float
    seconds: float
    first_token_seconds: float
    tokens_per_second: float
    shrink: int


class Surge(Run):
    """Sizes come from the trace, in its order, and arrivals are a seeded Poisson process."""

    def __init__(self, ports: list[int], case: str, cap: float, options: Options) -> None:
        super().__init__(ports, options.seconds)
        self._case, self._cap, self._options, self._in_flight = case, cap, options, Counter()
        self.extra = {name: {"ignore_eos": options.shrink > 1} for name in ("chat", "surge")}
        for name, body in self.extra.items() if case == "teammate" else ():
            body["user"] = name
        self.known_as = {"surge": "chat"} if case == "teammate" else {}

    async def chat(self) -> None:
        await self._arrivals("chat", self._options.rate, 0)

    async def surge(self, _: Run) -> None:
        if self._case != "overload":
            await self._arrivals("surge", self._options.surge, SURGE_AT)

    async def _arrivals(self, name: str, rate: float, at: float) -> None:
        rows = list(csv.reader(self._options.trace.read_text().splitlines()))[1:]
        chance, began = random.Random(name), time.monotonic()
        async with asyncio.TaskGroup() as group:
            for _, prompt, output in cycle(rows):
                at += chance.expovariate(rate)
                await asyncio.sleep(began + at - time.monotonic())
                sizes = (max(2, int(each) // self._options.shrink) for each in (prompt, output))
                group.create_task(self._ask(name, *sizes))

    async def _ask(self, name: str, prompt: int, output: int) -> None:
        is_capped = name == "surge" or self._case == "overload"
        if is_capped and self._in_flight[name] >= self._cap:
            self.calls[name].append({"began": time.monotonic(), "refused": 429, "prompt": prompt})
            return
        self._in_flight[name] += 1
        # A real model takes no length from us, so there max_tokens ends the reply.
        max_tokens = 4096 if self._options.shrink == 1 else output
        await self.ask(name, prompt, output, max_tokens, stream=True)
        self._in_flight[name] -= 1

    def summary(self, calls: list[dict]) -> dict:
        since = self.ended - self.seconds + SETTLING_SECONDS + SURGE_AT * (self._case != "overload")
        judged = [each for each in calls if since < each["began"] < self.ended - LAST_SECONDS]
        started = [each for each in judged if "refused" not in each]
        timely, seconds = sum(map(self._is_on_time, started)), self.ended - LAST_SECONDS - since
        sizes = [[c for c in judged if low <= c["prompt"] < high] for low, high in PROMPT_SIZES]
        return {
            "asked": len(judged),
            "started": len(started),
            "on_time": timely,
            "offered_per_second": round(len(judged) / seconds, 2),
            "on_time_per_second": round(timely / seconds, 2),
            "finished": sum(each.get("ended", 0) > since for each in calls),
            "refused_by_prompt": [f"{sum('refused' in c for c in e)}/{len(e)}" for e in sizes],
            "slowest_refusal": round(max(e.get("refused_after", 0) for e in judged), 2),
        }

    def _is_on_time(self, call: dict) -> bool:
        """A reply that the end of the run cuts off is judged by its events so far."""
        options, first = self._options, call.get("first", self.ended)
        tokens = (
            call["usage"]["completion_tokens"] if "usage" in call else call.get("events", 1) - 1
        )
        seconds = call.get("ended", self.ended) - first
        soon = first - call["began"] <= options.first_token_seconds
        return soon and "cut" not in call and tokens - 1 >= seconds * options.tokens_per_second


def run_once(case: str, way: str, ports: list[int], options: Options) -> dict:
    for port in ports:
        asyncio.run(until_idle(port))
    target = {key: getattr(options, key) for key in ("first_token_seconds", "tokens_per_second")}
    tenant = {"target": target, "when_late": "refuse" if case == "overload" else "serve"}
    policy = {"engine": {"url": [f"http://127.0.0.1:{port}" for port in ports]}}
    policy["tenants"] = {"chat": tenant, "surge": tenant}
    with ExitStack() as stack:
        if way == "guard":
            ports = [stack.enter_context(OwnEnvoy(policy, "--trust-headers")).http_port]
            # A guard is ready before its first judge is, and that is no part of the load.
            time.sleep(3)
        run = Surge(ports, case, int(way) if way.isdigit() else math.inf, options)
        return {"case": case, "way": way, "rate": options.rate} | asyncio.run(run.run(run.surge))


def draw(runs: list[dict], file: Path) -> None:
    from matplotlib import pyplot

    points = defaultdict(dict)
    for run in (each for each in runs if each["case"] == "overload"):
        line = points["cap" if run["way"].isdigit() else run["way"]]
        point = run["chat"]["on_time_per_second"], run["chat"]["offered_per_second"]
        line[run["rate"]] = max(point, line.get(run["rate"], point))
    figure, panel = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for way, style, label in (
        ("guard", "*-C1", "the guard, given only the target"),
        ("cap", "o-C7", "the best fixed cap, which refuses the rest"),
        ("alone", "X-k", "vLLM alone"),
    ):
        on_time, offered = zip(*(points[way][rate] for rate in sorted(points[way])), strict=True)
        panel.plot(offered, on_time, style, label=label, markersize=12 if way == "guard" else 6)
    panel.set(xlabel="Requests offered a second", ylabel="Requests on time a second", xlim=0)
    panel.set_title("Goodput under overload (simulated 70B model)")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, loc="center right")
    figure.savefig(file, dpi=110)


@click.command(help=__doc__)
@click.argument("case", type=click.Choice(["overload", "equal", "teammate"]), required=False)
@click.argument("ways", nargs=-1)
@click.option("--port", "ports", multiple=True, default=[8000], help="Each replica's, on loopback.")
@click.option("--trace", type=Path, help="The conversation file of the Azure LLM inference trace.")
@click.option("--rate", default=1.5, help="In requests a second.")
@click.option("--surge", default=14.0, help="In requests a second.")
@click.option("--seconds", default=300.0)
@click.option("--first-token-seconds", default=1.0)
@click.option("--tokens-per-second", default=25.0)
@click.option("--shrink", default=1, help="Divides the trace's sizes, for a real vLLM on a CPU.")
@click.option("--plot", nargs=2, type=Path, help="A file of earlier runs, and the picture.")
def main(case, ways, ports, plot, **options) -> None:
    if plot:
        draw(list(map(json.loads, plot[0].read_text().splitlines())), plot[1])
        return
    if not (case and options["trace"]):
        raise click.UsageError("A run needs a case and --trace.")
    for way in ways or ("alone", "guard"):
        print(json.dumps(run_once(case, way, list(ports), Options(**options))), flush=True)


if __name__ == "__main__":
    main()
