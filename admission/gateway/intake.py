"""A bound on the bytes that are being received at once.

gRPC would otherwise take in every caller's message in parallel, before any check could
run. So handlers are registered as streams, which is the same on the wire, and read in
turn. HTTP/2 flow control keeps the unread messages with their senders.
"""

import asyncio
from collections import deque
from typing import Any

import grpc

from admission.bounds.table import MIB

BUDGET_BYTES = 96 * MIB
# gRPC doesn't tell a message's size before it is read.
UNKNOWN_SIZE = 8 * MIB
# A slow sender keeps its call but loses its turn, so that a few can't block everyone.
TURN_SECONDS = 1.0
# Flow control lets this much of a message in unasked, so a smaller one needs no turn.
LOOKAHEAD_BYTES = 64 * 1024

FLOW_CONTROL_OPTIONS = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", LOOKAHEAD_BYTES),
    ("grpc.http2.max_frame_size", MIB),
]


class Intake:
    def __init__(self) -> None:
        self._free = BUDGET_BYTES
        self._line: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def read(
        self, context: grpc.aio.ServicerContext[bytes, Any], size: int = UNKNOWN_SIZE
    ) -> bytes | None:
        """The call's next message, or None if it has no more."""
        message: object
        if size <= LOOKAHEAD_BYTES:
            message = await context.read()
        else:
            message = await self._read_in_turn(context, min(size, BUDGET_BYTES))
        return message if isinstance(message, bytes) else None

    async def _read_in_turn(
        self, context: grpc.aio.ServicerContext[bytes, Any], size: int
    ) -> object:
        if self._line or size > self._free:
            await self._wait_for_turn(size)
        else:
            self._free -= size

        def end_turn() -> None:
            nonlocal size
            ended, size = size, 0
            self._release(ended)

        overdue = asyncio.get_running_loop().call_later(TURN_SECONDS, end_turn)
        try:
            return await context.read()
        finally:
            overdue.cancel()
            end_turn()

    async def _wait_for_turn(self, size: int) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._line.append((size, turn))
        try:
            await turn
        except asyncio.CancelledError:
            self._release(0 if turn.cancelled() else size)
            raise

    def _release(self, size: int) -> None:
        self._free += size
        while self._line:
            wanted, turn = self._line[0]
            if not turn.cancelled():
                if wanted > self._free:
                    return
                self._free -= wanted
                turn.set_result(None)
            self._line.popleft()
