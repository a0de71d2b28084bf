"""What one stream of the sampler suffers from a costly request, and from a busy core."""

import os
import subprocess
import sys

import click

from benchmarks.measure import cost, in_turn, timed
from benchmarks.streams import choose
from tests.support.models import SMOL
from tests.support.processes import Service
from tests.support.requests import request

ROUNDS = 3
LETTERS = "etaoinshr"
AT_THEIR_LIMITS = {
    "logit_bias": dict.fromkeys(range(100, 2148), 1),
    "allowed_token_ids": range(100, 16484),
    "bad_words": ["".join(choose.choices(LETTERS, k=9)) for _ in range(1024)],
    "stop": ["".join(choose.choices(LETTERS, k=256)) for _ in range(32)],
    "stop_token_ids": range(30_000, 30_256),
    "logprobs": 20,
}


def stream(service: Service, tokens: int) -> float:
    sent = request([5] * 8, max_tokens=tokens, ignore_eos=True, temperature=0)
    return timed(lambda: list(service.generate(sent)))() / tokens


def beside_request(service: Service, **params: object) -> float:
    wide = service.generate(request([6] * 8, n=127, max_tokens=40, ignore_eos=True, **params))
    next(wide), next(wide)
    seconds = stream(service, 15)
    wide.cancel()
    return seconds


def beside_process(service: Service) -> float:
    busy = subprocess.Popen([sys.executable, "-c", "for _ in range(10**10): pass"])
    try:
        return stream(service, 100)
    finally:
        busy.kill()
        busy.wait()


@click.command(help=__doc__)
def main() -> None:
    with Service("--model", SMOL, "--cache-tokens", 8192) as service:
        stream(service, 4)
        times = in_turn(
            ROUNDS,
            lambda: beside_request(service, **AT_THEIR_LIMITS),
            lambda: beside_request(service),
        )
        cost("A token beside n = 127 at every limit / a plain one", *times, 2)
        times = in_turn(ROUNDS, lambda: beside_process(service), lambda: stream(service, 100))
        cost(f"A token beside a busy process / alone, {os.cpu_count()} cores", *times)


if __name__ == "__main__":
    main()
