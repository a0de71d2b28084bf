"""How near traffic runs to each limit.

Every request adds about ten values. In prometheus_client's Histogram, with its locks,
that is an eighth of a decision's time. This one needs none: only the event loop writes.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from admission.bounds.findings import Findings
from admission.bounds.table import NAMES, TABLE

RATIOS = (0.1, 0.25, 0.5, 0.75, 0.9, 1.0, 2.0)
# One absurd value must not ruin the histogram's sum.
LARGEST_RATIO = 100


class UsageHistogram(Collector):
    def __init__(self) -> None:
        self._counts = {rule.bound: [0] * (len(RATIOS) + 1) for rule in TABLE if rule.unit}
        self._sums = dict.fromkeys(self._counts, 0.0)

    def observe(self, findings: Findings) -> None:
        limits = findings.limits.enforced
        for bound, observed in findings.observed.items():
            if limit := limits.get(bound):
                ratio = min(observed / limit, LARGEST_RATIO)
                self._counts[bound][bisect_left(RATIOS, ratio)] += 1
                self._sums[bound] += ratio

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(
            "admission_bound_usage_ratio", "A request's value over its limit.", labels=["bound"]
        )
        edges = [*map(str, RATIOS), "+Inf"]
        for bound, counts in self._counts.items():
            buckets = list(zip(edges, accumulate(counts), strict=True))
            family.add_metric([NAMES[bound]], buckets, self._sums[bound])
        yield family
