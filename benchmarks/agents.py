"""What agents send: a long history on every turn, a body of screenshots, and real tools."""

import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from pathlib import Path

import click

from benchmarks.measure import cost, in_turn, report
from benchmarks.rig import ROUNDS, cpu_seconds
from benchmarks.texts import Texts
from tests.cases.guard import CHAT, asking, chat, image, png_header
from tests.support.gateway import Guarded
from tests.support.models import SMOL

FLAGS = ("--model", SMOL, "--context-tokens", 131_072, "--judges", 1)


def history(guarded: Guarded) -> None:
    """100,000 tokens in 100 messages, then the same with one more."""
    texts, messages, roles = Texts(), [], count()

    def turn(new_messages: int, fresh: bool) -> float:
        if fresh:
            messages.clear()
        for _ in range(new_messages):
            role = ("user", "assistant")[next(roles) % 2]
            messages.append({"role": role, "content": texts.of_tokens(1000)})
        before = cpu_seconds(guarded.service.process.pid)
        assert guarded.post(CHAT, chat(*messages)).status == 200
        return cpu_seconds(guarded.service.process.pid) - before

    first, later = in_turn(ROUNDS, lambda: turn(100, fresh=True), lambda: turn(1, fresh=False))
    cost("A turn that adds 1,000 tokens to 100,000 / the first", later, first, 0.2)


def screenshots() -> None:
    parts = [image(png_header(1920, 1080)[:-4] + base64.b64encode(os.urandom(2_250_000)).decode())]
    body = json.dumps(asking([*parts * 10, "Describe these 🙂"]), ensure_ascii=False).encode()
    for way in ("ext_proc", "Check"):
        with Guarded({}, *FLAGS) as guarded:
            guarded.post(CHAT, asking([image(png_header(9, 9)), "word " * 2000]))
            family = [guarded.service.process, *guarded.service.judges]
            before = most = sum(each.memory_info().rss for each in family)
            with ThreadPoolExecutor(1) as pool:
                sending = (
                    (guarded.service.check, body) if way == "Check" else (guarded.post, CHAT, body)
                )
                call = pool.submit(*sending)
                while not wait([call], timeout=0.001).done:
                    most = max(most, sum(each.memory_info().rss for each in family))
            assert (
                call.result().HasField("admission")
                if way == "Check"
                else call.result().status == 200
            )
            peak = most - before
        detail = f"{peak / 1e6:.0f} against {len(body) / 1e6:.0f} MB"
        report(
            f"Peak memory for a body of images / its size, {way}",
            detail,
            peak / len(body),
            at_most=3,
        )


def real_tools(guarded: Guarded, file: Path) -> None:
    tools = json.loads(file.read_bytes())
    for choice in ("auto", "required"):
        verdict = guarded.post(CHAT, chat(tools=tools, tool_choice=choice)).verdict
        print(f"{len(tools)} tools with tool_choice {choice}: {verdict}")


@click.command(help=__doc__)
@click.option("--tools", type=Path, help="A JSON list of tools in the chat API's form.")
def main(tools: Path | None) -> None:
    with Guarded({}, *FLAGS) as guarded:
        history(guarded)
        if tools:
            real_tools(guarded, tools)
    screenshots()


if __name__ == "__main__":
    main()
