"""Thousands of open streams through the shipped Envoy file, and of `Check`s at once."""

import asyncio

import click

from benchmarks.measure import report, timed
from tests.support.crowds import allow_many_sockets, check_at_once, hold_streams
from tests.support.gateway import Guarded


@click.command(help=__doc__)
@click.option("--streams", default=5000)
@click.option("--checks", default=10_000)
def main(streams: int, checks: int) -> None:
    allow_many_sockets()
    with Guarded({}) as guarded:
        seconds = timed(lambda: asyncio.run(hold_streams(guarded, streams)))()
        report("Seconds to open, finish and bill all streams", f"{streams:,}", seconds)
        seconds = timed(lambda: asyncio.run(check_at_once(guarded.service, checks)))()
        report("Seconds until each Check has a verdict", f"{checks:,}", seconds)


if __name__ == "__main__":
    main()
