"""The server's CPU time for a decision, beside its floor."""

import multiprocessing
import statistics
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from multiprocessing.synchronize import Event
from typing import Any

import click
import grpc

from admission.model import load_model
from benchmarks.costliest import compare_costliest
from benchmarks.measure import cost, in_turn, report, timed
from benchmarks.rig import CHECK, ROUNDS, Rig, wire
from benchmarks.texts import fastest_tokenizer
from tests.support.models import SMOL
from tests.support.requests import judge, request

EMPTY = "/floor/empty"
OVER_LONG = {"660 KB": 660_000, "7 MB": 7_000_000}


def prompts(rig: Rig, tokens: int, count: int) -> list[bytes]:
    texts = (rig.texts.of_tokens(tokens) for _ in range(count))
    return [wire(request(text, stop=["\n\n", "User:"], max_tokens=64)) for text in texts]


def ordinary(rig: Rig) -> None:
    wires = prompts(rig, 200, 500 * ROUNDS)
    times = in_turn(ROUNDS, rig.ours(wires), rig.floor("empty", wires))
    cost("Check of 200 tokens / an empty handler", *times, 2)

    texts = [rig.texts.of_tokens(8000) for _ in range(15 * ROUNDS)]
    shares = (texts[turn::ROUNDS] for turn in range(ROUNDS))
    tokenizer = fastest_tokenizer()

    def encode() -> float:
        share, before = next(shares), time.process_time()
        for text in share:
            tokenizer.encode(text)
        return (time.process_time() - before) / len(share)

    wires = [wire(request(text)) for text in texts]
    ours, alone, served = in_turn(ROUNDS, rig.ours(wires), encode, rig.floor("tokenize", wires))
    cost("Admitting 8,000 tokens / fastokens alone", ours, alone, 1.3)
    cost("The same / a handler that only calls fastokens", ours, served)


def huge_lists(rig: Rig) -> None:
    for bound, key, value in (
        ("stop_strings", "stop", [f"s{n}" for n in range(500_000)]),
        ("bad_words", "bad_words", [f"word{n}" for n in range(50_000)]),
        ("logit_bias", "logit_bias", dict.fromkeys(range(500_000), 1)),
    ):
        for form, sent in (
            ("native", request(**{key: value})),
            ("JSON", {"prompt": "Hi", key: value}),
        ):
            wires = [wire(sent)] * 5 * ROUNDS
            times = in_turn(ROUNDS, rig.ours(wires, bound), rig.parsing(wires))
            cost(f"Refusing {len(value):,} in {key}, {form} / parsing", *times, 1.5)


def over_long(rig: Rig) -> float:
    """Returns the time to admit a full context."""
    for name, size in OVER_LONG.items():
        wires = [wire(request(rig.texts.of_length(size, n))) for n in range(5 * ROUNDS)]
        refusing, admitting, parsing = in_turn(
            ROUNDS,
            rig.ours(wires, "prompt_tokens"),
            rig.ours(prompts(rig, 8100, 5 * ROUNDS)),
            rig.parsing(wires),
        )
        cost(f"Refusing {name} / a full context, plus parsing", refusing, admitting + parsing, 3)
        cost(f"Refusing {name} / parsing", refusing, parsing, 1.5)
    return admitting


def flood(address: str, method: str, wires: list[bytes], began: Event, done: Event) -> None:
    with grpc.insecure_channel(address) as channel:
        for turn in range(100_000):
            channel.unary_unary(method)(wires[turn % len(wires)])
            began.set()
            if done.is_set():
                return


def bystanders(rig: Rig, address: str, method: str, size: int) -> list[float]:
    """The p99 latency of ordinary calls beside a flood of long prompts, and without one."""
    processes = multiprocessing.get_context("spawn")

    def p99() -> float:
        with grpc.insecure_channel(address) as channel:
            call = channel.unary_unary(method)
            times = [timed(partial(call, sent))() for sent in prompts(rig, 200, 1000)]
        return statistics.quantiles(times, n=100)[-1]

    def p99_under_flood() -> float:
        wires = [wire(request(rig.texts.of_length(size, n))) for n in range(20)]
        began, done = processes.Event(), processes.Event()
        sender = processes.Process(
            target=flood, args=(address, method, wires, began, done), daemon=True
        )
        sender.start()
        began.wait(60)
        result = p99()
        assert sender.is_alive()
        done.set()
        sender.join()
        return result

    return in_turn(3, p99_under_flood, p99)


def floods(rig: Rig) -> None:
    for name, size in OVER_LONG.items():
        ours = bystanders(rig, rig.guard.address, CHECK, size)
        cost(f"p99 beside a flood of {name} prompts / quiet", *ours, 5)
        cost("The same for an empty handler", *bystanders(rig, rig.floor_address, EMPTY, size))


def scaling(rig: Rig) -> None:
    model, text = load_model(SMOL), rig.texts.of_tokens

    def peak_bytes(sent: Any) -> int:
        """Of Python's heap, without the server around it."""
        encoded = wire(sent)
        tracemalloc.start()
        judge(None, model, guard=True, wire=encoded)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    shapes: dict[str, Callable[[int], Any]] = {
        "prompt (200 tokens)": lambda times: request(text(200 * times)),
        "messages (10)": lambda times: request([("user", text(20)) for _ in range(10 * times)]),
        "bad words (100)": lambda times: request(
            bad_words=["w" + text(2)[:30] for _ in range(100 * times)]
        ),
    }
    for name, make in shapes.items():
        trials = [rig.ours(wire(make(times)) for _ in range(10 * ROUNDS)) for times in (10, 1)]
        cost(f"Ten times the {name}: time", *in_turn(ROUNDS, *trials), 10)
        large, usual = peak_bytes(make(10)), peak_bytes(make(1))
        detail = f"{large // 1000} against {usual // 1000} KB"
        report(f"Ten times the {name}: memory", detail, large / usual, at_most=10)


def idle(rig: Rig) -> None:
    megabytes = sum(each.memory_info().rss for each in (rig.guard.process, *rig.guard.judges)) / 1e6
    report("A guard's resident memory when idle", "MB", megabytes, at_most=200)


def long_prompts(rig: Rig) -> None:
    compare_costliest(rig, over_long(rig))


PARTS = {
    part.__name__: part for part in (idle, ordinary, huge_lists, floods, scaling, long_prompts)
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts: tuple[str, ...]) -> None:
    with Rig() as rig:
        for name in parts or PARTS:
            PARTS[name](rig)


if __name__ == "__main__":
    main()
