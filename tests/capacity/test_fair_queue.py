"""The order in which waiting requests get room."""

from collections import Counter

import pytest

from admission.bounds.cost import Cost
from admission.bounds.limits import Limits
from admission.bounds.validation import Measured
from admission.capacity.bill import Ending, Outcome, bill_for
from admission.capacity.fair_queue import FairQueue
from admission.capacity.headcount import Headcount
from admission.capacity.lease import Lease
from admission.capacity.replica import Replica
from admission.capacity.room import Room
from admission.capacity.shares import LEAST_HEADROOM
from admission.policy.policy import Tenant
from admission.v1.verdict_pb2 import BOUND_RUNNING_REQUESTS


class Line:
    def __init__(self, sequences):
        self.headcount, self.started = Headcount(), []
        self.replica = Replica(Room(sequences, 10**6), exact=True)
        self.queue = FairQueue(self.headcount, [self.replica])

    def join(self, tenant, tokens=10, weight=1, sequences=1, limits=Limits(), **more):  # noqa: B008
        cost = Cost(1, sequences, tokens - 1, output_is_held=True)
        lease = Lease(Tenant(tenant, weight, limits, **more), Measured(cost))
        lease.notify = lambda: self.started.append(lease)
        self.queue.join(lease)
        return lease

    def finish_oldest(self):
        return self.end(self.started.pop(0))

    def end(self, lease, output=None):
        self.queue.release(lease)
        self.queue.settle(lease, bill_for(lease, Outcome(Ending.FINISHED, output_tokens=output)))
        return lease


@pytest.mark.parametrize("sizes", [(10, 100), (100, 10)])
def test_shares_follow_weights_in_tokens_and_not_in_requests(sizes):
    line, served = Line(4), Counter()
    shapes = {"heavy": (sizes[0], 2), "light": (sizes[1], 1)}
    for tenant in [*shapes] * 8:
        line.join(tenant, *shapes[tenant])
    for _ in range(3000):
        lease = line.finish_oldest()
        served[lease.tenant.name] += lease.measured.cost.tokens
        line.join(lease.tenant.name, *shapes[lease.tenant.name])
    assert served["heavy"] / served["light"] == pytest.approx(2, rel=0.03)


def test_an_idle_tenant_saves_up_no_credit():
    line = Line(1)
    for _ in range(100):
        line.join("busy")
        line.finish_oldest()
    for tenant in ["busy"] * 10 + ["returning"] * 10:
        line.join(tenant)
    assert Counter(line.finish_oldest().tenant.name for _ in range(10))["busy"] in (5, 6)


@pytest.mark.parametrize("small_tenant", ["same", "another"])
def test_small_requests_fill_the_room_but_cannot_starve_a_wide_one(small_tenant):
    line = Line(8)
    line.join(small_tenant)
    wide = line.join("same", tokens=100, sequences=8)
    for _ in range(100):
        line.join(small_tenant)
    assert line.replica.used.sequences == 8
    before = 0
    while line.finish_oldest() is not wide:
        before += 1
    assert before == 1 + 10


def test_a_caller_who_leaves_is_dropped_and_blocks_nobody():
    line = Line(2)
    line.join("a")
    wide = line.join("a", tokens=0, sequences=2)
    small = line.join("a")
    assert small not in line.started
    line.queue.release(wide)
    assert small in line.started
    assert line.headcount.waiting["a"] == 0


def test_a_generous_max_tokens_costs_only_what_is_used():
    line, served = Line(4), Counter()
    asks = {"generous": 10_000, "modest": 20}
    for tenant in [*asks] * 8:
        line.join(tenant, asks[tenant])
    for _ in range(2000):
        lease = line.end(line.started.pop(0), output=19)
        served[lease.tenant.name] += 1
        line.join(lease.tenant.name, asks[lease.tenant.name])
    assert served["generous"] / served["modest"] == pytest.approx(1, rel=0.03)


def test_being_held_at_running_requests_saves_up_no_credit():
    line, capped = Line(2), Limits({BOUND_RUNNING_REQUESTS: 1})
    for _ in range(20):
        line.join("capped", limits=capped)
    long_runner = line.started.pop(0)
    for _ in range(100):
        line.join("busy")
        line.finish_oldest()
    for _ in range(20):
        line.join("busy")
    line.replica.room = Room(1, 10**6)
    line.end(long_runner)
    assert Counter(line.finish_oldest().tenant.name for _ in range(10))["busy"] in (4, 5, 6)


def test_a_tenant_whose_priority_is_lowered_is_not_starved_for_what_it_had():
    line = Line(1)
    for _ in range(50):
        line.join("steady")
    for _ in range(500):
        line.join("demoted", priority=1)
        line.finish_oldest()
    for _ in range(20):
        line.join("demoted")
    assert Counter(line.finish_oldest().tenant.name for _ in range(10))["demoted"] in (4, 5, 6)


@pytest.mark.parametrize(
    ("room", "has_rivals", "taken"), [(100, True, 96), (100, False, 100), (16, True, 16)]
)
def test_a_flood_leaves_headroom_unless_it_is_alone_or_the_room_is_small(room, has_rivals, taken):
    line = Line(room)
    for _ in range(300):
        line.join("flood", has_rivals=has_rivals)
    assert line.replica.sequences == taken
    assert (line.join("light") in line.started) == (taken < room)


@pytest.mark.parametrize("sequences", [1, 2])
def test_the_work_for_a_request_does_not_grow_with_the_queue(sequences, monkeypatch):
    looks, lacks = [], Replica.lacks
    monkeypatch.setattr(Replica, "lacks", lambda *given: looks.append(1) or lacks(*given))
    line = Line(65)
    for _ in range(2000):
        line.join("a", sequences=sequences)
    for _ in range(2000):
        line.finish_oldest()
    assert len(looks) < 5 * 2000


def test_room_that_is_saved_for_a_wide_request_is_lent_to_those_who_end_in_time():
    line = Line(128)
    slow = [line.join("a", tokens=1001) for _ in range(2)]
    wide = line.join("b", tokens=129, sequences=128)
    for _ in range(400):
        line.join("c", tokens=101)
    assert line.replica.used.sequences == 128 - int(128 * LEAST_HEADROOM)

    for lease in slow:
        lease.steps_run = 950
    for lease in line.started[2:]:
        line.end(lease)
    assert line.replica.used.sequences == 2
    for lease in slow:
        line.end(lease)
    assert line.started[-1] is wide
