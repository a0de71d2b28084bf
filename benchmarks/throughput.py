"""The server's CPU time for an ordinary request, with 16 in flight, beside its floors."""

import http.client
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc

from benchmarks.decisions import EMPTY, prompts
from benchmarks.gateway import body, post
from benchmarks.measure import cost, in_turn
from benchmarks.rig import ROUNDS, Rig, Trial, cpu_seconds
from tests.support.gateway import OwnEnvoy
from tests.support.models import SMOL
from tests.support.processes import Envoy, Process
from tests.support.upstream import Upstream

IN_FLIGHT, CALLS = 16, 1600


def side_by_side(
    server: Process, caller: Callable[[], Callable[[Any], object]], inputs: list[Any]
) -> Trial:
    """Each round has inputs of its own, since the tokenizer remembers words."""
    rounds = (inputs[turn::ROUNDS] for turn in range(ROUNDS))

    def spent() -> float:
        envoy = cpu_seconds(server.envoy.pid) if isinstance(server, OwnEnvoy) else 0
        return cpu_seconds(server.process.pid) - envoy

    def trial() -> float:
        sent, before = next(rounds), spent()
        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            list(pool.map(lambda n: list(map(caller(), sent[n::IN_FLIGHT])), range(IN_FLIGHT)))
        return (spent() - before) / len(sent)

    return trial


def checks(rig: Rig) -> None:
    wires = prompts(rig, 200, CALLS * ROUNDS)
    assert rig.verdict(wires[0]) == "admitted"
    with grpc.insecure_channel(rig.floor_address) as channel:
        floors = (
            side_by_side(rig.floor_server, partial(channel.unary_unary, method), wires)
            for method in ("/floor/tokenize", EMPTY)
        )
        ours, tokenizing, empty = in_turn(
            ROUNDS, side_by_side(rig.guard, lambda: rig.check, wires), *floors
        )
    cost("Check of 200 tokens / a handler that parses and tokenizes", ours, tokenizing, 1.5)
    cost("Check of 200 tokens / an empty handler", ours, empty)


def through(port: int) -> Callable[[bytes], None]:
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def call(sent: bytes) -> None:
        assert post(connection, "/v1/completions", sent) == 200

    return call


def leases(rig: Rig) -> None:
    bodies = [body(rig.texts.of_tokens(200)) for _ in range(CALLS // 2 * ROUNDS)]
    with (
        Upstream(model=SMOL) as engine,
        Envoy("ext-proc.yaml", {50051: rig.guard.port, 8000: engine.server_port}) as guarded,
        Envoy("ext-proc.yaml", {50051: rig.floor_port, 8000: engine.server_port}) as bare,
        OwnEnvoy({"engine": {"url": engine.url, "max_sequences": 256}}, keeps_record=True) as own,
    ):
        whole, apart, floor = in_turn(
            ROUNDS,
            side_by_side(own, partial(through, own.http_port), bodies),
            side_by_side(rig.guard, partial(through, guarded.port), bodies),
            side_by_side(rig.floor_server, partial(through, bare.port), bodies),
        )
    cost('A request of `admission guard` / ext_proc that says "continue"', whole, floor, 2)
    cost("The same with Envoy apart, and no engine followed", apart, floor, 2)


if __name__ == "__main__":
    with Rig() as running:
        checks(running)
        leases(running)
