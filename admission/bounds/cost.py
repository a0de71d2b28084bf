"""The most that a request can use, and whether that can ever be granted."""

from collections.abc import Callable
from typing import NamedTuple

from admission.bounds.findings import Findings, show
from admission.bounds.numbers import check_min_tokens
from admission.bounds.prompts import Counted, guess_tokens
from admission.bounds.request import Prompt, Request
from admission.bounds.shape import width
from admission.model import Model
from admission.v1 import verdict_pb2 as pb

# Keeps a cost within its 64-bit fields when no context is known to clamp it.
ANY_CONTEXT = 2**31


class Forecast(NamedTuple):
    """A request's cost in tokens, before tokenizing."""

    least: int
    # This reads every prompt whole, and only a refusal needs it.
    likely: Callable[[], int]


def forecast(
    request: Request, prompts: list[Prompt], model: Model | None, findings: Findings
) -> Forecast:
    context = model.context_tokens if model else ANY_CONTEXT
    output = len(prompts) * width(request.params) * min(_wanted(request, findings), context)
    # If max_tokens is clamped, the longest prompt and its output fill the context.
    least = min(len(prompts) + output, context)
    return Forecast(least, lambda: sum(map(guess_tokens, prompts)) + output)


def settle_max_tokens(
    request: Request, counted: Counted, model: Model | None, guard: bool, findings: Findings
) -> int:
    """Clients send a large max_tokens as a ceiling, so it is clamped and not refused."""
    asked = request.params.max_tokens
    left = model.context_tokens - max(counted.lengths) if model else ANY_CONTEXT
    max_tokens = min(_wanted(request, findings), left)
    if not guard:
        check_min_tokens(request, max_tokens, findings)
        if asked is not None and asked > left:
            field = request.spell("max_tokens")
            message = (
                f"{field} is {show(asked)}, and was lowered to the {left} left in the context."
            )
            findings.adjust(pb.ADJUSTMENT_KIND_CLAMPED, field, message)
            findings.changes["max_tokens"] = left
    elif not counted.estimated:
        check_min_tokens(request, left, findings)
    return max_tokens


def check_cost(
    request: Request, counted: Counted, max_tokens: int, guard: bool, findings: Findings
) -> pb.Cost:
    sequences = len(request.prompts) * width(request.params)
    prompt_tokens, output_tokens = sum(counted.lengths), sequences * max_tokens
    field = request.spell("max_tokens" if output_tokens >= prompt_tokens else "prompts")
    # The sampler keeps one copy of a prompt for all its sequences, so the two sums are equal.
    for bound, says in (
        (pb.BOUND_REQUEST_TOKENS, "The prompts and their output could take {observed} tokens"),
        (pb.BOUND_CACHE_TOKENS, "The request would hold {observed} tokens of cache"),
    ):
        advice = ", but at most {limit} are allowed. Reduce {field} or the number of sequences."
        findings.at_most(bound, field, prompt_tokens + output_tokens, says + advice)
    return pb.Cost(
        prompt_tokens=prompt_tokens,
        sequences=sequences,
        output_tokens=output_tokens,
        estimated=counted.estimated or (guard and request.params.max_tokens is None),
    )


def _wanted(request: Request, findings: Findings) -> int:
    if request.params.max_tokens is not None:
        return request.params.max_tokens
    default = request.default_max_tokens or findings.limits.default_max_tokens
    return int(min(default, findings.limit(pb.BOUND_MAX_TOKENS)))
