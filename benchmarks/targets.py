"""A latency target beside a backlog on a simulated GPU engine: vLLM's priority, caps, a guard.

Start the engine with benchmarks/simulated/serve.sh. A way is `priority`, `guard`, `flex`, or a
number, which is vLLM's priority with so many of the backlog's requests at once. With `flex`, both
kinds of work are one tenant's. Each run prints a line of JSON, and --plot draws a file of those.
"""

import asyncio
import json
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

from benchmarks.scale import measure, new_guard
from benchmarks.simulated.day import BACKLOGS, Chat, Day
from benchmarks.streams import until_idle

TITLES = {"short": "Short jobs", "summaries": "Summaries", "coding": "Coding agents"}


def run_once(backlog: str, way: str, ports: list[int], seconds: float, chat: Chat) -> dict:
    for port in ports:
        asyncio.run(until_idle(port))
    load = partial(BACKLOGS[backlog], callers=int(way)) if way.isdigit() else BACKLOGS[backlog]
    with ExitStack() as stack:
        if way in ("guard", "flex"):
            target = {k: getattr(chat, k) for k in ("first_token_seconds", "tokens_per_second")}
            tenants = {"chat": {"priority": 1, "target": target}, "batch": {"preemptible": True}}
            guard = stack.enter_context(new_guard(ports, tenants))
            run = Day([guard.http_port], seconds, chat)
            if way == "flex":
                run.extra, run.known_as = {"batch": {"service_tier": "flex"}}, {"batch": "chat"}
        else:
            run = Day(ports, seconds, chat, {"chat": {"priority": -1}})
        figures = {"backlog": backlog, "way": way} | measure(run, load, ports)
        if way in ("guard", "flex"):
            late = guard.metric("admission_target_requests_total", outcome="late")
            figures["late_by_the_guards_count"] = late
        return figures


def draw(runs: list[dict], file: Path) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 3, figsize=(9, 3.4), sharey=True, layout="constrained")
    for panel, (backlog, title) in zip(panels, TITLES.items(), strict=True):
        points = defaultdict(list)
        for run in (each for each in runs if each["backlog"] == backlog):
            way, point = run["way"], (run["batch"]["done"] / 5, 100 * run["chat"]["on_time"])
            points["cap" if way.isdigit() else way].append(point)
            if way.isdigit():
                panel.annotate(
                    way, point, (-4, -12), textcoords="offset points", size=8, ha="right"
                )
        for way, style, label in (
            ("priority", "Xk", "vLLM's own priority"),
            ("cap", "o-C7", "a fixed cap on the backlog"),
            ("guard", "*C1", "the guard, given only the target"),
        ):
            size = 16 if way == "guard" else 6
            panel.plot(*zip(*sorted(points[way]), strict=True), style, label=label, markersize=size)
        panel.axhline(95, color="0.85", zorder=0)
        panel.set(title=title, xlabel="The backlog's requests a minute", ylim=(-5, 106))
        panel.set_xlim(0, 1.1 * panel.get_xlim()[1])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Chat requests on time, %")
    panels[0].legend(frameon=False, loc="lower left", fontsize=8)
    figure.suptitle("Chat beside batch work on one engine (simulated 70B model, five minutes each)")
    figure.savefig(file, dpi=110)


@click.command(help=__doc__)
@click.argument("backlog", type=click.Choice(list(BACKLOGS)), required=False)
@click.argument("ways", nargs=-1)
@click.option("--port", "ports", multiple=True, default=[8000], help="Each replica's, on loopback.")
@click.option("--seconds", default=300.0)
@click.option("--trace", type=Path, help="The conversation file of the Azure LLM inference trace.")
@click.option("--rate", default=2.0, help="Chat's requests a second.")
@click.option("--skip", default=0, help="The trace's rows to leave out.")
@click.option("--first-token-seconds", default=1.0)
@click.option("--tokens-per-second", default=25.0)
@click.option("--alternates", is_flag=True, help="Chat is quiet in every other minute.")
@click.option("--plot", nargs=2, type=Path, help="A file of earlier runs, and the picture.")
def main(backlog, ways, ports, seconds, plot, **chat) -> None:
    if plot:
        draw(list(map(json.loads, plot[0].read_text().splitlines())), plot[1])
        return
    if not (backlog and chat["trace"]):
        raise click.UsageError("A run needs a backlog and --trace.")
    for way in ways or ("priority", "guard"):
        print(json.dumps(run_once(backlog, way, ports, seconds, Chat(**chat))), flush=True)


if __name__ == "__main__":
    main()
