"""One job's output on its way from the sampler to a caller."""

import asyncio
from collections.abc import Callable
from enum import Enum

from admission.capacity.lease import Lease, Usage
from admission.internal.v1.sampler_pb2 import Progress
from admission.v1 import generation_pb2
from admission.v1.generation_pb2 import ChoiceDelta


class Ending(Enum):
    """With what the caller is told."""

    FINISHED = ""
    FAILED = "The sampler failed on this request."
    SAMPLER_LOST = "The sampler stopped in mid-stream."


class Generation:
    """Buffers deltas, so that the sampler's stream never waits for one caller."""

    def __init__(self, lease: Lease, cancel: Callable[[], None]) -> None:
        self.ending: Ending | None = None
        # As the caller sees it, without the tokens of beams that lost.
        self.usage = generation_pb2.Usage(prompt_tokens=lease.measured.cost.prompt_tokens)
        self._lease = lease
        self._cancel = cancel
        lease.use(Usage(prompt_tokens=lease.measured.cost.prompt_tokens))
        self._deltas: list[ChoiceDelta] = []
        self._news = asyncio.Event()

    async def take(self) -> tuple[list[ChoiceDelta], Ending | None]:
        """All deltas since the last call, and the ending if no more will come."""
        await self._news.wait()
        self._news.clear()
        deltas, self._deltas = self._deltas, []
        return deltas, self.ending

    def close(self) -> None:
        """The caller has left. The room comes back when the sampler confirms."""
        if not self.ending:
            self._cancel()

    def advance(self, progress: Progress) -> None:
        self._lease.use(Usage(output_tokens=progress.generated_tokens))
        self.usage.cached_tokens += progress.cached_tokens
        for delta in progress.deltas:
            self.usage.completion_tokens += len(delta.token_ids)
            # A copy, or one slow caller would keep every job's share of the step in memory.
            self._deltas.append(ChoiceDelta())
            self._deltas[-1].CopyFrom(delta)
            self._news.set()
        if progress.gone:
            self.end(Ending.FAILED if progress.failed else Ending.FINISHED)

    def end(self, ending: Ending) -> None:
        self.ending = ending
        self._news.set()
        self._lease.end()
