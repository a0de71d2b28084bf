"""Timing rivals in turn, and printing a figure beside its target."""

import statistics
import time
from collections.abc import Callable


def in_turn(rounds: int, *trials: Callable[[], float]) -> list[float]:
    """Each trial's median. They alternate, so that a noisy spell hits them all."""
    results = [[trial() for trial in trials] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def trial() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return trial


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def report(
    work: str,
    detail: str,
    value: float,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    verdict = ""
    if at_least is not None:
        verdict = f"at least {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict = f"at most {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    print(f"{work:<58} {detail:<30} {value:>7.2f}  {verdict}", flush=True)


def speed_up(work: str, ours: float, peer: float, at_least: float) -> None:
    report(work, f"{duration(ours)} against {duration(peer)}", peer / ours, at_least=at_least)


def cost(work: str, ours: float, floor: float, at_most: float | None = None) -> None:
    report(work, f"{duration(ours)} against {duration(floor)}", ours / floor, at_most=at_most)
