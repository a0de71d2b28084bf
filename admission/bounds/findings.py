"""What the checks find out about one request, and the sentences that say so."""

import math
import sys
from typing import Any

from admission.bounds.limits import Limits
from admission.bounds.table import Bound
from admission.v1 import verdict_pb2 as pb


class Findings:
    """Holds the first violation of each bound, so a refusal's size has a bound too."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.violations: dict[Bound, pb.Violation] = {}
        self.audited: dict[Bound, pb.Violation] = {}
        self.adjustments: list[pb.Adjustment] = []
        # New values of parameters, by their names in Params.
        self.changes: dict[str, Any] = {}
        # The largest value held against each limit, whether or not it passed.
        self.observed: dict[Bound, float] = {}
        self.retry_after: float | None = None

    def limit(self, bound: Bound) -> float:
        return self.limits.enforced.get(bound, math.inf)

    def at_most(
        self,
        bound: Bound,
        field: str,
        observed: float,
        says: str = "{field} is {observed}, but at most {limit} is allowed.",
        reason: pb.Reason.ValueType = pb.REASON_LIMIT_EXCEEDED,
    ) -> bool:
        """Hold a value against the bound's limit and audit limit. False if that refuses it."""
        if observed > self.observed.get(bound, -1):
            self.observed[bound] = min(observed, sys.float_info.max)
        limit, found = self.limits.enforced.get(bound), self.violations
        if limit is None or observed <= limit:
            limit, found = self.limits.audited.get(bound), self.audited
            if limit is None or observed <= limit:
                return True
        if bound not in found:
            message = says.format(field=field, observed=show(observed), limit=show(limit))
            found[bound] = violation(reason, bound, field, message, limit, observed)
        return found is self.audited

    def count(self, bound: Bound, field: str, observed: int, things: str) -> bool:
        says = "{field} has {observed} " + things + ", but at most {limit} are allowed."
        return self.at_most(bound, field, observed, says)

    def invalid(self, bound: Bound, field: str, value: float, rule: str) -> None:
        message = f"{field} is {show(value)}, but it must be {rule}."
        self.refuse(pb.REASON_INVALID_VALUE, bound, field, message, observed=value)

    def refuse(
        self,
        reason: pb.Reason.ValueType,
        bound: Bound,
        field: str,
        message: str,
        limit: float | None = None,
        observed: float | None = None,
    ) -> None:
        if bound not in self.violations:
            self.violations[bound] = violation(reason, bound, field, message, limit, observed)

    def adjust(self, kind: pb.AdjustmentKind.ValueType, field: str, message: str) -> None:
        self.adjustments.append(pb.Adjustment(field=field, kind=kind, message=message))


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


def in_order(violations: dict[Bound, pb.Violation]) -> list[pb.Violation]:
    return [violations[bound] for bound in sorted(violations)]


def is_finite(number: float) -> bool:
    """Unlike math.isfinite, this takes an integer of any size."""
    return -math.inf < number < math.inf


def show(number: float) -> str:
    """A number for a message: short, however long the caller's was."""
    if isinstance(number, int) and abs(number) >= 10**20:
        return "above 1e20" if number > 0 else "below -1e20"
    return str(number).removesuffix(".0")
