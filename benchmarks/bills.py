"""Our bills against a running vLLM's own counters, for each API, with the vendors' SDKs."""

import time
from collections.abc import Callable
from types import SimpleNamespace

import anthropic
import click
import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.texts import Texts
from tests.support.gateway import Guarded
from tests.support.models import SMOL
from tests.support.processes import http_get

COUNTERS = ("prompt_tokens_total", "prompt_tokens_cached_total", "generation_tokens_total")


def calls(url: str, text: str) -> dict[str, Callable[[bool], object]]:
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    chat = {"model": SMOL, "messages": [{"role": "user", "content": text}], "max_tokens": 24}
    return {
        "chat": lambda stream: gpt.chat.completions.create(**chat, stream=stream),
        "completions": lambda stream: gpt.completions.create(
            model=SMOL, prompt=text, stream=stream
        ),
        "responses": lambda stream: gpt.responses.create(
            model=SMOL, input=text, max_output_tokens=24, stream=stream
        ),
        "messages": lambda stream: claude.messages.create(**chat, stream=stream),
    }


@click.command(help=__doc__)
@click.option("--port", default=8000, help="Where the engine listens on loopback.")
def main(port: int) -> None:
    with Guarded({}, "--model", SMOL, engine=SimpleNamespace(server_port=port)) as guarded:

        def totals() -> list[float]:
            time.sleep(1)
            page = text_string_to_metric_families(http_get(f"http://127.0.0.1:{port}/metrics")[1])
            theirs = {each.name: each.value for family in page for each in family.samples}
            ours = guarded.service.metric
            return [
                ours("admission_usage_tokens_total", kind="prompt"),
                ours("admission_cached_tokens_total"),
                ours("admission_usage_tokens_total", kind="output"),
                *(theirs[f"vllm:{name}"] for name in COUNTERS),
            ]

        before, url = totals(), f"http://127.0.0.1:{guarded.envoy.port}"
        print("Prompt, cached and output tokens:")
        for name, call in calls(url, Texts().of_tokens(300)).items():
            for stream in (False, True):
                reply = call(stream)
                if stream:
                    list(reply)
                now = totals()
                used, before = [int(a - b) for a, b in zip(now, before, strict=True)], now
                verdict = "equal" if used[:3] == used[3:] else "DIFFERENT"
                print(f"{name:12} {stream=!s:6} ours {used[:3]}, vLLM's {used[3:]}: {verdict}")


if __name__ == "__main__":
    main()
