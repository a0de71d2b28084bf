"""Where the stages of one request run, as the pipeline sees it, and how they can fail."""

import logging
import struct
import time
import traceback
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, TypeVarTuple

from admission.bounds.findings import Findings, refusing, violation
from admission.bounds.validation import Validation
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


class Executor(Protocol):
    async def run(self, stage: Callable[[Validation, *Arguments], T], *arguments: *Arguments) -> T:
        """Call a method of the request's Validation, wherever that is. Raises Unjudged."""


class InlineExecutor:
    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        self._validation = Validation()

    async def run(self, stage: Callable[[Validation, *Arguments], T], *arguments: *Arguments) -> T:
        began = time.thread_time()
        try:
            return attempt(self._validation, stage, arguments)
        finally:
            self.cpu_seconds += time.thread_time() - began


def attempt(validation: Validation, stage: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    try:
        return stage(validation, *arguments)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A tokenizer's panic is no Exception.
        # The error's own message might quote the prompt.
        where = "".join(traceback.format_tb(error.__traceback__))
        raise JudgingFailed(f"{type(error).__name__} at\n{where}") from None
