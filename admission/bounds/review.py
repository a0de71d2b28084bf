"""One request's way through the bounds, cheapest first.

`screen` does all that needs no tokenizer, and `measure` the rest. They are separate
so that a spent quota or a full queue can refuse between them. Each stage reports
all that it finds, and after a violation no later stage runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from admission.bounds import bans, cost, job, shape
from admission.bounds.findings import Findings
from admission.bounds.limits import Limits, Room
from admission.bounds.lists import Lists, check_lists
from admission.bounds.numbers import assume_larger_max_tokens, check_numbers
from admission.bounds.prompts import count_prompts
from admission.bounds.request import Malformed, Prompt, Request
from admission.model import Catalog, Model
from admission.v1 import verdict_pb2 as pb
from admission.v1.generation_pb2 import GenerationRequest


class Submission(NamedTuple):
    """A request that nobody has read yet."""

    size: int
    # Raises Malformed, or gives None after recording a violation.
    decode: Callable[[Findings], Request | None]


class Target(NamedTuple):
    """What would run the request."""

    models: Catalog
    # True for somebody else's engine.
    guard: bool
    # Our sampler's room, once it has reported it.
    room: Room | None = None


@dataclass(slots=True)
class Screened:
    request: Request
    model: Model | None
    prompts: list[Prompt]
    lists: Lists


class Passed(NamedTuple):
    cost: pb.Cost
    # What to send on in place of the input, where an adjustment changed it.
    adjusted: GenerationRequest | bytes | None
    # Set when the request is to run on our sampler.
    admitted: job.Admitted | None


class Review:
    def __init__(self, limits: Limits, target: Target) -> None:
        self.findings = Findings(limits)
        self._target = target

    def screen(self, submission: Submission) -> Screened | None:
        says = "The request has {observed} bytes, but at most {limit} are allowed."
        if not self.findings.at_most(pb.BOUND_REQUEST_BYTES, "", submission.size, says):
            return None
        try:
            request = submission.decode(self.findings)
            return self._screen(request) if request else None
        except Malformed as error:
            self._refuse_malformed(error)
            return None

    def measure(self, screened: Screened, to_run: bool = False) -> Passed | None:
        try:
            return self._measure(screened, to_run)
        except Malformed as error:
            self._refuse_malformed(error)
            return None

    def forecast(self, screened: Screened) -> cost.Forecast:
        return cost.forecast(screened.request, screened.prompts, screened.model, self.findings)

    def _screen(self, request: Request) -> Screened | None:
        findings, (models, guard, room) = self.findings, self._target
        model = models.find(request.model)
        if not model and not guard:
            served = models.default.name[-100:] if models.default else "none"
            message = f"model is not served here. Name {served}, or leave it out."
            findings.refuse(pb.REASON_UNSUPPORTED, pb.BOUND_MODEL, "model", message)
        findings.limits = findings.limits.within(model, room)

        prompts = shape.read_prompts(request, findings)
        shape.check_fan_out(request, findings)
        if guard:
            assume_larger_max_tokens(request)
        else:
            shape.check_supported(request, prompts, findings)
        check_numbers(request, guard, findings)
        lists = check_lists(request, model, findings)
        return None if findings.violations else Screened(request, model, prompts, lists)

    def _measure(self, screened: Screened, to_run: bool) -> Passed | None:
        findings, guard = self.findings, self._target.guard
        request, model, lists = screened.request, screened.model, screened.lists

        counted = count_prompts(request, screened.prompts, model, guard, findings)
        banned = bans.tokenize_bans(request, lists, model, findings)
        bans.check_a_token_is_left(request, lists, banned, model, findings)
        if findings.violations:
            return None

        max_tokens = cost.settle_max_tokens(request, counted, model, guard, findings)
        total = cost.check_cost(request, counted, max_tokens, guard, findings)
        if findings.violations:
            return None

        if not guard:
            job.fit_to_sampler(request, lists, findings)
        if to_run and model and not guard:
            built = job.build_job(request, lists, counted.ids, banned, max_tokens, model)
            return Passed(total, None, job.Admitted(built, total))
        return Passed(total, request.rewrite(findings.changes) if findings.changes else None, None)

    def _refuse_malformed(self, error: Malformed) -> None:
        self.findings.refuse(pb.REASON_MALFORMED, pb.BOUND_REQUEST_FORMAT, error.field, str(error))
