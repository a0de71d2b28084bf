"""The sampler, through the whole service, beside a running vLLM with the same dtype and cores."""

import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import click
import httpx2

from benchmarks.measure import in_turn, report, speed_up, timed
from tests.support.models import SMOL
from tests.support.processes import Service, free_port
from tests.support.requests import request

AT_ONCE = 16
# Before each turn. An engine's threads spin for a while after its last request.
REST_SECONDS = 2
# Unseeded, since a vLLM that has seen a prompt in an earlier run would still have it cached.
choose = random.Random()


class Work(NamedTuple):
    prompt: list[int]
    new_tokens: int
    beams: int | None = None


Client = Callable[[Work], list[int]]


def tokens(count: int) -> list[int]:
    return choose.choices(range(100, 49000), k=count)


def mixed() -> list[Work]:
    sizes = random.Random(0)
    return [Work(tokens(sizes.randint(16, 200)), sizes.randint(8, 96)) for _ in range(32)]


def shared_prefix() -> list[Work]:
    prefix = tokens(1000)
    return [Work(prefix + tokens(20), 32) for _ in range(32)]


LOADS: dict[str, tuple[Callable[[], list[Work]], float]] = {
    "32 mixed requests": (mixed, 1),
    "One stream": (lambda: [Work(tokens(32), 128)], 1),
    "A shared 1,000-token prefix": (shared_prefix, 1),
    "1,500-token prompts": (lambda: [Work(tokens(1500), 16) for _ in range(4)], 1),
    "8 beams": (lambda: [Work(tokens(512), 32, beams=8)], 4),
}


def over_grpc(service: Service, work: Work) -> list[int]:
    how: dict[str, Any] = {"beam_width": work.beams} if work.beams else {"temperature": 0}
    sent = request(work.prompt, max_tokens=work.new_tokens, ignore_eos=True, **how)
    responses = service.generate(sent)
    return [id_ for each in responses for choice in each.choices for id_ in choice.token_ids]


def over_http(client: httpx2.Client, work: Work) -> list[int]:
    """Unstreamed, which is vLLM's quicker way."""
    body = {"prompt": work.prompt, "max_tokens": work.new_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    body |= {"use_beam_search": True, "n": work.beams} if work.beams else {}
    reply = client.post("/v1/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["token_ids"]


def streamed(client: httpx2.Client, work: Work) -> None:
    body = {"prompt": work.prompt, "max_tokens": work.new_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    with client.stream("POST", "/v1/completions", json=body) as reply:
        events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    assert events[-1]["usage"]["completion_tokens"] == work.new_tokens


def rested(work: Callable[[], object]) -> Callable[[], float]:
    return lambda: time.sleep(REST_SECONDS) or timed(work)()


def compare_ways_in(service: Service, port: int, rounds: int) -> None:
    with (
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client,
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        ways = partial(streamed, client), partial(over_grpc, service)
        trials = [rested(lambda way=way: list(pool.map(way, mixed()))) for way in ways]
        speed_up("32 mixed requests, streamed over HTTP / gRPC", *in_turn(rounds, *trials), 0.95)


def compare(name: str, ours: Client, theirs: Client, rounds: int) -> tuple[int, int]:
    """Each round has new prompts, the same for both. Returns equal outputs, and all."""
    make, target = LOADS[name]
    batches = [make() for _ in range(rounds)]
    outputs: dict[Client, list[list[int]]] = {ours: [], theirs: []}

    def trial(client: Client) -> Callable[[], float]:
        left = iter(batches)
        return rested(lambda: outputs[client].extend(pool.map(client, next(left))))

    with ThreadPoolExecutor(AT_ONCE) as pool:
        speed_up(f"{name} / vLLM", *in_turn(rounds, trial(ours), trial(theirs)), target)
    every = [work for batch in batches for work in batch]
    assert [len(made) for made in outputs[ours]] == [work.new_tokens for work in every]
    pairs = zip(every, outputs[ours], outputs[theirs], strict=True)
    equal = [one == other for work, one, other in pairs if not work.beams]
    return sum(equal), len(equal)


@click.command(help=__doc__)
@click.option("--vllm", default="http://127.0.0.1:8000", show_default=True)
@click.option("--dtype", default="float32", show_default=True, help="The one that vLLM was given.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--only", default="", help="Run the loads whose name has this text.")
def main(vllm: str, dtype: str, rounds: int, only: str) -> None:
    flags = ("--dtype", dtype, "--max-sequences", AT_ONCE, "--cache-tokens", 20_000)
    port = free_port()
    with (
        Service("--model", SMOL, "--http-listen", f"127.0.0.1:{port}", *flags) as service,
        httpx2.Client(base_url=vllm, timeout=600) as client,
    ):
        rivals = partial(over_grpc, service), partial(over_http, client)
        for rival in rivals:
            rival(Work(tokens(300), 8))
        counts = [compare(name, *rivals, rounds) for name in LOADS if only in name]
        if only in "HTTP":
            compare_ways_in(service, port, rounds)
    equal, every = map(sum, zip((0, 0), *counts, strict=True))
    report("Greedy outputs that are vLLM's", f"{equal} of {every}", equal / max(every, 1))


if __name__ == "__main__":
    main()
