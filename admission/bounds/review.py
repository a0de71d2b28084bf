"""The two stages that judge a request, cheapest first.

`screen` does all that needs no tokenizer, and `measure` the rest. They are separate so that a
spent quota or a full queue can refuse between them. Each returns its Findings, and a result
unless those refuse the request.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from admission.bounds import bans, cost, estimates, grammar, images, lists, numbers, prompts, shape
from admission.bounds.findings import NOTHING, Checks, Findings, Reading, judge
from admission.bounds.limits import Limits
from admission.bounds.request import Change, Delivery, Purpose, Request, new_values
from admission.bounds.terms import Terms
from admission.internal.v1.sampler_pb2 import Job
from admission.model import Model
from admission.v1 import verdict_pb2 as pb
from admission.v1.generation_pb2 import GenerationRequest

# Raises Malformed, or gives None after a violation.
Decode = Callable[[Limits], Checks[Request | None]]


class Submission:
    """A request that nobody has read yet."""

    def __init__(self, size: int, decode: Decode) -> None:
        self.size = size
        self._decode = [decode]

    def take(self) -> Decode:
        """It works once, so that a body's megabytes are not kept once they have been read."""
        return self._decode.pop()


class Screened(NamedTuple):
    # With its prompts read and its `changes` made.
    request: Request
    changes: list[Change]
    model: Model | None
    limits: Limits
    terms: Terms

    @property
    def free(self) -> bool:
        """It runs no model that we know of, so nothing is left to measure, charge or wait for."""
        return self.request.purpose in (Purpose.COUNT, Purpose.UNKNOWN)


class Outline(NamedTuple):
    """What the pipeline needs to know between the stages."""

    # "" for one that we don't know.
    model: str
    purpose: Purpose
    free: bool
    charge_quota: bool
    # The least that `measure` can find the request to cost.
    least_tokens: int


class Measured(NamedTuple):
    """It keeps nothing of the parsed request, which may be far larger than its bytes."""

    cost: cost.Cost
    # Its name in the policy or on the command line, and "" for one that we don't know.
    model: str = ""
    adjustments: Sequence[pb.Adjustment] = ()
    # What to send on in place of the input, where an adjustment changed it.
    adjusted: GenerationRequest | bytes | None = None
    # Set when the engine is our sampler.
    job: Job | None = None
    delivery: Delivery = Delivery()
    free: bool = False


class Review:
    """One request on its way through the stages. Only small values leave it."""

    def screen(self, submission: Submission, terms: Terms) -> tuple[Findings, Outline | None]:
        vars(self).clear()
        findings, screened = screen(submission, terms)
        if not screened:
            return findings, None
        self._screened, (request, _, model, limits, _) = screened, screened
        output = cost.wanted_output(request, model, limits)
        each = 1 + shape.width(request) * output.max_tokens
        # If max_tokens is lowered, the longest prompt and its output fill the context.
        self._least = min(len(request.prompts) * each, output.left)
        name = model.name if model else ""
        return findings, Outline(
            name, request.purpose, screened.free, request.charge_quota, self._least
        )

    def likely_tokens(self) -> int:
        """Reads every prompt whole, so only a refusal asks for it."""
        prompts = self._screened.request.prompts
        return self._least + sum(estimates.estimate(each, None) - 1 for each in prompts)

    def measure(self) -> tuple[Findings, Measured | None]:
        screened = self._screened
        del self._screened
        return measure(screened)


def screen(submission: Submission, terms: Terms) -> tuple[Findings, Screened | None]:
    decoding, request = judge(_decode(submission, terms.limits), terms.limits)
    if not request:
        return decoding, None
    model = terms.models.find(request.model)
    limits = terms.limits_for(model, request.purpose)
    screening, screened = judge(_screen(request, model, limits, terms), limits)
    return (decoding | screening)._replace(streams=request.delivery.streams), screened


def measure(screened: Screened) -> tuple[Findings, Measured | None]:
    if screened.free:
        return NOTHING, Measured(cost.Cost(sequences=0, estimated=False), free=True)
    tokenizing, lengths = judge(_tokenize(screened), screened.limits)
    if not lengths:
        return tokenizing, None
    pricing, measured = judge(_price(screened, lengths), screened.limits)
    return tokenizing | pricing, measured


def _decode(submission: Submission, limits: Limits) -> Checks[Request | None]:
    says = "The request has {observed} bytes, but at most {limit} are allowed."
    yield Reading(pb.BOUND_REQUEST_BYTES, "", submission.size, says)
    if submission.size > limits.of(pb.BOUND_REQUEST_BYTES):
        return None
    return (yield from submission.take()(limits))


def _screen(sent: Request, model: Model | None, limits: Limits, terms: Terms) -> Checks[Screened]:
    yield from shape.check_fields(sent, limits)
    sent = sent._replace(prompts=(yield from shape.read_prompts(sent, limits)))
    sent = yield from terms.rules.read(sent, model, terms)
    yield from shape.check_fan_out(sent)
    yield from numbers.check_numbers(sent, limits)
    changes = list(lists.remove_duplicates(sent, limits))
    request = sent.changed(changes)
    yield from lists.check_lists(sent, request.params, model, limits)
    media = [part for prompt in sent.prompts for part in estimates.media_of(prompt)]
    yield from images.check_images(sent.spell("prompts"), media, limits)
    if sent.tools <= limits.of(pb.BOUND_TOOLS):
        yield from grammar.check_grammars(sent.grammars(), limits)
    return Screened(request, changes, model, limits, terms)


def _tokenize(screened: Screened) -> Checks[list[prompts.Length]]:
    request, _, model, limits, terms = screened
    lengths = yield from prompts.count_prompts(request, model, terms, limits)
    banned = yield from bans.tokenize_bans(request, model, limits)
    yield from bans.check_a_token_is_left(request, banned, model)
    return lengths


def _price(screened: Screened, lengths: list[prompts.Length]) -> Checks[Measured]:
    request, changes, model, limits, terms = screened
    rules = terms.rules
    output = cost.fitted_output(cost.wanted_output(request, model, limits), lengths)
    yield from numbers.check_min_tokens(request, rules.ceiling(output))
    changes = [*changes, *rules.fill_in(request, output, limits)]
    job = rules.job(request, model, [length.ids for length in lengths], output.max_tokens)
    held = job is not None or request.params.max_tokens is not None or not output.max_tokens
    total = yield from cost.check_cost(request, model, lengths, output, held)
    values = new_values(changes)
    adjusted = request.rewrite(values) if values else None
    told = [change.told for change in changes]
    return Measured(total, model.name if model else "", told, adjusted, job, request.delivery)
