"""The totals that `admission check` prints. Their size doesn't grow with the log."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from admission.bounds.findings import Findings, in_order
from admission.bounds.table import NAMES, Bound
from admission.v1 import verdict_pb2 as pb


@dataclass
class Report:
    compares: bool
    totals: Counter[str] = field(default_factory=Counter)
    _refused: Counter[Bound] = field(default_factory=Counter)
    _newly_refused: Counter[Bound] = field(default_factory=Counter)
    _audited: Counter[Bound] = field(default_factory=Counter)
    _limits: dict[Bound, float] = field(default_factory=dict)
    _largest: dict[Bound, float] = field(default_factory=dict)
    _examples: dict[Bound, tuple[int, pb.Violation]] = field(default_factory=dict)

    def add(self, line: int, findings: Findings, refused_before: bool) -> None:
        refused = bool(findings.violations)
        self.totals["refused" if refused else "admitted"] += 1
        self._refused.update(findings.violations.keys())
        if not refused:
            self._audited.update(findings.audited.keys())
        if refused and not refused_before:
            self.totals["newly_refused"] += 1
            self._newly_refused.update(findings.violations.keys())
        self.totals["newly_admitted"] += refused_before and not refused

        for bound, (observed, limit) in findings.observed.items():
            # Tenants' limits differ. Shown is the first to refuse, or else the largest value's.
            if observed > self._largest.get(bound, -1):
                self._largest[bound] = observed
                if limit is not None and bound not in self._examples:
                    self._limits[bound] = limit
        if not refused_before:
            for violation in in_order(findings.violations):
                if violation.bound not in self._examples:
                    self._examples[violation.bound] = (line, violation)
                    if violation.reason == pb.REASON_LIMIT_EXCEEDED:
                        self._limits[violation.bound] = violation.limit

    def summary(self) -> dict[str, int]:
        names = ["admitted", "refused", "unchecked", "without_model"]
        names += ["newly_refused", "newly_admitted"] if self.compares else []
        requests = sum(self.totals[name] for name in names[:3])
        return {"requests": requests} | {name: self.totals[name] for name in names}

    def rows(self) -> list[dict[str, Any]]:
        """One for each bound that the log reaches, those that refuse the most first."""
        bounds = sorted({*self._largest, *self._refused}, key=lambda b: (-self._refused[b], b))
        return [
            {
                "bound": NAMES[bound],
                "refused": self._refused[bound],
                "newly_refused": self._newly_refused[bound] if self.compares else None,
                "audited": self._audited[bound] if self._audited else None,
                "limit": self._limits.get(bound),
                "largest": self._largest.get(bound),
            }
            for bound in bounds
        ]

    def examples(self) -> list[dict[str, Any]]:
        """The first refusal under each bound; when comparing, the first new one."""
        return [
            {"line": line, "bound": NAMES[each.bound], "field": each.field, "message": each.message}
            for line, each in self._examples.values()
        ]
