"""What checks find, as values, and the sentences that say so.

A check is a generator. It yields a Violation for what is wrong under any policy, and a Reading
for what a limit decides. `judge` runs it, and gives its Findings beside its result.
"""

import math
import sys
from collections.abc import Generator, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from admission.bounds.limits import Limits
from admission.bounds.table import BUDGETS, Bound
from admission.request import Malformed
from admission.v1 import verdict_pb2 as pb

T = TypeVar("T")


class Reading(NamedTuple):
    """A value to hold against a bound's limit and its audit limit."""

    bound: Bound
    field: str
    observed: float
    says: str = "{field} is {observed}, but at most {limit} is allowed."
    reason: pb.Reason.ValueType = pb.REASON_LIMIT_EXCEEDED

    def over(self, limit: float) -> pb.Violation:
        message = self.says.format(
            field=self.field, observed=show(self.observed), limit=show(limit)
        )
        return violation(self.reason, self.bound, self.field, message, limit, self.observed)


Checks: TypeAlias = Generator[Reading | pb.Violation, None, T]


class Findings(NamedTuple):
    """Holds the first violation of each bound, so a refusal's size has a bound too."""

    violations: Mapping[Bound, pb.Violation] = {}
    audited: Mapping[Bound, pb.Violation] = {}
    # Each bound's largest reading, whether or not it passed, and the limit that it met.
    observed: Mapping[Bound, tuple[float, float | None]] = {}
    retry_after: float | None = None
    allowances: Mapping[Bound, pb.Allowance] = {}
    # The request asked for a stream, in which some clients look for a refusal.
    streams: bool = False

    def __or__(self, later: "Findings") -> "Findings":
        if self is NOTHING or later is NOTHING:
            return later if self is NOTHING else self
        return Findings(
            {**later.violations, **self.violations},
            {**later.audited, **self.audited},
            {**self.observed, **later.observed},
            max(later.retry_after or 0, self.retry_after or 0) or None,
            _tighter(self.allowances, later.allowances) if later.allowances else self.allowances,
            self.streams or later.streams,
        )

    def refusals(self) -> "Findings":
        """For an early look, whose other readings a later one replaces."""
        return self if self.violations else NOTHING

    def waved_through(self) -> "Findings":
        """As observe mode reports them: what would have refused is only audited."""
        # That one protects another tenant, who is not being observed.
        if found := self.violations.get(pb.BOUND_STORED_RESPONSE):
            return refusing(found)
        return Findings({}, {**self.audited, **self.violations}, self.observed)


NOTHING = Findings()


def _tighter(
    one: Mapping[Bound, pb.Allowance], other: Mapping[Bound, pb.Allowance]
) -> Mapping[Bound, pb.Allowance]:
    """A tenant and its user may each have a quota of the same bound."""

    def left(allowance: pb.Allowance) -> float:
        return allowance.cost_remaining or allowance.remaining

    return {**one, **{b: a for b, a in other.items() if b not in one or left(a) <= left(one[b])}}


def judge(checks: Checks[T], limits: Limits, observes: bool = False) -> tuple[Findings, T | None]:
    """The result is None after a violation, unless violations are only observed."""
    violations: dict[Bound, pb.Violation] = {}
    audited: dict[Bound, pb.Violation] = {}
    observed: dict[Bound, tuple[float, float | None]] = {}
    try:
        while True:
            found = next(checks)
            bound = found.bound
            if not isinstance(found, Reading):
                violations.setdefault(bound, found)
                continue
            limit = limits.enforced.get(bound)
            if bound not in observed or found.observed > observed[bound][0]:
                observed[bound] = (min(found.observed, sys.float_info.max), limit)
            if limit is not None and found.observed > limit:
                if bound not in violations:
                    violations[bound] = found.over(limit)
            elif found.observed > limits.audited.get(bound, math.inf) and bound not in audited:
                audited[bound] = found.over(limits.audited[bound])
    except StopIteration as end:
        result = end.value
    except Malformed as error:
        bound, result = pb.BOUND_REQUEST_FORMAT, None
        violations[bound] = violation(pb.REASON_MALFORMED, bound, error.field, str(error))
    return Findings(violations, audited, observed), None if violations and not observes else result


def judge_one(reading: Reading, limits: Limits) -> Findings:
    return judge((each for each in [reading]), limits)[0]


def refusing(found: pb.Violation, retry_after: float | None = None) -> Findings:
    return Findings({found.bound: found}, retry_after=retry_after)


def count(bound: Bound, field: str, observed: int, things: str) -> Reading:
    says = "{field} has {observed} " + things + ", but at most {limit} are allowed."
    return Reading(bound, field, observed, says)


def invalid(bound: Bound, field: str, value: float, rule: str) -> pb.Violation:
    message = f"{field} is {show(value)}, but it must be {rule}."
    return violation(pb.REASON_INVALID_VALUE, bound, field, message, observed=value)


def violation(
    reason: pb.Reason.ValueType,
    bound: Bound,
    field: str,
    message: str,
    limit: float | None = None,
    observed: float | None = None,
) -> pb.Violation:
    found = pb.Violation(reason=reason, bound=bound, field=field, message=message, limit=limit)
    if observed is not None and is_finite(observed):
        found.observed = max(-sys.float_info.max, min(observed, sys.float_info.max))
    return found


def is_spent_budget(found: pb.Violation) -> bool:
    """It passes only after hours or days, for which no client should be made to wait."""
    return found.bound in BUDGETS and found.reason == pb.REASON_QUOTA_EXHAUSTED


def in_order(violations: Mapping[Bound, pb.Violation]) -> list[pb.Violation]:
    return [violations[bound] for bound in sorted(violations)]


def is_finite(number: float) -> bool:
    """Unlike math.isfinite, this takes an integer of any size."""
    return -math.inf < number < math.inf


def printable(text: str) -> str:
    """With Python's escapes for all that can't be printed."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def show(number: float) -> str:
    """A number for a message: short, however long the caller's was."""
    if isinstance(number, int) and abs(number) >= 10**20:
        return "above 1e20" if number > 0 else "below -1e20"
    return str(number).removesuffix(".0")
