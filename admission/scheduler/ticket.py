"""All that the scheduler knows of a request: whose, how urgent, how large, and its history."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from admission.scheduler.room import NO_ROOM, Lack, Room

# The hash of a prompt up to some point, and its tokens up to there.
Blocks = Sequence[tuple[bytes, int]]


# A preemptible request is started at most this often. Envoy would not retry it for ever.
MOST_ATTEMPTS = 10
# Below any that a policy can give.
FLEX_PRIORITY = -(10**9)


class Target(NamedTuple):
    first_token_seconds: float = math.inf
    # For each later token, on average.
    token_seconds: float = math.inf

    def is_kept(self, first_token: float | None, last_token: float, tokens: float) -> bool:
        """Both times count from the request's arrival. Without a stream, only the last is known."""
        later = self.token_seconds * (tokens - 1) if tokens > 1 else 0
        if first_token is None:
            return last_token <= self.first_token_seconds + later
        soon = first_token <= self.first_token_seconds
        return soon and (not later or last_token - first_token <= later)


class Terms(NamedTuple):
    """What the policy says of a tenant's place."""

    tenant: str
    weight: float = 1
    priority: int = 0
    preemptible: bool = False
    # The policy lists another tenant of its priority or above, so it leaves some room free.
    has_rivals: bool = False
    most_running: float = math.inf
    most_running_per_user: float = math.inf
    target: Target | None = None
    flex: bool = False

    @property
    def line(self) -> str:
        """A tenant's flex requests wait, and take their turns, apart from its others."""
        return f"{self.tenant}\0flex" if self.flex else self.tenant

    def for_flex(self) -> "Terms":
        below_all = self._replace(priority=FLEX_PRIORITY, has_rivals=True, target=None)
        return below_all._replace(flex=True, preemptible=True)


class State(Enum):
    NEW = auto()
    WAITING = auto()
    RUNNING = auto()
    RELEASED = auto()


@dataclass(eq=False, slots=True)
class Ticket:
    """Times are on the queue's clock. A step gives each of a request's sequences one token."""

    terms: Terms
    prompt_tokens: int = 0
    sequences: int = 1
    most_steps: float = 0
    user: str = ""
    blocks: Blocks = ()
    # The hash of a chat's first turn.
    opening: bytes = b""
    # Text that the engine tokenizes and its model never reads.
    surplus_bytes: int = 0
    # Which of the queue's engines it is for, and the address of the only replica that can run it.
    engine: str = ""
    pinned: str | None = None
    attempt: int = 1
    # How long its client had waited before it joined.
    age: float = 0
    adapter: str = ""
    # Tells its holder that it has been started, turned away or preempted.
    notify: Callable[[], None] = lambda: None

    # The rest is the scheduler's to write.
    state: State = State.NEW
    joined_at: float = 0
    # From then on it is about to be refused for its wait.
    urgent_at: float = math.inf
    # What it last waited for, if it had to.
    lack: Lack | None = None
    # It was turned away to make a place for a user who has fewer waiting.
    displaced: bool = False
    # Its room is wanted back, so its holder must end it.
    preempted: bool = False
    # Its tenant, or its user within that, was below its share when it started.
    light: bool = False
    # The replica that has its conversation, and whether room is held for it there.
    home: str | None = None
    expected: bool = False
    # The replica that runs it.
    address: str | None = None
    started_at: float = 0
    first_token_at: float = 0
    seconds_run: float = 0
    # Under a target: the time for reading prompts beside it that could not be held back.
    reading_beside: float = 0
    # Where among its tenant's outputs its own is taken to lie, from 0 to 1, and that length.
    quantile: float = 0
    likely_steps: float = 0
    size: Room = NO_ROOM
    # The part of its prompt that the replica should have cached.
    cached_tokens: int = 0
    steps_run: float = 0
    # Its part of the steps' time so far.
    engine_seconds: float = 0

    @property
    def steps_left(self) -> float:
        return max(0, self.likely_steps - self.steps_run)

    @property
    def may_be_taken_back(self) -> bool:
        return self.terms.preemptible and not self.preempted

    @property
    def dearness(self) -> tuple[int, bool, float]:
        """The lowest priority is taken back first, and within it the least work."""
        return self.terms.priority, self.attempt >= MOST_ATTEMPTS, self.engine_seconds

    @property
    def runs_model(self) -> bool:
        """Otherwise it only has text counted."""
        return bool(self.prompt_tokens or self.most_steps)

    @property
    def continues(self) -> bool:
        """It goes on from an earlier request, on that one's replica."""
        return self.expected or self.pinned is not None

    @property
    def first_choice(self) -> str | None:
        return self.home if self.pinned is None else self.pinned


class Usage(NamedTuple):
    """What an engine said of a request that it served. A figure is None if it didn't say."""

    output_tokens: int | None = None
    cached_tokens: int | None = None
    # By its client's clock, if its tenant has a target.
    on_time: bool | None = None
