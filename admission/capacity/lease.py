"""All that an admitted request holds: quota, room, and its place in the fair share."""

from collections.abc import Callable
from typing import NamedTuple

from admission.bounds.review import Measured
from admission.policy.policy import Tenant
from admission.v1 import verdict_pb2 as pb


class Usage(NamedTuple):
    prompt_tokens: int = 0
    output_tokens: int = 0


class Lease:
    """A stage that gives a request something adds here the way to take it back."""

    def __init__(self, tenant: Tenant, measured: Measured) -> None:
        self.tenant = tenant
        self.measured = measured
        self.admission = pb.Admission()
        self.on_use: list[Callable[[Usage], None]] = []
        self.on_release: list[Callable[[], None]] = []
        self.on_end: list[Callable[[int], object]] = []
        self._used = 0

    @property
    def steps_left(self) -> float:
        """The most tokens that each of its sequences has yet to make, as far as we are told."""
        cost = self.measured.cost
        return (cost.tokens - max(self._used, cost.prompt_tokens)) / cost.sequences

    def use(self, more: Usage) -> None:
        self._used += sum(more)
        for count in self.on_use:
            count(more)

    def release(self) -> None:
        """The engine has let go of the request, though what it used may not be known yet."""
        while self.on_release:
            self.on_release.pop()()

    def end(self) -> None:
        """Settle on the tokens used so far. Only the first call does anything."""
        self.on_use = []
        while self.on_end:
            self.on_end.pop()(self._used)
        self.release()

    def forget_input(self) -> None:
        """Once the request is sent on, a long reply must not keep its megabytes in memory."""
        self.measured = self.measured._replace(adjusted=None, job=None)
