"""The whole guard beside LiteLLM and sglang-router, before one mock engine that answers at once.

Each checks an API key, and logs no line for a request, except that the guard keeps its request log
and its record of usage. Install the peers in environments of their own, and give their programs.
"""

import asyncio
import json
import re
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click

from benchmarks.rig import cpu_seconds
from benchmarks.texts import Texts
from tests.support.gateway import OwnEnvoy
from tests.support.models import SMOL
from tests.support.processes import Process, free_port, http_get, run
from tests.support.upstream import Upstream, whole

IN_FLIGHT, ROUNDS, SECONDS = 32, 5, 3.0
CHOICE = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
REPLY = {"id": "a", "object": "chat.completion", "created": 1, "model": SMOL, "choices": [CHOICE]}
REPLY["usage"] = {"prompt_tokens": 230, "completion_tokens": 2, "total_tokens": 232}


class Engine(Upstream):
    async def _generate(self, request, writer):
        self.received.clear()
        whole(writer, 200, REPLY)


async def load(port: int, key: str, bodies: list[bytes], callers: int) -> list[float]:
    """The latency of each call. Every caller keeps one connection busy."""
    end, latencies = time.monotonic() + SECONDS, []
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\n"
    head = f"{head}content-type: application/json\r\ncontent-length: %d\r\n\r\n".encode()

    async def keep_calling(own: list[bytes]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in own:
            if (began := time.monotonic()) > end:
                break
            writer.write(head % len(body) + body)
            answer = await reader.readuntil(b"\r\n\r\n")
            assert b" 200 " in answer[:20], answer + await reader.read(1000)
            if length := re.search(rb"(?i)content-length: (\d+)", answer):
                await reader.readexactly(int(length[1]))
            else:
                await reader.readuntil(b"\r\n0\r\n\r\n")
            latencies.append(time.monotonic() - began)
        writer.close()

    await asyncio.gather(*(keep_calling(bodies[n::callers]) for n in range(callers)))
    return latencies


def trial(port: int, key: str, server: Process | None, bodies: list[bytes]) -> tuple[float, ...]:
    """Requests a second, CPU seconds for each, and the median latency of a lone caller."""
    alone = statistics.median(asyncio.run(load(port, key, bodies[:300], 1)))
    before, began = cpu_seconds(server.process.pid) if server else 0, time.monotonic()
    calls = len(asyncio.run(load(port, key, bodies[300:], IN_FLIGHT)))
    spent = cpu_seconds(server.process.pid) - before if server else 0
    return calls / (time.monotonic() - began), spent / calls, alone


@click.command(help=__doc__)
@click.option("--litellm", help="Its `litellm`.")
@click.option("--router", help="Its `sglang-router`.")
def main(litellm: str | None, router: str | None) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engine, keys = stack.enter_context(Engine(model=SMOL)), folder / "keys.yaml"
        key = run("admission", "keys", "add", "a", "--keys", keys).stdout.strip()
        policy = {"engine": {"url": engine.url, "max_sequences": 256}, "tenants": {"a": {}}}
        guard = stack.enter_context(OwnEnvoy(policy, "--keys", keys, keeps_record=True))
        ways = {"No gateway": (engine.server_port, key, None)}
        ways["The guard, with its Envoy"] = guard.http_port, key, guard

        def start(name: str, ready: str, *command: object, **options) -> None:
            place = "--host", "127.0.0.1", "--port", (port := free_port())
            peer = stack.enter_context(Process(*command, *place, **options))
            # Killed outright, LiteLLM would leave its workers behind.
            stack.callback(peer.process.wait, 60)
            stack.callback(peer.process.terminate)
            peer.wait_for(lambda: http_get(f"http://127.0.0.1:{port}{ready}")[0] == 200)
            ways[name] = port, "sk-peer", peer

        if litellm:
            model = {"model": f"hosted_vllm/{SMOL}", "api_base": f"{engine.url}/v1"}
            config = {"model_list": [{"model_name": SMOL, "litellm_params": model}]}
            (file := folder / "litellm.yaml").write_text(json.dumps(config))
            env = {"LITELLM_MASTER_KEY": "sk-peer", "LITELLM_LOG": "ERROR"}
            env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION"}
            flags = "--config", file, "--num_workers", 2
            start("LiteLLM, with 2 workers", "/health/liveliness", litellm, *flags, env=env)
        if router:
            flags = "--worker-urls", engine.url, "--api-key", "sk-peer", "--log-level", "warn"
            flags += "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()
            start("sglang-router", "/readiness", router, "launch", *flags)

        texts, results = Texts(), {name: [] for name in ways}
        # The first round only warms up.
        for _ in range(ROUNDS + 1):
            chats = ([{"role": "user", "content": texts.of_tokens(200)}] for _ in range(3300))
            fields = ({"model": SMOL, "messages": each, "max_tokens": 16} for each in chats)
            bodies = [json.dumps(each).encode() for each in fields]
            for name, way in ways.items():
                results[name].append(trial(*way, bodies))
    for name, rounds in results.items():
        rate, cpu, alone = map(statistics.median, zip(*rounds[1:], strict=True))
        print(
            f"{name:<28}{rate:7.0f} a second{cpu * 1e3:7.2f} ms of CPU{alone * 1e3:7.2f} ms alone"
        )


if __name__ == "__main__":
    main()
