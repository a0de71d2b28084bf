"""All the SLOs of one engine, and whom each holds against. README.md gives the rules."""

import math
from collections.abc import Collection
from itertools import groupby

from admission.scheduler.fairness.flow import Flow
from admission.scheduler.fairness.flows import Flows
from admission.scheduler.fairness.load import fair_level
from admission.scheduler.fit.slo_tracker import REACHABLE, SLOTracker, Standing
from admission.scheduler.replica.step_model import Step, StepModel
from admission.scheduler.request import Request

# Arrivals are uneven, so SLOs begin to be missed at about this fraction of the capacity.
SAFE_UTILIZATION = 0.7
# A load is only an estimate, so a flow is over its share only if it exceeds that by this factor.
TOLERANCE = 1.25


class SLOs:
    def __init__(self, flows: Flows, model: StepModel) -> None:
        self._flows, self._model = flows, model
        self.of: dict[Flow, SLOTracker] = {}
        # These two are replaced and never changed, since our own metrics read them.
        self.active: Collection[SLOTracker] = ()
        self.over_share: Collection[Flow] = ()

    def observe_arrival(self, flow: Flow, request: Request) -> None:
        if flow.settings.slo:
            slo = self.of.get(flow) or self.of.setdefault(flow, SLOTracker(flow))
            slo.observe_arrival(request)
            self.active = self.active if slo in self.active else dict.fromkeys([*self.active, slo])

    def review(self, replicas: int, now: float) -> None:
        """Share the engine out, one priority after another."""
        self.active = active = {each: None for each in self.active if each.is_active(now)}
        flows = self._flows.shares.present | {each.flow: () for each in active} if active else {}
        over_share: list[Flow] = []
        fixed_seconds = self._model.seconds(Step(1))
        taken, tpot_seconds = 0.0, math.inf
        for _, group in groupby(sorted(flows, key=_rank), _rank):
            equals = list(group)
            slos = [self.of[each] for each in equals if self.of.get(each) in self.active]
            tpots = (each.slo.tpot_seconds for each in slos)
            tpot_seconds = min([tpot_seconds, *(t for t in tpots if t > REACHABLE * fixed_seconds)])
            # The part of each step that is left beside its fixed time, at the strictest TPOT.
            capacity = replicas * (1 - fixed_seconds / tpot_seconds)
            loads = {each: self._load(each, capacity, now) for each in equals}
            level = fair_level([(n, f.settings.weight) for f, n in loads.items()], capacity - taken)
            level *= TOLERANCE
            over = {each for each in equals if loads[each] > each.settings.weight * level}
            self._review_equals(slos, over, level, capacity - taken, now)
            over_share += over if slos else ()
            taken += sum(loads.values())
        self.over_share = over_share

    def _load(self, flow: Flow, capacity: float, now: float) -> float:
        """On a small engine, slots run out before time does."""
        slots = (
            (len(flow.waiting) > 1)
            * flow.demand.sequences
            / max(self._flows.shares.capacity.sequences, 1)
        )
        return max(flow.load.per_second(self._model.token_seconds, now), slots * capacity)

    def _review_equals(
        self, slos: list[SLOTracker], over: set[Flow], level: float, capacity: float, now: float
    ) -> None:
        """A surge must be caught before it shows as a lasting load, so this goes by the peaks."""
        token_seconds = self._model.token_seconds
        peaks = {s.flow: s.flow.load.per_second(token_seconds, now, peak=True) for s in slos}
        weighted = [(peak, flow.settings.weight) for flow, peak in peaks.items()]
        safe_level = fair_level(weighted, SAFE_UTILIZATION * capacity)
        pressures = {flow: peak / flow.settings.weight for flow, peak in peaks.items()}
        heavy = [each for each in peaks if each in over or pressures[each] > safe_level]
        for slo in slos:
            flow = slo.flow
            heavier = {f.key for f in heavy if f in over or pressures[f] > pressures[flow]}
            loads = flow.user_loads(now)
            users = {u: each.per_second(token_seconds, now, peak=True) for u, each in loads.items()}
            lasting = {u: each.per_second(token_seconds, now) for u, each in loads.items()}
            user_level = fair_level(
                [(each, 1) for each in users.values()],
                flow.settings.weight * min(level, safe_level),
            )
            full_level = fair_level(
                [(each, 1) for each in lasting.values()], flow.settings.weight * level
            )
            least = max(user_level, max(users.values(), default=0) / 2)
            heavy_users = {
                user for user, peak in users.items() if peak > least or lasting[user] > full_level
            }
            is_crowd = (
                len(users) > 1
                and user_level < max(users.values())
                and user_level * slo.arrivals.at(now) < 2 * peaks[flow]
            )
            has_light = len(heavy_users) < len(users) and not is_crowd
            others = heavier - {flow.key}
            slo.stand(Standing(flow in over, others, heavy_users, has_light, is_crowd), now)


def _rank(flow: Flow) -> int:
    return -flow.settings.priority
