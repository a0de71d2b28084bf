"""What the pipeline sees of the place where one request is judged."""

import logging
import struct
import time
import traceback
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, TypeVarTuple

from admission.bounds.findings import Findings, refusing, violation
from admission.bounds.review import Review
from admission.v1 import verdict_pb2 as pb

log = logging.getLogger(__name__)

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# It comes before each answer of a judge.
LENGTH = struct.Struct("!Q")
RETRY_SECONDS = 5.0


class Unjudged(Exception):
    """The stages did not come to an end."""

    def findings(self) -> Findings:
        raise NotImplementedError


class JudgingFailed(Unjudged):
    """A fault of ours. The message is for the log, and holds nothing of the request."""

    def findings(self) -> Findings:
        log.error("Judging a request failed: %s", self)
        message = "The request could not be checked, by a fault of this service."
        return refusing(violation(pb.REASON_INTERNAL, pb.BOUND_JUDGING, "", message))


class TooSlow(Unjudged):
    """The message is for the caller."""

    def findings(self) -> Findings:
        found = violation(pb.REASON_OVERLOADED, pb.BOUND_JUDGING_SECONDS, "", str(self))
        return refusing(found, RETRY_SECONDS)


class TooLarge(Unjudged):
    def findings(self) -> Findings:
        message = "The request takes too much memory to check. Send fewer values in it."
        return refusing(violation(pb.REASON_LIMIT_EXCEEDED, pb.BOUND_JUDGING, "", message))


class Desk(Protocol):
    async def run(self, stage: Callable[[Review, *Arguments], T], *arguments: *Arguments) -> T:
        """Call a method of the request's Review, wherever that is. Raises Unjudged."""


class LoopDesk:
    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        self._review = Review()

    async def run(self, stage: Callable[[Review, *Arguments], T], *arguments: *Arguments) -> T:
        began = time.thread_time()
        try:
            return attempt(self._review, stage, arguments)
        finally:
            self.cpu_seconds += time.thread_time() - began


def attempt(review: Review, stage: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    try:
        return stage(review, *arguments)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A tokenizer's panic is no Exception.
        # The error's own message might quote the prompt.
        where = "".join(traceback.format_tb(error.__traceback__))
        raise JudgingFailed(f"{type(error).__name__} at\n{where}") from None
