"""The latency that ext_proc adds through real Envoy, and vLLM's Rust front end as a peer."""

import http.client
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from admission.model.checkpoint import locate
from benchmarks.measure import cost, duration, in_turn, timed
from benchmarks.rig import ROUNDS, Rig, cpu_per_call, wire
from tests.support.gateway import begin, finish
from tests.support.models import SMOL
from tests.support.processes import Envoy, Process, free_port, listens
from tests.support.upstream import Upstream


def body(prompt: str, **fields: Any) -> bytes:
    usual = {"model": SMOL, "prompt": prompt, "max_tokens": 16, "stop": ["\n\n", "User:"]}
    return json.dumps(usual | fields).encode()


def post(connection: http.client.HTTPConnection, path: str, sent: bytes) -> int:
    connection.request("POST", path, sent, {"content-type": "application/json"})
    response = connection.getresponse()
    response.read()
    return response.status


def through_envoy(rig: Rig) -> None:
    ours = ("ext_proc", "rbac", "lua", "ratelimit")
    lines = [f"                  - name: envoy.filters.http.{name}\n" for name in ours]
    without_ours = {line: f"{line}                    disabled: true\n" for line in lines}
    with (
        Upstream() as upstream,
        Envoy("ext-proc.yaml", {50051: rig.guard.port, 8000: upstream.server_port}) as guarded,
        Envoy(
            "ext-proc.yaml", {50051: rig.guard.port, 8000: upstream.server_port}, without_ours
        ) as bare,
    ):

        def round_trip(envoy: Envoy) -> Callable[[], float]:
            connection = http.client.HTTPConnection("127.0.0.1", envoy.port)

            def call(sent: bytes) -> None:
                assert post(connection, "/v1/completions", sent) == 200

            def trial() -> float:
                bodies = [body(rig.texts.of_tokens(200)) for _ in range(300)]
                return statistics.median(timed(lambda sent=sent: call(sent))() for sent in bodies)

            return trial

        with_guard, without = in_turn(ROUNDS, round_trip(guarded), round_trip(bare))

        def streaming(tokens: int, measured: Process) -> Callable[[], float]:
            def call(sent: bytes) -> None:
                # Both last about as long, since an idle process uses some CPU too.
                script = {"x-tokens": tokens, "x-seconds": "0.05" if tokens < 1000 else "0.02"}
                reply = finish(begin(guarded.port, "/v1/completions", sent, headers=script))
                assert reply.body.count(b"river") == tokens

            usage = {"stream": True, "stream_options": {"include_usage": True}}
            bodies = [body("Hi", max_tokens=tokens, **usage)] * 30 * ROUNDS
            return cpu_per_call(measured, call, bodies)

        for name, process, target in (("guard", rig.guard, 1.5), ("Envoy", guarded, None)):
            times = in_turn(ROUNDS, streaming(1000, process), streaming(10, process))
            cost(f"CPU of {name} for a stream of 1,000 tokens / of 10", *times, target)
    cost(
        f"Round trip with ext_proc / without (adds {duration(with_guard - without)})",
        with_guard,
        without,
    )


def against_vllm(rig: Rig, program: Path) -> None:
    port, texts = free_port(), rig.texts
    flags = f"--host 127.0.0.1 --port {port} --max-model-len 8192 --served-model-name {SMOL}"
    arguments = ("render", locate(SMOL, None), *flags.split())
    work = {
        "200 tokens": (300, "admitted", lambda _: body(texts.of_tokens(200))),
        "8,000 tokens": (10, "admitted", lambda _: body(texts.of_tokens(8000))),
        "660 KB prompt": (3, "prompt_tokens", lambda n: body(texts.of_length(660_000, n))),
        "50,000 bad words": (
            1,
            "bad_words",
            lambda _: body("Hi", bad_words=[f"w{n}" for n in range(50_000)]),
        ),
    }
    with Process(program.resolve(), *arguments, env={"VLLM_NO_USAGE_STATS": "1"}) as peer:
        peer.wait_for(lambda: listens(port))
        for name, (calls, verdict, make) in work.items():
            bodies, statuses = list(map(make, range(calls * ROUNDS))), set()
            connection = http.client.HTTPConnection("127.0.0.1", port)

            def render(
                sent: bytes, connection: Any = connection, statuses: set[int] = statuses
            ) -> None:
                statuses.add(post(connection, "/v1/completions/render", sent))

            times = in_turn(
                ROUNDS, rig.ours(map(wire, bodies), verdict), cpu_per_call(peer, render, bodies)
            )
            cost(f"CPU for {name} / vllm-rs (HTTP {statuses})", *times)


@click.command(help=__doc__)
@click.option("--vllm-rs", type=Path, help="The file vllm/vllm-rs out of vLLM 0.35's wheel.")
def main(vllm_rs: Path | None) -> None:
    with Rig() as rig:
        through_envoy(rig)
        if vllm_rs:
            against_vllm(rig, vllm_rs)


if __name__ == "__main__":
    main()
