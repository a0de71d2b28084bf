"""A working day: `chat` replays real requests on their own clock, and `batch` keeps a backlog.

The trace is the conversation file of the Azure LLM inference trace 2023 (Patel et al., Splitwise;
Azure/AzurePublicDataset on GitHub, CC BY).
"""

import asyncio
import csv
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from benchmarks.simulated.loads import Run, agents

# Requests that begin this close to the end can't be judged.
LAST_SECONDS = 10


@dataclass
class Chat:
    trace: Path
    rate: float = 2
    # The rows before the stretch that is replayed.
    skip: int = 0
    first_token_seconds: float = 1
    tokens_per_second: float = 25
    # It asks nothing in every other minute.
    alternates: bool = False

    def arrivals(self):
        """Each one's time, prompt and output. The first 300 come at `rate` a second."""
        rows = list(csv.reader(self.trace.read_text().splitlines()))[1 + self.skip :]
        times = [datetime.fromisoformat(row[0][:26]).timestamp() for row in rows]
        stretch = 300 / (times[300] - times[0]) / self.rate
        for at, (_, prompt, output) in zip(times, rows, strict=True):
            at = (at - times[0]) * stretch
            if not (self.alternates and at % 120 > 60):
                yield at, int(prompt), max(int(output), 2)


class Day(Run):
    def __init__(self, ports, seconds, chat, extra=None):
        super().__init__(ports, seconds, extra)
        self.wanted = chat

    async def chat(self):
        began = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for at, prompt, output in self.wanted.arrivals():
                await asyncio.sleep(began + at - time.monotonic())
                group.create_task(self.ask("chat", prompt, output, 4096, stream=True))

    def summary(self, calls):
        figures = super().summary(calls)
        if calls is self.calls["chat"]:
            judged = [call for call in calls if call["began"] < self.ended - LAST_SECONDS]
            soon = [call for call in judged if self._is_soon(call)]
            figures["judged"], figures["late_first"] = len(judged), len(judged) - len(soon)
            figures["on_time"] = round(sum(map(self._keeps_pace, soon)) / len(judged), 3)
        return figures

    def _is_soon(self, call):
        return call.get("first", self.ended) - call["began"] <= self.wanted.first_token_seconds

    def _keeps_pace(self, call):
        """A reply that the end of the run cuts off is judged by its events so far."""
        tokens = call["usage"]["completion_tokens"] if "usage" in call else call["events"] - 1
        seconds = call.get("ended", self.ended) - call["first"]
        return "cut" not in call and tokens - 1 >= seconds * self.wanted.tokens_per_second


async def short(run, callers=450):
    await run.keep(callers, lambda: run.ask("batch", 300, run.random.randint(50, 400), 1024))


async def reasoning(run, callers=400):
    await run.keep(callers, lambda: run.ask("batch", 200, run.random.randint(1500, 4000)), 0.01)


def _summary(run):
    return run.ask("batch", run.random.randint(2000, 8000), run.random.randint(50, 250), 1024)


async def summaries(run, callers=120):
    await run.keep(callers, lambda: _summary(run), 0.1)


async def coding(run, callers=32):
    await agents(run, callers)


async def changing(run, callers=450):
    """Short jobs and summaries, by turns for 75 seconds each."""
    began = time.monotonic()

    def ask():
        if (time.monotonic() - began) % 150 > 75:
            return _summary(run)
        return run.ask("batch", 300, run.random.randint(50, 400), 1024)

    await run.keep(callers, ask)


BACKLOGS = {each.__name__: each for each in (short, reasoning, summaries, coding, changing)}
