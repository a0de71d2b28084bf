"""A light tenant beside a heavy one on a simulated GPU engine: vLLM's own priority, and a guard.

Start the engine with benchmarks/simulated/serve.sh. Each run gets a new guard, which is told
nothing but the engine's url. If SIM_TIMES is set as it is for the engine, each tenant's engine time
is given too.
"""

import asyncio
import json
import os
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.simulated.loads import LOADS, Run
from benchmarks.streams import until_idle
from tests.support.gateway import OwnEnvoy
from tests.support.processes import http_get

TABLE = {
    "short": "Short jobs",
    "reasoning": "Long outputs",
    "overflow": "Outputs that\noutgrow the cache",
    "documents": "40,000-token\nprompts",
    "agents": "Agents' growing\nhistories",
}
COUNTERS = {
    "prompt": "vllm:prompt_tokens_total",
    "output": "vllm:generation_tokens_total",
    "preemptions": "vllm:num_preemptions_total",
}


def counters(port: int) -> dict[str, float]:
    page = text_string_to_metric_families(http_get(f"http://127.0.0.1:{port}/metrics")[1])
    values = {each.name: each.value for family in page for each in family.samples}
    times = Path(os.environ.get("SIM_TIMES", ""))
    seconds = json.loads(times.read_text()) if times.is_file() else {}
    return {key: values[name] for key, name in COUNTERS.items()} | seconds


def new_guard(ports: list[int], tenants: dict) -> OwnEnvoy:
    policy = {
        "engine": {"url": [f"http://127.0.0.1:{port}" for port in ports]},
        "limits": {"queue_seconds": 600, "queued_requests": 1000},
        "tenants": tenants,
    }
    guard = OwnEnvoy(policy, "--trust-headers")
    # A guard is ready before its first judge is, and that is no part of the load.
    time.sleep(3)
    return guard


def measure(run: Run, load, ports: list[int]) -> dict:
    """The run's own figures, and under `engine` the rise of the engines' counters."""
    before = [counters(port) for port in ports]
    figures, rise = asyncio.run(run.run(load)), Counter()
    for port, earlier in zip(ports, before, strict=True):
        rise += Counter(
            {key: round(n - earlier.get(key, 0), 1) for key, n in counters(port).items()}
        )
    return figures | {"engine": dict(rise)}


def run_once(load: str, way: str, port: int, seconds: float, priority: int, tenants: dict) -> dict:
    asyncio.run(until_idle(port))
    with ExitStack() as stack:
        if way == "direct":
            run = Run([port], seconds, {name: {"priority": -1} for name in ("chat", "burst")})
        else:
            urgent = {name: {"priority": priority} for name in ("chat", "burst")}
            tenants = {"batch": {}, "reader": {}, "writer": {}} | urgent | tenants
            run = Run([stack.enter_context(new_guard([port], tenants)).http_port], seconds)
        return measure(run, LOADS[load], [port])


def draw(results: dict[str, dict[str, dict]], file: Path) -> None:
    from matplotlib import pyplot

    figure, panel = pyplot.subplots(figsize=(8, 3.4), layout="constrained")
    loads = [load for load in TABLE if load in results]
    for shift, way, label in (
        (-0.2, "direct", "vLLM's own priority"),
        (0.2, "guard", "with the guard"),
    ):
        waits = [results[load][way]["chat"]["first_token_p90"] for load in loads]
        bars = panel.bar([at + shift for at in range(len(loads))], waits, 0.38, label=label)
        chats = [results[load][way]["chat"] for load in loads]
        says = "{first_token_p90:g} s\nmedian {first_token_p50:g}\n{token_ms_p50} ms/token"
        panel.bar_label(bars, [says.format(**each) for each in chats], size=7)
    panel.set_xticks(range(len(loads)), [TABLE[load] for load in loads])
    panel.set(yscale="log", ylim=(0.03, 2000), ylabel="90th percentile of first tokens")
    panel.set_title("A short question beside another tenant's load (simulated, five minutes)")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, ncols=2)
    figure.savefig(file, dpi=110)


@click.command(help=__doc__)
@click.argument("loads", nargs=-1, type=click.Choice(list(LOADS)))
@click.option("--port", default=8000, help="Where the engine listens on loopback.")
@click.option("--seconds", default=300.0)
@click.option("--way", "ways", multiple=True, type=click.Choice(["direct", "guard"]))
@click.option("--priority", default=0, help="That of the light tenants in the guard's policy.")
@click.option("--tenants", default="{}", help="More of the policy's tenants, as JSON.")
@click.option("--plot", type=Path, help="Draw the first tokens here.")
def main(
    loads: tuple[str, ...], ways: tuple[str, ...], tenants: str, plot: Path | None, **options: float
) -> None:
    results: dict[str, dict[str, dict]] = {}
    for load in loads or TABLE:
        for way in ways or ("direct", "guard"):
            figures = run_once(load, way, tenants=json.loads(tenants), **options)
            results.setdefault(load, {})[way] = figures
            print(load, way, json.dumps(figures), flush=True)
    if plot:
        draw(results, plot)


if __name__ == "__main__":
    main()
