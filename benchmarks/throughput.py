"""The server's CPU time for an ordinary request, with 16 in flight, beside its floor."""

import http.client
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from benchmarks.decisions import EMPTY, prompts
from benchmarks.gateway import body, post
from benchmarks.measure import cost, in_turn
from benchmarks.rig import ROUNDS, Rig, Trial, cpu_seconds
from tests.support.processes import Envoy, Process
from tests.support.upstream import Upstream

IN_FLIGHT, CALLS = 16, 1600


def side_by_side(
    server: Process, caller: Callable[[], Callable[[Any], object]], inputs: list[Any]
) -> Trial:
    """Each round has inputs of its own, since the tokenizer remembers words."""
    rounds = (inputs[turn::ROUNDS] for turn in range(ROUNDS))

    def trial() -> float:
        sent, before = next(rounds), cpu_seconds(server.process.pid)
        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            list(pool.map(lambda n: list(map(caller(), sent[n::IN_FLIGHT])), range(IN_FLIGHT)))
        return (cpu_seconds(server.process.pid) - before) / len(sent)

    return trial


def checks(rig: Rig) -> None:
    wires = prompts(rig, 200, CALLS * ROUNDS)
    assert rig.verdict(wires[0]) == "admitted"
    with grpc.insecure_channel(rig.floor_address) as channel:
        ours = side_by_side(rig.guard, lambda: rig.check, wires)
        floor = side_by_side(rig.floor_server, lambda: channel.unary_unary(EMPTY), wires)
        cost("Check of 200 tokens / an empty handler", *in_turn(ROUNDS, ours, floor), 2.5)


def leases(rig: Rig) -> None:
    def through(envoy: Envoy) -> Callable[[bytes], None]:
        connection = http.client.HTTPConnection("127.0.0.1", envoy.port)

        def call(sent: bytes) -> None:
            assert post(connection, "/v1/completions", sent) == 200

        return call

    bodies = [body(rig.texts.of_tokens(200)) for _ in range(CALLS // 2 * ROUNDS)]
    with (
        Upstream() as engine,
        Envoy("ext-proc.yaml", {50051: rig.guard.port, 8000: engine.server_port}) as guarded,
        Envoy("ext-proc.yaml", {50051: rig.floor_port, 8000: engine.server_port}) as bare,
    ):
        ours = side_by_side(rig.guard, lambda: through(guarded), bodies)
        floor = side_by_side(rig.floor_server, lambda: through(bare), bodies)
        cost('A leased request / ext_proc that says "continue"', *in_turn(ROUNDS, ours, floor), 2)


if __name__ == "__main__":
    with Rig() as running:
        checks(running)
        leases(running)
