"""Envoy's CPU time for one huge event that arrives slowly, and for each token of a stream."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import click

from benchmarks.measure import cost, in_turn
from benchmarks.rig import Trial, cpu_seconds
from tests.support.gateway import finish
from tests.support.hops import STREAM, Hops, chunk

ROUNDS = 5
WHOLE = STREAM.replace(b"text/event-stream", b"application/json")
HUGE_BYTES, PIECE_BYTES, TOKENS = 8_500_000, 16384, 2000


def document(**choice: object) -> bytes:
    fields = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 1798372960}
    usual = {"index": 0, "text": " river", "logprobs": None, "finish_reason": None}
    whole = fields | {"model": "m", "choices": [usual | choice]}
    return json.dumps(whole, separators=(",", ":")).encode()


def event(data: bytes) -> bytes:
    return b"data: %s\n\n" % data


def in_pieces(body: bytes) -> list[bytes]:
    return [body[start : start + PIECE_BYTES] for start in range(0, len(body), PIECE_BYTES)]


def relay(hops: Hops, head: bytes, pieces: list[bytes], **stamp: object) -> Trial:
    def play() -> None:
        hops.guard.next_try().admit(**stamp)
        with hops.engine.accept() as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.sendall(head)
            for piece in pieces:
                # Envoy then reads each piece by itself.
                time.sleep(0.001)
                connection.sendall(chunk(piece))
            connection.sendall(chunk(b""))

    def trial() -> float:
        before = cpu_seconds(hops.envoy.process.pid)
        with ThreadPoolExecutor(1) as engine:
            engine.submit(play)
            assert finish(hops.begin()).body == b"".join(pieces)
        return cpu_seconds(hops.envoy.process.pid) - before

    return trial


@click.command(help=__doc__)
def main() -> None:
    huge = {
        "text": document(text=" river" * (HUGE_BYTES // 6)),
        "logprobs": document(logprobs=[{"token": " river", "logprob": -0.25}] * (HUGE_BYTES // 35)),
    }
    with Hops() as hops:
        for name, data in huge.items():
            as_event = relay(hops, STREAM, in_pieces(event(data)), hide_usage=True)
            times = in_turn(ROUNDS, as_event, relay(hops, WHOLE, in_pieces(data)))
            cost(f"CPU for 8.5 MB of {name} as one event / as a whole reply", *times, at_most=2)
        tokens = [event(document())] * TOKENS
        metered = relay(hops, STREAM, tokens, hide_usage=True)
        times = in_turn(ROUNDS, metered, relay(hops, STREAM, tokens, lease=None))
        cost("CPU for a streamed token, metered / unmetered", *(each / TOKENS for each in times))


if __name__ == "__main__":
    main()
